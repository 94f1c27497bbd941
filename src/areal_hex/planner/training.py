"""How long a trainer's stages take for a step, and how many layers each can hold."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from areal_hex.costs.hardware import GB, active_parameters, attention_flops
from areal_hex.costs.links import IN_NODE
from areal_hex.costs.packs import PROMPT_COPY
from areal_hex.costs.steps import ATTENDS_ONCE, Links, StageModel, Tables, tables_in
from areal_hex.planner.memory import Frame, stage_memory
from areal_hex.planner.replicas import Kind
from areal_hex.planner.workload import Workload

ATTENTION_WEIGHT = 1.5  # what a FLOP of attention costs beside one of a matrix, roughly
# These come from dealing sampled batches and playing the schedule, as the simulator does.
CUT_GROUPS = 0.25  # for each further replica
UNFILLED = 1 / 6  # of a run of responses, in each pack
# Packs differ in cost, so ranks in step wait for each other. Each doubling of their number adds a
# share for packs that are not quite full, and a part of the spread that attention causes.
UNFILLED_WAIT, ATTENTION_WAIT = 0.004, 0.09


class Share(NamedTuple):
    """A minibatch, as the busiest data-parallel replica sees it."""

    tokens: Any
    position: Any
    imbalance: Any
    packs: Any
    waiting: Any


def busiest_share(work: Workload, frame: Frame) -> Share:
    """Replicas are dealt equal costs to within half a sequence, unless one is longer than that."""
    batch, lengths, shape = work.job.batch, work.lengths, work.shape
    count, prompt = batch.responses / batch.minibatches, lengths.prompt
    group, responses = batch.responses_per_prompt, count / frame.dp
    # A group has a copy of its prompt in each pack that it reaches into.
    each, once = lengths.response + prompt * PROMPT_COPY, prompt * (1 - PROMPT_COPY)
    reached = group / np.maximum((frame.pack_tokens - once) / each - 0.5, 1)
    copies = np.where(reached < 0.75, 1, reached + 0.5) / group
    copies = np.minimum(copies + CUT_GROUPS * (frame.dp - 1) / count, 1)  # for each response
    tokens = responses * (lengths.response + prompt * copies)
    prompts = copies if lengths.longest_of(group) <= ATTENDS_ONCE * prompt else 1
    pairs = lengths.response * lengths.mean_position + prompts * prompt**2 / 2

    def relative_cost(length: Any) -> Any:
        pair, matrices = ATTENTION_WEIGHT * attention_flops(shape), 2 * active_parameters(shape)
        position = prompt + length / 2
        return (matrices + pair * position) / (matrices + pair * lengths.mean_position)

    values, longest = lengths.values, lengths.longest_of(math.ceil(count))
    busiest = np.maximum(
        tokens + (lengths.response + prompt) / 2, longest * relative_cost(longest) + prompt
    )
    imbalance = np.where(frame.dp > 1, busiest / tokens, 1)
    size = each + once * copies
    room = frame.pack_tokens - UNFILLED * np.minimum(size / copies, frame.pack_tokens / 2)
    packs = np.ceil(np.minimum(responses * size / room, responses))
    attention = lengths.mean((values * (relative_cost(values) - 1)) ** 2)
    spread = np.sqrt(attention / lengths.response / frame.pack_tokens)
    waiting = (UNFILLED_WAIT + ATTENTION_WAIT * spread) * (1 - 1 / packs)
    return Share(tokens, responses * pairs / tokens, imbalance, packs, waiting)


class StageTimes(NamedTuple):
    """Seconds a step. What crosses a network is given at 1 GB/s."""

    layer: Any
    head: Any
    layer_update: Any
    table_update: Any
    crossing: Any
    crossing_in_node: Any
    tying: Any
    tying_in_node: Any
    packs: Any
    waiting: Any

    def filling(self, stages: Any) -> Any:
        """Every stage pays for the pipeline as if the others were as slow as itself."""
        return 1 + (stages - 1) / self.packs + np.log2(stages) * self.waiting

    def linear(
        self, stages: Any, following: Any, tables: Tables, before: Any, after: Any
    ) -> tuple[Any, Any]:
        """Seconds without layers, and for each. `before` and `after` link it to its neighbours."""

        def crossing(link: Any) -> Any:
            return np.where(link == IN_NODE, self.crossing_in_node, self.crossing / link)

        first, last = following == stages - 1, following == 0
        filling = self.filling(stages)
        busy = np.where(first, 0, crossing(before)) + np.where(last, self.head, crossing(after))
        link = np.where(first, after, before)
        tying = (first != last) * np.where(link == IN_NODE, self.tying_in_node, self.tying / link)
        fixed = filling * busy + (tables.policy + tables.critic) * self.table_update + tying
        return fixed, filling * self.layer + self.layer_update


def stage_times(work: Workload, kind: Kind, frame: Frame, share: Share, link: float) -> StageTimes:
    """`link` joins the stage's own replicas."""
    batch, pool = work.job.batch, work.pools[kind.pool]
    model = StageModel(
        work.shape, work.precision, pool, kind.tp, frame.cp, frame.ep, frame.dp, link
    )
    updates, passes = batch.minibatches, work.passes
    layer, head = model.token_seconds(
        share.tokens / share.packs, share.position, passes, frame.recompute
    )
    slowed = share.imbalance + np.log2(model.in_lockstep) * share.waiting
    tokens = updates * share.tokens * slowed
    return StageTimes(
        layer=tokens * layer,
        head=work.step_tokens / frame.dp * slowed * head,
        layer_update=updates * passes.gradients * model.layer_update_seconds(),
        table_update=updates * model.table_update_seconds(),
        crossing=tokens * model.crossing_seconds(1, passes),
        crossing_in_node=tokens * model.crossing_seconds(IN_NODE, passes),
        tying=updates * model.tying_seconds(1),
        tying_in_node=updates * model.tying_seconds(IN_NODE),
        packs=share.packs,
        waiting=share.waiting,
    )


def tables_at(work: Workload, stages: Any, following: Any) -> Tables:
    return tables_in(work.shape, work.job.algorithm.critic, following == stages - 1, following == 0)


class Split(NamedTuple):
    layers: tuple[int, ...]
    seconds: float
    memory: tuple[float, ...]


def split_layers(
    work: Workload, frame: Frame, kinds: Sequence[Kind], links: Links, layers: Sequence[int] = ()
) -> Split | None:
    """The given `layers`, or those that make the slowest stage fastest, if they fit."""
    count, total, share = len(kinds), work.shape.num_hidden_layers, busiest_share(work, frame)
    neighbours, finishes = [IN_NODE, *links.onward, IN_NODE], []
    memories: list[Callable[[int], Any]] = []
    for stage, kind in enumerate(kinds):
        pool, following = work.pools[kind.pool], count - 1 - stage
        tables, memory = tables_at(work, count, following), stage_memory(work, pool, kind.tp, frame)
        times = stage_times(work, kind, frame, share, links.within[stage])
        fixed, each = map(float, times.linear(count, following, tables, *neighbours[stage:][:2]))
        most = int(min(memory.most_layers(pool.gpu.memory_gb * GB, tables, following), total))
        finishes.append([fixed + n * each for n in range(1, most + 1)])
        memories.append(functools.partial(memory.total, tables=tables, following=following))
    if not all(finishes) or sum(map(len, finishes)) < total:
        return None
    if any(n > len(row) for n, row in zip(layers, finishes, strict=False)):
        return None
    if not layers:
        # Every stage has a first layer. The others go where they would finish soonest.
        others = sorted((at, stage) for stage, row in enumerate(finishes) for at in row[1:])
        chosen = [stage for _, stage in others[: total - count]]
        layers = [1 + chosen.count(stage) for stage in range(count)]
    return Split(
        tuple(layers),
        max(row[n - 1] for row, n in zip(finishes, layers, strict=True)),
        tuple(float(bytes_for(n)) for n, bytes_for in zip(layers, memories, strict=True)),
    )

"""How long a trainer's stages take for a step, and how many layers each can hold."""

import math
from collections.abc import Sequence
from statistics import NormalDist
from typing import Any, NamedTuple

import numpy as np

from areal_hex.costs.hardware import GB, active_parameters, attention_flops
from areal_hex.costs.links import IN_NODE
from areal_hex.costs.steps import Links, StageModel, tables_in
from areal_hex.planner.memory import Frame, StageMemory, stage_memory
from areal_hex.planner.replicas import Kind
from areal_hex.planner.workload import Workload

ATTENTION_WEIGHT = 1.5  # what a FLOP of attention costs beside one of a matrix, roughly
# Packs differ in cost, so ranks in step wait for each other. Each doubling of their number adds a
# share for packs that are not quite full, and a part of the spread that attention causes. Both come
# from playing the schedule on sampled packs, as the simulator does.
UNFILLED_WAIT, ATTENTION_WAIT = 0.012, 0.38


class Share(NamedTuple):
    """A minibatch, as the busiest data-parallel replica sees it."""

    tokens: Any
    position: Any
    imbalance: Any
    packs: Any
    waiting: Any


def busiest_share(work: Workload, frame: Frame) -> Share:
    """Replicas get runs of about equal tokens, so they differ at the ends and in attention."""
    batch, lengths, shape = work.job.batch, work.lengths, work.shape
    count = batch.responses / batch.minibatches
    group, responses = batch.responses_per_prompt, count / frame.dp
    whole = lengths.response + lengths.prompt
    # A group has a copy of its prompt in each pack that it reaches into.
    per_pack = frame.pack_tokens / whole - 0.5
    copies = np.maximum(group / per_pack + 0.5, 1)
    groups = frame.pack_tokens / whole / group  # one that fits is not cut
    per_pack = np.where(groups >= 1, group * np.maximum(groups - 0.5, 1), per_pack)
    copies = np.minimum(copies + group * (frame.dp - 1) / count, group)
    tokens = responses * (lengths.response + lengths.prompt * copies / group)
    position = responses * lengths.mean((lengths.values + lengths.prompt) ** 2) / 2 / tokens

    def relative_cost(length: Any) -> Any:
        pair, matrices = ATTENTION_WEIGHT * attention_flops(shape), 2 * active_parameters(shape)
        position = lengths.prompt + length / 2
        return (matrices + pair * position) / (matrices + pair * lengths.mean_position)

    values, longest = lengths.values, lengths.longest_of(math.ceil(count))
    ends = lengths.mean(values**3) / lengths.response / 6 - lengths.response**2 / 6
    attention = lengths.mean((values * (relative_cost(values) - 1)) ** 2)
    # Blom's estimate of the largest of `dp` normal draws.
    largest = np.vectorize(NormalDist().inv_cdf)((frame.dp - 0.375) / (frame.dp + 0.25))
    busiest = np.maximum(
        tokens + largest * np.sqrt(max(ends, 0) + responses * attention),
        np.maximum(longest * relative_cost(longest), tokens / responses * np.ceil(responses)),
    )
    imbalance = np.where(frame.dp > 1, busiest / tokens, 1)
    packs = np.maximum(responses / per_pack + 0.5, 1)
    spread = np.sqrt(attention / lengths.response / frame.pack_tokens)
    waiting = (UNFILLED_WAIT + ATTENTION_WAIT * spread) * (1 - 1 / packs)
    return Share(tokens, position, imbalance, packs, waiting)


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
        self, stages: Any, following: Any, tables: Any, before: Any, after: Any
    ) -> tuple[Any, Any]:
        """Seconds without layers, and for each. `before` and `after` link it to its neighbours."""

        def crossing(link: Any) -> Any:
            return np.where(link == IN_NODE, self.crossing_in_node, self.crossing / link)

        first, last = following == stages - 1, following == 0
        filling = self.filling(stages)
        busy = np.where(first, 0, crossing(before)) + np.where(last, self.head, crossing(after))
        link = np.where(first, after, before)
        tying = (first != last) * np.where(link == IN_NODE, self.tying_in_node, self.tying / link)
        fixed = filling * busy + tables * self.table_update + tying
        return fixed, filling * self.layer + self.layer_update


def stage_times(work: Workload, kind: Kind, frame: Frame, share: Share, link: float) -> StageTimes:
    """`link` joins the stage's own replicas."""
    batch, pool = work.job.batch, work.pools[kind.pool]
    model = StageModel(
        work.shape, work.precision, pool, kind.tp, frame.cp, frame.ep, frame.dp, link
    )
    updates, proximal = batch.minibatches, 1 - 1 / batch.minibatches
    layer, head = model.token_seconds(
        share.tokens / share.packs, share.position, proximal, frame.recompute
    )
    slowed = share.imbalance + np.log2(model.in_lockstep) * share.waiting
    tokens = updates * share.tokens * slowed
    return StageTimes(
        layer=tokens * layer,
        head=work.step_tokens / frame.dp * slowed * head,
        layer_update=updates * model.layer_update_seconds(),
        table_update=updates * model.table_update_seconds(),
        crossing=tokens * model.crossing_seconds(1, proximal),
        crossing_in_node=tokens * model.crossing_seconds(IN_NODE, proximal),
        tying=updates * model.tying_seconds(1),
        tying_in_node=updates * model.tying_seconds(IN_NODE),
        packs=share.packs,
        waiting=share.waiting,
    )


def tables_at(work: Workload, stages: Any, following: Any) -> Any:
    return tables_in(work.shape, following == stages - 1, following == 0)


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
    memories: list[tuple[StageMemory, int, int]] = []
    for stage, kind in enumerate(kinds):
        pool, following = work.pools[kind.pool], count - 1 - stage
        tables, memory = tables_at(work, count, following), stage_memory(work, pool, kind.tp, frame)
        times = stage_times(work, kind, frame, share, links.within[stage])
        fixed, each = map(float, times.linear(count, following, tables, *neighbours[stage:][:2]))
        most = int(min(memory.most_layers(pool.gpu.memory_gb * GB, tables, following), total))
        finishes.append([fixed + n * each for n in range(1, most + 1)])
        memories.append((memory, tables, following))
    if not all(finishes) or sum(map(len, finishes)) < total:
        return None
    if not layers:
        # Every stage has a first layer. The others go where they would finish soonest.
        others = sorted((at, stage) for stage, row in enumerate(finishes) for at in row[1:])
        chosen = [stage for _, stage in others[: total - count]]
        layers = [1 + chosen.count(stage) for stage in range(count)]
    return Split(
        tuple(layers),
        max(row[n - 1] for row, n in zip(finishes, layers, strict=True)),
        tuple(float(m.total(n, *place)) for n, (m, *place) in zip(layers, memories, strict=True)),
    )

"""What the parts of a training step cost, for a layout on a cluster's links.

The planner and the simulator both build on these, each with its own arithmetic for the whole.
"""

import itertools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from areal_hex.costs.lengths import lengths_of
from areal_hex.costs.links import IN_NODE, Update, transfer_seconds, weight_update
from areal_hex.costs.packs import deal
from areal_hex.costs.passes import Passes, ahead, learning
from areal_hex.costs.training import stage_cost, update_seconds
from areal_hex.spec.architecture import Architecture
from areal_hex.spec.cluster import Cluster, Node, Pool
from areal_hex.spec.job import BYTES_PER_VALUE, Precision
from areal_hex.spec.plan import Generator, Plan, node_of

ATTENDS_ONCE = 2  # to a prompt in a pack, if its responses are at most so many times as long


class Links(NamedTuple):
    """GB/s of the network within each stage, on to the next stage, and to the generators.

    Weights are relayed from node to node, so the last is the slowest link of the whole run.
    """

    within: Sequence[float]
    onward: Sequence[float]
    to_generators: float


def standing_for(cluster: Cluster, nodes: Iterable[Node]) -> dict[Node, int]:
    """Plain nodes of a pool are all alike, so one stands for itself and one for all the others."""
    kinds: dict[object, list[Node]] = {}
    for node in nodes:
        kinds.setdefault(node if cluster.has_own_links(node) else node.pool, []).append(node)
    return {
        node: count
        for alike in kinds.values()
        for node, count in zip(alike, (1, len(alike) - 1), strict=False)
    }


def links_of(
    cluster: Cluster, stages: Sequence[Sequence[str]], replicas: Iterable[Sequence[str]]
) -> Links:
    def representatives(devices: Iterable[str]) -> list[Node]:
        one_a_node = {device.rpartition("/")[0]: device for device in devices}.values()
        return list(standing_for(cluster, map(node_of, one_a_node)))

    def slowest(one: list[Node], other: list[Node]) -> float:
        pairs = itertools.product(one, other)
        return min((cluster.node_gb_per_s(a, b) for a, b in pairs if a != b), default=IN_NODE)

    nodes = [representatives(stage) for stage in stages]
    everyone = representatives(itertools.chain(*stages, *replicas))
    return Links(
        [slowest(stage, stage) for stage in nodes],
        [slowest(*pair) for pair in itertools.pairwise(nodes)],
        slowest(everyone, everyone),
    )


def block_gpus(pool: Pool, tp: int, cp: int, ep: int) -> int:
    """A stage is placed in blocks of this many GPUs, each on one node."""
    return max(tp * cp, ep if ep <= min(pool.gpus_per_node, 8) else 1)


@dataclass(frozen=True)
class StageModel:
    """One pipeline stage. `dp` may be an array, and so are the results that depend on it."""

    shape: Architecture
    precision: Precision
    pool: Pool
    tp: int
    cp: int
    ep: int
    dp: Any
    network: float

    @property
    def in_lockstep(self) -> int:
        """Replicas that share out the experts wait for each other in every layer."""
        return max(self.ep // (self.tp * self.cp), 1)

    def _gb_per_s(self, network: float, sharing: Any) -> Any:
        """GPUs on one node share its network link."""
        return self.pool.gpu.link_gb_per_s if network == IN_NODE else network / sharing

    def token_seconds(
        self, pack_tokens: Any, position: Any, passes: Passes, recompute: Any
    ) -> tuple[Any, Any]:
        """Of one layer and of the head."""
        in_block = self.ep <= block_gpus(self.pool, self.tp, self.cp, self.ep)
        cost = stage_cost(
            self.shape,
            self.pool,
            self.precision,
            tp=self.tp,
            cp=self.cp,
            ep=self.ep,
            pack_tokens=pack_tokens,
            position=position,
            cp_gb_per_s=self.pool.gpu.link_gb_per_s,
            ep_gb_per_s=self._gb_per_s(
                IN_NODE if in_block else self.network, self.pool.gpus_per_node
            ),
        )
        return (
            cost.layer_forward * (passes.forwards + passes.gradients * (1 + recompute))
            + cost.layer_backward * passes.gradients,
            cost.head_forward * (passes.head_forwards + passes.head_gradients)
            + cost.head_backward * passes.head_gradients
            + cost.softmax * passes.softmaxes,
        )

    def crossing_seconds(self, network: float, passes: Passes) -> Any:
        """A token's way to a neighbouring stage and back. Each tensor rank sends a whole copy."""
        size = self.shape.hidden_size * BYTES_PER_VALUE[self.precision] / self.cp
        sharing = np.minimum(self.tp * self.cp * self.dp, self.pool.gpus_per_node)
        crossings = 2 * passes.gradients + passes.forwards
        return crossings * transfer_seconds(size, self._gb_per_s(network, sharing))

    def _update(self, parameters: float, ranks: int) -> Any:
        """For parameters split over `ranks` GPUs, each with a ring of its own."""
        return update_seconds(
            self.pool,
            self.precision,
            parameters=parameters / ranks,
            replicas=self.tp * self.cp * self.dp / ranks,
            gb_per_s=self._gb_per_s(self.network, min(ranks, self.pool.gpus_per_node)),
        )

    def layer_update_seconds(self) -> Any:
        shared = self.shape.layer_parameters - self.shape.expert_parameters
        return self._update(shared, self.tp) + self._update(self.shape.expert_parameters, self.ep)

    def table_update_seconds(self) -> Any:
        return self._update(self.shape.table_parameters, self.tp)

    def tying_seconds(self, network: float) -> float:
        """The first and last stage sum the gradients of a tied embedding."""
        size = 4 * self.shape.table_parameters * self.shape.tie_word_embeddings
        return transfer_seconds(size, self._gb_per_s(network, 1))


class Tables(NamedTuple):
    """How many tables of the vocabulary a stage holds. The reference has as many as the policy."""

    policy: Any
    critic: Any


def tables_in(shape: Architecture, critic: bool, first: Any, last: Any) -> Tables:
    policy = 1 * (first | last) if shape.tie_word_embeddings else 1 * first + 1 * last
    return Tables(policy, 1 * first if critic else 0)


class TrainerCost:
    """A plan's trainer, at work on responses of known lengths."""

    def __init__(self, plan: Plan) -> None:
        self._plan, trainer, pools = plan, plan.trainer, plan.cluster.pools
        self._prompt, self._algorithm = lengths_of(plan.job, plan.shape).prompt, plan.job.algorithm
        self._links = links_of(
            plan.cluster, [s.devices for s in trainer.stages], [g.devices for g in plan.generators]
        )
        self._models = [
            StageModel(
                plan.shape, plan.precision, pools[s.pool], s.tp, trainer.cp, trainer.ep, s.dp, link
            )
            for s, link in zip(trainer.stages, self._links.within, strict=True)
        ]
        self.grading_seconds = plan.cluster.services.grading_seconds
        self.hold_seconds = self._weights(IN_NODE).hold
        self.update_seconds = max(map(self._update_seconds, range(len(self._models))))
        """Of the optimisers, once for each minibatch."""

    def _beside(self, stage: int) -> Sequence[float]:
        return self._links.onward[max(stage - 1, 0) : stage + 1]

    def _update_seconds(self, stage: int) -> float:
        model, last = self._models[stage], len(self._models) - 1
        critic = self._algorithm.critic
        tables = tables_in(self._plan.shape, critic, stage == 0, stage == last)
        return float(
            self._plan.trainer.stages[stage].layers * (1 + critic) * model.layer_update_seconds()
            + sum(tables) * model.table_update_seconds()
            + (model.tying_seconds(self._beside(stage)[0]) if last and tables.policy else 0)
        )

    def _weights(self, network: float) -> Update:
        plan = self._plan
        return weight_update(plan.job, plan.shape, plan.precision, self._models[-1].pool, network)

    def lag_seconds(self, generator: Generator) -> float:
        """From the end of the hold until it has new weights staged. Other pools do not delay it."""
        plan = self._plan
        its_pool = [g.devices for g in plan.generators if g.pool == generator.pool]
        links = links_of(plan.cluster, [plan.trainer.devices], its_pool)
        return self._weights(links.to_generators).lag

    def _packs(self, lengths: np.ndarray) -> np.ndarray:
        """Tokens, response tokens and pairs that attend, each by replica and pack."""
        trainer, prompt = self._plan.trainer, round(self._prompt)
        groups = np.arange(len(lengths)) // self._plan.job.batch.responses_per_prompt
        prompts, dp = [prompt] * len(lengths), trainer.stages[0].dp
        dealt = deal(
            self._plan.shape, groups.tolist(), prompts, lengths.tolist(), dp, trainer.pack_tokens
        )
        pairs = lengths * (prompt + lengths / 2)
        sums = np.zeros((3, dp, max(map(len, dealt))))
        for replica, packs in enumerate(dealt):
            for number, pack in enumerate(packs):
                own, copies = lengths[pack].sum(), len(set(groups[pack]))
                times = copies if lengths[pack].max() <= ATTENDS_ONCE * prompt else len(pack)
                attending = pairs[pack].sum() + times * prompt**2 / 2
                sums[:, replica, number] = own + copies * prompt, own, attending
        return sums

    def _busy(self, response_lengths: Sequence[int], passes: Passes) -> np.ndarray:
        """Seconds by stage, replica and pack."""
        trainer, last = self._plan.trainer, len(self._models) - 1
        tokens, responses, pairs = self._packs(np.ravel(response_lengths))
        busy = []
        for number, (stage, model) in enumerate(zip(trainer.stages, self._models, strict=True)):
            layer, head = model.token_seconds(
                tokens.clip(1), pairs / tokens.clip(1), passes, trainer.recompute
            )
            crossing = sum(model.crossing_seconds(link, passes) for link in self._beside(number))
            seconds = tokens * (stage.layers * layer + crossing)
            seconds += responses * head * (number == last)
            together = np.arange(stage.dp) // model.in_lockstep
            slowest = np.maximum.reduceat(seconds, np.unique(together, return_index=True)[1])
            busy.append(slowest[together])
        return np.array(busy)

    def gradient_seconds(self, response_lengths: Sequence[int], later: bool) -> float:
        """Forward and backward. `later` is for all minibatches but a step's first."""
        return _play_pipeline(self._busy(response_lengths, learning(self._algorithm, later)))

    def ahead_seconds(self, response_lengths: Sequence[int], later: bool) -> float:
        """Forward alone, so a stage waits only for the one before it."""
        if not (passes := ahead(self._algorithm, later)).forwards:
            return 0
        busy = self._busy(response_lengths, passes)
        ends = np.zeros_like(busy[0])
        for stage in busy:
            own = stage.cumsum(1)
            ends = own + np.maximum.accumulate(ends - own + stage, axis=1)
        return float(ends.max())

    def minibatch_seconds(self, response_lengths: Sequence[int], later: bool) -> float:
        before = self.ahead_seconds(response_lengths, later)
        return before + self.gradient_seconds(response_lengths, later) + self.update_seconds


def _play_pipeline(busy: np.ndarray) -> float:
    """One forward, one backward. `busy` is by stage, replica and pack; a third of it is forward."""
    stages, replicas, packs = busy.shape
    clock, forward = np.zeros((stages + 1, replicas)), np.zeros((stages + 1, replicas))
    for back in range(1 - stages, packs):
        for stage in reversed(range(stages)):
            if 0 <= (pack := back + stages - 1 - stage) < packs:
                start = np.maximum(clock[stage], forward[stage - 1])
                clock[stage] = forward[stage] = start + busy[stage, :, pack] / 3
            if back >= 0:
                start = np.maximum(clock[stage], clock[stage + 1])
                clock[stage] = start + busy[stage, :, back] * 2 / 3
    return float(clock.max())

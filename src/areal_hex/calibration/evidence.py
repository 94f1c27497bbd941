"""What a run measured, each time beside the cost model's prediction for the same work."""

import functools
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from statistics import fmean, median
from typing import NamedTuple

import numpy as np
from msgspec import Struct

from areal_hex.costs.basis import Side
from areal_hex.costs.constants import NETWORK_EFFICIENCY
from areal_hex.costs.generation import generation_precision, held_bytes, replica_cost
from areal_hex.costs.hardware import GB
from areal_hex.costs.lengths import Lengths
from areal_hex.costs.links import IN_NODE, carrying_seconds
from areal_hex.costs.steps import TrainerCost
from areal_hex.spec.cluster import Cluster
from areal_hex.spec.errors import InputError
from areal_hex.spec.job import BYTES_PER_VALUE
from areal_hex.spec.plan import Generator, Plan, node_of
from areal_hex.spec.records import GeneratorTiming, StepRecord, Timing, TrainerTiming
from areal_hex.spec.run import Attempt, RunFolder
from areal_hex.wire.messages import TRAINER

LAST_STEPS = 12
SMALLEST_BYTES = 4e6  # below this, moving the weights shows only latency
LEAST_HOST_SHARE = 0.05
HUNG = 2  # a generator that took so many times as long as its like was away, and not slow


class Times(NamedTuple):
    """Measured seconds of one side on some pools, and how to predict them for a cluster."""

    side: Side
    pools: frozenset[str]
    seconds: np.ndarray
    predict: Callable[[Cluster], np.ndarray]


class Speed(Struct):
    """`what` is send, swap or in_node for one pool, or network within one or between two."""

    what: str
    pools: tuple[str, ...]
    gb_per_s: float


def hosts_of(attempt: Attempt) -> dict[str, str]:
    return {name: node.host for node in attempt.nodes() for name in node.pids}


class Evidence:
    """From the last steps of an attempt's last round. Its first step only warms up.

    `hosts` are by process. Generators that the plan no longer has are left out.
    """

    def __init__(
        self,
        plan: Plan,
        records: Sequence[StepRecord],
        timings: Sequence[Timing],
        hosts: Mapping[str, str],
    ) -> None:
        self._plan, self._replicas, self._hosts = plan, plan.numbered, hosts
        self._records = {record.step: record for record in records}
        rounds = (n for n, t in enumerate(timings) if getattr(t, "role", None) == TRAINER)
        timings = timings[max(rounds, default=0) :]
        steps = [t for t in timings if isinstance(t, TrainerTiming) and t.step in self._records]
        self.steps_done, self.steps = len(steps), steps[1:][-LAST_STEPS:]
        first = self.steps[0].step - 1 if self.steps else 0
        self._versions = [
            t
            for t in timings
            if isinstance(t, GeneratorTiming) and t.version >= first and t.replica in self._replicas
        ]
        self.suffices = bool(self.steps and self._versions)

    @classmethod
    def of(cls, run: RunFolder) -> "Evidence":
        attempt = run.attempts()[-1]
        found = cls(run.plan, run.steps(), attempt.timings(), hosts_of(attempt))
        if not found.suffices:
            raise InputError(
                f"{run.path}: since it last started, it did {found.steps_done} steps, "
                "too few to calibrate from; let it run for at least max_staleness + 3"
            )
        return found

    def times(self) -> Iterator[Times]:
        kinds = defaultdict(list)
        for timing in self._versions:
            replica = self._replicas[timing.replica]
            if timing.tokens and min(timing.seconds, timing.response_seconds) > 0:
                kinds[replica.pool, replica.engine, replica.tp].append(timing)
        for timings in kinds.values():
            replica, fields = self._replicas[timings[0].replica], GeneratorTiming.__struct_fields__
            columns = {name: np.array([getattr(t, name) for t in timings]) for name in fields}
            slowness = columns["seconds"] / self._generation(replica, columns, self._plan.cluster)
            columns = {k: v[slowness <= HUNG * np.median(slowness)] for k, v in columns.items()}
            predict = functools.partial(self._generation, replica, columns)
            yield Times("generation", frozenset([replica.pool]), columns["seconds"], predict)
        pools = frozenset(stage.pool for stage in self._plan.trainer.stages)
        if steps := [t for t in self.steps if self._records[t.step].grad_norm]:  # else all skipped
            predict = functools.partial(self._training, [self._batch(t.step) for t in steps])
            yield Times("training", pools, np.array([t.seconds for t in steps]), predict)

    def _generation(
        self, replica: Generator, did: dict[str, np.ndarray], cluster: Cluster
    ) -> np.ndarray:
        cost = replica_cost(self._plan.model_copy(update={"cluster": cluster}), replica)
        # Exact if one response ran throughout, or if the number running was steady.
        steady = did["tokens"] * did["seconds"] / did["response_seconds"]
        passes = np.maximum(did["most_tokens"], steady)
        decoding = passes * cost.pass_seconds(did["tokens"] / passes, did["cached_tokens"] / passes)
        position = did["prefill_positions"] / did["prefill_tokens"]
        return np.asarray(decoding + cost.prefill_seconds(did["prefill_tokens"], position))

    def _batch(self, step: int) -> list[np.ndarray]:
        """Minibatches of lengths with the step's own mean and spread."""
        record, job = self._records[step], self._plan.job
        mean = (record.response_tokens + record.observed_tokens) / record.responses
        like = Lengths(record.prompt_mean, mean, record.response_std, job.generation.max_new_tokens)
        lengths = like.sample(np.random.default_rng(step), record.responses, 1).ravel()
        return np.array_split(lengths * mean / lengths.mean(), job.batch.minibatches)

    def _training(self, batches: list[list[np.ndarray]], cluster: Cluster) -> np.ndarray:
        job, prompt = self._plan.job, fmean(self._records[t.step].prompt_mean for t in self.steps)
        lengths = job.lengths.model_copy(update={"prompt_mean": prompt})
        job = job.model_copy(update={"lengths": lengths})
        cost = TrainerCost(self._plan.model_copy(update={"job": job, "cluster": cluster}))
        return np.array(
            [
                sum(cost.minibatch_seconds(part.tolist(), n > 0) for n, part in enumerate(batch))
                for batch in batches
            ]
        )

    def speeds(self) -> Iterator[Speed]:
        plan = self._plan
        size = plan.shape.parameters * BYTES_PER_VALUE[plan.precision]
        updates = [t for t in self._versions if t.version and t.update_seconds > t.swap_seconds > 0]
        if size < SMALLEST_BYTES or not updates:
            return
        for timing in updates:
            replica = self._replicas[timing.replica]
            precision = generation_precision(plan.job, plan.precision, replica.engine)
            swapped = held_bytes(plan.shape, precision) / replica.tp
            yield Speed("swap", (replica.pool,), swapped / GB / timing.swap_seconds)
        # Only a generator that got enough bytes straight from the trainer has timed the link.
        timed = [t.link_gb_per_s / NETWORK_EFFICIENCY for t in updates if t.link_gb_per_s]
        if timed and (link := self._link_crossed()):
            yield Speed(*link, median(timed))
        # `weight_update`, solved for the host's part.
        staging = median(t.update_seconds - t.swap_seconds for t in updates)
        network = median(timed or [IN_NODE])
        beyond = staging - carrying_seconds(plan.job, plan.shape, plan.precision, network)
        on_host = max(min(staging / 2, beyond), LEAST_HOST_SHARE * staging)
        for pool in {stage.pool for stage in plan.trainer.stages}:
            yield Speed("send", (pool,), size / GB / on_host)

    def _link_crossed(self) -> tuple[str, tuple[str, ...]] | None:
        """The one kind of link that the weights took, if it is what the cluster file describes."""
        plan, sender = self._plan, node_of(self._plan.trainer.devices[0])
        nodes = {node_of(replica.devices[0]) for replica in plan.generators}
        others = {node.pool for node in nodes} - {sender.pool}
        if len(others) > 1 or any(map(plan.cluster.has_own_links, {sender, *nodes})):
            return None
        if others:
            return "network", tuple(sorted({sender.pool, *others}))
        on_cpu = plan.cluster.pools[sender.pool].device == "cpu"
        hosts = self._hosts
        if len(set(hosts.values())) == 1:
            return ("in_node", (sender.pool,)) if on_cpu else None
        crossed = any(hosts[n] != hosts.get("trainer-0") for n in hosts if "generator" in n)
        # Weights go over TCP, which says nothing of the network that NCCL would use.
        return ("network", (sender.pool,)) if crossed and on_cpu else None

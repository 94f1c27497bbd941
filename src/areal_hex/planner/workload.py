"""What one training step asks of the hardware, and which pools can serve it."""

import itertools
from dataclasses import dataclass, replace

from areal_hex.costs.lengths import Lengths, filtered_share, lengths_of
from areal_hex.costs.links import Update, weight_update
from areal_hex.costs.passes import GRADIENT_PASSES, Passes, ahead, learning
from areal_hex.costs.preemption import trainer_risk
from areal_hex.spec.cluster import Cluster, Engine, Pool, Preemption
from areal_hex.spec.errors import InputError, suggestion
from areal_hex.spec.job import BYTES_PER_VALUE, Job, Precision
from areal_hex.spec.model import ModelShape
from areal_hex.spec.plan import context_tokens

SIZES = (1, 2, 4, 8)  # of groups that must share a node. Each divides the next


@dataclass(frozen=True)
class Workload:
    job: Job
    cluster: Cluster
    shape: ModelShape
    precision: Precision
    pools: dict[str, Pool]
    """Those that compute in `precision`."""
    lengths: Lengths
    not_training: frozenset[str] = frozenset()
    """Pools that the trainer must stay off."""
    slots: tuple[tuple[tuple[str, int], int], ...] = ()
    """By pool and tp, the `max_running` of replicas that have started already."""

    @property
    def value_bytes(self) -> int:
        return BYTES_PER_VALUE[self.precision]

    @property
    def weight_bytes(self) -> int:
        return self.shape.parameters * self.value_bytes

    @property
    def context(self) -> int:
        return context_tokens(self.job, self.shape)

    @property
    def step_tokens(self) -> float:
        return self.job.batch.responses * self.lengths.response

    @property
    def made_responses(self) -> float:
        """In a step, with those that dynamic sampling filters."""
        return self.job.batch.responses / (1 - filtered_share(self.job))

    @property
    def reward_seconds(self) -> float:
        services = self.cluster.services
        return self.made_responses * services.grading_seconds / services.reward_workers

    @property
    def left_out(self) -> list[str]:
        return [name for name in self.cluster.pools if name not in self.pools]

    @property
    def risk(self) -> Preemption | None:
        """The worst that the trainer can meet."""
        names = self.job.placement.stages or self.pools.keys() - self.not_training
        return trainer_risk(pool for name, pool in self.pools.items() if name in names)

    def by_risk(self) -> list[list["Workload"]]:
        """With a trainer that is never preempted. Failing that, one for each risk it can have."""
        risky = {name: pool.preemption for name, pool in self.pools.items() if pool.preemptible}
        if not risky or self.job.placement.stages:
            return [[self]]
        barred = dict.fromkeys(
            frozenset(
                name
                for name, risk in risky.items()
                if risk.every_hours < one.every_hours or risk.back_minutes > other.back_minutes
            )
            for one, other in itertools.product(risky.values(), repeat=2)
        )
        safe = [frozenset(risky)] * (len(risky) < len(self.pools))
        tiers = safe, [names for names in barred if len(names) < len(risky)]
        return [
            [replace(self, not_training=self.not_training | names) for names in tier]
            for tier in tiers
        ]

    def shortest_step(self, held: float) -> float:
        """With generators of any speed, and a trainer that is `held` so many seconds a step."""
        return max(held, self.reward_seconds)

    def on(self, cluster: Cluster) -> "Workload":
        pools = {name: pool for name, pool in cluster.pools.items() if name in self.pools}
        return replace(self, cluster=cluster, pools=pools)

    def engine(self, pool: Pool) -> Engine:
        fits_sglang = pool.device == "cuda" and pool.gpu.runs("sglang", self.precision)
        return pool.engine or ("sglang" if fits_sglang and self.shape.sglang_loads else "embedded")

    @property
    def passes(self) -> Passes:
        algorithm, later = self.job.algorithm, 1 - 1 / self.job.batch.minibatches
        return ahead(algorithm, later).plus(learning(algorithm, later))

    @property
    def early_share(self) -> float:
        """Of the trainer's work, what needs only some of a batch's groups. In forward passes."""
        minibatches, by_group = self.job.batch.minibatches, self.job.algorithm.judges_groups_alone
        passes = self.passes
        return (passes.forwards + by_group * GRADIENT_PASSES / minibatches) / passes.as_forwards

    def update(self, source: str, network: float) -> Update:
        return weight_update(self.job, self.shape, self.precision, self.pools[source], network)


def _precision(job: Job, cluster: Cluster) -> Precision:
    if job.precision != "auto":
        return job.precision
    # A rehearsal's pretend GPU says nothing about the CPU that will do the work.
    fast = [
        p.gpu.bf16 and (p.device == "cuda" or p.gpu.name == "cpu") for p in cluster.pools.values()
    ]
    return "bf16" if any(fast) else "fp32"


def _sglang_problem(pool: Pool, shape: ModelShape, precision: Precision) -> str | None:
    if pool.device == "cuda" and not pool.gpu.runs("sglang", precision):
        return "SGLang's kernels need a GPU from Ampere on, and `precision: bf16` or fp16"
    return None if shape.sglang_loads else "SGLang needs a Qwen3-MoE without tie_word_embeddings"


def describe(
    job: Job, cluster: Cluster, shape: ModelShape, precision: Precision | None = None
) -> Workload:
    precision, most_new = precision or _precision(job, cluster), job.generation.max_new_tokens
    if most_new >= shape.max_position_embeddings:
        raise InputError(
            f"generation.max_new_tokens is {most_new}, which leaves no room for a prompt in the "
            f"model's context of {shape.max_position_embeddings} tokens; lower it"
        )
    pools = {}
    for name, pool in cluster.pools.items():
        if pool.device == "cpu" or pool.gpu.runs("megatron", precision):
            pools[name] = pool
            if pool.engine == "sglang" and (problem := _sglang_problem(pool, shape, precision)):
                raise InputError(f"pools.{name}: {problem}; or set `engine: embedded`")
    if not pools:
        raise InputError("precision is bf16, which no GPU of this cluster has; use fp16 or fp32")
    for key in ("stages", "generator_pools"):
        for name in getattr(job.placement, key) or ():
            if name not in pools:
                raise InputError(
                    f"placement.{key}: no pool '{name}' that computes in {precision}; "
                    + suggestion(name, pools)
                )
    return Workload(job, cluster, shape, precision, pools, lengths_of(job, shape))

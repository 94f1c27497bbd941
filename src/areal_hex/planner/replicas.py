"""The kinds of generator replica that can run, and the bytes on each of their GPUs."""

from typing import NamedTuple

from areal_hex.costs.generation import generation_precision, held_bytes
from areal_hex.costs.hardware import GB
from areal_hex.planner.workload import SIZES, Workload
from areal_hex.spec.plan import generator_reserve_gb

CPU_RESERVE_GB = 1


class Kind(NamedTuple):
    pool: str
    tp: int


def allowed_kinds(work: Workload) -> list[Kind]:
    pins = work.job.placement
    return [
        Kind(name, tp)
        for name, pool in work.pools.items()
        if name in (pins.generator_pools or work.pools) and work.generates_on(pool)
        for tp in (SIZES if work.engine(pool) == "sglang" else (1,))
        if tp <= pool.gpus_per_node
        and work.shape.generates_with(tp, pool.device)
        and pins.generator_tp in (None, tp)
    ]


class ReplicaMemory(NamedTuple):
    weights: float
    reserve: float
    per_token: float

    def total(self, kv_tokens: float) -> float:
        return self.weights + self.reserve + kv_tokens * self.per_token


def replica_memory(work: Workload, kind: Kind) -> ReplicaMemory:
    shape, pool = work.shape, work.pools[kind.pool]
    weights = held_bytes(shape, generation_precision(work.job, work.precision)) / kind.tp
    heads = max(shape.num_key_value_heads // kind.tp, 1)
    per_token = 2 * shape.num_hidden_layers * heads * shape.head_dim * work.value_bytes
    if pool.device == "cpu":  # the staged copy of the weights is in the same memory
        return ReplicaMemory(2 * weights, CPU_RESERVE_GB * GB, per_token)
    reserve = generator_reserve_gb(pool.gpu.memory_gb, shape, work.precision, kind.tp)
    return ReplicaMemory(weights, reserve * GB, per_token)


def cache_tokens(work: Workload, kind: Kind, taken_bytes: float = 0) -> int:
    memory, room = replica_memory(work, kind), work.pools[kind.pool].gpu.memory_gb * GB
    return int((room - taken_bytes - memory.total(0)) / memory.per_token)

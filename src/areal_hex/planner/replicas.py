"""The kinds of generator replica that can run, and the bytes on each of their GPUs."""

from typing import NamedTuple

from areal_hex.costs.generation import generation_precision, held_bytes
from areal_hex.costs.hardware import GB
from areal_hex.planner.workload import SIZES, Workload
from areal_hex.spec.errors import InputError
from areal_hex.spec.fp8 import fp8_problem
from areal_hex.spec.plan import generator_reserve_gb

CPU_RESERVE_GB = 1


class Kind(NamedTuple):
    pool: str
    tp: int


def _kinds(work: Workload) -> list[Kind]:
    pins = work.job.placement
    return [
        Kind(name, tp)
        for name, pool in work.pools.items()
        if name in (pins.generator_pools or work.pools)
        for tp in (SIZES if work.engine(pool) == "sglang" else (1,))
        if tp <= pool.gpus_per_node
        and work.shape.generates_with(tp, pool.device)
        and pins.generator_tp in (None, tp)
    ]


def _fp8_problem(work: Workload, kind: Kind) -> str | None:
    pool = work.pools[kind.pool]
    return fp8_problem(work.shape, work.precision, pool, work.engine(pool), kind.tp)


def allowed_kinds(work: Workload) -> list[Kind]:
    return [k for k in _kinds(work) if not (work.job.generation.fp8 and _fp8_problem(work, k))]


def check_fp8(work: Workload) -> None:
    if (kinds := _kinds(work)) and not allowed_kinds(work):
        problems = {kind.pool: _fp8_problem(work, kind) for kind in reversed(kinds)}
        causes = "; ".join(f"on '{name}', {problems[name]}" for name in sorted(problems))
        raise InputError(f"generation.fp8 runs on no generator here: {causes}. Set it to false")


class ReplicaMemory(NamedTuple):
    weights: float
    reserve: float
    per_token: float

    def total(self, kv_tokens: float) -> float:
        return self.weights + self.reserve + kv_tokens * self.per_token


def replica_memory(work: Workload, kind: Kind) -> ReplicaMemory:
    shape, pool = work.shape, work.pools[kind.pool]
    engine, size = work.engine(pool), work.value_bytes
    precision = generation_precision(work.job, work.precision, engine)
    weights = held_bytes(shape, precision) / kind.tp
    heads, key_size = max(shape.num_key_value_heads // kind.tp, 1), size
    if engine == "embedded":
        key_size = 4
    per_token = shape.num_hidden_layers * heads * shape.head_dim * (key_size + size)
    if pool.device == "cuda":
        memory, fp8 = pool.gpu.memory_gb, precision == "fp8"
        reserve = generator_reserve_gb(memory, shape, work.precision, kind.tp, fp8)
        return ReplicaMemory(weights, reserve * GB, per_token)
    # On a CPU the staged copy is in the same memory, and the embedded engine packs the next one.
    live = weights
    if engine == "embedded":
        live = 2 * (weights + shape.tie_word_embeddings * shape.table_parameters * size)
    return ReplicaMemory(weights + live, CPU_RESERVE_GB * GB, per_token)


def cache_tokens(work: Workload, kind: Kind, taken_bytes: float = 0) -> int:
    memory, room = replica_memory(work, kind), work.pools[kind.pool].gpu.memory_gb * GB
    return int((room - taken_bytes - memory.total(0)) / memory.per_token)

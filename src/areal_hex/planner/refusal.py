"""Why no plan exists, with the arithmetic."""

import itertools

import numpy as np

from areal_hex.costs.hardware import GB
from areal_hex.costs.passes import other_models
from areal_hex.planner.layouts import Layouts
from areal_hex.planner.memory import Frame, stage_memory
from areal_hex.planner.replicas import Kind, allowed_kinds, cache_tokens, replica_memory
from areal_hex.planner.training import tables_at
from areal_hex.planner.workload import Workload
from areal_hex.spec.errors import InputError
from areal_hex.spec.job import Placement

TRIED = 200


def _roomiest(layouts: Layouts, frame: int, count: int, free: np.ndarray) -> list[Kind]:
    """Stage by stage, the kind with the most memory that the `free` GPUs still allow."""
    pools, gpus, free, kinds = layouts.work.pools, layouts.gpus[frame], free.copy(), []
    memory = np.array([pools[kind.pool].gpu.memory_gb * kind.tp for kind in layouts.kinds])
    for following in range(count):
        fits = layouts.allowed(following) & (gpus > 0) & (gpus <= free[layouts.pool])
        if not fits.any():
            return []
        ample = gpus * (count - following) <= free.sum()
        kind = (fits * (1 + memory * ample)).argmax()
        free[layouts.pool[kind]] -= gpus[kind]
        kinds.append(layouts.kinds[kind])
    return kinds


def _fullest_stage(work: Workload, frame: Frame, kinds: list[Kind]) -> tuple[float, str]:
    """Its share of memory and its arithmetic, with layers dealt out as memory allows."""
    pools = [work.pools[kind.pool] for kind in kinds]  # from the last stage
    memories = [stage_memory(work, p, k.tp, frame) for p, k in zip(pools, kinds, strict=True)]
    counts, stages = np.arange(1, work.shape.num_hidden_layers + 1), range(len(kinds))
    tables = [tables_at(work, len(kinds), stage) for stage in stages]
    loads = np.array([memories[s].total(counts, tables[s], s) for s in stages])
    loads /= [[pool.gpu.memory_gb * GB] for pool in pools]
    loads_dealt = np.argsort(loads[:, 1:], axis=None)[: len(counts) - len(kinds)]
    layers = 1 + np.bincount(loads_dealt // max(len(counts) - 1, 1), minlength=len(kinds))
    stage = int(loads[stages, layers - 1].argmax())
    memory, held = memories[stage], (layers[stage], tables[stage])
    beside = other_models(work.job.algorithm)
    return loads[stage, held[0] - 1], (
        f"The leanest trainer found ({len(kinds)} stages, tp {kinds[stage].tp}, cp {frame.cp}, "
        f"dp {frame.dp}) needs, on a GPU of '{kinds[stage].pool}' with {held[0]} layers: "
        f"{memory.state(*held) / GB:.1f} GB of weights, gradients and optimiser state "
        f"{f'(with {beside}) ' if beside else ''}"
        f"+ {memory.activations(*held, stage) / GB:.1f} GB of activations "
        f"+ {memory.reserve / GB:.1f} GB reserved "
        f"= {memory.total(*held, stage) / GB:.1f} GB of {pools[stage].gpu.memory_gb:g} GB."
    )


def _trainer(work: Workload, generator: Kind | None) -> str:
    layouts, every = Layouts(work), np.array([pool.gpus for pool in work.pools.values()])
    taken = [generator.tp * (name == generator.pool) if generator else 0 for name in work.pools]
    outlines = sorted(layouts.outlines.tolist(), key=lambda found: layouts.frame(found[0]).dp)
    for free in (every - taken, every):
        options = (
            _fullest_stage(work, layouts.frame(frame), kinds)
            for frame, count in outlines
            if layouts.frame(frame).recompute and (kinds := _roomiest(layouts, frame, count, free))
        )
        if found := min(itertools.islice(options, TRIED), default=None):
            return found[1]
    return (
        "No trainer layout agrees with `placement`: a stage needs a layer and tp × cp × dp GPUs "
        "of one pool. tp must divide the key-value heads, the MLP and the vocabulary; tp × cp must "
        "divide the attention heads and fit on a node; ep must divide the experts and a stage."
    )


def _leanest_generator(work: Workload) -> Kind | None:
    def rank(kind: Kind) -> tuple[int, int]:
        return max(work.context - cache_tokens(work, kind), 0), kind.tp

    return min(allowed_kinds(work), key=rank, default=None)


def _generator(work: Workload, kind: Kind | None) -> str:
    if not kind:
        return (
            "No generator agrees with `placement`: generator_tp above 1 needs SGLang and that many "
            "GPUs on a node, and must divide the attention heads and the MLP."
        )
    pool = work.pools[kind.pool]
    memory = replica_memory(work, kind)
    return (
        f"A generator (tp {kind.tp}) needs, on a GPU of '{kind.pool}': "
        f"{memory.weights / GB:.1f} GB of weights "
        f"+ {work.context * memory.per_token / GB:.1f} GB of cache for one sequence of "
        f"{work.context} tokens + {memory.reserve / GB:.1f} GB reserved "
        f"= {memory.total(work.context) / GB:.1f} GB of {pool.gpu.memory_gb:g} GB."
    )


def does_not_fit(work: Workload) -> InputError:
    kind, sharing = _leanest_generator(work), "Both share the one device."
    if work.cluster.gpus > 1:
        sharing = "Each needs GPUs of its own, and a trainer's must be of one vendor."
    pools = work.cluster.pools.values()
    if work.left_out:
        sharing += f" {', '.join(work.left_out)} cannot compute in {work.precision}."
    if work.job.precision != "fp16" and not all(p.gpu.bf16 or p.device == "cpu" for p in pools):
        sharing += " With `precision: fp16`, every GPU computes in 16 bits."
    pinned, beside = work.job.placement != Placement(), other_models(work.job.algorithm)
    return InputError(
        f"{work.job.model} does not fit this cluster{' with this `placement`' * pinned}: "
        f"{work.shape.parameters / 1e9:.2f} billion "
        f"parameters × {work.value_bytes} bytes = {work.weight_bytes / GB:.1f} GB of weights.\n"
        f"{_trainer(work, kind)}\n{_generator(work, kind)}\n{sharing} "
        f"Use {'other pins, ' * pinned}{f'an algorithm without {beside}, ' if beside else ''}"
        "more GPU memory, a smaller model, "
        "or a lower generation.max_new_tokens."
    )

"""A plan as other systems see one: a role has one kind of GPU and one layout."""

import json
import math
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

from areal_hex.spec.plan import Generator, Plan, Stage, generator_reserve_gb, node_of


@dataclass
class Export:
    system: str
    settings: dict[str, Any] | None = None
    """None if an obstacle leaves no faithful ones."""
    files: dict[str, Any] = field(default_factory=dict)
    cannot_express: list[str] = field(default_factory=list)
    not_carried: list[str] = field(default_factory=list)
    """What the plan counts on, and the user must set there."""
    pins: list[str] = field(default_factory=list)
    """`--set` values that lead to a plan without the obstacles."""


def listed(values: Iterable[object]) -> str:
    *others, last = map(str, values)
    return f"{', '.join(others)} and {last}" if others else last


def per_node(parts: Sequence[Stage | Generator]) -> list[int]:
    """How many GPUs a role has on each of its nodes, most first."""
    counts = Counter(node_of(device) for part in parts for device in part.devices)
    return sorted(counts.values(), reverse=True)


def gpu_types(plan: Plan, parts: Sequence[Stage | Generator]) -> list[str]:
    """Pools of equal cards count as one."""
    gpus = (plan.cluster.pools[pool].gpu for pool in dict.fromkeys(part.pool for part in parts))
    return [gpu.name for gpu in dict.fromkeys(gpus)]


def node_size(plan: Plan, parts: Sequence[Stage | Generator]) -> int:
    return min(plan.cluster.pools[part.pool].gpus_per_node for part in parts)


def memory_fraction(plan: Plan) -> float:
    memory = plan.cluster.pools[plan.generators[0].pool].gpu.memory_gb
    tp = min(generator.tp for generator in plan.generators)
    return round(1 - generator_reserve_gb(memory, plan.shape, plan.precision, tp) / memory, 3)


def tokens_per_gpu(plan: Plan) -> int:
    return math.ceil(plan.trainer.pack_tokens / plan.trainer.cp)


def obstacles(plan: Plan, generator_tps: bool, middle_layers: bool, ragged: bool) -> list[str]:
    """The arguments say what the system copes with: generators of several tp, middle stages of
    uneven layers, and a trainer with more GPUs on some nodes than on others."""
    stages, generators = plan.trainer.stages, plan.generators
    found = ["a trainer and a generator that share one device"] * plan.shares_device
    for what, values, fine in (
        ("a trainer on several GPU types", gpu_types(plan, stages), False),
        ("generators on several GPU types", gpu_types(plan, generators), False),
        ("stages of different tp", sorted({stage.tp for stage in stages}), False),
        ("generators of different tp", sorted({g.tp for g in generators}), generator_tps),
        ("middle stages of uneven layers", sorted({s.layers for s in stages[1:-1]}), middle_layers),
        ("a trainer with uneven GPUs a node", sorted(set(per_node(stages))), ragged),
    ):
        if len(values) > 1 and not fine:
            found.append(f"{what} ({listed(values)})")
    return found


def pins(plan: Plan, ragged: bool) -> list[str]:
    """Each role keeps the pool and tp that do most of its work."""
    layers: Counter[tuple[str, int]] = Counter()
    rates: Counter[tuple[str, int]] = Counter()
    for stage in plan.trainer.stages:
        layers[stage.pool, stage.tp] += stage.layers
    for generator in plan.generators:
        rates[generator.pool, generator.tp] += math.ceil(generator.tokens_per_s)
    (pool, tp), (generator_pool, generator_tp) = (c.most_common(1)[0][0] for c in (layers, rates))
    # Three stages have only one in the middle.
    depth = min(sum(stage.pool == pool for stage in plan.trainer.stages), 3)
    chosen = {
        "stages": [pool] * depth,
        "tp": tp,
        "cp": plan.trainer.cp,
        "generator_pools": [generator_pool],
        "generator_tp": generator_tp,
    }
    if not ragged:
        size, replica = plan.cluster.pools[pool].gpus_per_node, depth * tp * plan.trainer.cp
        fewer = range(plan.trainer.stages[0].dp, 0, -1)
        even = (dp for dp in fewer if dp * replica < size or dp * replica % size == 0)
        chosen["dp"] = next(even, size // math.gcd(size, replica))
    return [f"placement.{key}={json.dumps(value)}" for key, value in chosen.items()]

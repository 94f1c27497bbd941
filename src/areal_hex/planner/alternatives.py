"""What else could be done, so that a plan explains itself."""

import math
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from areal_hex.planner.layouts import Layouts
from areal_hex.planner.making import fastest_plan
from areal_hex.planner.prediction import write_up
from areal_hex.planner.reach import evened
from areal_hex.planner.search import Search
from areal_hex.planner.workload import Workload, describe
from areal_hex.spec.cluster import MAX_GPUS
from areal_hex.spec.job import Placement
from areal_hex.spec.plan import Alternative, Plan, node_of

MOST_POOLS = 8
LEAST_GROWTH = 1.005  # what a smaller node adds is lost in a quick search's noise
WORTH_FP8 = 1.02  # it widens the log-probability gap, so a quick search's noise is no reason


def _unpinned_on(work: Workload, nodes: dict[str, int]) -> Workload:
    job = work.job.model_copy(update={"placement": Placement()})
    return replace(work, job=job).on(evened(work.cluster)[0].with_nodes(nodes))


def _only(work: Workload, name: str, usd: float, plan: Plan) -> Plan | None:
    """On as many GPUs of one pool as the price buys, even if the pool has fewer."""
    pool = work.pools[name]
    nodes = pool.nodes
    if pool.usd_per_gpu_hour:
        if (gpus := usd / pool.usd_per_gpu_hour) < 2:
            return None
        nodes = min(math.ceil(gpus / pool.gpus_per_node), MAX_GPUS // pool.gpus_per_node)
    return fastest_plan(_unpinned_on(work, {name: nodes}), usd, near=plan)


def _by_hand(work: Workload, used: dict[str, int]) -> Plan | None:
    """Of the nodes that the plan uses, the quarter of the GPUs with the most FLOPS trains."""
    work = _unpinned_on(work, used)
    pools = work.pools
    gpus = np.array([pool.gpus for pool in pools.values()])
    order = np.argsort([-pool.gpu.tflops for pool in pools.values()], kind="stable")
    training = np.zeros_like(gpus)
    quarter = max(int(gpus.sum()) // 4, 1)
    training[order] = np.diff(gpus[order].cumsum().clip(0, quarter), prepend=0)
    found = Search(work, quick=True).split_at(training) if gpus.sum() > 1 else None
    return found and write_up(work, found.pipeline, found.replicas, math.inf)


def _plans(plan: Plan) -> Iterator[tuple[str, Plan | None]]:
    job, cluster = plan.job, plan.cluster
    work = describe(job, cluster, plan.shape, plan.precision)
    usd = plan.predicted.usd_per_hour * (1 + 1e-6) - cluster.services.usd_per_hour
    budget = usd if plan.goal.budget or plan.goal.target else math.inf
    nodes = {node_of(device) for part in plan.parts for device in part.devices}
    used = {name: count for name in work.pools if (count := sum(n.pool == name for n in nodes))}
    names = sorted(work.pools, key=lambda name: -used.get(name, 0))[:MOST_POOLS]
    if cluster.gpus > 1:
        for name in names if len(work.pools) > 1 else ():
            priced = work.pools[name].usd_per_gpu_hour
            yield (
                f"only {name}" + (", at the same price" if priced else ""),
                _only(work, name, usd, plan),
            )
        yield "three quarters generate", _by_hand(work, used)

    def at_least_as_fast(other: Plan | None) -> Plan:
        """The plan itself is still possible, whatever a quick search finds."""
        return max(plan, other or plan, key=lambda found: found.predicted.tokens_per_s)

    every = {name: pool.nodes for name, pool in cluster.pools.items()}
    layouts = Layouts(work.on(cluster.with_nodes({name: n + 1 for name, n in every.items()})))
    for name in names if cluster.launcher == "slurm" else ():
        pool, larger = work.pools[name], cluster.with_nodes(every | {name: every[name] + 1})
        more = budget + pool.gpus_per_node * pool.usd_per_gpu_hour
        if LEAST_GROWTH * cluster.gpus <= larger.gpus <= MAX_GPUS:
            other = fastest_plan(work.on(larger), more, near=plan, layouts=layouts)
            yield f"one more {name} node", at_least_as_fast(other)

    def with_job(**changes: object) -> Plan | None:
        changed = replace(work, job=job.model_copy(update=changes))
        return fastest_plan(changed, budget, near=plan, layouts=layouts)

    looser = max(2 * job.max_staleness, 1)
    yield f"max_staleness {looser}", at_least_as_fast(with_job(max_staleness=looser))
    has_fp8 = any(pool.gpu.runs("sglang", "fp8") for pool in work.pools.values())
    if has_fp8 and not job.generation.fp8:
        other = with_job(generation=job.generation.model_copy(update={"fp8": True}))
        if other and other.predicted.tokens_per_s > WORTH_FP8 * plan.predicted.tokens_per_s:
            yield "generation.fp8", other


def alternatives(plan: Plan) -> list[Alternative]:
    return [
        Alternative(name, *(getattr(other.predicted, key) for key in Alternative._fields[1:]))
        if other
        else Alternative(name)
        for name, other in _plans(plan)
    ]

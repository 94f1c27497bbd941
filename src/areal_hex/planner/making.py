"""From a job, a cluster and a goal to the plan."""

import math
from collections.abc import Callable

from areal_hex.costs.links import IN_NODE
from areal_hex.costs.preemption import mean_step, step_for_mean
from areal_hex.costs.steps import Links
from areal_hex.planner.layouts import Layouts
from areal_hex.planner.paper import as_published
from areal_hex.planner.pipelines import Pipeline
from areal_hex.planner.prediction import time_step, write_up
from areal_hex.planner.reach import evened
from areal_hex.planner.refusal import does_not_fit
from areal_hex.planner.replicas import allowed_kinds, check_fp8
from areal_hex.planner.search import FOREVER, THOROUGH, Search
from areal_hex.planner.workload import Workload, describe
from areal_hex.spec.cluster import Cluster
from areal_hex.spec.errors import InputError
from areal_hex.spec.job import Job
from areal_hex.spec.model import ModelShape
from areal_hex.spec.plan import Goal, Method, Plan

EQUAL = 1 + THOROUGH.tolerance


def _on_one_device(work: Workload) -> Plan | None:
    layouts, replicas, timings = Layouts(work), allowed_kinds(work), {}
    for number in layouts.outlines[:, 0] if replicas else ():
        pipeline = Pipeline(layouts.frame(number), (layouts.kinds[0],), (False,))
        timing = time_step(work, pipeline, replicas, Links([IN_NODE], [], IN_NODE))
        if timing and layouts.allowed(0)[0]:
            timings[pipeline] = timing
    if not timings:
        return None
    best = min(timings, key=lambda found: timings[found].step)
    return write_up(work, best, replicas, timings[best].step)  # every layout has been tried


def _fastest(
    work: Workload, budget: float, target: float, near: Plan | None, layouts: Layouts | None
) -> Plan | None:
    if work.cluster.gpus == 1:
        return _on_one_device(work)
    parts, found = [work.on(cluster) for cluster in evened(work.cluster)], []
    layouts = layouts if len(parts) == 1 else None  # the parts differ in their links
    searches = [Search(part, bool(near), layouts) for part in parts if part.pools]
    longest_step = target and step_for_mean(work.job, work.risk, work.step_tokens / target)
    for search in searches:
        cap = budget
        if target and (enough := search.cheapest(longest_step, budget)):
            cap = enough.gpus @ search.prices
        best, bound = search.fastest(cap, near.predicted.step_seconds * EQUAL if near else 0)
        if design := best.design:
            design = search.cheapest(design.step * EQUAL, cap, best) or design
            found.append((write_up(work, design.pipeline, design.replicas, bound), search, cap))
    if not found:
        return None
    plan = _best_of([plan for plan, *_ in found], target)
    if plan.predicted.tokens_per_s * EQUAL < target and len(searches) > 1:
        return _fastest(work, budget, 0, None, None)  # the price was set by links that flatter
    search, cap = next((search, cap) for other, search, cap in found if other is plan)
    if search is searches[0] or near:
        return plan
    step = mean_step(work.job, work.risk, searches[0].fastest(cap)[1])
    return _with_bound(plan, round(work.step_tokens / step, 2))


def _best_of(plans: list[Plan], target: float) -> Plan:
    wanted = min(max(plan.predicted.tokens_per_s for plan in plans), target or math.inf)
    enough = (plan for plan in plans if plan.predicted.tokens_per_s * EQUAL >= wanted)
    return min(enough, key=lambda plan: plan.predicted.usd_per_hour)


def _with_bound(plan: Plan, tokens_per_s: float) -> Plan:
    predicted = plan.predicted.model_copy(update={"upper_bound_tokens_per_s": tokens_per_s})
    return plan.model_copy(update={"predicted": predicted})


def _safest(work: Workload, find: Callable[[Workload], Plan | None], target: float) -> Plan | None:
    for tier in work.by_risk():
        if plans := [plan for plan in map(find, tier) if plan]:
            plans.sort(key=lambda plan: -plan.predicted.tokens_per_s)
            bound = max(plan.predicted.upper_bound_tokens_per_s for plan in plans)
            return _with_bound(_best_of(plans, target), bound)
    return None


def fastest_plan(
    work: Workload,
    budget: float = math.inf,
    target: float = 0,
    near: Plan | None = None,
    layouts: Layouts | None = None,
) -> Plan | None:
    """`budget` is for the GPUs. With a `target`, it shrinks to the least that reaches it.

    A quick search starts `near` another plan, and its bound says little.
    """
    return _safest(work, lambda part: _fastest(part, budget, target, near, layouts), target)


def _published_plan(work: Workload) -> Plan | None:
    searches = [Search(work.on(cluster)) for cluster in evened(work.cluster)[:2]]
    best, bound = searches[0].fastest(math.inf)
    if not best.design:
        return None
    designs = [as_published(search) for search in searches]
    plans = [write_up(work, d.pipeline, d.replicas, bound) for d in designs if d]
    if not plans:
        raise InputError("--method paper finds no split that fits; the default method does")
    return max(plans, key=lambda plan: plan.predicted.tokens_per_s)


def make_plan(
    job: Job,
    cluster: Cluster,
    shape: ModelShape,
    budget: float | None = None,
    target: float | None = None,
    method: Method = "best",
) -> Plan:
    """`budget` caps dollars an hour. With `target` tokens a second, find the cheapest plan."""
    work, services = describe(job, cluster, shape), cluster.services.usd_per_hour
    check_fp8(work)
    if method == "paper" and (budget or target):
        raise InputError("--method paper uses every GPU, so it takes no --budget or --target")
    if (budget or target) and (unpriced := cluster.unpriced):
        raise InputError(
            f"--budget and --target need prices: set usd_per_gpu_hour for {', '.join(unpriced)}, "
            "to 0 if they are free"
        )

    def best_for(work: Workload) -> Plan | None:
        if method == "paper" and cluster.gpus > 1:
            return _safest(work, _published_plan, 0)
        return fastest_plan(work, (budget or math.inf) - services, target or 0)

    plan, engines = best_for(work), {pool.engine for pool in cluster.pools.values()}
    needs_bf16 = "sglang" in engines or job.generation.fp8
    if not plan and job.precision == "auto" and work.left_out and not needs_bf16:
        plan = best_for(describe(job, cluster, shape, "fp32"))
    least = plan.predicted.usd_per_hour if plan else 0
    if not plan:
        search = Search(work.on(evened(cluster)[0]))
        if not budget or cluster.gpus == 1 or not (design := search.cheapest(FOREVER, math.inf)):
            raise does_not_fit(work)
        least = design.gpus @ search.prices + services
    if not plan or least > (budget or math.inf) * (1 + 1e-6):
        raise InputError(
            f"--budget {budget:g} is too low: the cheapest plan that fits costs "
            f"${least:.2f} an hour"
        )
    if target and plan.predicted.tokens_per_s * EQUAL < target:
        raise InputError(
            f"--target {target:g} is out of reach: the fastest plan"
            f"{' within the budget' if budget else ''} predicts "
            f"{plan.predicted.tokens_per_s:,.0f} tokens/s"
        )
    return plan.model_copy(update={"goal": Goal(budget=budget, target=target, method=method)})

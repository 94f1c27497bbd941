"""From what a run has measured to the work that it should expect next."""

from collections.abc import Sequence
from dataclasses import replace
from statistics import geometric_mean, median
from typing import Any

from areal_hex.calibration.correcting import (
    TERMS,
    corrected_cluster,
    measured_lengths,
    median_speeds,
    with_grading,
)
from areal_hex.calibration.evidence import Evidence
from areal_hex.costs.basis import SIDES
from areal_hex.planner.workload import Workload, describe
from areal_hex.spec.cluster import Cluster, Correction
from areal_hex.spec.job import Job, Lengths
from areal_hex.spec.plan import Plan
from areal_hex.spec.records import StepRecord

RECENT_STEPS, LONGER_STEPS = 30, 100
MOST_DRIFT = 1.5


def _trend(job: Job, steps: Sequence[StepRecord]) -> tuple[float, float, Lengths]:
    """The mean length at the last step, and its growth in a step."""
    found = measured_lengths(job, [(job, steps)])
    assert found.response_mean
    last = found.final_response_mean or found.response_mean
    return last, (last - found.response_mean) / (len(steps) - 1), found


def coming_lengths(job: Job, steps: Sequence[StepRecord]) -> Lengths:
    """The gentler of two trends, carried on for half as long as it was seen."""
    seen = steps[job.max_staleness + 1 :][-LONGER_STEPS:]  # short responses fill the first batches
    last, lately, found = _trend(job, seen[-RECENT_STEPS:])
    growth = median([0, lately, _trend(job, seen)[1]])
    mean = last + growth * min(job.steps - seen[-1].step, len(seen)) / 2
    mean = min(max(mean, last / MOST_DRIFT, 1), last * MOST_DRIFT, job.generation.max_new_tokens)
    first, spread = found.response_mean or 1, found.response_std or 0
    return Lengths(
        prompt_mean=found.prompt_mean,
        response_mean=round(mean, 1),
        response_std=round(spread / first * mean, 1),
        filtered_share=found.filtered_share,
    )


def measured_cluster(plan: Plan, evidence: Evidence) -> Cluster:
    cluster = corrected_cluster(plan.cluster, evidence.times(), median_speeds(evidence.speeds()))
    return with_grading(cluster, evidence.steps)


def _by_analogy(cluster: Cluster) -> Cluster:
    """What has not been timed is taken to be as far off as the rest, or it would lure the plan."""
    timed = [pool.calibration for pool in cluster.pools.values()]
    usual: dict[str, Any] = {}
    for side in SIDES:
        if known := [found for own in timed if (found := getattr(own, side))]:
            factors = {t: geometric_mean(getattr(one, t) for one in known) for t in TERMS}
            usual[side] = Correction(**factors)
    for key in ("send_gb_per_s", "swap_gb_per_s"):
        usual[key] = min(filter(None, (getattr(own, key) for own in timed)), default=None)
    pools = {}
    for name, pool in cluster.pools.items():
        missing = {key: v for key, v in usual.items() if not getattr(pool.calibration, key)}
        calibration = pool.calibration.model_copy(update=missing)
        pools[name] = pool.model_copy(update={"calibration": calibration})
    return cluster.changed(pools=pools)


def coming_work(
    plan: Plan, cluster: Cluster, steps: Sequence[StepRecord], evidence: Evidence
) -> Workload:
    job = plan.job.model_copy(update={"lengths": coming_lengths(plan.job, steps)})
    work = describe(job, _by_analogy(cluster), plan.shape, plan.precision)
    # A pool that has given the run nothing lately may never start a trainer.
    present = {pool for times in evidence.times() for pool in times.pools}
    present |= {stage.pool for stage in plan.trainer.stages}
    return replace(work, not_training=frozenset(g.pool for g in plan.generators) - present)

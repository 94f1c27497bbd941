"""From the evidence of some runs to a corrected cluster, and to the lengths to expect."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from statistics import fmean, median
from typing import Any

import numpy as np

from areal_hex.calibration.evidence import Speed, Times
from areal_hex.costs.basis import Side
from areal_hex.costs.fitting import fit_logarithms
from areal_hex.costs.rounding import rounded
from areal_hex.spec.cluster import Cluster, Correction, Link
from areal_hex.spec.job import MOST_FILTERED, Job, Lengths
from areal_hex.spec.records import StepRecord, TrainerTiming

History = tuple[Job, Sequence[StepRecord]]

TERMS = [name for name in Correction.model_fields if name != "likely_error"]
PULL = 0.03  # of each factor towards the others, which decides what the runs leave open
SCALINGS = 4  # more than one, since links do not scale with the factors
DIGITS = 3
LEAST_ERROR = 0.05
FEW_TRUNCATED = 0.05
FEWEST_STEPS_FOR_A_TREND = 10


def _with(cluster: Cluster, names: Iterable[str], **values: Any) -> Cluster:
    pools = dict(cluster.pools)
    for name in names:
        calibration = pools[name].calibration.model_copy(update=values)
        pools[name] = pools[name].model_copy(update={"calibration": calibration})
    return cluster.model_copy(update={"pools": pools})


def _with_speed(cluster: Cluster, what: str, names: tuple[str, ...], gb_per_s: float) -> Cluster:
    if what in ("send", "swap"):
        return _with(cluster, names, **{f"{what}_gb_per_s": gb_per_s})
    kept = tuple(link for link in cluster.links if set(link.between) != set(names))
    if len(names) == 2:
        return cluster.changed(links=(*kept, Link(between=names, gb_per_s=gb_per_s)))
    pool = cluster.pools[names[0]]
    if what == "network":
        pool, links = pool.model_copy(update={"network_gb_per_s": gb_per_s}), kept
    else:
        gpu, links = pool.gpu.model_copy(update={"link_gb_per_s": gb_per_s}), cluster.links
        pool = pool.model_copy(update={"gpu": gpu})
    return cluster.changed(pools=cluster.pools | {names[0]: pool}, links=links)


def _with_times(cluster: Cluster, side: Side, names: frozenset[str], runs: list[Times]) -> Cluster:
    def corrected(factors: np.ndarray, error: float = 0) -> Cluster:
        result = cluster
        for name in names:
            had = getattr(cluster.pools[name].calibration, side) or Correction()
            values = {t: getattr(had, t) * float(f) for t, f in zip(TERMS, factors, strict=True)}
            if error:
                values["likely_error"] = error
                values = {key: rounded(value, DIGITS) for key, value in values.items()}
            result = _with(result, [name], **{side: had.model_copy(update=values)})
        return result

    def residuals(logarithms: np.ndarray) -> np.ndarray:
        trial = corrected(np.exp(logarithms))
        off = np.log([run.predict(trial).sum() / run.seconds.sum() for run in runs])
        return np.append(off, PULL * (logarithms - logarithms.mean()))

    logarithms = np.zeros(len(TERMS))
    if len(runs) > 1:
        logarithms = fit_logarithms(residuals, len(TERMS))
    for _ in range(SCALINGS if len(runs) == 1 else 0):  # one figure cannot tell the terms apart
        logarithms -= (off_by := residuals(logarithms)[0])
        if abs(off_by) < LEAST_ERROR:
            break
    factors = np.exp(logarithms)
    off = np.concatenate([run.predict(corrected(factors)) / run.seconds - 1 for run in runs])
    return corrected(factors, max(float(np.median(abs(off))), LEAST_ERROR))


def median_speeds(speeds: Iterable[Speed]) -> list[Speed]:
    found = defaultdict(list)
    for speed in speeds:
        found[speed.what, speed.pools].append(speed.gb_per_s)
    return [Speed(*key, rounded(median(values), DIGITS)) for key, values in sorted(found.items())]


def corrected_cluster(cluster: Cluster, times: Iterable[Times], speeds: Iterable[Speed]) -> Cluster:
    """Links come first, since training is predicted over them."""
    for speed in speeds:
        cluster = _with_speed(cluster, speed.what, speed.pools, speed.gb_per_s)
    groups = defaultdict(list)
    for run in times:
        groups[run.side, run.pools].append(run)
    for (side, pools), runs in groups.items():
        cluster = _with_times(cluster, side, pools, runs)
    return cluster


def with_grading(cluster: Cluster, steps: Sequence[TrainerTiming]) -> Cluster:
    if not (graded := sum(step.graded for step in steps)):
        return cluster
    seconds = rounded(sum(step.grading_seconds for step in steps) / graded, DIGITS)
    services = cluster.services.model_copy(update={"grading_seconds": seconds})
    return cluster.model_copy(update={"services": services})


def _filtered_share(runs: Sequence[History]) -> float | None:
    runs = [(job, steps) for job, steps in runs if job.algorithm.dynamic_sampling]
    filtered = sum(step.filtered_groups for _, steps in runs for step in steps)
    trained = sum(job.batch.prompts * len(steps) for job, steps in runs)
    return min(round(filtered / (filtered + trained), DIGITS), MOST_FILTERED) if trained else None


def measured_lengths(job: Job, runs: Sequence[History]) -> Lengths:
    """Only the keys that the runs show. Responses cut off early do not show their length."""
    longest = job.generation.max_new_tokens
    shown: list[StepRecord] = []
    for own, steps in runs:
        cut = own.generation.max_new_tokens
        truncated = fmean(step.truncated / step.responses for step in steps)
        if cut == longest or (cut < longest and truncated <= FEW_TRUNCATED):
            shown += steps
    values = {"prompt_mean": fmean(step.prompt_mean for _, steps in runs for step in steps)}
    if shown:
        counts = np.array([step.responses for step in shown])
        means = np.array([step.response_tokens + step.observed_tokens for step in shown]) / counts
        trend = np.full(len(shown), np.average(means, weights=counts))
        if len(runs) == 1 and len(shown) >= FEWEST_STEPS_FOR_A_TREND:
            order = np.arange(len(shown))
            trend = np.polyval(np.polyfit(order, means, 1), order).clip(1, longest)
            values["final_response_mean"] = trend[-1]
        variances = np.array([step.response_std for step in shown]) ** 2 + (means - trend) ** 2
        spread = np.sqrt(np.average(variances / trend**2, weights=counts))
        values |= {"response_mean": trend[0], "response_std": spread * trend[0]}
    values = {key: round(float(value), 1) for key, value in values.items()}
    return Lengths(**values, filtered_share=_filtered_share(runs))

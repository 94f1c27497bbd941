"""What preemptions cost, on average."""

from collections.abc import Iterable

from areal_hex.spec.cluster import Pool, Preemption
from areal_hex.spec.job import Job


def working_share(pool: Pool, prefill_seconds: float = 0) -> float:
    """Of a job's time. A generator's responses are prefilled again wherever they carry on."""
    if not pool.preemptible:
        return 1
    every, back = 3600 * pool.preemption.every_hours, 60 * pool.preemption.back_minutes
    return every / (every + back + prefill_seconds)


def trainer_risk(pools: Iterable[Pool]) -> Preemption | None:
    """A trainer fails as a whole, so it has the worst figures of its pools."""
    if not (risks := [pool.preemption for pool in pools if pool.preemptible]):
        return None
    return Preemption(
        every_hours=min(risk.every_hours for risk in risks),
        back_minutes=max(risk.back_minutes for risk in risks),
    )


def mean_step(job: Job, risk: Preemption | None, step: float) -> float:
    """With the steps since a checkpoint done again, the wait, and a step to refill the pipeline."""
    if not risk:
        return step
    saving = job.checkpoint
    between = min(saving.every_steps * step, max(60 * saving.every_minutes, step))
    return step * (1 + (between / 2 + 60 * risk.back_minutes + step) / (3600 * risk.every_hours))


def step_for_mean(job: Job, risk: Preemption | None, mean: float) -> float:
    if not risk:
        return mean
    from scipy.optimize import brentq

    return float(brentq(lambda step: mean_step(job, risk, step) - mean, 0, mean))

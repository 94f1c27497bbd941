"""What a run has cost: SLURM's accounting at the launch's prices, or our own clock without it."""

from msgspec import Struct

from areal_hex.launcher.spending import JobCost, job_costs, span
from areal_hex.report.status import read_status, steady_rate
from areal_hex.report.terminal import duration, print_table, rate, say
from areal_hex.spec.run import RunFolder


class CostReport(Struct):
    run: str
    state: str
    usd: float
    usd_per_million_tokens: float | None
    tokens_per_s: float
    steady_tokens_per_s: float | None
    response_tokens: int
    seconds: float
    gpu_hours: dict[str, float]
    predicted_tokens_per_s: float
    predicted_usd_per_million_tokens: float
    jobs: list[JobCost]


def read_cost(run: RunFolder) -> CostReport:
    state, attempts, steps = read_status(run).state, run.attempts(), run.steps()
    jobs = [job for attempt in attempts for job in job_costs(attempt)]
    seconds = sum(span(attempt.nodes()) for attempt in attempts)
    gpu_hours: dict[str, float] = {}
    for job in jobs:
        if job.pool:
            gpu_hours[job.pool] = gpu_hours.get(job.pool, 0) + job.gpu_hours
    usd, tokens = sum(job.usd for job in jobs), sum(step.response_tokens for step in steps)
    latest = attempts[-1].launch()
    return CostReport(
        run=str(run.path),
        state=state,
        usd=usd,
        usd_per_million_tokens=usd / tokens * 1e6 if tokens else None,
        tokens_per_s=tokens / seconds if seconds else 0,
        steady_tokens_per_s=steady_rate(steps, latest.time if latest else 0),
        response_tokens=tokens,
        seconds=seconds,
        gpu_hours=gpu_hours,
        predicted_tokens_per_s=run.plan.predicted.tokens_per_s,
        predicted_usd_per_million_tokens=run.plan.predicted.usd_per_million_tokens,
        jobs=jobs,
    )


def print_cost(report: CostReport) -> None:
    say(
        f"{report.run}: {report.state}, ${report.usd:,.2f} in {duration(report.seconds)}",
        style="bold",
    )
    rows = (
        (
            j.attempt,
            j.name,
            j.job_id or "",
            j.gpus,
            j.starts,
            duration(j.seconds),
            f"{j.gpu_hours:,.3f}",
            f"${j.usd:,.2f}",
            j.source,
        )
        for j in report.jobs
    )
    columns = ("attempt", "job", "id", "GPUs", "starts", "held", "GPU hours", "cost", "from")
    print_table(columns, rows)
    say()
    say(
        "GPU hours  "
        + ", ".join(f"{hours:,.3f} {pool}" for pool, hours in report.gpu_hours.items())
    )
    say(f"Trained    {report.response_tokens:,} response tokens")
    steady = (
        f", {rate(report.steady_tokens_per_s)} once under way" if report.steady_tokens_per_s else ""
    )
    say(
        f"Speed      {rate(report.tokens_per_s)} overall{steady} "
        f"(predicted: {rate(report.predicted_tokens_per_s)})"
    )
    if report.usd_per_million_tokens is not None:
        say(
            f"Price      ${report.usd_per_million_tokens:,.2f} a million tokens "
            f"(predicted: ${report.predicted_usd_per_million_tokens:,.2f})"
        )
    if free := [j.name for j in report.jobs if j.job_id and j.gpu_hours and not j.usd]:
        say(f"The cluster file gave no price above 0 for {', '.join(dict.fromkeys(free))}.")

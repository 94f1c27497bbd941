"""Follows a run until it ends: a line a step, above a live bar on a terminal."""

import time
from pathlib import Path

from rich.progress import (
    BarColumn,
    MofNCompleteColumn,
    Progress,
    SpinnerColumn,
    TextColumn,
    TimeElapsedColumn,
)

from areal_hex.launcher.liveness import LIVENESS_SECONDS, record_deaths
from areal_hex.launcher.rounds import BEGUN
from areal_hex.report.status import (
    RECENT_STEPS,
    describe_evaluation,
    describe_event,
    describe_step,
    steady_rate,
)
from areal_hex.report.terminal import duration, err, rate, say
from areal_hex.spec.records import Event, StepRecord
from areal_hex.spec.run import Attempt, read_record

POLL_SECONDS = 0.25


def _size(path: Path) -> int:
    return path.stat().st_size if path.exists() else 0


def _activity(attempt: Attempt, steps: list[StepRecord], total: int) -> str:
    if attempt.stop_request() is not None:
        return "stopping"
    if steps and steps[-1].step == total:
        return "saving the model" + " and evaluating it" * bool(attempt.run.plan.job.data.eval)
    began = (latest := attempt.latest()).round_folder / BEGUN
    if not latest.marked(BEGUN):
        return "waiting for its jobs"
    if not steps or steps[-1].time < began.stat().st_mtime:
        return "starting"
    recent = steps[-RECENT_STEPS - 1 :]
    if speed := steady_rate(recent, began.stat().st_mtime):
        left = (total - steps[-1].step) * steps[-1].response_tokens / speed
        return f"{rate(speed)}, about {duration(left)} left"
    return "training"


def follow(attempt: Attempt, quiet: bool) -> None:
    run, launch = attempt.run, attempt.launch()
    assert launch
    total, steps, size = run.plan.job.steps, run.steps(), 0
    evaluated, evaluations_size = launch.time, 0
    told = {file.name for file in run.event_files()}
    shown, checked = len(steps), time.monotonic()
    columns = (
        SpinnerColumn(),
        BarColumn(24),
        MofNCompleteColumn(),
        TimeElapsedColumn(),
        TextColumn("{task.description}"),
    )
    hidden = quiet or not err.is_terminal
    with Progress(
        *columns, console=err, transient=True, disable=hidden, refresh_per_second=4
    ) as bar:
        task, ended = bar.add_task("", total=total), False
        while not ended:
            time.sleep(POLL_SECONDS)
            ended = attempt.outcome() is not None
            if (grown := _size(run.metrics_file)) != size:
                size, steps = grown, run.steps()
            for file in () if quiet else run.event_files():
                if file.name not in told and (event := read_record(file, Event)):
                    say(describe_event(event), err)
                    told.add(file.name)
            for step in () if quiet else steps[shown:]:
                say(f"step {step.step:>{len(str(total))}}/{total}  {describe_step(step)}", err)
            shown = len(steps)
            if not quiet and (grown := _size(run.evaluations_file)) != evaluations_size:
                evaluations_size = grown
                for record in [e for e in run.evaluations() if e.time > evaluated]:
                    say(describe_evaluation(record), err)
                    evaluated = record.time
            bar.update(task, completed=shown, description=_activity(attempt, steps, total))
            if time.monotonic() - checked > LIVENESS_SECONDS[launch.launcher]:
                record_deaths(attempt)
                checked = time.monotonic()

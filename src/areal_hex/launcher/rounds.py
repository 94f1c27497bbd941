"""What follows a round: another one, or the end of the attempt if the same trouble repeats."""

import time

from msgspec.structs import replace

from areal_hex.spec.records import Outcome
from areal_hex.spec.run import Attempt

# Marks in a round's folder.
BEGUN = "begun"  # agents may start its processes
INTERRUPTED = "interrupted"  # it lost a job, so how it ended is no fault of the roles
OUT_OF_TIME = "out-of-time"
SAVED = "saved"  # the last checkpoint's step, as it ended

LONGEST_BACK_OFF_SECONDS = 60
FRUITLESS_TIME_LIMITS = 3


def back_off_seconds(faults: int) -> float:
    return float(min(2 ** (faults - 1), LONGEST_BACK_OFF_SECONDS)) if faults else 0


def gave_up(faults: list[Outcome]) -> Outcome:
    """Later faults are often consequences of the first."""
    again = f" (the first of {len(faults)} failures in a row, with no progress; see max_restarts)"
    return replace(faults[0], cause=f"{faults[0].cause}{again * (len(faults) > 1)}")


def interrupt(attempt: Attempt, cause: str) -> None:
    attempt.mark(INTERRUPTED)
    attempt.end_round("stopped", cause)


def _since_progress(attempt: Attempt) -> list[Attempt]:
    """The rounds that ended with the same checkpoint as this one, oldest first."""
    rounds, saved = [attempt], attempt.read_mark(SAVED)
    while (before := Attempt(attempt.path, rounds[0].round - 1)).read_mark(SAVED) == saved:
        rounds.insert(0, before)
    return rounds


def open_next(attempt: Attempt, ended: Outcome, max_restarts: int) -> float:
    """Returns the time before which the next round must not begin."""
    step = attempt.run.last_checkpoint().ledger.version
    attempt.mark(SAVED, str(step))
    rounds = _since_progress(attempt)
    outcomes = [one.round_outcome() for one in rounds if not one.marked(INTERRUPTED)]
    faults = [outcome for outcome in outcomes if outcome and outcome.state == "failed"]
    if len(faults) > max_restarts:
        attempt.end("failed", gave_up(faults).cause, faults[0].process)
    elif sum(one.marked(OUT_OF_TIME) for one in rounds) > FRUITLESS_TIME_LIMITS:
        cause = f"{FRUITLESS_TIME_LIMITS} time limits in a row came before any step was saved"
        attempt.end("failed", f"{cause}; raise slurm.time in the cluster file")
    else:
        text = f"{ended.cause}. Round {attempt.round + 1} starts from step {step}"
        attempt.run.add_event("round", text, ended.process)
        Attempt(attempt.path, attempt.round + 1).round_folder.mkdir(exist_ok=True)
    return time.time() + back_off_seconds(len(faults) * (ended in faults))

"""Questions to SLURM, and cancelling. We name the columns, since --json varies by version."""

import contextlib
import math
import os
import re
import subprocess
from collections.abc import Sequence
from typing import NamedTuple

from areal_hex.spec.records import Allocation

ANSWER_SECONDS = 60
FILTER_VARIABLES = ("SQUEUE_", "SACCT_", "SINFO_", "SCANCEL_")
ENDED = {
    "BOOT_FAIL", "CANCELLED", "COMPLETED", "DEADLINE", "FAILED",
    "NODE_FAIL", "OUT_OF_MEMORY", "PREEMPTED", "TIMEOUT", "GONE",
}  # fmt: skip


class SlurmError(Exception):
    pass


class JobState(NamedTuple):
    state: str
    reason: str = ""
    start: float = math.inf
    end: float = math.inf
    restarts: int = 0
    eligible: float = math.inf  # since when it has waited for nothing but its turn
    leaving: bool = False  # its processes are still being ended

    @property
    def running(self) -> bool:
        return self.state == "RUNNING"

    @property
    def stuck(self) -> bool:
        """SLURM holds it after a failed start, until somebody steps in."""
        pattern = r"failed.requeued.held|JobHoldMaxRequeue"
        return self.state == "PENDING" and bool(re.search(pattern, self.reason))

    @property
    def ended(self) -> bool:
        return self.state in ENDED

    @property
    def gone(self) -> bool:
        return self.ended and not self.leaving


class Account(NamedTuple):
    """One start of a job."""

    state: str
    seconds: int


def ask(*command: str, script: str | None = None) -> str:
    # A user's SQUEUE_PARTITION or the like would hide our jobs, and we would take them for dead.
    environment = {k: v for k, v in os.environ.items() if not k.startswith(FILTER_VARIABLES)}
    try:
        done = subprocess.run(
            command,
            input=script or "",
            capture_output=True,
            text=True,
            timeout=ANSWER_SECONDS,
            env=environment | {"SLURM_TIME_FORMAT": "%s"},
        )
    except FileNotFoundError:
        raise SlurmError(f"{command[0]} is not installed here") from None
    except subprocess.TimeoutExpired:
        raise SlurmError(f"{command[0]} did not answer within {ANSWER_SECONDS} s") from None
    if done.returncode:
        raise SlurmError(
            " ".join(done.stderr.split()) or f"{command[0]} exited with {done.returncode}"
        )
    return done.stdout


def _our_rows(jobs: Sequence[Allocation], *command: str) -> dict[str, list[list[str]]]:
    """By job id. The command's first two columns are the job's id and name."""
    names = {job.job_id: job.job_name for job in jobs if job.job_id}
    rows: dict[str, list[list[str]]] = {job_id: [] for job_id in names}
    for line in ask(*command, f"--jobs={','.join(names)}").splitlines() if names else ():
        job_id, name, *rest = line.split("|")
        if names.get(job_id) == name:
            rows[job_id].append(rest)
    return rows


def _queued(jobs: Sequence[Allocation]) -> dict[str, JobState]:
    # With a user, SLURM need not send every job of the cluster.
    owner = {f"--user={job.user}" for job in jobs if job.user is not None}
    names = "JobID Name State RestartCnt Reason StartTime EndTime EligibleTime"
    columns = "--Format=" + ",".join(f"{name}:|" for name in names.split())
    try:
        rows = _our_rows(jobs, "squeue", *owner, "--noheader", "--states=all", columns)
    except SlurmError as error:
        if "Invalid job id" not in str(error):  # its answer for a single job that it has forgotten
            raise
        rows = {job.job_id: [] for job in jobs if job.job_id}
    found = dict.fromkeys(rows, JobState("GONE"))
    for job_id, lines in rows.items():
        for state, restarts, reason, *rest in lines:
            start, end, eligible = (float(t) if t.isdigit() else math.inf for t in rest[-4:-1])
            leaving = state == "COMPLETING"
            found[job_id] = JobState(state, reason, start, end, int(restarts), eligible, leaving)
    return found


def states(jobs: Sequence[Allocation]) -> dict[str, JobState]:
    """By job id. sacct lags, so it is asked only what squeue hides or has forgotten."""
    found = _queued(jobs)
    unclear = {job_id for job_id, state in found.items() if state.leaving or state.state == "GONE"}
    with contextlib.suppress(SlurmError):  # many sites keep no accounting
        for job_id, starts in accounts([job for job in jobs if job.job_id in unclear]).items():
            requeued = len(starts) <= found[job_id].restarts
            if starts[-1].state in ENDED and not requeued:
                found[job_id] = found[job_id]._replace(state=starts[-1].state)
    return found


def accounts(jobs: Sequence[Allocation]) -> dict[str, list[Account]]:
    """By job id, oldest first. Jobs that sacct does not know yet are left out."""
    options = ("--allocations", "--duplicates", "--parsable2", "--noheader")
    rows = _our_rows(jobs, "sacct", *options, "--format=JobIDRaw,JobName,State,ElapsedRaw")
    return {
        job_id: [Account(state.partition(" ")[0], int(seconds)) for state, seconds in found]
        for job_id, found in rows.items()
        if found
    }


def cancel(jobs: Sequence[Allocation], only_pending: bool = False) -> None:
    """A job that is leaving may be on its way back into the queue."""
    if ids := [
        job_id
        for job_id, state in _queued(jobs).items()
        if not state.ended and not (only_pending and state.running)
    ]:
        ask("scancel", "--quiet", *ids)


def time_limit_seconds(text: str) -> float:
    """SLURM's forms: M, M:S, H:M:S, D-H, D-H:M and D-H:M:S."""
    if not text[:1].isdigit():
        return math.inf
    days, dash, clock = text.rpartition("-")
    parts = [int(part) for part in clock.split(":")]
    units = (3600, 60, 1) if dash or len(parts) == 3 else (60, 1)
    return int(days or 0) * 86400 + sum(
        part * unit for part, unit in zip(parts, units, strict=False)
    )


def longest_time_limit(partition: str) -> str:
    limits = ask("sinfo", "--noheader", f"--partition={partition}", "--format=%l").split()
    return max(limits, key=time_limit_seconds, default="infinite")

"""Whether an attempt's jobs and processes are still there."""

import contextlib
import socket
import time
from collections import Counter

import psutil

from areal_hex.launcher import slurm
from areal_hex.spec.records import Allocation, Launch, NodeRecord, Outcome, ProcessId
from areal_hex.spec.run import Attempt

LIVENESS_SECONDS = {"local": 1, "slurm": 30}  # how often a waiting command looks for deaths
HEARTBEAT_SECONDS = 10
MISSED_HEARTBEATS = 12
POLITE_SECONDS = 20


class Pulse:
    """An agent's own heartbeats. Once it has missed some, others' silence proves nothing for a
    while, since the file system may have stalled for all."""

    def __init__(self, silence_seconds: float) -> None:
        self.seconds = min(HEARTBEAT_SECONDS, silence_seconds / 4)
        self._longest_gap, self._last, self._doubt_until = silence_seconds / 2, time.time(), 0.0

    def beat(self) -> None:
        if time.time() - self._last > self._longest_gap:
            self._doubt_until = time.time() + 2 * self.seconds
        self._last = time.time()

    @property
    def steady(self) -> bool:
        return time.time() - self._last <= self._longest_gap and time.time() > self._doubt_until


def identify(pid: int) -> ProcessId:
    return ProcessId(socket.gethostname(), pid, psutil.Process(pid).create_time())


def is_live(node: NodeRecord, silence_seconds: float) -> bool:
    return not node.ended and time.time() - node.seen < silence_seconds


def ending_of(job: Allocation, state: slurm.JobState) -> Outcome:
    """Where SLURM no longer knows, the user may have cancelled it, so it must stay away."""
    if how := {"CANCELLED": "was cancelled", "GONE": "has left the queue"}.get(state.state):
        return Outcome("stopped", time.time(), f"{job.label} {how}")
    return Outcome("failed", time.time(), f"{job.label} ended as {state.state}", job.log_name)


def owner_lives(attempt: Attempt, launch: Launch) -> bool:
    owner = launch.owner
    if owner.host != socket.gethostname():
        seen = max((node.seen for node in attempt.nodes()), default=launch.time)
        return time.time() - seen < HEARTBEAT_SECONDS * MISSED_HEARTBEATS
    try:
        process = psutil.Process(owner.pid)
        return (
            abs(process.create_time() - owner.started) < 5
            and process.status() != psutil.STATUS_ZOMBIE
        )
    except psutil.NoSuchProcess:
        return False


def unreported_death(
    attempt: Attempt, launch: Launch, states: dict[str, slurm.JobState]
) -> Outcome | None:
    """The end of an attempt that no agent may be there to notice."""
    if (launch.launcher == "local" or launch.submitting) and not owner_lives(attempt, launch):
        cause = f"the process in charge (pid {launch.owner.pid} on {launch.owner.host}) is gone"
        death: Outcome | None = Outcome(
            "failed", time.time(), cause, launch.allocations[0].log_name
        )
    else:
        death = _death_in_slurm(attempt, launch, states) if launch.launcher == "slurm" else None
    return death if attempt.launch() == launch else None  # or else a job was replaced meanwhile


def _death_in_slurm(
    attempt: Attempt, launch: Launch, states: dict[str, slurm.JobState]
) -> Outcome | None:
    known = [(job, states[job.job_id]) for job in launch.allocations if job.job_id in states]
    endings = [ending_of(job, state) for job, state in known if state.gone and job.essential]
    if cancelled := [ending for ending in endings if ending.state == "stopped"]:
        return cancelled[0]
    queued = [job for job, state in known if state.state == "PENDING"]
    unsure = launch.submitting or len(known) < sum(bool(job.job_id) for job in launch.allocations)
    if unsure or len(queued) < sum(not state.gone for _, state in known):
        return None
    if queued:
        seen = max((node.seen for node in attempt.nodes()), default=launch.time)
        return queued_too_long(queued[0], seen, attempt.run.plan.job.timeouts.queue_seconds)
    death = next(iter(endings), Outcome("failed", time.time(), "SLURM refused one of its jobs"))
    death.cause = f"{death.cause}, and no job was left to submit it again"
    return death


def queued_too_long(job: Allocation, since: float, most: float) -> Outcome | None:
    cause = f"{job.label} did not start within {most:g} s (timeouts.queue_seconds)"
    return Outcome("failed", time.time(), cause) if time.time() - since > most else None


def cancel_jobs(attempt: Attempt, launch: Launch, but: str | None = None) -> None:
    """Once an attempt has ended. Agents that live get the time to end their jobs themselves."""
    jobs = [job for job in launch.allocations if job.job_id != but]
    deadline = time.monotonic() + POLITE_SECONDS
    attempt.environment_file.unlink(missing_ok=True)
    with contextlib.suppress(slurm.SlurmError):
        slurm.cancel([*jobs, *launch.retired], only_pending=True)
    while time.monotonic() < deadline and any(
        is_live(node, POLITE_SECONDS) for node in attempt.latest_nodes(jobs)
    ):
        time.sleep(0.5)
    done = Counter(node.job_id for node in attempt.latest_nodes(jobs) if node.ended)
    with contextlib.suppress(slurm.SlurmError):
        slurm.cancel([job for job in (*jobs, *launch.retired) if done[job.job_id] < len(job.nodes)])


def job_states(launch: Launch) -> dict[str, slurm.JobState]:
    """Empty while SLURM cannot be asked, which is no reason to end a run."""
    try:
        return slurm.states(launch.allocations)
    except slurm.SlurmError:
        return {}


def record_deaths(attempt: Attempt) -> None:
    launch = attempt.launch()
    if launch and (death := unreported_death(attempt, launch, job_states(launch))):
        attempt.end(death.state, death.cause, death.process)

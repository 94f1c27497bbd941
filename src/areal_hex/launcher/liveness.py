"""Whether an attempt's jobs and processes are still there."""

import socket
import time

import psutil

from areal_hex.launcher import slurm
from areal_hex.spec.records import Allocation, Launch, NodeRecord, Outcome, ProcessId
from areal_hex.spec.run import Attempt

LIVENESS_SECONDS = {"local": 1, "slurm": 30}  # how often a waiting command looks for deaths
HEARTBEAT_SECONDS = 10
MISSED_HEARTBEATS = 12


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
        death = Outcome("failed", time.time(), cause, launch.allocations[0].log_name)
    else:
        gone = [(job, s) for job in launch.allocations if (s := states.get(job.job_id or ""))]
        gone = [(job, state) for job, state in gone if state.gone]
        endings = [ending_of(job, state) for job, state in gone if job.essential]
        if cancelled := [ending for ending in endings if ending.state == "stopped"]:
            death = cancelled[0]
        elif endings and len(gone) == sum(bool(job.job_id) for job in launch.allocations):
            death = endings[0]
            death.cause = f"{death.cause}, and no job was left to submit it again"
        else:
            return None
    return death if attempt.launch() == launch else None  # or else it was replaced meanwhile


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

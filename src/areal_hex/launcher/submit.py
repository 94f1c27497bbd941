"""An attempt starts: as SLURM jobs, or as one local node agent."""

import os
import subprocess
import sys
import time

from areal_hex.launcher import sbatch, slurm
from areal_hex.launcher.liveness import identify
from areal_hex.spec.errors import InputError
from areal_hex.spec.plan import Plan
from areal_hex.spec.records import Allocation, Launch
from areal_hex.spec.run import Attempt, write_record
from areal_hex.wire.sockets import Keys


def _submit(attempt: Attempt, launch: Launch) -> None:
    sbatch.keep_environment(attempt)
    try:
        for job in launch.allocations:
            # The services come last, and have nothing to do while all GPUs still queue.
            others = (f"after:{other.job_id}" for other in launch.allocations if other.pool)
            sbatch.submit(attempt, job, "" if job.pool else "?".join(others))
            launch.submitting = job is not launch.allocations[-1]
            write_record(attempt.launch_file, launch)
    except BaseException as error:
        cause = f"submitting {job.name} failed: {str(error) or 'interrupted'}"
        attempt.end("failed", cause)
        slurm.cancel(launch.allocations)
        if isinstance(error, slurm.SlurmError):
            raise InputError(cause) from None
        raise


def start(attempt: Attempt, plan: Plan, jobs: list[Allocation], attached: bool) -> None:
    """A local run that is `attached` ends when this process does."""
    run, launcher = attempt.run, plan.cluster.launcher
    launch = Launch(launcher, time.time(), jobs, identify(os.getpid()), submitting=True)
    write_record(attempt.launch_file, launch)
    run.logs.mkdir(exist_ok=True)
    sbatch.write_scripts(plan, run, jobs)
    Keys.create(attempt)
    if launcher == "slurm":
        _submit(attempt, launch)
        return
    parent = os.getpid() if attached else 0
    with run.log(jobs[0].log_name).open("ab") as log:
        agent = subprocess.Popen(
            [sys.executable, "-P", "-m", "areal_hex.launcher.node", str(attempt.path), str(parent)],
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            start_new_session=True,
        )
    launch.owner, launch.submitting = identify(agent.pid), False
    write_record(attempt.launch_file, launch)

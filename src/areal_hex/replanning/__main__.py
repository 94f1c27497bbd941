"""`python -m areal_hex.replanning ATTEMPT ROUND` weighs the plan once, beside the controller."""

import os
import resource
import signal
import sys
import time
from pathlib import Path

from areal_hex.spec.errors import InputError
from areal_hex.spec.run import Attempt

MOST_SECONDS = 900
MOST_BYTES = 10**9  # what the launcher adds to the job. Past it, SLURM might kill the trainer


def _queue_seconds(attempt: Attempt) -> float:
    """The longest that a job has waited for its first start, or is still waiting."""
    launch, nodes, waits = attempt.launch(), attempt.nodes(), [0.0]
    assert launch
    for job in [*launch.allocations, *launch.retired]:
        own = [node for node in nodes if job.job_id and node.job_id == job.job_id]
        waits += [node.started - job.submitted for node in own if not node.restarts]
        if job.job_id and not own and job in launch.allocations:
            waits.append(time.time() - job.submitted)
    return max(waits)


def weigh(attempt: Attempt) -> None:
    from areal_hex.calibration.evidence import hosts_of
    from areal_hex.launcher.changes import request_plan
    from areal_hex.replanning.decision import Measured, decide

    run = attempt.run
    since, queue = run.plan_file.stat().st_mtime, _queue_seconds(attempt)
    change = decide(
        Measured(run.plans(), since, run.steps(), attempt.timings(), queue, hosts_of(attempt))
    )
    if not change or attempt.stop_request() is not None or attempt.pause_request() is not None:
        print("the plan stays")
        return
    try:
        request_plan(attempt, change.plan, "for a new plan")
    except InputError as error:
        print(f"the plan stays: {error}")
        return
    run.add_event("plan", change.reason)
    print(change.reason)


if __name__ == "__main__":
    os.nice(19)
    os.environ.update(OMP_NUM_THREADS="1", OPENBLAS_NUM_THREADS="1")  # before numpy loads
    resource.setrlimit(resource.RLIMIT_DATA, (MOST_BYTES, MOST_BYTES))
    signal.alarm(MOST_SECONDS)
    weigh(Attempt(Path(sys.argv[1]), int(sys.argv[2])))

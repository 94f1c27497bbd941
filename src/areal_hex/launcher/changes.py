"""A running attempt moves to another plan, and keeps the jobs that still fit."""

import time

from areal_hex.launcher import sbatch, slurm
from areal_hex.launcher.allocations import allocate
from areal_hex.spec.plan import Plan, load_plan
from areal_hex.spec.records import Allocation, Launch
from areal_hex.spec.run import Attempt, RunFolder, write_whole

REASON = "proposal-reason"


def _wanted(plan: Plan, run: RunFolder, launch: Launch) -> list[Allocation]:
    def fits(old: Allocation, new: Allocation) -> bool:
        same = (old.pool, old.nodes, old.node_names) == (new.pool, new.nodes, new.node_names)
        moved = new.holds("trainer") and plan.trainer != run.plan.trainer
        return same and not (moved and old.memory_gb_per_node < new.memory_gb_per_node)

    jobs = allocate(plan, run)
    for job in jobs:
        job.submitted = time.time()
    return [next((old for old in launch.allocations if fits(old, new)), new) for new in jobs]


def request_plan(attempt: Attempt, plan: Plan, reason: str) -> None:
    """Generators change within the round, and the trainer at a pause. Any process may ask."""
    launch, run = attempt.launch(), attempt.run
    assert launch
    sbatch.check_slurm_accepts(plan, run, [j for j in _wanted(plan, run, launch) if not j.job_id])
    write_whole(attempt.path / REASON, reason.encode())
    write_whole(attempt.proposed_plan_file, plan.to_json().encode())


def adopt_proposal(attempt: Attempt, run: RunFolder, launch: Launch, begun: bool) -> bool:
    """Whether a proposal was dealt with."""
    if not attempt.proposed_plan_file.exists() or (begun and attempt.pause_request() is not None):
        return False
    plan = load_plan(attempt.proposed_plan_file)
    jobs = _wanted(plan, run, launch)
    moves = launch.launcher == "slurm" and any(job.essential and not job.job_id for job in jobs)
    if begun and (moves or plan.trainer != run.plan.trainer):
        attempt.request_pause((attempt.path / REASON).read_text())
        return False
    new = [job for job in jobs if not job.job_id and launch.launcher == "slurm"]
    try:
        sbatch.write_scripts(plan, run, jobs)
        for job in new:  # first, since our own job may be among those that go
            sbatch.submit(attempt, job)
    except slurm.SlurmError as error:
        run.add_event("plan", f"The plan stays as it was, since SLURM refused a job: {error}")
        jobs, launch.allocations = launch.allocations, [*launch.allocations, *new]
        sbatch.write_scripts(run.plan, run, jobs)
    else:
        run.replace_plan(plan)
    sbatch.want(attempt, launch, jobs)
    attempt.proposed_plan_file.unlink()
    return True

"""A run's life: launch, resume, stop, and the release of what it held."""

import os
import shutil
import tempfile
import time
from pathlib import Path

from areal_hex.data.checking import Tell
from areal_hex.launcher import checks, resuming, sbatch, submit
from areal_hex.launcher.allocations import allocate
from areal_hex.launcher.liveness import cancel_jobs, job_states, owner_lives, record_deaths
from areal_hex.launcher.prepare import add_weights, check_data, prepare
from areal_hex.launcher.spending import spent_usd
from areal_hex.spec.errors import InputError
from areal_hex.spec.plan import Plan
from areal_hex.spec.records import Allocation
from areal_hex.spec.run import Attempt, RunFolder, write_record, write_whole
from areal_hex.wire import addresses
from areal_hex.wire.messages import CONTROLLER

DRY_RUN_MARK = ".dry-run"
RELEASE_SECONDS = 120


def _require_unused(run: RunFolder, plan: Plan) -> None:
    if not run.path.exists():
        return
    if not run.path.is_dir():
        raise InputError(f"--run-dir {run.path} is a file")
    present = set(os.listdir(run.path))
    if DRY_RUN_MARK in present:
        present -= {DRY_RUN_MARK, run.scripts.name, run.plan_file.name}
    elif present == {run.plan_file.name} and run.plan_file.read_text() == plan.to_json():
        return
    if present:
        fix = f"; to carry on, run `areal-hex resume {run.path}`" if run.info_file.exists() else ""
        raise InputError(
            f"{run.path} is not empty, and launch never overwrites; choose another --run-dir{fix}"
        )


def _require_launchable(run: RunFolder, plan: Plan) -> None:
    _require_unused(run, plan)
    if not plan.job.data.train:
        raise InputError(
            "data.train is needed to launch; put it in the job, or add --set data.train=FILE"
        )
    for source in (*plan.job.data.train, *plan.job.data.eval):
        if os.path.isabs(source.path) and not os.path.exists(source.path):
            raise InputError(f"{source.path}: no such file")


def _check_cluster(plan: Plan, run: RunFolder, probe: bool) -> list[Allocation]:
    jobs = allocate(plan, run)
    checks.check_reward_file(plan.job)
    checks.check_local_gpus(plan)
    sbatch.check_slurm_accepts(plan, run, jobs)
    if probe:
        checks.probe_roles(plan, jobs, only_reward=False)
    return jobs


def dry_run(plan: Plan, run: RunFolder, probe: bool, tell: Tell) -> None:
    """Needs neither SLURM nor the model's weights."""
    _require_launchable(run, plan)
    checks.check_reward_file(plan.job)
    check_data(plan, tell)
    jobs = allocate(plan, run)
    if probe:
        checks.probe_roles(plan, jobs, only_reward=True)
    sbatch.write_scripts(plan, run, jobs)
    (run.path / DRY_RUN_MARK).touch()
    write_whole(run.plan_file, plan.to_json().encode())


def launch(plan: Plan, run: RunFolder, attached: bool, probe: bool, tell: Tell) -> Attempt:
    _require_launchable(run, plan)
    jobs = _check_cluster(plan, run, probe)
    existed = run.path.exists()
    run.path.mkdir(parents=True, exist_ok=True)
    try:
        with tempfile.TemporaryDirectory(dir=run.path) as folder:
            info = prepare(plan, RunFolder(Path(folder)), tell)
            add_weights(info, plan)
            attempt = run.new_attempt(1)
            for made in list(Path(folder).iterdir()):
                made.rename(run.path / made.name)
    finally:
        if not existed and not os.listdir(run.path):
            run.path.rmdir()
    (run.path / DRY_RUN_MARK).unlink(missing_ok=True)
    write_whole(run.plan_file, plan.to_json().encode())
    write_record(run.info_file, info)
    submit.start(attempt, plan, jobs, attached)
    return attempt


def resume(run: RunFolder, plan: Plan, attached: bool, probe: bool, keep_data: bool) -> Attempt:
    attempts = run.attempts()
    record_deaths(attempts[-1])
    if not (outcome := attempts[-1].outcome()):
        raise InputError(f"{run.path} is still under way; `areal-hex stop` it first")
    changes = resuming.check(run, plan, outcome, keep_data)
    if not release(attempts[-1]):
        raise InputError(f"{run.path}: its last attempt has not let go yet; see `areal-hex status`")
    if (cap := plan.job.max_usd) and (spent := spent_usd(run)) >= cap:
        raise InputError(
            f"{run.path} has cost ${spent:,.2f}, and max_usd is {cap:g}; "
            "raise it with --set max_usd=DOLLARS"
        )
    jobs = _check_cluster(plan, run, probe)

    attempt = run.new_attempt(int(attempts[-1].path.name) + 1)
    try:
        resuming.record(run, plan, changes)
        write_whole(attempts[-1].path / "plan.json", run.plan_file.read_bytes())
        write_whole(run.plan_file, plan.to_json().encode())
        submit.start(attempt, plan, jobs, attached)
    finally:
        if not attempt.launch():  # or it would seem to be under way for ever
            shutil.rmtree(attempt.path)
    return attempt


def request_stop(attempt: Attempt) -> None:
    record_deaths(attempt)
    if attempt.outcome():
        return
    attempt.request_stop()
    launched, latest = attempt.launch(), attempt.latest()
    states = job_states(launched) if launched else {}
    hosts = [job for job in launched.allocations if job.holds("controller")] if launched else []
    away = any(not states[job.job_id].running for job in hosts if job.job_id in states)
    if away or not addresses.published(latest, CONTROLLER):  # nobody to ask, and nothing to save
        attempt.end("stopped")


def release(attempt: Attempt) -> bool:
    """Wait until an attempt that has ended holds no job or process. False if it still does."""
    if not (launched := attempt.launch()):
        return True
    began = time.monotonic()
    while (waited := time.monotonic() - began) < RELEASE_SECONDS:
        if launched.launcher == "local":
            if not owner_lives(attempt, launched) or launched.owner.pid == os.getpid():
                return True
            time.sleep(0.05)
            continue
        cancel_jobs(attempt, launched := attempt.launch() or launched)
        if all(state.gone for state in job_states(launched).values()):
            return True
        time.sleep(1 + waited / 10)
    return False

"""Submitting a job through submitit, from a login node or from a job of the same run."""

import contextlib
import json
import os
import pkgutil
import time
from collections.abc import Iterator
from pathlib import Path

import submitit
from submitit.core.utils import FailedJobError

from areal_hex.launcher import scripts, slurm
from areal_hex.launcher.allocations import slurm_of
from areal_hex.spec.errors import InputError
from areal_hex.spec.plan import Plan
from areal_hex.spec.records import Allocation, Launch
from areal_hex.spec.run import Attempt, RunFolder, write_record, write_whole

TASK = "areal_hex.launcher.node:run_node"


class _TemplateExecutor(submitit.SlurmExecutor):
    def __init__(self, run: RunFolder, script: str, options: list[str]) -> None:
        super().__init__(scripts.submitit_folder(run), max_num_timeout=0)
        self._script, self._options = script, options

    def _make_submission_command(self, submission_file_path: Path) -> list[str]:
        deadline = ["timeout", str(slurm.ANSWER_SECONDS)]
        return [*deadline, "sbatch", *self._options, str(submission_file_path)]

    def _make_submission_file_text(self, command: str, uid: str) -> str:
        return self._script


@contextlib.contextmanager
def _outside_any_job() -> Iterator[None]:
    """A job submitted from inside an allocation would inherit its CPU binding and its GPUs."""
    site = {
        key: os.environ[key] for key in ("SLURM_CONF", "SLURM_CONF_SERVER") if key in os.environ
    }
    with submitit.helpers.clean_env(extra_names=["CUDA_VISIBLE_DEVICES"]):
        os.environ.update(site)
        yield


def keep_environment(attempt: Attempt) -> None:
    """A job that another job submits must not inherit that one's `setup`, or its TMPDIR."""
    with _outside_any_job():
        write_whole(attempt.environment_file, json.dumps(dict(os.environ)).encode(), mode=0o600)


@contextlib.contextmanager
def _as_at_launch(attempt: Attempt) -> Iterator[None]:
    own, kept = dict(os.environ), json.loads(attempt.environment_file.read_bytes())
    os.environ.clear()
    os.environ.update(kept)
    try:
        yield
    finally:
        os.environ.clear()
        os.environ.update(own)


def write_scripts(plan: Plan, run: RunFolder, jobs: list[Allocation]) -> None:
    texts = {
        run.scripts / f"{job.name}.sbatch": scripts.render(plan.cluster, run, job)
        for job in jobs
        if plan.cluster.launcher == "slurm"
    }
    run.scripts.mkdir(parents=True, exist_ok=True)
    for outdated in set(run.scripts.glob("*.sbatch")) - set(texts):
        outdated.unlink()
    for file, text in texts.items():
        file.write_text(text)


def check_slurm_accepts(plan: Plan, run: RunFolder, jobs: list[Allocation]) -> None:
    for job in jobs if plan.cluster.launcher == "slurm" else ():
        words = slurm_of(plan.cluster, job)
        key = f"pools.{job.pool}.slurm" if job.pool else "services.slurm"
        try:
            with _outside_any_job():
                slurm.ask("sbatch", "--test-only", script=scripts.render(plan.cluster, run, job))
            # sbatch takes a time limit past the partition's, and the job then waits for ever.
            if words.time and words.partition and not words.qos:
                most = slurm.longest_time_limit(words.partition)
                if slurm.time_limit_seconds(words.time) > slurm.time_limit_seconds(most):
                    raise slurm.SlurmError(
                        f"time {words.time} is past the partition's limit of {most}"
                    )
        except slurm.SlurmError as error:
            raise InputError(
                f"SLURM does not take the job {job.name} ({len(job.nodes)} nodes, each with "
                f"{job.gpus_per_node} GPUs, {job.cpus_per_node} CPUs and {job.memory_gb_per_node} "
                f"GB): {error}\nCheck {key} in the cluster file; --dry-run writes the scripts."
            ) from None


def submit(attempt: Attempt, job: Allocation, dependency: str = "") -> None:
    """Gives the job its id."""
    script = (attempt.run.scripts / f"{job.name}.sbatch").read_text()
    options = [f"--dependency={dependency}"] * bool(dependency)
    try:
        with _as_at_launch(attempt):
            executor = _TemplateExecutor(attempt.run, script, options)
            submitted = executor.submit(pkgutil.resolve_name(TASK), str(attempt.path), job)
    except FailedJobError as error:
        raise slurm.SlurmError(" ".join(str(error).split()) or "sbatch did not answer") from None
    job.job_id, job.user, job.submitted = submitted.job_id, os.getuid(), time.time()


def want(attempt: Attempt, launch: Launch, jobs: list[Allocation]) -> None:
    """From now on these jobs should exist. An agent whose job is not among them ends it."""
    dropped = [old for old in launch.allocations if all(old is not job for job in jobs)]
    for old in dropped:
        old.released = time.time()
    launch.allocations = jobs
    launch.retired += [old for old in dropped if old.job_id or launch.launcher == "local"]
    write_record(attempt.launch_file, launch)
    with contextlib.suppress(slurm.SlurmError):
        slurm.cancel(dropped)

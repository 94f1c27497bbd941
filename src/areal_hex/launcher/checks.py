"""What can be found wrong before a GPU is held: data, reward, interpreters and model files."""

import math
import shlex
import subprocess
from pathlib import Path

import msgspec

from areal_hex.launcher.allocations import slurm_of
from areal_hex.launcher.slurm import time_limit_seconds
from areal_hex.rewards.grader import setup_of
from areal_hex.rewards.loaded import MATHS_PARSER
from areal_hex.spec.errors import InputError
from areal_hex.spec.job import Job
from areal_hex.spec.machine import visible_gpus
from areal_hex.spec.model import ModelShape, load_config
from areal_hex.spec.plan import Plan
from areal_hex.spec.records import Allocation, Process
from areal_hex.spec.weight_files import check_weights

PROBE_SECONDS = 300
LEADS_IN_A_LIMIT = 4
KEYS = ("reward: ", "environment: ")
FIND_MODULES = """import importlib.util as u, sys
missing = [name for name in sys.argv[1:] if not u.find_spec(name)]
sys.exit("it lacks " + ", ".join(missing) if missing else 0)"""


def check_reward_file(job: Job) -> None:
    for key, code in job.user_code:
        if code.file and not code.file.is_file():
            raise InputError(f"{key}: {code.file}: no such file")


def check_local_gpus(plan: Plan) -> None:
    for name, pool in plan.cluster.pools.items() if plan.cluster.launcher == "local" else ():
        if pool.device == "cuda" and (found := len(visible_gpus())) < pool.gpus:
            raise InputError(f"pool '{name}' has {pool.gpus} GPUs, but this machine shows {found}")


def time_warning(plan: Plan) -> str | None:
    """Jobs are requeued at their limit, so it only has to leave time for some steps."""
    cluster, step_seconds = plan.cluster, plan.predicted.step_seconds
    asked = {f"pools.{part.pool}": cluster.pools[part.pool].slurm for part in plan.trainer.stages}
    asked |= {"services": cluster.services.slurm} if cluster.services.slurm else {}
    # To SLURM, a limit of 0 is none.
    seconds, key = min((time_limit_seconds(s.time or "") or math.inf, k) for k, s in asked.items())
    run_seconds, lead = plan.job.steps * step_seconds, 2 * (step_seconds + plan.saving_seconds)
    if cluster.launcher != "slurm" or run_seconds <= seconds or seconds >= LEADS_IN_A_LIMIT * lead:
        return None
    return (
        f"{key}.slurm.time is {asked[key].time}, and the run is predicted to take "
        f"{run_seconds / 3600:,.1f} h. It saves and is requeued before each limit, but with steps "
        f"of {step_seconds:,.0f} s, much of each job would go on starting and saving. Raise it to "
        f"{math.ceil(LEADS_IN_A_LIMIT * lead / 60):,} minutes or more."
    )


def _needs(plan: Plan, process: Process) -> tuple[str, list[str]]:
    """The install that a role needs, and the modules that show it is there."""
    match process.role:
        case "trainer":
            return ".[train]", ["torch", "megatron", "xxhash", "zstandard"]
        case "generator" if plan.numbered[process.index].engine == "sglang":
            return ".[sglang]", ["torch", "sglang", "aiohttp", "xxhash", "zstandard"]
        case "generator":
            return ".[train]", ["torch", "xxhash", "zstandard"]
        case "reward":
            return ".[train]", [MATHS_PARSER] * any(
                r.uses("math", "auto") for r in plan.job.rewards
            )
    return ".", []


def _complaint(setup: tuple[str, ...], command: list[str], given: str = "") -> str | None:
    """Run a command here as its job would, and return its last words if it fails."""
    # The setup lines may hold secrets, so they stay off the command line.
    last_line = f"exec {shlex.join(command)} <<<{shlex.quote(given)}"
    script = "\n".join(["{", *setup, last_line, "} </dev/null"])
    try:
        done = subprocess.run(
            ["bash"], input=script.encode(), capture_output=True, timeout=PROBE_SECONDS
        )
    except subprocess.TimeoutExpired:
        return f"no answer within {PROBE_SECONDS} s"
    last = done.stderr.decode(errors="replace").strip().rpartition("\n")[2]
    return (last or f"exit code {done.returncode}") if done.returncode else None


def probe_roles(plan: Plan, jobs: list[Allocation], only_reward: bool) -> None:
    asked = set()
    for job in jobs:
        setup = slurm_of(plan.cluster, job).setup if plan.cluster.launcher == "slurm" else ()
        for process in job.nodes[0]:
            # A container binds folders that may not exist yet: the run's, and the hub's cache.
            python = [
                word
                for word in process.python
                if not word.startswith("--bind=") or Path(word.partition("=")[2]).exists()
            ]
            install, modules = _needs(plan, process)
            command = [*python, "-P", "-c", FIND_MODULES, "areal_hex", *modules]
            if not only_reward and (setup, *command) not in asked:
                asked.add((setup, *command))
                if problem := _complaint(setup, command):
                    raise InputError(
                        f"the {process.role}'s interpreter {python[-1]} cannot run it: {problem}\n"
                        f'Run `pip install "{install}"` there from the areal-hex source, or name '
                        f"another in the cluster file's python.{process.role}."
                    )
            if process.role == "reward" and any(c.use != "math" for _, c in plan.job.user_code):
                command = [*python, "-P", "-m", "areal_hex.rewards.loaded"]
                given = msgspec.json.encode(setup_of(plan.job)).decode()
                if problem := _complaint(setup, command, given):
                    raise InputError(problem if problem.startswith(KEYS) else f"reward: {problem}")


def check_model(folder: Path, planned: ModelShape) -> None:
    config = load_config(folder)
    for key in ModelShape.model_fields:
        if getattr(config, key) != getattr(planned, key):
            raise InputError(
                f"{folder}/config.json has {key} {getattr(config, key)}, but the plan was made for "
                f"{getattr(planned, key)}; plan again with `model` set to that folder"
            )
    check_weights(folder, config)

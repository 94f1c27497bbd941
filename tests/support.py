"""Helpers for driving the real command."""

import contextlib
import json
import shlex
import subprocess
import sys
import time
from pathlib import Path

import psutil
import yaml

from areal_hex.planner.making import make_plan
from areal_hex.report.status import read_status
from areal_hex.spec.cluster import Cluster
from areal_hex.spec.job import Job
from areal_hex.spec.model import load_shape
from areal_hex.spec.run import RunFolder

ROOT = Path(__file__).parents[1]
COMMAND = str(Path(sys.executable).with_name("areal-hex"))

LOW_TOKENS = """
def score(response):
    words = response.split()
    return sum(int(word[1:]) < 48 for word in words) / max(len(words), 1)
"""


def cli(*arguments, expect=0, cwd=None, seconds=400):
    done = subprocess.run(
        [COMMAND, *map(str, arguments)], capture_output=True, text=True, timeout=seconds, cwd=cwd
    )
    assert done.returncode == expect, done.stdout + done.stderr
    return done


def cli_json(*arguments, **options):
    return json.loads(cli(*arguments, "--json", **options).stdout)


def write_yaml(path, values):
    path.write_text(yaml.safe_dump(values, sort_keys=False))
    return path


def read_lines(path):
    return [json.loads(line) for line in path.read_text().splitlines()] if path.exists() else []


def write_job(folder, model, reward=LOW_TOKENS, rows=10, **changes):
    """A job whose reward is the share of words from the lower half of the vocabulary."""
    prompts = (" ".join(f"w{10 + row + i}" for i in range(2 + row % 3)) for row in range(rows))
    lines = (json.dumps({"prompt": prompt, "answer": row}) for row, prompt in enumerate(prompts))
    (folder / "train.jsonl").write_text("\n".join(lines) + "\n")
    (folder / "reward.py").write_text(reward)
    job = {
        "model": str(model),
        "data": {"train": "train.jsonl", "max_prompt_tokens": 16},
        "reward": "reward.py:score",
        "steps": 6,
        "batch": {"prompts": 4, "responses_per_prompt": 4, "minibatches": 2},
        "max_staleness": 2,
        "generation": {"max_new_tokens": 24, "temperature": 0.7},
        "optimizer": {"lr": 0.01},
        "precision": "fp32",
        "timeouts": {"start_seconds": 300, "stall_seconds": 120},
    }
    return write_yaml(folder / "job.yaml", job | changes)


def local_cluster(folder, device, gpus=1, engine="embedded", **changes):
    gpu = "a100-80"
    if device == "cuda":
        from areal_hex.spec.machine import this_machine

        gpu = this_machine().pools["local"].gpu.model_dump()
    pool = {
        "gpu": gpu,
        "gpus_per_node": gpus,
        "device": device,
        "engine": engine,
        "usd_per_gpu_hour": 2,
    }
    cluster = {"launcher": "local", "pools": {"box": pool}, "services": {"reward_workers": 2}}
    return write_yaml(folder / "cluster.yaml", cluster | changes)


def plan_for(folder, device, engine="embedded", gpus=8, **job):
    pool = {"gpu": "a100-80", "gpus_per_node": gpus, "device": device, "engine": engine}
    job = {"model": str(folder), "precision": "fp32", "data": {"max_prompt_tokens": 16}} | job
    return make_plan(
        Job(**job), Cluster(pools={"box": pool}, launcher="local"), load_shape(str(folder))
    )


def wait_until(condition, seconds=240):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.1)
    return result


def wait_for_steps(run, count):
    def reached():
        assert not (ended := sorted(run.glob("attempts/*"))[-1] / "outcome.json").exists(), (
            ended.read_text()
        )
        return len(read_lines(run / "metrics.jsonl")) >= count

    wait_until(reached)


def stand_ins(folder):
    """The cluster file's `python`, for roles that only pretend."""
    command = shlex.join([sys.executable, str(ROOT / "tests/stand_in.py")])
    (script := folder / "stand-in").write_text(f'#!/bin/bash\nexec {command} "$@"\n')
    script.chmod(0o755)
    return dict.fromkeys(("controller", "generator", "trainer", "reward"), str(script))


def events_of(run, kind):
    return [event.text for event in RunFolder(run).events() if event.kind == kind]


def pids_of(run):
    """Of the roles that run, as `status` gives them."""
    roles = read_status(RunFolder(run)).roles
    return {role.name: role.pid for role in roles if role.state == "running"}


def processes_of(run):
    """The live processes of a run's roles, and all that those started."""
    found = []
    for process in map(psutil.Process, pids_of(run).values()):
        found += [process, *process.children(recursive=True)]
    assert found
    return found


def all_gone(processes):
    def alive(process):
        with contextlib.suppress(psutil.NoSuchProcess):
            return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
        return False

    return wait_until(lambda: not any(map(alive, processes)), seconds=10)


def check_history(run, steps, prompts, max_staleness):
    """Rules 1 and 2, from the files that a user reads."""
    metrics, groups = read_lines(run / "metrics.jsonl"), read_lines(run / "groups.jsonl")
    assert [line["step"] for line in metrics] == list(range(1, steps + 1))
    trained = [group for group in groups if group["outcome"] == "trained"]
    assert sorted(g["step"] for g in trained) == sorted(list(range(1, steps + 1)) * prompts)
    assert all(0 <= g["step"] - 1 - g["oldest_version"] <= max_staleness for g in trained)
    settled = [(group["epoch"], group["row"]) for group in groups]
    assert len(set(settled)) == len(settled)
    rows = len(read_lines(run / "data/rows.jsonl"))
    assert {(epoch, row) for epoch in range(len(groups) // rows) for row in range(rows)} <= set(
        settled
    )
    return metrics, groups

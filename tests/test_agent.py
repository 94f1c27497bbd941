"""Restarts, their bounds, changes of plan and the cap in dollars, with roles that only pretend."""

import json
import os
import signal
import subprocess

import psutil
import pytest
from support import (
    COMMAND,
    all_gone,
    cli,
    cli_json,
    events_of,
    local_cluster,
    pids_of,
    processes_of,
    stand_ins,
    wait_for_steps,
    wait_until,
    write_job,
)

from areal_hex.launcher import rounds
from areal_hex.launcher.allocations import allocate
from areal_hex.launcher.changes import request_plan
from areal_hex.launcher.children import Child, kill
from areal_hex.spec.cluster import Cluster
from areal_hex.spec.job import Job
from areal_hex.spec.model import KNOWN_SHAPES, load_shape
from areal_hex.spec.plan import Generator, Plan, Stage, Trainer
from areal_hex.spec.records import CheckpointInfo, Dismissal, LedgerState
from areal_hex.spec.run import RunFolder, write_record


def play(folder, story):
    """A letter a round: a `f`ault, one that came with a lost `j`ob, or a `t`ime limit.

    A capital letter's round saved a checkpoint first.
    """
    attempt = RunFolder(folder).new_attempt(1)
    for number, letter in enumerate(story, 1):
        attempt = attempt.latest()
        assert attempt.round == number and not attempt.outcome()
        if letter.isupper():
            (saved := attempt.run.checkpoint(number)).mkdir(parents=True)
            write_record(saved / "ledger.json", CheckpointInfo(ledger=LedgerState(number)))
        if letter in "jJtT":
            attempt.mark(rounds.INTERRUPTED if letter in "jJ" else rounds.OUT_OF_TIME)
        attempt.end_round("stopped" if letter in "tT" else "failed", f"cause {number}")
        rounds.open_next(attempt, attempt.round_outcome(), max_restarts=2)
    return attempt.outcome()


@pytest.mark.parametrize(
    ("story", "cause"),
    [
        ("fff", "cause 1 (the first of 3"),
        ("fFfjf", "cause 2 (the first of 3"),
        ("ffFfFfFfTff", None),
        ("jjjjjff", None),
        ("TTTTT", None),
        ("Tttt", "3 time limits in a row"),
    ],
)
def test_only_trouble_that_repeats_without_progress_ends_a_run(story, cause, tmp_path):
    outcome = play(tmp_path, story)
    assert outcome.cause.startswith(cause) if cause else outcome is None


def test_a_kill_takes_descendants_that_are_stopped_or_have_left_the_session(tmp_path):
    attempt = RunFolder(tmp_path).new_attempt(1)
    attempt.run.logs.mkdir()
    script = "(setsid sleep 600 &); sleep 600"
    child = Child(attempt, "role", ["sh", "-c", f"{script}; :"], "", dict(os.environ))

    def family():
        found = psutil.Process(child.guard.pid).children(recursive=True)
        return [process.name() for process in found].count("sleep") == 2 and found

    for process in (processes := wait_until(family, 30)):
        process.suspend()
    kill([child])
    assert not any(process.is_running() for process in processes)


def jobs_for(folder, nodes, preemptible):
    """A trainer in pool `a`, and a generator on each node of `b`."""
    pools = {
        name: {
            "gpu": "h100",
            "gpus_per_node": 8,
            "nodes": nodes,
            "preemptible": name in preemptible,
        }
        for name in "ab"
    }
    sizes = {"engine": "sglang", "max_running": 1, "kv_tokens": 1, "memory_gb": 1}
    shape = load_shape(next(iter(KNOWN_SHAPES)))
    stage = Stage(pool="a", layers=2, tp=1, dp=1, memory_gb=1, devices=["a/0/0"])
    generators = [
        Generator(pool="b", tp=1, tokens_per_s=1, devices=[f"b/{node}/{gpu}"], **sizes)
        for node in range(nodes)
        for gpu in range(8)
    ]
    plan = Plan.model_construct(
        job=Job(model="m"),
        cluster=Cluster(pools=pools),
        shape=shape,
        precision="bf16",
        trainer=Trainer(stages=[stage], pack_tokens=1, recompute=False),
        generators=generators,
    )
    return allocate(plan, RunFolder(folder))


@pytest.mark.parametrize(("nodes", "jobs"), [(1, 1), (6, 6), (16, 16), (17, 9), (64, 16)])
def test_generator_jobs_are_small_and_few(nodes, jobs, tmp_path):
    found = [job for job in jobs_for(tmp_path, nodes, "") if job.pool == "b"]
    assert len({job.name for job in found}) == jobs
    assert sum(len(job.nodes) for job in found) == nodes


@pytest.mark.parametrize(("preemptible", "host"), [("", "a"), ("b", "a"), ("a", "b"), ("ab", "a")])
def test_the_controller_avoids_preemptible_pools(preemptible, host, tmp_path):
    jobs = jobs_for(tmp_path, 2, preemptible)
    assert [job.pool for job in jobs if job.holds("controller")] == [host]


@pytest.fixture
def run(tmp_path):
    yield (folder := tmp_path / "run")
    if (folder / "run.json").exists():
        cli("stop", folder, "--now")


@pytest.fixture
def launch(tmp_path, tiny_model, run):
    def start(**job):
        cluster = local_cluster(tmp_path, "cpu", gpus=4, python=stand_ins(tmp_path))
        placement = {"stages": ["box"], "tp": 1, "dp": 1}
        job = write_job(tmp_path, tiny_model("llama"), steps=100_000, placement=placement, **job)
        plan = cli_json("plan", job, "--cluster", cluster)
        first = plan["generators"][0]
        plan["generators"] = [first | {"devices": [f"box/0/{gpu}"]} for gpu in (1, 2)]
        plan["trainer"]["stages"][0]["devices"] = ["box/0/0"]
        (tmp_path / "plan.json").write_text(json.dumps(plan))
        cli("launch", tmp_path / "plan.json", "--run-dir", run, "--no-wait", "--no-probe")
        wait_for_steps(run, 1)
        return RunFolder(run).attempts()[-1]

    return start


def resume(run, *settings, **options):
    settings = (f"--set={setting}" for setting in settings)
    return cli("resume", run, "--no-probe", "--json", *settings, **options)


@pytest.mark.slow
def test_what_keeps_failing_is_given_up_with_its_first_cause(launch, run):
    attempt = launch(max_restarts=1, max_staleness=0)
    for _ in range(3):  # faults with steps between them never add up
        wait_until(lambda: attempt.marked("generator-1.ready"))
        wait_for_steps(run, len(attempt.run.steps()) + 3)
        os.kill(pid := pids_of(run)["generator-1"], signal.SIGKILL)
        wait_until(lambda: pids_of(run).get("generator-1") not in (None, pid))
    (run / "break-generator-0").touch()
    wait_until(attempt.given_up)
    status = cli_json("status", run)
    roles = {role["name"]: (role["state"], role["restarts"]) for role in status["roles"]}
    assert (roles["generator-0"], roles["generator-1"]) == (("failed", 1), ("running", 3))
    assert (status["state"], status["round"], status["restarts"]) == ("running", 1, 4)
    assert "given up: generator-0: fault 1 (the first of 2" in cli("status", run).stdout

    processes, log = processes_of(run), (run / "logs/generator-1.log").read_text()
    assert log.count("--- attempt 1, round 1") == 4
    attempt.dismiss("generator-1", Dismissal(log.split()[-1], "wrong weights", for_good=True))
    outcome = wait_until(attempt.outcome, 30)
    assert (
        outcome.state == "failed" and "no generator is left: generator-0: fault 1" in outcome.cause
    )
    assert attempt.run.saved_checkpoints() and all_gone(processes)


@pytest.mark.slow
@pytest.mark.chaos
@pytest.mark.parametrize("name", ["trainer-0", "reward"])
def test_a_role_that_the_run_needs_keeps_failing(name, launch, run):
    attempt = launch(max_restarts=2)
    (run / f"break-{name}").touch()
    outcome = wait_until(attempt.outcome, 60)
    assert outcome.state == "failed" and outcome.cause.startswith(
        f"{name}: fault 1 (the first of 3"
    )


@pytest.mark.slow
def test_a_plan_changes_in_flight_and_the_cap_counts_every_attempt(launch, run):
    attempt = launch()
    before, plan = wait_until(lambda: len(pids := pids_of(run)) == 5 and pids), attempt.run.plan
    kept, other = plan.generators
    added = other.model_copy(update={"number": 2, "devices": ("box/0/3",)})
    request_plan(attempt, plan := plan.model_copy(update={"generators": (kept, added)}), "more")
    after = wait_until(lambda: "generator-2" in (pids := pids_of(run)) and pids, 30)
    assert not psutil.pid_exists(before.pop("generator-1")) and before.items() < after.items()

    trainer = plan.trainer.model_copy(update={"recompute": not plan.trainer.recompute})
    request_plan(attempt, plan.model_copy(update={"trainer": trainer}), "a new layout")
    wait_until(lambda: pids_of(run).get("trainer-0") not in (None, before["trainer-0"]), 30)
    assert attempt.run.plan.trainer == trainer and "a new layout" in events_of(run, "round")[0]

    cli("stop", run)
    cost = cli_json("cost-report", run)
    assert cost["usd"] == pytest.approx(3 * 2 * cost["seconds"] / 3600, rel=0.01)
    assert "raise it with" in resume(run, f"max_usd={cost['usd'] / 2:f}", expect=2).stderr
    cap = cost["usd"] + 3 * 2 * 4 / 3600
    command = [COMMAND, "resume", run, "--no-probe", "--json", f"--set=max_usd={cap:f}"]
    (run / "attempts/1/plan.json").mkdir()  # a write that fails, as on a full disk
    resume(run, expect=2)
    (run / "attempts/1/plan.json").rmdir()
    rivals = [subprocess.Popen(command, stdout=subprocess.PIPE) for _ in range(2)]
    assert sorted(rival.wait(120) for rival in rivals) == [0, 2]
    status = cli_json("status", run)
    assert status["state"] == "stopped" and "max_usd" in status["cause"]
    assert status["checkpoint"] == status["step"] and len(attempt.run.attempts()) == 2
    assert cli_json("cost-report", run)["usd"] > cost["usd"] + (cap - cost["usd"]) / 2

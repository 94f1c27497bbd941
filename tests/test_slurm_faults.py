"""What the real SLURM does to jobs: preemption, lost nodes, time limits and scancel."""

import json
import os
import shutil
import signal

import psutil
import pytest
from support import (
    check_history,
    cli,
    cli_json,
    events_of,
    pids_of,
    stand_ins,
    wait_for_steps,
    wait_until,
    write_job,
    write_yaml,
)
from test_slurm import ask, blocking_job

from areal_hex.launcher.changes import request_plan
from areal_hex.spec.run import RunFolder
from areal_hex.spec.shipped import TEMPLATES

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("slurm")]

AWKWARD = 'a "b\'s" $(touch oops) `touch oops`;#'
PARTITIONS = {
    "grace": ["preemptmode=requeue", "gracetime=60"],
    AWKWARD: ["preemptmode=cancel"],
    "short": ["defaulttime=2"],
}


@pytest.fixture(scope="module", autouse=True)
def partitions(slurm):
    for name, settings in PARTITIONS.items():
        ask(
            "scontrol",
            "create",
            f"partition={name}",
            "nodes=h20-[1-6]",
            "prioritytier=1",
            *settings,
        )
    yield
    for name in PARTITIONS:
        ask("scontrol", "delete", f"partition={name}")


class Trial:
    """A trainer on the node h20-1, and a generator on each of the nodes that follow."""

    def __init__(self, folder, model):
        self.folder, self.model, self.run = folder, model, folder / AWKWARD

    def launch(self, trainer="spot", generators=("spot",), real=False, cluster=None, **job):
        pools = {
            f"p{number}": {
                "gpu": "h20",
                "gpus_per_node": 1,
                "usd_per_gpu_hour": 3600,
                "device": "cpu",
                "engine": "embedded",
                "slurm": {
                    "partition": partition,
                    "nodes": [f"h20-{number}"],
                    "setup": [f"export SETUP_OF_P{number}=1"],
                },
            }
            for number, partition in enumerate([trainer, *generators], 1)
        }
        python = {} if real else stand_ins(self.folder)
        values = {"pools": pools, "services": {"reward_workers": 1}, "python": python}
        cluster = write_yaml(self.folder / "cluster.yaml", values | (cluster or {}))
        placement = {"stages": ["p1"], "tp": 1, "dp": 1, "generator_pools": ["p2"]}
        job = {"steps": 100_000, "placement": placement, "replanning": {"enabled": False}} | job
        plan = cli_json("plan", write_job(self.folder, self.model, **job), "--cluster", cluster)
        plan["generators"] = [
            plan["generators"][0] | {"pool": name, "devices": [f"{name}/0/0"]}
            for name in list(pools)[1:]
        ]
        (self.folder / "plan.json").write_text(json.dumps(plan))
        cli("launch", "plan.json", "--run-dir", self.run, "--no-probe", cwd=self.folder)
        self.attempt = RunFolder(self.run).attempts()[-1]

    def job(self, name):
        jobs = self.attempt.launch().allocations
        return next((j.job_id for j in jobs if name in [p.name for p in j.processes]), None)

    def state(self, name):
        return ask("squeue", "-h", "-t", "all", "-j", self.job(name), "-o", "%T %r").strip()

    def trains(self, round_number=1):
        """Waits for two new steps in that round."""
        ready = self.attempt.path / f"rounds/{round_number}/reward.ready"
        wait_until(lambda: ready.exists() or self.attempt.outcome())
        wait_until(lambda: "trainer-0" in pids_of(self.run) or self.attempt.outcome())
        wait_for_steps(self.run, len(self.attempt.run.steps()) + 2)
        assert self.attempt.latest().round == round_number

    def saved_as_it_paused(self, round_number):
        event = wait_until(lambda: events_of(self.run, "round")[round_number - 1 :])[0]
        outcome = json.loads(
            (self.attempt.path / f"rounds/{round_number}/outcome.json").read_text()
        )
        last = [step.step for step in self.attempt.run.steps() if step.time < outcome["time"]][-1]
        assert event.endswith(f"starts from step {last}")
        return event

    def ends(self, *others):
        """Nothing is left, and the cost is that of every start that SLURM has seen."""
        wait_until(lambda: set(ask("squeue", "-h", "-o", "%i").split()) <= set(others), 90)
        wait_until(lambda: not self.processes(), 30)
        assert not list(self.folder.rglob("oops"))
        prefix = self.attempt.launch().allocations[0].job_name[:13]

        def agrees():
            lines = ask("sacct", "-XDPn", "-o", "JobName,ElapsedRaw,AllocTRES").splitlines()
            rows = [line.split("|") for line in lines if line.startswith(prefix)]
            seconds = sum(int(row[1]) for row in rows if "gres/gpu" in row[2])
            self.cost = cli_json("cost-report", self.run)
            return self.cost["usd"] == pytest.approx(seconds)

        wait_until(agrees, 60)
        status = cli_json("status", self.run)
        print(status["state"], status["step"], status["cause"], self.cost["usd"])
        print(*(f"{event.kind}: {event.text}" for event in self.attempt.run.events()), sep="\n")
        return status

    def stop(self, *others):
        cli("stop", self.run)
        status = self.ends(*others)
        assert (status["state"], status["cause"] or None) == ("stopped", None)
        return status

    def starts(self, pool):
        return sum(job["starts"] for job in self.cost["jobs"] if job["pool"] == pool)

    def processes(self):
        found = psutil.process_iter(["cmdline"])
        return [p for p in found if str(self.run) in " ".join(p.info["cmdline"] or ())]


@pytest.fixture
def trial(tmp_path, tiny_model):
    yield (trial := Trial(tmp_path, tiny_model("llama")))
    if (trial.run / "run.json").exists():
        cli("stop", trial.run, "--now")


def taken(*nodes):
    """By a job that preempts whatever it may."""
    return blocking_job("--partition=h20", f"--nodelist={','.join(nodes)}")


def test_a_trainer_that_is_preempted_for_good_is_submitted_again_by_a_generator(trial):
    trial.launch(trainer=AWKWARD, max_restarts=0)
    trial.trains()
    first = trial.job("trainer-0")
    with taken("h20-1"):
        wait_until(lambda: trial.job("trainer-0") != first, 60)
        assert cli_json("status", trial.run)["state"] == "pending"
    trial.trains(2)
    environment = psutil.Process(pids_of(trial.run)["trainer-0"]).environ()
    assert [key for key in environment if key.startswith("SETUP_OF")] == ["SETUP_OF_P1"]
    assert environment["SLURM_JOB_PARTITION"] == AWKWARD
    trial.stop()
    assert (trial.starts("p1"), trial.starts("p2")) == (2, 1)


@pytest.mark.chaos
def test_real_roles_outlive_preemption_a_lost_node_and_a_signal(trial):
    trial.launch(trainer="grace", real=True, max_restarts=0)
    trial.trains()
    trainer = pids_of(trial.run)["trainer-0"]
    with taken("h20-2"):
        wait_until(lambda: "generator-0" not in pids_of(trial.run))
    trial.trains()
    assert pids_of(trial.run)["trainer-0"] == trainer

    with taken("h20-1"):
        assert "signalled" in trial.saved_as_it_paused(1)
    trial.trains(2)

    ask("scontrol", "update", "nodename=h20-1", "state=down", "reason=test")
    try:
        wait_until(lambda: not pids_of(trial.run), 90)
    finally:
        ask("scontrol", "update", "nodename=h20-1", "state=resume")
    trial.trains(3)

    ask("scancel", "--signal=USR2", trial.job("trainer-0"))
    trial.saved_as_it_paused(3)
    trial.trains(4)
    check_history(trial.run, trial.stop()["step"], prompts=4, max_staleness=2)
    assert (trial.starts("p1"), trial.starts("p2")) == (4, 2)


@pytest.mark.chaos
def test_real_roles_outlive_the_partitions_default_time_limit(trial):
    trial.launch(trainer="short", generators=["short"], real=True, max_restarts=0)
    trial.trains()
    assert "near its time limit" in trial.saved_as_it_paused(1)
    trial.trains(2)
    check_history(trial.run, trial.stop()["step"], prompts=4, max_staleness=2)
    assert trial.starts("p1") == 2 <= trial.starts("p2")


@pytest.mark.chaos
def test_real_roles_finish_without_a_cancelled_pool_and_one_that_never_starts(trial):
    with taken("h20-4") as blocker:
        trial.launch(generators=["spot"] * 3, real=True, steps=100)
        wait_until(lambda: trial.attempt.marked("generator-1.ready"))
        ask("scancel", trial.job("generator-1"))
        wait_until(trial.attempt.outcome, 400)
        status = trial.ends(blocker)
    assert (status["state"], status["round"]) == ("finished", 1)
    assert "was cancelled" in events_of(trial.run, "given up")[0]
    check_history(trial.run, 100, prompts=4, max_staleness=2)
    assert [trial.starts(pool) for pool in ("p2", "p3", "p4")] == [1, 1, 0]


@pytest.mark.chaos
@pytest.mark.parametrize("services", [{}, {"slurm": {"partition": "cpu"}}])
def test_generators_give_way_while_the_trainer_is_in_the_queue(services, trial):
    timeouts = {"idle_seconds": 2, "start_seconds": 20}
    trial.launch(timeouts=timeouts, cluster={"services": services}, max_restarts=0)
    trial.trains()
    with taken("h20-1"):
        wait_until(lambda: trial.state("generator-0") == "PENDING Dependency", 90)
        with pytest.raises(AssertionError):
            wait_until(trial.attempt.outcome, timeouts["start_seconds"] + 5)
    trial.trains(2)
    wait_until(lambda: "generator-0" in pids_of(trial.run), 60)
    ask("scancel", trial.job("controller"))
    status = trial.ends()
    assert status["state"] == "stopped" and "was cancelled" in status["cause"]


@pytest.mark.chaos
def test_the_trainer_gives_way_while_every_generator_is_in_the_queue(trial):
    trial.launch(timeouts={"start_seconds": 15}, max_restarts=0)
    trial.trains()
    with taken("h20-2"):
        assert "every generator is in the queue" in trial.saved_as_it_paused(1)
        wait_until(lambda: trial.state("trainer-0") == "PENDING Dependency", 90)
    trial.trains(2)
    trial.stop()


@pytest.mark.chaos
def test_a_site_that_forbids_requeueing(trial, tmp_path):
    (folder := tmp_path / "templates").mkdir()
    text = (TEMPLATES / "job.sbatch.j2").read_text()
    (folder / "job.sbatch.j2").write_text(text.replace("--requeue", "--no-requeue"))
    trial.launch(cluster={"templates": str(folder)}, max_restarts=0)
    trial.trains()
    ask("scancel", "--signal=USR2", trial.job("trainer-0"))
    trial.trains(2)
    with taken("h20-1", "h20-2"):  # nobody outlives this, so it is up to the victims
        wait_until(lambda: len(events_of(trial.run, "resubmit")) >= 2, 60)
    trial.trains(3)
    wait_until(lambda: "generator-0" in pids_of(trial.run), 60)
    trial.stop()
    assert (trial.starts("p1"), trial.starts("p2")) == (3, 2)


@pytest.mark.chaos
def test_jobs_are_replaced_or_released_when_their_agent_or_generator_is_lost(trial):
    trial.launch(generators=["spot"] * 2, timeouts={"silence_seconds": 8}, max_restarts=2)
    trial.trains()
    released = wait_until(lambda: "generator-1" in pids_of(trial.run) and trial.job("generator-1"))
    (trial.run / "break-generator-1").touch()
    wait_until(lambda: released not in ask("squeue", "-h", "-o", "%i").split(), 60)
    for number, sign in enumerate((signal.SIGKILL, signal.SIGSTOP), 2):
        os.kill(psutil.Process(pids_of(trial.run)["controller"]).parents()[1].pid, sign)
        trial.trains(number)
    trial.stop()
    assert [trial.starts(pool) for pool in ("p1", "p2", "p3")] == [3, 1, 1]


@pytest.mark.chaos
def test_a_new_plan_replaces_only_the_jobs_that_differ(trial):
    trial.launch(generators=["spot"] * 2)
    trial.trains()
    plan, kept, trainer = trial.attempt.run.plan, trial.job("generator-0"), trial.job("trainer-0")
    request_plan(
        trial.attempt, plan := plan.model_copy(update={"generators": plan.generators[:1]}), ""
    )
    wait_until(lambda: len(ask("squeue", "-h").splitlines()) == 2, 60)
    assert trial.job("trainer-0") == trainer and trial.attempt.latest().round == 1

    stage = plan.trainer.stages[0].model_copy(update={"pool": "p3", "devices": ("p3/0/0",)})
    moved = plan.trainer.model_copy(update={"stages": (stage,)})
    request_plan(trial.attempt, plan.model_copy(update={"trainer": moved}), "a new layout")
    assert "a new layout" in trial.saved_as_it_paused(1)
    trial.trains(2)
    assert psutil.Process(pids_of(trial.run)["trainer-0"]).environ()["SLURMD_NODENAME"] == "h20-3"
    assert trial.job("generator-0") == kept

    other = plan.generators[0].model_copy(
        update={"pool": "p3", "devices": ("p3/0/0",), "number": 2}
    )
    request_plan(trial.attempt, plan.model_copy(update={"generators": (other,)}), "no job stays")
    trial.trains(3)
    trial.stop()


@pytest.mark.chaos
def test_real_roles_stop_at_the_cap_and_one_agent_asks_slurm_seldom(trial, tmp_path, monkeypatch):
    (folder := tmp_path / "bin").mkdir()
    for name in ("squeue", "sacct", "scontrol"):
        note = f'echo "$(date +%s) {name} $SLURM_JOB_ID" >>{tmp_path}/questions'
        (folder / name).write_text(f'#!/bin/bash\n{note}\nexec {shutil.which(name)} "$@"\n')
        (folder / name).chmod(0o755)
    with monkeypatch.context() as patch:
        patch.setenv("PATH", str(folder), prepend=os.pathsep)
        trial.launch(real=True, max_usd=300)  # a dollar a second for each GPU
    outcome = wait_until(trial.attempt.outcome, 400)
    status = trial.ends()
    assert status["state"] == "stopped" and "max_usd" in status["cause"]
    assert status["checkpoint"] == status["step"] > 0
    assert trial.cost["usd"] == pytest.approx(300, rel=0.15)
    asked = [line.split() for line in (tmp_path / "questions").read_text().splitlines()]
    steady = [words[1:] for words in asked if outcome.time - 90 < int(words[0]) < outcome.time - 1]
    assert len(steady) <= 3 and set(map(tuple, steady)) == {("squeue", trial.job("controller"))}

"""Whole runs on this machine, through the command line."""

import contextlib
import json
import os
import signal
import subprocess

import psutil
import pytest
from support import (
    COMMAND,
    LOW_TOKENS,
    all_gone,
    check_history,
    cli,
    cli_json,
    events_of,
    local_cluster,
    pids_of,
    processes_of,
    read_lines,
    wait_for_steps,
    wait_until,
    write_job,
)

pytestmark = pytest.mark.slow

WITH_EVAL = {"train": "train.jsonl", "eval": "train.jsonl", "max_prompt_tokens": 16}
TURNS = {
    "reward": LOW_TOKENS + "class Tool:\n    def step(self, response):\n        return 'w7 w8'\n",
    "environment": "reward.py:Tool",
    "generation": {"max_new_tokens": 64, "temperature": 0.7},
}


@pytest.fixture
def run(tmp_path):
    folder = tmp_path / "a run's $(folder)"
    yield folder
    if (folder / "run.json").exists():
        cli("stop", folder, "--now")


@pytest.fixture
def launch(tmp_path, tiny_model, device, run):
    def start(*options, family="llama", expect=0, cluster=None, **job):
        cluster = cluster or local_cluster(tmp_path, device)
        job = write_job(tmp_path, tiny_model(family), **job)
        return cli_json(
            "launch", job, "--cluster", cluster, "--run-dir", run, *options, expect=expect
        )

    return start


@pytest.mark.device
def test_a_run_learns_and_leaves_a_model_and_true_reports(launch, run, tiny_model):
    import transformers
    from tiny import load_reference, reference_logprobs

    status = launch(steps=30, data=WITH_EVAL, evaluation={"pass_mark": 0.6})
    assert (status["state"], status["step"]) == ("finished", 30)
    assert {role["role"] for role in status["roles"]} == {
        "controller",
        "generator",
        "trainer",
        "reward",
    }
    metrics, _ = check_history(run, steps=30, prompts=4, max_staleness=2)
    rewards = [line["reward_mean"] for line in metrics]
    assert sum(rewards[-6:]) / 6 > sum(rewards[:6]) / 6 + 0.15
    assert any(line["max_staleness"] for line in metrics)
    assert metrics[0]["logprob_gap"] < 1e-4
    first, *_, last = evaluations = read_lines(run / "evaluations.jsonl")
    assert [line["step"] // 10 for line in evaluations] == [0, 1, 2, 3] and first["step"] == 0
    assert last["pass_at"]["4"] >= last["accuracy"] > first["accuracy"] + 0.2
    assert status["evaluation"] == [last] and last["rows"] == 10

    before, after = load_reference(tiny_model("llama")), load_reference(run / "final")
    prompt = transformers.AutoTokenizer.from_pretrained(run / "final")(
        "<start> w10 w11 <end> <start>"
    ).input_ids
    high = list(range(60, 90))
    assert (
        reference_logprobs(after, prompt, high, 1).mean()
        < reference_logprobs(before, prompt, high, 1).mean() - 0.3
    )
    assert [path.name for path in sorted((run / "checkpoints").iterdir())] == [
        "step-00000020",
        "step-00000030",
    ]

    cost = cli_json("cost-report", run)
    tokens = sum(line["response_tokens"] for line in metrics)
    assert cost["seconds"] > metrics[-1]["time"] - metrics[0]["time"]
    assert (
        cost["usd"]
        == pytest.approx(2 * cost["seconds"] / 3600)
        == pytest.approx(2 * cost["gpu_hours"]["box"])
    )
    assert cost["tokens_per_s"] == pytest.approx(tokens / cost["seconds"])
    assert cost["usd_per_million_tokens"] == pytest.approx(cost["usd"] / tokens * 1e6)
    assert "finished, step 30 of 30" in cli("status", run).stdout
    assert "GPU hours" in cli("cost-report", run).stdout
    assert "never overwrites" in cli("launch", run / "plan.json", "--run-dir", run, expect=2).stderr


@pytest.mark.device
@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_without_staleness_every_token_matches_the_trainer(launch, run, precision):
    """Rules 3 and 5 as a user sees them: wrong weights, or a turn retokenised, would open a gap."""
    launch(family="qwen3", max_staleness=0, steps=4, precision=precision, **TURNS)
    metrics, _ = check_history(run, steps=4, prompts=4, max_staleness=0)
    assert sum(line["observed_tokens"] for line in metrics) > 0
    assert max(line["logprob_gap"] for line in metrics) < (1e-4 if precision == "fp32" else 0.1)


@pytest.mark.device
def test_sglang_trains_beside_the_trainer_on_one_device(
    launch, run, tmp_path, device, sglang_python
):
    cluster = local_cluster(tmp_path, device, engine="sglang", python={"generator": sglang_python})
    precision = "bf16" if device == "cuda" else "fp32"
    launch(family="qwen3", cluster=cluster, max_staleness=0, steps=3, precision=precision, **TURNS)
    metrics, _ = check_history(run, steps=3, prompts=4, max_staleness=0)
    assert sum(line["observed_tokens"] for line in metrics) > 0
    assert max(line["logprob_gap"] for line in metrics) < (1e-4 if precision == "fp32" else 0.1)


@pytest.mark.device
def test_weights_reach_generators_on_other_devices(launch, run, tmp_path, device):
    import torch

    gpus = min(torch.cuda.device_count(), 4) if device == "cuda" else 4
    if gpus < 2:
        pytest.skip("NCCL needs a card for each rank")
    placement = {"stages": ["box"], "tp": 2 if gpus == 4 else 1, "dp": 1}
    cluster = local_cluster(tmp_path, device, gpus)
    launch(cluster=cluster, placement=placement, max_staleness=0, steps=3, data=WITH_EVAL)
    assert [line["step"] for line in read_lines(run / "evaluations.jsonl")] == [0, 3]
    metrics, _ = check_history(run, steps=3, prompts=4, max_staleness=0)
    assert max(line["logprob_gap"] for line in metrics) < 1e-4


@pytest.mark.device
def test_experts_train_in_stages_of_different_tp(launch, run, tmp_path, tiny_model, device):
    import torch
    from tiny import load_reference

    if device == "cuda" and torch.cuda.device_count() < 7:
        pytest.skip("NCCL needs a card for each rank")
    placement = {"stages": ["box", "box"], "tp": [2, 1], "dp": 1, "cp": 2, "ep": 2}
    cluster = local_cluster(tmp_path, device, gpus=7)
    launch(family="qwen3_moe", cluster=cluster, placement=placement, max_staleness=0, steps=3)
    trainer = json.loads((run / "plan.json").read_text())["trainer"]
    assert ([s["tp"] for s in trainer["stages"]], trainer["cp"], trainer["ep"]) == ([2, 1], 2, 2)
    metrics, _ = check_history(run, steps=3, prompts=4, max_staleness=0)
    assert max(line["logprob_gap"] for line in metrics) < 1e-4

    before = load_reference(tiny_model("qwen3_moe")).state_dict()
    after = load_reference(run / "final").state_dict()
    # Six updates of Adam move every tensor, but no value by much more than six times the rate.
    assert all(0 < (after[name] - tensor).abs().max() < 0.07 for name, tensor in before.items())


def test_stop_crash_and_resume_train_every_prompt_once(launch, run, tmp_path):
    """Rule 2 across attempts, the last under another layout, with a critic and a reference."""
    more = {"algorithm": {"preset": "ppo", "kl": 0.01}, "evaluation": {"every_steps": 2}}
    launch("--no-wait", steps=100_000, checkpoint={"every_steps": 100_000}, data=WITH_EVAL, **more)
    wait_for_steps(run, 2)
    assert "still under way" in cli("resume", run, expect=2).stderr
    processes = processes_of(run)
    stopped = cli_json("stop", run)
    assert stopped["state"] == "stopped" and stopped["checkpoint"] == stopped["step"] >= 2
    assert all_gone(processes)
    saved = read_lines(run / "metrics.jsonl")

    cli("resume", run, "--no-wait", "--set", "max_restarts=0")
    wait_for_steps(run, len(saved) + 2)
    processes, status = processes_of(run), cli_json("status", run)
    assert status["state"] == "running"
    os.kill(
        next(role["pid"] for role in status["roles"] if role["role"] == "trainer"), signal.SIGKILL
    )
    assert all_gone(processes)
    failed = cli_json("status", run)
    assert failed["state"] == "failed" and "trainer-0: killed by signal 9" in failed["cause"]
    assert [role["name"] for role in failed["roles"] if role["state"] == "failed"] == ["trainer-0"]

    assert "cannot change its seed" in cli("resume", run, "--set", "seed=1", expect=2).stderr
    total, cluster = len(saved) + 4, local_cluster(tmp_path, "cpu", gpus=3)
    settings = ("--set", f"steps={total}", "--set", "placement={stages: [box, box], tp: 1, dp: 1}")
    assert cli_json("resume", run, "--cluster", cluster, *settings)["state"] == "finished"
    metrics, _ = check_history(run, steps=total, prompts=4, max_staleness=2)
    assert metrics[: len(saved)] == saved
    assert metrics[len(saved)]["logprob_gap"] < 1e-4
    assert metrics[len(saved)]["measures"]["kl"] > 1e-3, "the reference is still the first model"
    evaluated = [line["step"] for line in read_lines(run / "evaluations.jsonl")]
    assert evaluated == sorted(set(evaluated)) and evaluated[-1] == total
    assert [job["attempt"] for job in cli_json("cost-report", run)["jobs"]] == [1, 2, 3]
    assert "--set steps=" in cli("resume", run, expect=2).stderr


def test_a_failed_grading_is_not_a_score_and_a_group_without_signal_is_filtered(launch, run):
    reward = LOW_TOKENS.replace("score", "share") + (
        "\ndef score(response, answer):\n"
        "    return float('nan') if answer == 3 else answer == 5 or share(response)\n"
    )
    assert launch(reward=reward, algorithm="dapo")["failed_groups"] >= 2
    metrics, groups = check_history(run, steps=6, prompts=4, max_staleness=2)
    assert {kind for line in metrics for kind in line["grading_failures"]} == {"not_finite"}
    assert {g["outcome"] for g in groups if g["row"] == 5} == {"filtered"}
    assert {g["outcome"] for g in groups if g["row"] == 3} == {"failed"}
    assert all(g["row"] == 3 and "nan" in g["reason"] for g in groups if g["outcome"] == "failed")


def test_a_reward_that_always_fails_ends_the_run_with_its_reason(launch):
    status = launch(reward="def score(row):\n    return row['label']\n", expect=1)
    assert status["state"] == "failed" and "KeyError: 'label'" in status["cause"]


def test_a_run_outlives_a_hang_and_two_deaths(launch, run):
    """Rule 7, and rule 8 while the run is up: nothing listens beyond the loopback address."""
    launch("--no-wait", steps=100_000, timeouts={"silence_seconds": 6})
    wait_for_steps(run, 1)
    processes = processes_of(run)
    listening = [
        c.laddr.ip for p in processes for c in p.net_connections() if c.status == psutil.CONN_LISTEN
    ]
    assert listening and set(listening) == {"127.0.0.1"}
    first = pids_of(run)
    os.kill(first["reward"], signal.SIGSTOP)
    os.kill(first["generator-0"], signal.SIGKILL)
    wait_until(lambda: len(events_of(run, "restart")) == 2, seconds=60)
    wait_for_steps(run, len(read_lines(run / "metrics.jsonl")) + 10)
    assert pids_of(run)["trainer-0"] == first["trainer-0"]

    processes += processes_of(run)
    os.kill(first["trainer-0"], signal.SIGKILL)
    assert all_gone(processes)
    wait_until((run / "attempts/1/rounds/2/trainer.ready").exists)
    wait_for_steps(run, len(read_lines(run / "metrics.jsonl")) + 2)
    status = cli_json("stop", run)
    assert (status["state"], status["round"], status["restarts"]) == ("stopped", 2, 3)
    assert "trainer-0: killed by signal 9" in events_of(run, "round")[0]
    check_history(run, steps=status["step"], prompts=4, max_staleness=2)


@pytest.mark.parametrize("victim", ["command", "agent"])
def test_nothing_outlives_the_processes_in_charge(victim, tmp_path, tiny_model, run):
    job, cluster = (
        write_job(tmp_path, tiny_model("llama"), steps=100_000),
        local_cluster(tmp_path, "cpu"),
    )
    with subprocess.Popen(
        [COMMAND, "launch", job, "--cluster", cluster, "--run-dir", run, "--json"]
    ) as command:
        wait_until(lambda: (run / "attempts/1/rounds/1/controller.address").exists())
        for process in (processes := processes_of(run)):
            with contextlib.suppress(psutil.NoSuchProcess):
                process.suspend()
        agent = json.loads((run / "attempts/1/launch.json").read_text())["owner"]["pid"]
        os.kill(command.pid if victim == "command" else agent, signal.SIGKILL)
        assert command.wait(30) == (-signal.SIGKILL if victim == "command" else 1)
    assert all_gone(processes)
    assert cli_json("status", run)["state"] == "failed"

"""The real SLURM, with pools of pretend GPUs that compute on the CPU."""

import contextlib
import json
import re
import subprocess

import psutil
import pytest
from support import (
    all_gone,
    check_history,
    cli,
    cli_json,
    events_of,
    processes_of,
    wait_for_steps,
    wait_until,
    write_job,
    write_yaml,
)

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("slurm")]

PRICES = {"h800": 5.28, "h20": 1.85}


def ask(*command):
    return subprocess.run(command, capture_output=True, text=True, check=True).stdout


@pytest.fixture
def run(tmp_path):
    folder = tmp_path / 'a "run\'s" $(touch oops) #1'
    yield folder
    if (folder / "run.json").exists():
        cli("stop", folder, "--now")


def two_pools(folder, pool=None, words=None, **changes):
    pools = {
        name: {
            "gpu": name,
            "nodes": 2,
            "gpus_per_node": 2,
            "usd_per_gpu_hour": price,
            "device": "cpu",
            "slurm": {"partition": name, "gres": f"gpu:{name}", "cpus_per_gpu": 1} | (words or {}),
        }
        | (pool or {})
        for name, price in PRICES.items()
    }
    return write_yaml(
        folder / "cluster.yaml", {"pools": pools, "services": {"reward_workers": 1}} | changes
    )


def check_sglang_is_private(processes, run):
    """Rule 8: the server's key is in no command line or log."""
    server = next(p for p in processes if "areal_hex.generator.sglang_server" in p.cmdline())
    key = server.environ().get("SGLANG_ADMIN_API_KEY")
    assert key and not any(key in " ".join(process.cmdline()) for process in processes)
    assert not any(key in log.read_text() for log in (run / "logs").iterdir())
    listening = [
        c.laddr for p in processes for c in p.net_connections() if c.status == psutil.CONN_LISTEN
    ]
    assert {address.ip for address in listening} == {"127.0.0.1"}


def test_sglang_and_a_trainer_across_two_pools(
    tmp_path, tiny_model, sglang_python, run, monkeypatch
):
    cluster = two_pools(
        tmp_path,
        pool={"engine": "sglang"},
        python={"generator": sglang_python},
        services={"slurm": {"partition": "cpu"}, "reward_workers": 1, "usd_per_cpu_hour": 0.5},
    )
    job = write_job(
        tmp_path,
        tiny_model("llama"),
        batch={"prompts": 2, "responses_per_prompt": 4, "minibatches": 2},
        generation={"max_new_tokens": 300, "temperature": 0.7},
        optimizer={"lr": 0.001},
        placement={
            "stages": ["h800", "h20"],
            "tp": 1,
            "dp": 1,
            "generator_pools": ["h20"],
            "generator_tp": 2,
        },
    )
    cli("plan", job, "--cluster", cluster, "-o", tmp_path / "plan.json")
    monkeypatch.setenv("SLURM_CPU_BIND", "mask_cpu:nonsense")  # as from inside another job
    assert cli_json("launch", tmp_path / "plan.json", "--run-dir", run, cwd=tmp_path)["state"] in (
        "pending",
        "running",
    )
    monkeypatch.delenv("SLURM_CPU_BIND")

    wait_for_steps(run, 1)
    processes = processes_of(run)
    check_sglang_is_private(processes, run)
    wait_until(lambda: not ask("squeue", "--noheader"))
    status = cli_json("status", run)
    assert status["state"] == "finished", status
    assert len({role["job_id"] for role in status["roles"]}) == 4
    assert all_gone(processes) and not list(tmp_path.rglob("oops"))
    metrics, _ = check_history(run, steps=6, prompts=2, max_staleness=2)
    assert sum(line["interruptions"] for line in metrics) > 0
    assert metrics[0]["logprob_gap"] < 1e-4
    assert (run / "final/model.safetensors.index.json").exists()

    ids = ",".join({role["job_id"] for role in status["roles"]})

    def accounted():
        lines = ask("sacct", "-XDPn", "-j", ids, "-o", "State,ElapsedRaw,AllocTRES").splitlines()
        return (
            [line.split("|") for line in lines]
            if all(x.startswith("COMPLETED") for x in lines)
            else None
        )

    hours, usd = dict.fromkeys(PRICES, 0.0), 0.0
    for _, seconds, resources in wait_until(accounted, seconds=60):
        held = dict(item.split("=") for item in resources.split(","))
        for pool in PRICES:
            hours[pool] += int(held.get(f"gres/gpu:{pool}", 0)) * int(seconds) / 3600
        usd += 0 if "gres/gpu" in held else int(held["cpu"]) * int(seconds) / 3600 * 0.5
    cost = cli_json("cost-report", run)
    assert min(hours.values()) > 0 and cost["gpu_hours"] == pytest.approx(hours)
    assert cost["usd"] == pytest.approx(usd + sum(hours[pool] * PRICES[pool] for pool in PRICES))


def test_a_job_over_named_nodes_and_a_cancelled_one_leave_nothing(
    tmp_path, tiny_model, run, monkeypatch
):
    cluster = two_pools(tmp_path, pool={"gpus_per_node": 1})
    cluster.write_text(
        cluster.read_text().replace(
            "partition: h800", "partition: h800\n      nodes: [h800-2, h800-1]"
        )
    )
    placement = {"stages": ["h800"], "tp": 1, "dp": 2}
    model, gentle = tiny_model("llama"), {"precision": "bf16", "optimizer": {"lr": 1e-5}}
    job = write_job(tmp_path, model, steps=100_000, placement=placement, **gentle)
    cli("launch", job, "--cluster", cluster, "--run-dir", run)
    wait_for_steps(run, 5)
    log = (run / "logs/generator-0.log").read_text()
    sizes = re.findall(r"version [1-9]\d* verified \((\d+) bytes", log)
    assert min(map(int, sizes)) < (model / "model.safetensors").stat().st_size / 20  # changes
    processes, roles = processes_of(run), {r["name"]: r for r in cli_json("status", run)["roles"]}
    assert psutil.Process(roles["trainer-0"]["pid"]).environ()["SLURMD_NODENAME"] == "h800-2"
    assert cli_json("cost-report", run)["usd"] > 0
    with monkeypatch.context() as patch:
        patch.setenv("SQUEUE_PARTITION", "cpu")  # a user's own filter must not hide our jobs
        assert cli_json("status", run)["state"] == "running"
    ask("scancel", roles["generator-0"]["job_id"])
    wait_until(lambda: events_of(run, "given up"), seconds=60)
    ask("scancel", roles["trainer-0"]["job_id"])
    wait_until(lambda: not ask("squeue", "--noheader"), seconds=60)
    status = cli_json("status", run)
    assert status["state"] == "stopped" and "was cancelled" in status["cause"]
    assert all_gone(processes)


@contextlib.contextmanager
def blocking_job(*options):
    fixed = ("--parsable", "--exclusive", "--output=/dev/null", "--wrap=sleep 900")
    blocker = ask("sbatch", *options, *fixed).strip()
    try:
        wait_until(lambda: ask("squeue", "-h", "-j", blocker, "-o", "%T").strip() == "RUNNING")
        yield blocker
    finally:
        ask("scancel", blocker)


@contextlib.contextmanager
def occupied(partition, nodes):
    try:
        with blocking_job(f"--partition={partition}", f"--nodes={nodes}") as blocker:
            yield blocker
    finally:
        wait_until(lambda: not ask("squeue", "--noheader"))


def test_a_pool_that_never_starts_ends_the_run_and_stop_clears_the_queue(tmp_path, tiny_model, run):
    placement = {"stages": ["h20"], "dp": 1, "tp": 1, "generator_pools": ["h800"]}
    limits = {"timeouts": {"queue_seconds": 5}}
    job = write_job(tmp_path, tiny_model("llama"), placement=placement, **limits)
    with occupied("h800", 2) as blocker:
        status = cli_json(
            "launch", job, "--cluster", two_pools(tmp_path), "--run-dir", run, "--wait", expect=1
        )
        assert "(generator-h800.0) did not start within 5 s" in status["cause"]
        assert ask("squeue", "-h", "-o", "%i").split() == [blocker]

        cli("resume", run, "--set", "timeouts.queue_seconds=300")
        status = cli_json("status", run)
        assert status["state"] == "pending"
        assert {role["state"] for role in status["roles"] if role["role"] == "generator"} == {
            "pending"
        }
        assert cli_json("stop", run)["state"] == "stopped"
        assert ask("squeue", "-h", "-o", "%i").split() == [blocker]


def test_the_services_wait_in_the_queue_until_a_gpu_job_starts(tmp_path, tiny_model, run):
    placement = {"stages": ["h800"], "dp": 1, "tp": 1, "generator_pools": ["h800"]}
    job = write_job(tmp_path, tiny_model("llama"), placement=placement)
    cluster = two_pools(tmp_path, services={"slurm": {"partition": "cpu"}})
    with occupied("h800", 2):
        cli("launch", job, "--cluster", cluster, "--run-dir", run)
        wait_until(lambda: cli_json("status", run)["roles"][-1]["reason"] == "Dependency", 30)
        kept = run / "attempts/1/environment.json"
        assert kept.stat().st_mode & 0o777 == 0o600
        ask("scancel", *reversed([role["job_id"] for role in cli_json("status", run)["roles"]]))
        wait_until(lambda: cli_json("status", run)["state"] == "stopped" and not kept.exists(), 30)


def test_a_gpu_pool_without_a_gpu_fails_and_never_uses_the_cpu(tmp_path, tiny_model, run):
    cluster = two_pools(
        tmp_path, pool={"device": "cuda"}, words={"setup": ["export CUDA_VISIBLE_DEVICES=99"]}
    )
    placement = {"stages": ["h20"], "dp": 1, "tp": 1}
    job = write_job(tmp_path, tiny_model("llama"), placement=placement, max_restarts=0)
    status = cli_json("launch", job, "--cluster", cluster, "--run-dir", run, "--wait", expect=1)
    assert "needs a GPU" in status["cause"] and not ask("squeue", "--noheader")


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ({"partition": "h801"}, "invalid partition"),
        ({"gres": "gpu:v100"}, "node configuration is not available"),
        ({"time": "3-00:00:00"}, "past the partition's limit of 2-00:00:00"),
    ],
)
def test_what_slurm_would_refuse_is_found_before_submitting(
    words, cause, tmp_path, tiny_model, run
):
    job, cluster = write_job(tmp_path, tiny_model("llama")), two_pools(tmp_path, words=words)
    assert cause in cli("launch", job, "--cluster", cluster, "--run-dir", run, expect=2).stderr
    assert not run.exists() and not ask("squeue", "--noheader")


@pytest.mark.parametrize("size", ["1.5b", "7b", "14b"])
def test_sbatch_accepts_the_paper_jobs(size, tmp_path, monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    (tmp_path / "maths.jsonl").write_text(json.dumps({"prompt": "What is 1 + 1?", "answer": "2"}))
    options = ("--cluster", "paper", "--set", "data.train=maths.jsonl", "--dry-run")
    scripts = cli_json("launch", f"r1-distill-{size}", *options, cwd=tmp_path)["scripts"]
    assert len(scripts) >= 2
    for script in scripts:
        ask("sbatch", "--test-only", script)
    assert not ask("squeue", "--noheader")

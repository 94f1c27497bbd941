"""Files as people write them give the clean result, or exit 2 with the cause."""

import json
import sys

import pytest

from areal_hex.cli.main import main
from areal_hex.launcher.slurm import time_limit_seconds
from areal_hex.spec.cluster import load_cluster
from areal_hex.spec.job import load_job
from areal_hex.spec.machine import this_machine

JOB = "model: deepseek-ai/DeepSeek-R1-Distill-Qwen-7B\ndata: {train: train.jsonl}\n"
CLUSTER = "pools:\n  a: {gpu: h100, nodes: 2, gpus_per_node: 8, usd_per_gpu_hour: 2}\n"
ROW = '{"prompt": "1 + 1?", "answer": 2}\n'
BOMB = "a0: &a0 [x, x]\n" + "".join(
    f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}, *a{n}]\n" for n in range(40)
)


@pytest.fixture
def command(tmp_path, monkeypatch, capsys):
    """Runs the command line in this process, and returns its exit code and output."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "no-models"))

    def run(*arguments, job=JOB, cluster=CLUSTER, data=ROW):
        for name, text in (("job.yaml", job), ("cluster.yaml", cluster), ("train.jsonl", data)):
            (tmp_path / name).write_bytes(text if isinstance(text, bytes) else text.encode())
        monkeypatch.setattr(sys, "argv", ["areal-hex", *arguments])
        with pytest.raises(SystemExit) as exited:
            main()
        return exited.value.code, "".join(capsys.readouterr())

    return run


DRY_RUN = ("launch", "job.yaml", "--cluster", "cluster.yaml", "--run-dir", "run", "--dry-run")


@pytest.mark.parametrize(
    ("files", "cause"),
    [
        (
            {"job": JOB + "max_stalness: 2"},
            "job.yaml: unknown key 'max_stalness'; did you mean 'max_staleness'?",
        ),
        (
            {"job": JOB + "batch: {promts: 2}"},
            "job.yaml: batch: unknown key 'promts'; did you mean 'prompts'?",
        ),
        ({"job": JOB + "steps: 1\nsteps: 2"}, "line 4: 'steps' is given twice"),
        ({"job": JOB + "steps: yes"}, "'steps' needs a number"),
        ({"job": JOB + "placement: {dp: yes}"}, "'dp' needs a number"),
        ({"job": JOB.replace("train.jsonl", "~nobody-here/a")}, "no such file"),
        ({"job": JOB + "optimizer: {lr: .nan}"}, "optimizer.lr"),
        ({"job": JOB + "batch:\n\tprompts: 2"}, "indent with spaces"),
        (
            {"job": JOB + "batch: {prompts: 1, minibatches: 9}"},
            "8 responses cannot fill 9 minibatches",
        ),
        ({"job": JOB + "generation: {max_new_tokens: 200000}"}, "context of 131072"),
        ({"job": JOB + "reward: absent.py:score"}, "absent.py: no such file"),
        (
            {"job": JOB + "environment: json.JSONDecoder"},
            "environment: json.JSONDecoder must be a class with a method `step",
        ),
        ({"job": JOB + "reward: maths"}, "reward: 'maths' is not a reward"),
        ({"job": JOB + "placement: {stages: [b]}"}, "no pool 'b'"),
        ({"job": JOB + "placement: {tp: 8}"}, "No trainer layout agrees"),
        ({"job": "model: ./absent"}, "absent is not a folder"),
        ({"job": ""}, "job.yaml: the file is empty"),
        ({"job": BOMB}, "past the limit"),
        ({"job": "a: " + "[" * 30 + "]" * 30}, "past the limit"),
        ({"job": "#" * 2_000_000}, "larger than the limit"),
        ({"job": JOB.replace("train.jsonl", "absent.jsonl")}, "absent.jsonl: no such file"),
        ({"job": JOB.partition("data")[0]}, "data.train is needed"),
        (
            {"cluster": CLUSTER.replace("h100", "h1000")},
            "pools.a.gpu: unknown GPU 'h1000'; did you mean 'h100'?",
        ),
        (
            {"cluster": CLUSTER.replace("hour: 2", "hour: -2")},
            "pools.a.usd_per_gpu_hour: should be greater",
        ),
        (
            {"cluster": CLUSTER.replace("nodes: 2", "nodes: 1000000000")},
            "pools.a.nodes: should be less",
        ),
        ({"cluster": CLUSTER.replace("nodes: 2", "nodes: 4000")}, "32,000 GPUs, past the limit"),
        ({"cluster": CLUSTER.replace("2}", "2, slurm: {gres: 'gpu:h100:8'}}")}, "write 'gpu:h100'"),
        ({"cluster": CLUSTER.replace("2}", '2, slurm: {qos: "a\\nreboot"}}')}, "one line of text"),
        (
            {"cluster": CLUSTER + "links: [{between: [a/0, a/1], gb_per_s: 1}]"},
            "pools.a.slurm.nodes",
        ),
        (
            {"cluster": "pools: {a: {gpu: l4, gpus_per_node: 2}}"},
            "7.62 billion parameters × 2 bytes = 15.2 GB",
        ),
        ({"data": "\n \n"}, "train.jsonl: the data set is empty"),
        ({"data": ROW + '{"prompt": "2 + 2?"}'}, "no answer: row 1 (line 2)"),
        ({"data": ROW + '\n{"task": "2 + 2?"}'}, "row 1 (line 3): its columns are task"),
        ({"data": "prompt,answer\n"}, "or a file named .json, .parquet, .csv"),
        ({"data": f"[\n{ROW}"}, "line 3: not JSON (Expecting value), or cut short"),
        ({"data": '{"Question": " ", "answer": 1}'}, "(line 1): `Question` is empty"),
        ({"job": JOB.replace("train.jsonl", "[a.csv, {path: b.csv, weight: 2}]")}, "or none"),
        ({"job": JOB.replace("train.jsonl", "{path: train.jsonl, split: a}")}, "only a folder"),
        ({"job": JOB.replace("train.jsonl", "{file: train.jsonl}")}, "unknown key 'file'"),
        ({"job": JOB + "batch.prompts: 4"}, "write `prompts:` indented under `batch:`"),
        ({"job": JOB + "optimizer: {lr: 0,001}"}, "a comma splits a number"),
        ({"job": JOB + "batch:\n\xa0\xa0prompts: 4"}, "line 4: has a non-breaking space"),
        ({"job": JOB + "steps:250\n"}, "line 3: write `key: value`, with a space"),
        ({"job": f"```yaml\n{JOB}```"}, "line 1: remove the ``` lines"),
        ({"cluster": CLUSTER.replace("h100", "a100")}, "write a100-40 or"),
        ({"data": "[" * 100_000}, "nested too deeply"),
        ({"data": ROW.encode("utf-16")}, "UTF-8"),
    ],
)
def test_a_mistake_exits_2_and_names_its_cause(files, cause, command, tmp_path):
    code, output = command(*DRY_RUN, **files)
    assert code == 2 and cause in output
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (("plan", "quikstart"), "did you mean 'quickstart'?"),
        (("plan", "job.yaml", "--cluster", "absent.yaml"), "absent.yaml: no such file"),
        (("plan", "job.yaml", "--set", "steps"), "key=value"),
        (("plan", "job.yaml", "--set", "optimizer.lrr=1"), "did you mean 'lr'?"),
        (("plan", "job.yaml", "--budget", "-1"), "--budget must be"),
        (("plan", "job.yaml", "-o", "job.yaml"), "would overwrite"),
        (("status", "."), "not a run folder"),
        (("launch", "job.yaml", "--cluster", "cluster.yaml", "--run-dir", "."), "never overwrites"),
    ],
)
def test_a_wrong_argument_exits_2(arguments, cause, command):
    code, output = command(*arguments)
    assert code == 2 and cause in output


def test_json_output_is_the_stored_plan_and_launches(command, tmp_path):
    code, output = command(
        "plan", "job.yaml", "--cluster", "cluster.yaml", "-o", "plan.json", "--json"
    )
    assert code == 0 and output == (tmp_path / "plan.json").read_text()
    code, output = command(
        "launch", "plan.json", "--run-dir", "run", "--dry-run", "--json", "--set", "steps=7"
    )
    stored, launched = (
        json.loads(path.read_text())
        for path in (tmp_path / "plan.json", tmp_path / "run/plan.json")
    )
    assert code == 0 and json.loads(output.partition("\n")[0])["scripts"]
    hours = [
        plan.pop("predicted")["run_hours"] / plan["job"]["steps"] for plan in (stored, launched)
    ]
    assert hours[0] == pytest.approx(hours[1])
    assert launched == stored | {"job": stored["job"] | {"steps": 7}}


def test_a_revised_plan_keeps_its_budget(command):
    plan = ("plan", "job.yaml", "--cluster", "cluster.yaml", "--budget", "17", "-o", "plan.json")
    assert command(*plan)[0] == 0
    _, output = command("plan", "plan.json", "--set", "batch.prompts=512", "--json")
    assert json.loads(output)["predicted"]["usd_per_hour"] <= 17


def test_site_words_reach_the_script_as_text(command, tmp_path):
    words = "slurm: {account: 0123, time: 4:00:00, constraint: 'a|b \"c\" $(d)', "
    words += "setup: module load cuda}"
    assert command(*DRY_RUN, cluster=CLUSTER.replace("2}", f"2, {words}}}"))[0] == 0
    lines = next(tmp_path.glob("run/scripts/*.sbatch")).read_text().splitlines()
    assert {"#SBATCH --account=0123", "#SBATCH --time=4:00:00", "module load cuda"} <= set(lines)
    assert '#SBATCH --constraint="a|b \\"c\\" $(d)"' in lines


@pytest.mark.parametrize(
    ("limit", "advice"),
    [("0:01", "requeued before each limit"), ("1-0", None), ("0", None)],
)
def test_a_time_limit_of_too_few_steps_draws_a_warning(limit, advice, command):
    cluster = CLUSTER.replace("2}", f"2, slurm: {{time: '{limit}'}}}}")
    code, output = command(*DRY_RUN, "--set", "steps=1000000", cluster=cluster)
    assert code == 0 and ("pools.a.slurm.time" in output) == bool(advice)
    assert not advice or advice in output


def test_a_site_can_replace_the_template(command, tmp_path):
    (tmp_path / "ours").mkdir()
    (tmp_path / "ours/job.sbatch.j2").write_text("# {{ job.pool }} on {{ slurm.gres }}")
    assert command(*DRY_RUN, cluster=CLUSTER + "templates: ours")[0] == 0
    assert {path.read_text() for path in tmp_path.glob("run/scripts/*.sbatch")} == {"# a on gpu"}


def test_a_job_as_typed_equals_the_clean_one(tmp_path, monkeypatch):
    (tmp_path / "clean.yaml").write_text(
        JOB + "optimizer: {lr: 0.000001}\nsteps: 1000\nprecision: bf16"
    )
    typed = (
        "\ufeff# mine\n\n"
        + JOB.replace("data", "Data")
        + "Optimizer:\n  LR: 1e-6\nsteps: 1e3\nprecision: BF16\nbatch:\n"
    )
    (tmp_path / "typed.yaml").write_bytes(typed.replace("\n", "\r\n").encode())
    job = load_job(tmp_path / "typed.yaml")
    assert job == load_job(tmp_path / "clean.yaml")
    assert job.data.train[0].path == str(tmp_path / "train.jsonl")

    monkeypatch.chdir("/usr")
    changed = load_job(tmp_path / "typed.yaml", ["optimizer.lr=2e-5", "data.train=my: rows.jsonl"])
    assert changed.optimizer.lr == 2e-5 and changed.data.train[0].path == "/usr/my: rows.jsonl"


def test_a_gpu_is_a_name_or_an_override(tmp_path):
    pools = "pools:\n  a: {gpu: H100 PCIe, gpus_per_node: 1}\n"
    pools += "  b: {gpu: {name: h20, memory_gb: 141}, gpus_per_node: 1}"
    (tmp_path / "cluster.yaml").write_text(pools)
    a, b = load_cluster(tmp_path / "cluster.yaml").pools.values()
    assert (a.gpu.name, b.gpu.memory_gb, b.gpu.tflops) == ("h100-pcie", 141, 148)


def test_slurm_time_limits():
    texts = ("90", "1:30", "2:00:00", "1-2", "1-00:30", "infinite")
    assert list(map(time_limit_seconds, texts)) == [5400, 90, 7200, 93_600, 88_200, float("inf")]


@pytest.mark.parametrize(
    ("card", "name", "bf16"),
    [
        ("NVIDIA H100 80GB HBM3, 81559, 9.0", "h100", True),
        ("NVIDIA H100 PCIe, 81559, 9.0", "h100-pcie", True),
        ("NVIDIA A100-SXM4-40GB, 40960, 8.0", "a100-40", True),
        ("NVIDIA GeForce RTX 4090, 24564, 8.9", "rtx4090", True),
        ("Tesla V100-SXM2-32GB, 32768, 7.0", "v100-32", False),
        ("Tesla P40, 24576, 6.1", "Tesla P40", False),
    ],
)
def test_this_machines_gpus_come_from_nvidia_smi(card, name, bf16, tmp_path, monkeypatch):
    (tmp_path / "nvidia-smi").write_text(
        "#!/bin/sh\n" + "".join(f"echo '{n}, GPU-{n}, {card}'\n" for n in range(3))
    )
    (tmp_path / "nvidia-smi").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "2,0")
    pool = this_machine().pools["local"]
    assert (pool.gpu.name, pool.gpu.bf16, pool.gpus, pool.device) == (name, bf16, 2, "cuda")

"""What a resumed run may change, and that stopping changes nothing."""

import json
import os
import shutil
import sys
import tarfile
from pathlib import Path

import numpy as np
import pytest
from layouts import Layout, with_layout
from safetensors.numpy import load_file, save_file
from support import (
    LOW_TOKENS,
    all_gone,
    check_history,
    cli,
    cli_json,
    local_cluster,
    plan_for,
    processes_of,
    read_lines,
    wait_for_steps,
    wait_until,
    write_job,
)
from test_history import fill
from test_parity import run_ranks

from areal_hex.cli.planning import resolve, revise
from areal_hex.launcher import resuming
from areal_hex.launcher.prepare import add_weights, prepare
from areal_hex.spec.errors import InputError
from areal_hex.spec.plan import Plan
from areal_hex.spec.records import CheckpointInfo, LedgerState, Outcome
from areal_hex.spec.run import RunFolder, write_record

pytestmark = pytest.mark.slow

# A finished run of two steps, as the first release wrote it. Never make it anew.
STORED = Path(__file__).with_name("stored-run.tar.xz")
ONE_RUNS_HOT = """#!{python}
import os, runpy, sys
if sys.argv[2] != "-m" or sys.argv[-2] != "1":
    os.execv(sys.executable, [sys.executable, *sys.argv[1:]])
from areal_hex.generator.batcher import Batcher
Batcher._temperature = property(lambda _: 2.0, lambda *_: None)
sys.argv = sys.argv[3:]
runpy.run_module(sys.argv[0], run_name="__main__")
"""
ONCE_BOTH_ARE_UP = """
import pathlib, time
def gated(response):
    while len(list(pathlib.Path({attempt!r}).glob("rounds/2/generator-*.ready"))) < 2:
        time.sleep(0.1)
    return score(response)
"""


@pytest.fixture
def run(tmp_path, tiny_model):
    """Launched, but for its processes."""
    job = write_job(tmp_path, shutil.copytree(tiny_model(), tmp_path / "model"))
    plan = resolve(str(job), str(local_cluster(tmp_path, "cpu")), [])
    (run := RunFolder(tmp_path / "run")).path.mkdir()
    add_weights(info := prepare(plan, run, print), plan)
    write_record(run.info_file, info)
    run.plan_file.write_text(plan.to_json())
    return run


def changes(run, *settings, cluster=None, **options):
    plan = revise(run.plan, run.plan_file, cluster, settings)
    return resuming.check(run, plan, Outcome("stopped", 0), **options)


def save(run, step):
    run.checkpoint(step).mkdir(parents=True)
    write_record(run.checkpoint(step) / "ledger.json", CheckpointInfo(ledger=LedgerState(step)))


def test_changes_are_noted_or_refused(run, tmp_path, tiny_model):
    save(run, 2)
    assert changes(run) == []
    cluster = str(local_cluster(tmp_path, "cpu", gpus=3))
    *keys, plan = changes(run, "precision=bf16", "optimizer.lr=0.5", cluster=cluster)
    assert keys == [
        "optimizer.lr changes from 0.01 to 0.5",
        'precision changes from "fp32" to "bf16"',
    ]
    assert plan.startswith("the plan changes from")
    for setting, refusal in {
        "seed=1": "cannot change its seed",
        f"model={tiny_model('llama')}": "cannot change its model",
        "algorithm=ppo": "cannot gain a critic",
        "steps=1": "has done 2 steps",
        "data.max_prompt_tokens=5": "prompt of row 1 .* longer than the 5 tokens",
    }.items():
        with pytest.raises(InputError, match=refusal):
            changes(run, setting)


def test_an_edited_data_file_is_refused_but_not_one_touched_moved_or_gone(run, tmp_path):
    (data := tmp_path / "train.jsonl").touch()
    moved = shutil.copy(data, tmp_path / "moved.jsonl")
    assert changes(run) == [] and len(changes(run, f"data.train={moved}")) == 1
    data.write_text(data.read_text().replace("w11", "w12", 1))
    with pytest.raises(InputError, match=r"train\.jsonl has changed .* --keep-data"):
        changes(run)
    assert changes(run, keep_data=True) == [f"{data} has changed; the run keeps its own copy"]
    data.rename(moved)
    assert changes(run) == []
    with pytest.raises(InputError, match=r"cannot change its data\.train"):
        changes(run, f"data.train={moved}")


@pytest.mark.parametrize("file", ["model.safetensors", "tokenizer.json"])
def test_another_model_under_the_same_path_is_refused_where_it_is_read(file, run, tmp_path):
    copy, path = shutil.copytree(tmp_path / "model", tmp_path / "copy"), tmp_path / "model" / file
    if file == "tokenizer.json":
        path.write_text(path.read_text().replace("w5", "x5"))
    else:
        tensors = load_file(path)
        tensors["lm_head.weight"] *= 1.01
        save_file(tensors, path, {"format": "pt"})
    with pytest.raises(InputError, match=f"{file} is not what this run began with"):
        changes(run)
    save(run, 2)
    assert changes(run) == []
    with pytest.raises(InputError, match=f"{file} is not what this run began with"):
        changes(run, "algorithm.kl=0.1")
    plan = revise(run.plan, run.plan_file, None, ["algorithm.kl=0.1", f"model={copy}"])
    resuming.record(run, plan, resuming.check(run, plan, Outcome("stopped", 0)))
    assert RunFolder(run.path).info.model_folder == str(copy) and len(run.events()) == 2


def test_a_stored_run_resumes_past_a_damaged_checkpoint_and_drops_a_wrong_generator(tmp_path):
    """Its model and data are long gone, and it goes on in another layout."""
    from tiny import load_reference

    with tarfile.open(STORED) as archive:
        archive.extractall(tmp_path, filter="data")
    run = RunFolder.open(tmp_path / "run")
    before, first = load_reference(run.final).state_dict(), read_lines(run.metrics_file)[0]
    os.truncate(next(run.checkpoint(2).glob("trainer/exp_avg/*.safetensors")), 2000)
    reward, python = tmp_path / "reward.py", tmp_path / "python"
    reward.write_text(LOW_TOKENS + ONCE_BOTH_ARE_UP.format(attempt=str(run.path / "attempts/2")))
    python.write_text(ONE_RUNS_HOT.format(python=sys.executable))
    python.chmod(0o755)
    plan = with_layout(json.loads(run.plan_file.read_text()), Layout(layers=(1,)))
    plan["generators"].append(plan["generators"][0] | {"devices": ["box/0/2"]})
    plan["cluster"]["pools"]["box"]["gpus_per_node"] = 3
    plan["cluster"]["python"]["generator"] = str(python)
    plan["job"] |= {"steps": 20, "max_staleness": 0, "reward": f"{reward}:gated"}
    (tmp_path / "plan.json").write_text(json.dumps(plan))

    assert cli_json("resume", run.path, "--plan", tmp_path / "plan.json")["state"] == "finished"
    metrics, _ = check_history(run.path, steps=20, prompts=4, max_staleness=2)
    assert metrics[0] == first
    gaps = [line["gaps_by_gpu"]["a100-80"]["0"] for line in metrics[1:]]
    assert max(gaps) > 0.01 and gaps[-1] < 1e-4
    verdicts = [run.attempts()[-1].latest().dismissal(f"generator-{n}") for n in (0, 1)]
    assert not verdicts[0] and verdicts[1].for_good and "log-probabilities" in verdicts[1].cause
    events = "\n".join(event.text for event in run.events())
    assert "steps changes from 2 to 20" in events and "Round 2 starts from step 1" in events
    assert "step-00000002 is damaged: exp_avg/model-00001-of-00001.safetensors cannot" in events
    after = load_reference(run.final).state_dict()
    assert all(0 < (after[name] - tensor).abs().max() < 0.5 for name, tensor in before.items())
    assert len(list(run.final.glob("*.safetensors"))) == 1


@pytest.mark.chaos
def test_a_run_whose_disk_fills_up_says_so_and_resumes(small_disk, tmp_path_factory, tiny_model):
    run, own = small_disk / "run", tmp_path_factory.mktemp("job")
    job = write_job(own, tiny_model(), steps=100_000, checkpoint={"every_steps": 5})
    cli("launch", job, "--cluster", local_cluster(own, "cpu"), "--run-dir", run, "--no-wait")
    wait_for_steps(run, 7)
    processes, saved = processes_of(run), RunFolder(run).last_checkpoint().ledger.version
    wait_until(lambda: fill(small_disk) and (run / "attempts/1/outcome.json").exists())
    assert all_gone(processes)
    status = cli_json("status", run)
    assert status["state"] == "failed" and "the disk is full" in status["cause"]
    assert status["checkpoint"] >= saved
    assert "No space left" in cli("resume", run, expect=2).stderr

    (small_disk / "filler").unlink()
    steps = status["checkpoint"] + 2
    assert cli_json("resume", run, "--set", f"steps={steps}")["state"] == "finished"
    check_history(run, steps=steps, prompts=4, max_staleness=2)


def saved_state(folder):
    """Each kind of tensor as one vector, and the optimisers' counts."""
    found = {file.name: json.loads(file.read_text()) for file in folder.glob("*optimizer.json")}
    for kind in filter(Path.is_dir, folder.iterdir()):
        tensors = {k: t for file in kind.glob("*.safetensors") for k, t in load_file(file).items()}
        found[kind.name] = np.concatenate([tensors[name].ravel() for name in sorted(tensors)])
    return found


# The model, the layout that stops, the other layout, and its error as a share of the change.
STOPS = {
    "fp32": ("qwen2", Layout(dp=2), Layout((1, 3), (1, 1)), 1e-4),
    "fp16": ("llama", Layout(tps=(2,)), Layout(dp=2), 0.02),
    "bf16": ("qwen3", Layout((2, 2), (1, 1)), Layout(tps=(2,)), 0.2),
}


def test_stopping_and_resuming_gives_the_weights_of_an_unbroken_run(tiny_model, tmp_path):
    """Also of the moments, the critic and the loss scale. The ranks then try what is not finite."""
    job = {
        "steps": 4,
        "batch": {"prompts": 4, "responses_per_prompt": 2, "minibatches": 2},
        "generation": {"max_new_tokens": 16},
        "algorithm": {"preset": "ppo", "kl": 0.1, "clip": 0.99},
        "optimizer": {"lr": 1e-3, "critic_lr": 1e-3, "schedule": "cosine", "warmup_steps": 1},
    }
    legs, plans = [], {}
    for precision, (family, first, other, _) in STOPS.items():
        plan = plan_for(tiny_model(family), "cpu", gpus=1, **job, precision=precision)
        plans[precision], half = json.loads(plan.to_json()), tmp_path / precision / "half"
        for name, layout, leg in (
            ("unbroken", first, (None, range(4))),
            ("half", first, (None, range(2))),
            ("same", first, (half, range(2, 4))),
            ("another", other, (half, range(2, 4))),
        ):
            legs.append((half.with_name(name), plans[precision], layout, leg))
    for before, after in (("fp16", "fp32"), ("fp32", "fp16")):
        leg = tmp_path / before / "half", range(2, 4)
        legs.append(
            (tmp_path / before / after, plans[before] | {"precision": after}, Layout(), leg)
        )
    for folder, *_ in legs:
        folder.mkdir(parents=True)
    steps = [(f, 0, Plan.model_validate(with_layout(p, at)), leg) for f, p, at, leg in legs]
    run_ranks(steps, tmp_path, "cpu", "resume_ranks.py")

    for precision, (*_, limit) in STOPS.items():
        found = {leg.name: saved_state(leg) for leg in (tmp_path / precision).iterdir()}
        half, unbroken = found.pop("half"), found.pop("unbroken")
        assert len(unbroken) == 8
        np.testing.assert_equal(found.pop("same"), unbroken)
        for name, resumed in found.items():
            errors = [
                np.linalg.norm(resumed[k] - unbroken[k]) / np.linalg.norm(half[k] - unbroken[k])
                for k in unbroken
                if k.endswith("weights")
            ]
            print(f"{precision} resumed in {name}: {max(errors):.1e}")
            assert max(errors) < (limit if name == "another" else STOPS["fp16"][-1])
            counts = resumed["optimizer.json"]
            scaled = (precision if name == "another" else name) == "fp16"
            assert counts["updates"] == 8 and (counts["loss_scale"] != 1) == scaled

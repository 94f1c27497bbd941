"""Timings are taken rightly, and `calibrate` finds the speeds that made them."""

import json
import sys

import msgspec
import numpy as np
import pytest
from support import cli, cli_json, read_lines, write_job, write_yaml

from areal_hex.calibration.correcting import corrected_cluster
from areal_hex.calibration.evidence import Speed
from areal_hex.calibration.trials import STEP_SECONDS, trial_plans
from areal_hex.cli.main import main
from areal_hex.controller.stopwatch import Stopwatch
from areal_hex.costs.generation import decode_cost
from areal_hex.costs.links import transfer_seconds
from areal_hex.costs.steps import TrainerCost
from areal_hex.planner.making import make_plan
from areal_hex.spec.cluster import Cluster, load_cluster
from areal_hex.spec.job import Job, load_job
from areal_hex.spec.model import load_shape
from areal_hex.spec.plan import node_of
from areal_hex.spec.records import GeneratorTiming, RunInfo, StepRecord, TrainerTiming
from areal_hex.spec.run import RunFolder, write_record
from areal_hex.wire import messages as m

MODEL = "deepseek-ai/DeepSeek-R1-Distill-Qwen-1.5B"
POOL = {"gpu": "h100", "gpus_per_node": 1, "slurm": {"account": "1e5", "time": "4:00:00"}}
PROMPT, GENERATOR = 100, m.generator_name(0)


def plan_on(pools, **changes):
    job = {
        "model": MODEL,
        "batch": {"prompts": 16, "responses_per_prompt": 2},
        "generation": {"max_new_tokens": 4000},
        "lengths": {"prompt_mean": PROMPT},
    }
    return make_plan(Job(**job | changes), Cluster(pools=pools), load_shape(MODEL))


@pytest.fixture(scope="module")
def plan():
    return plan_on({"a": POOL, "b": POOL}, placement={"stages": ["a"]})


def response(*spans):
    return m.Response(bytes(4 * sum(count for _, count in spans)), b"", list(spans), False)


def timings_of(plan):
    """One group, of which one response outlasts a training step and a weight update."""
    written = []
    stopwatch = Stopwatch(plan, written.append)
    stopwatch.join(GENERATOR, plan.generators[0])
    for now, role, message in [
        (0, GENERATOR, m.Sync(0)),
        (2, GENERATOR, m.Synced(0, 0.5, 3)),
        (2, GENERATOR, m.Generate(7, bytes(4 * PROMPT), 0, dict.fromkeys(range(2), m.NOT_BEGUN))),
        (6, GENERATOR, m.Generated(7, 0, response((0, 10)))),
        (6, m.TRAINER, m.Train(0)),
        (6.25, m.REWARD, m.Graded(7, 0, 1, busy_seconds=0.25)),
        (12, m.TRAINER, m.Trained(0, 0, 0, None, 5.5)),
        (12, GENERATOR, m.Sync(1)),
        (12, m.TRAINER, m.Sync(1)),
        (15, GENERATOR, m.Synced(1, 1, 3)),
        (17, GENERATOR, m.Generated(7, 1, response((0, 30), (1, 4)))),
        (40, GENERATOR, m.Sync(2)),
        (41, GENERATOR, m.Synced(2, 0.5, 3)),
    ]:
        stopwatch.note(role, message, now)
    return written


def test_the_stopwatch_counts_work_by_version_and_leaves_out_pauses(plan):
    step, first, second = timings_of(plan)
    assert step == TrainerTiming(1, 5.5, graded=1, grading_seconds=0.25)
    assert (first.seconds, first.response_seconds) == (4 + 8, 2 * 4 + 8)
    assert (first.tokens, first.most_tokens, first.prefill_tokens) == (40, 30, PROMPT)
    assert first.cached_tokens == 10 * 105 + 30 * 115
    assert (second.update_seconds, second.swap_seconds, second.seconds) == (3, 1, 2)
    assert (second.tokens, second.cached_tokens, second.prefill_tokens) == (4, 4 * 132, 50 + 30)


def test_on_a_shared_device_each_second_counts_once():
    step, first, second = timings_of(plan_on({"a": POOL}))
    assert (step.seconds, first.seconds, second.update_seconds, second.seconds) == (3, 7, 3, 2)


def write_run(path, plan, truth, lengths, grad_norm=1):
    """The run that `plan` would leave on the cluster `truth`, with one length in each step."""
    run, count = RunFolder(path), plan.job.batch.responses
    attempt, size = run.new_attempt(1), plan.shape.parameters * 2
    run.plan_file.write_text(plan.to_json())
    write_record(run.info_file, RunInfo(model_folder="", stop_tokens=[]))
    trainer = TrainerCost(plan.model_copy(update={"cluster": truth}))
    cost = decode_cost(plan.shape, truth.pools["b"], plan.generators[0].engine, "bf16", 1)
    wire = 1 / transfer_seconds(1e9, truth.pool_gb_per_s("a", "b"))
    update, prompts = 2 * size / 2e9 + size / 4e9, PROMPT * plan.job.batch.prompts
    steps, timings = [], []
    for version, length in enumerate(lengths):
        cached, tokens = count * (PROMPT + np.arange(length)), count * length
        seconds = float(cost.pass_seconds(count, cached).sum())
        seconds += cost.prefill_seconds(prompts, PROMPT / 2)
        work = (tokens, length, float(cached.sum()), prompts, prompts * PROMPT / 2)
        timings += [
            GeneratorTiming(0, version, update, size / 4e9, wire, seconds, seconds * count, *work),
            TrainerTiming(version + 1, trainer.minibatch_seconds([length] * count, False), 8, 2),
        ]
        step = {"step": version + 1, "response_tokens": tokens, "responses": count}
        step["grad_norm"] = grad_norm
        steps.append(
            {f.name: 0 for f in msgspec.structs.fields(StepRecord) if f.required}
            | step
            | {"prompt_mean": PROMPT}
        )
    run.metrics_file.write_bytes(msgspec.json.Encoder().encode_lines(steps))
    attempt.timings_file.write_bytes(msgspec.json.Encoder().encode_lines(timings))
    return run.path


@pytest.fixture
def calibrate(tmp_path, monkeypatch, capsys):
    def run(*runs, more=(), expect=0):
        sources = [f"--from={path}" for path in runs]
        line = ["areal-hex", "calibrate", "-o", str(tmp_path / "out"), *sources, *more]
        monkeypatch.setattr(sys, "argv", line)
        with pytest.raises(SystemExit) as exited:
            main()
        out, err = capsys.readouterr()
        assert exited.value.code == expect, err
        return err if expect else out

    return run


def test_runs_of_three_sizes_give_back_the_cluster_that_made_them(plan, tmp_path, calibrate):
    slower = {"matrix": 1.5, "attention": 3, "memory": 1.2, "logits": 1.5, "overhead": 2}
    pool = POOL | {"calibration": {"generation": slower, "training": slower}}
    truth = Cluster(pools={"a": pool, "b": pool}, between_pools_gb_per_s=0.7)
    runs = []
    for prompts, length in ((16, 1000), (4, 500), (8, 3000)):
        batch = plan.job.batch.model_copy(update={"prompts": prompts})
        sized = plan.model_copy(update={"job": plan.job.model_copy(update={"batch": batch})})
        runs.append(write_run(tmp_path / str(prompts), sized, truth, [length] * 3))
    result = json.loads(calibrate(*runs, more=["--json"]))
    found = load_cluster(tmp_path / "out/cluster.yaml")

    def seconds(cluster):
        cost = decode_cost(plan.shape, cluster.pools["b"], "sglang", "bf16", 1)
        trainer = TrainerCost(plan.model_copy(update={"cluster": cluster}))
        return cost.pass_seconds(48, 48 * 1500), trainer.minibatch_seconds([2000] * 50, False)

    assert seconds(found) == pytest.approx(seconds(truth), rel=0.03)
    assert found.pool_gb_per_s("a", "b") == 0.7
    assert found.pools["a"].calibration.send_gb_per_s == 2
    assert found.pools["b"].calibration.swap_gb_per_s == 4
    assert found.services.grading_seconds == 0.25
    assert found.pools["a"].slurm == plan.cluster.pools["a"].slurm
    measured = [(s["pool"], s["side"]) for s in result["sides"] if s["basis"] == "this cluster"]
    assert measured == [("a", "training"), ("b", "generation")]


def test_a_corrected_link_holds_at_once_and_leaves_the_others():
    links = [{"between": ["a", "a"], "gb_per_s": 9}, {"between": ["b", "b"], "gb_per_s": 8}]
    cluster, pairs = Cluster(pools={"a": POOL, "b": POOL}, links=links), ("aa", "ab", "bb")
    assert [cluster.pool_gb_per_s(*pair) for pair in pairs] == [9, 1.5, 8]  # which are now cached
    speeds = [Speed("network", ("a",), 3), Speed("network", ("a", "b"), 0.7)]
    corrected = corrected_cluster(cluster, [], speeds)
    assert [corrected.pool_gb_per_s(*pair) for pair in pairs] == [3, 0.7, 8]


def test_a_run_gives_its_lengths_and_their_growth(plan, tmp_path, calibrate):
    run = write_run(tmp_path / "run", plan, plan.cluster, range(1000, 2001, 100))
    assert "1.00 × the prediction" in calibrate(run)
    lengths = load_job(tmp_path / "out/job.yaml").lengths
    assert (lengths.response_mean, lengths.final_response_mean) == (1000, 2000)
    assert "never overwrites" in calibrate(run, expect=2)


def test_a_run_with_other_models_filters_and_turns_is_read_as_such(tmp_path, calibrate):
    algorithm = {"preset": "ppo", "kl": 0.1, "dynamic_sampling": True}
    plan = plan_on({"a": POOL, "b": POOL}, algorithm=algorithm, placement={"stages": ["a"]})
    metrics = write_run(tmp_path / "run", plan, plan.cluster, [1000] * 3) / "metrics.jsonl"
    steps = [json.loads(line) for line in metrics.read_text().splitlines()]
    half = steps[0]["response_tokens"] // 2
    more = {"response_tokens": half, "observed_tokens": half}
    more["filtered_groups"] = 3 * plan.job.batch.prompts
    metrics.write_text("".join(json.dumps(step | more) + "\n" for step in steps))
    assert calibrate(metrics.parent).count("1.00 × the prediction") == 2
    lengths = load_job(tmp_path / "out/job.yaml").lengths
    assert (lengths.response_mean, lengths.filtered_share) == (1000, 0.75)


def test_steps_that_equal_rewards_let_the_trainer_skip_do_not_time_it(plan, tmp_path, calibrate):
    run = write_run(tmp_path / "run", plan, plan.cluster, [1000] * 3, grad_norm=0)
    sides = json.loads(calibrate(run, more=["--json"]))["sides"]
    assert [side["side"] for side in sides if side["basis"] == "this cluster"] == ["generation"]


def test_calibrate_refuses_what_it_cannot_learn_from(plan, tmp_path, calibrate):
    short = write_run(tmp_path / "short", plan, plan.cluster, [1000])
    assert "did 1 steps, too few" in calibrate(short, expect=2)
    assert "is not a run folder" in calibrate(tmp_path, expect=2)
    assert "leave them out" in calibrate(short, more=["--cluster", "paper"], expect=2)
    assert not (tmp_path / "out").exists()


@pytest.mark.slow
def test_trials_are_short_and_cover_each_pool_and_link():
    pools = {"big": POOL | {"nodes": 2}, "small": POOL | {"gpu": "l4"}}
    trials = trial_plans(plan_on(pools, batch={"prompts": 512}), steps=3)
    assert max(trial.predicted.step_seconds for trial in trials) < 4 * STEP_SECONDS
    crossed = {
        (node_of(trial.trainer.devices[0]), node_of(trial.generators[0].devices[0]))
        for trial in trials
    }
    assert {("big", "big"), ("big", "small")} <= {(a.pool, b.pool) for a, b in crossed}
    assert any(a.pool == b.pool and a != b for a, b in crossed)


@pytest.mark.slow
@pytest.mark.usefixtures("slurm")
def test_calibrate_measures_a_pool_through_slurm(tiny_model, tmp_path):
    words = {"partition": "h20", "gres": "gpu:h20", "cpus_per_gpu": 1}
    pool = {"gpu": "h20", "nodes": 2, "gpus_per_node": 1, "device": "cpu", "slurm": words}
    cluster = {"pools": {"h20": pool}, "services": {"reward_workers": 1}}
    cluster = write_yaml(tmp_path / "cluster.yaml", cluster)
    job, written = write_job(tmp_path, tiny_model()), cluster.read_text()
    result = cli_json("calibrate", job, "--cluster", cluster, "--steps=1", "-o", tmp_path / "out")
    assert cluster.read_text() == written
    assert [side["basis"] for side in result["sides"]] == ["this cluster"] * 2
    assert 2 < result["lengths"]["prompt_mean"] < 16 and result["lengths"]["response_mean"] <= 24

    trial = tmp_path / "out/trial-1"
    assert cli_json("status", trial)["state"] == "stopped"
    assert all(step["grad_norm"] for step in read_lines(trial / "metrics.jsonl"))
    made = [t["tokens"] for t in read_lines(trial / "attempts/1/timings.jsonl") if "tokens" in t]
    assert made[:2] == [step["response_tokens"] for step in read_lines(trial / "metrics.jsonl")[:2]]
    # A CPU is far slower than the card that it stands in for, and the plan now knows.
    before, after = (
        cli_json("plan", *files)["predicted"]["training_seconds"]
        for files in ((job, "--cluster", cluster), (result["job"], "--cluster", result["cluster"]))
    )
    assert after > before
    assert "this cluster" in cli("calibrate", "--from", trial, "-o", tmp_path / "again").stdout

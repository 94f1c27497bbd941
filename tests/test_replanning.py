"""A run changes its plan when that pays, stays within what it was given, and does not flap."""

import functools

import msgspec
import pytest
from msgspec.structs import replace
from support import (
    check_history,
    cli,
    events_of,
    local_cluster,
    pids_of,
    wait_for_steps,
    wait_until,
    write_job,
)

from areal_hex.planner.making import make_plan
from areal_hex.replanning.decision import Measured, decide
from areal_hex.replanning.outlook import coming_lengths
from areal_hex.simulator.world import World
from areal_hex.spec.cluster import Cluster, load_cluster
from areal_hex.spec.job import Job, Lengths, Placement, Replanning, load_job
from areal_hex.spec.model import KNOWN_SHAPES, load_shape
from areal_hex.spec.plan import Goal, Plan
from areal_hex.spec.records import GeneratorTiming, StartTiming, StepRecord
from areal_hex.spec.run import RunFolder

MODEL = next(iter(KNOWN_SHAPES))
POOL = {"gpu": "a100-80", "nodes": 8, "gpus_per_node": 1, "usd_per_gpu_hour": 2}
JOB = Job(
    model=MODEL,
    steps=1000,
    batch={"prompts": 32, "responses_per_prompt": 4},
    max_staleness=2,
    generation={"max_new_tokens": 16_000},
    lengths={"prompt_mean": 100, "response_mean": 4000},
)
STARTS = [StartTiming("generator-0", 60), StartTiming("trainer", 90)]

pytestmark = pytest.mark.slow


def with_job(plan, **changes):
    return plan.model_copy(update={"job": plan.job.model_copy(update=changes)})


def simulated(plan, length=4000, **calibration):
    """What a run of `plan` measures in 12 steps, whatever the plan expects."""
    truth = with_job(plan, lengths=Lengths(prompt_mean=100, response_mean=length))
    pools = {name: POOL | {"calibration": calibration} for name in plan.cluster.pools}
    world = World(truth.model_copy(update={"cluster": Cluster(pools=pools)}), 0, timed=True)
    for _ in range(12):
        world.train_step()
    steps = [replace(r, grad_norm=1) for r in world.records if isinstance(r, StepRecord)]
    timings = [r for r in world.records if not isinstance(r, StepRecord)]
    return Measured([plan], 0, steps, STARTS + timings, queue_seconds=30)


@functools.cache
def planned(**goal):
    return make_plan(JOB, Cluster(pools={"a": POOL}), load_shape(MODEL), **goal)


def slow(factor):
    return dict.fromkeys(("matrix", "attention", "memory", "logits", "overhead"), factor)


@functools.cache
def with_slow_training():
    return simulated(planned(), training=slow(3))


def test_a_plan_that_holds_is_kept_also_when_generators_hang_or_are_away():
    run = simulated(planned())
    assert not decide(run)

    def disturbed(timing):
        if isinstance(timing, GeneratorTiming) and timing.version % 3 == timing.replica:
            longer = {key: 10 * getattr(timing, key) for key in ("seconds", "response_seconds")}
            return replace(timing, **longer)
        return timing

    timings = [disturbed(t) for t in run.timings if getattr(t, "replica", 0) != 3]
    assert not decide(run._replace(timings=timings))


def test_a_slow_trainer_gets_more_gpus_and_is_then_left_alone():
    old, (new, reason) = planned(), decide(with_slow_training())
    assert len(new.trainer.devices) > len(old.trainer.devices)
    assert new.cluster.pools["a"].calibration.training.matrix == pytest.approx(3, rel=0.1)
    assert "the trainer restarts" in reason and "988 steps" in reason
    assert Plan.model_validate_json(new.to_json()).numbered == new.numbered
    after = simulated(new, training=slow(3))
    assert after.steps[-1].time < 0.9 * with_slow_training().steps[-1].time
    assert not decide(after._replace(plans=[old, new]))


def test_the_trainer_stays_unless_it_may_move_and_that_pays():
    run = with_slow_training()
    (plan,), hours = run.plans, 3600 * 1000

    def moves(**changes):
        change = decide(run._replace(**changes))
        return bool(change) and change.plan.trainer != plan.trainer

    assert not moves(queue_seconds=hours)
    assert not moves(timings=[StartTiming("trainer", hours), *run.timings[2:]])
    assert not moves(plans=[with_job(plan, steps=20)], queue_seconds=600)
    assert moves(queue_seconds=600)
    assert not moves(plans=[with_job(plan, placement=Placement(dp=1, stages=("a",), tp=1))])
    assert not moves(plans=[decide(run).plan] * 4 + [plan])


def test_nothing_changes_soon_after_a_start_near_the_end_or_when_turned_off():
    run = with_slow_training()
    (plan,) = run.plans
    assert not decide(run._replace(since=run.steps[5].time))
    assert not decide(run._replace(timings=[*run.timings, *STARTS]))
    for other in (
        with_job(plan, steps=15),
        with_job(plan, replanning=Replanning(enabled=False)),
        plan.model_copy(update={"goal": Goal(method="paper")}),
    ):
        assert not decide(run._replace(plans=[other]))


def test_a_budget_holds():
    plan = planned(budget=10)
    new = decide(simulated(plan, training=slow(6))).plan
    assert new.predicted.usd_per_hour <= 10 and new.goal == plan.goal


def test_generators_are_added_and_released_to_hold_a_target():
    first = planned(target=planned().predicted.tokens_per_s * 0.4)
    first = with_job(first, placement=Placement(dp=first.trainer.stages[0].dp, stages=("a",)))
    more = decide(simulated(first, generation=slow(1.7))).plan
    assert more.trainer == first.trainer and len(more.generators) > len(first.generators)
    assert more.predicted.tokens_per_s >= first.goal.target
    fewer = decide(simulated(more, generation=slow(0.5))._replace(plans=[first, more])).plan
    assert fewer.trainer == first.trainer and len(fewer.generators) < len(more.generators)
    seen = {}
    for plan in (first, more, fewer):
        for number, generator in plan.numbered.items():
            own = generator.devices, generator.max_running
            assert seen.setdefault(number, own) == own
    assert first.numbered.keys() & more.numbered.keys()


def test_the_trainer_does_not_move_to_a_pool_that_has_never_started():
    pools = {"a": POOL | {"nodes": 3}, "b": POOL | {"nodes": 5}}
    plan = with_job(planned(), placement=Placement(stages=("a",)))
    plan = make_plan(plan.job, Cluster(pools=pools), plan.shape)
    run = simulated(with_job(plan, placement=Placement()), training=slow(20))
    assert "b" in {stage.pool for stage in decide(run).plan.trainer.stages}
    on_b = {number for number, g in plan.numbered.items() if g.pool == "b"}
    timings = [t for t in run.timings if getattr(t, "replica", None) not in on_b]
    assert on_b < plan.numbered.keys()
    change = decide(run._replace(timings=timings))
    assert {stage.pool for stage in change.plan.trainer.stages} == {"a"}


def test_lengths_are_expected_to_go_on_growing_as_far_as_they_can():
    blank = {f.name: 1 for f in msgspec.structs.fields(StepRecord) if f.required}

    def expected(lengths):
        steps = [
            StepRecord(**blank | {"step": n, "response_tokens": length})
            for n, length in enumerate(lengths, 1)
        ]
        return coming_lengths(JOB, steps).response_mean

    assert expected([1000] * 23) == 1000
    assert expected(range(1100, 3400, 100)) == 3300 + 10 * 100
    assert expected(range(1600, 15_000, 600)) == JOB.generation.max_new_tokens
    assert expected([*range(1000, 5000, 100), *[5000] * 30]) == 5000


def test_a_real_run_releases_a_generator_and_then_moves_its_trainer(tmp_path, tiny_model):
    """Any speed meets its target, so each step to fewer GPUs pays, whatever the timings are."""
    settings = {"steps": 100_000, "max_staleness": 1, "replanning": {"every_minutes": 0.02}}
    settings["placement"] = {"stages": ["box"], "dp": 2}
    job = load_job(write_job(tmp_path, tiny_model("llama"), rows=5000, **settings))
    cluster = load_cluster(local_cluster(tmp_path, "cpu", gpus=4))
    plan = make_plan(job, cluster, load_shape(job.model), target=1e-3)
    spare = plan.generators[0].model_copy(update={"devices": ("box/0/3",)})
    plan = plan.model_copy(update={"generators": (*plan.generators, spare)})
    (tmp_path / "plan.json").write_text(plan.to_json())
    run = RunFolder(tmp_path / "run")
    cli("launch", tmp_path / "plan.json", "--run-dir", run.path, "--no-wait", "--no-probe")
    try:
        wait_for_steps(run.path, 1)
        before = pids_of(run.path)
        wait_until(lambda: "generator-1" not in pids_of(run.path))
        wait_for_steps(run.path, len(run.steps()) + 2)
        assert pids_of(run.path) == {k: v for k, v in before.items() if k != "generator-1"}

        run.replace_plan(with_job(run.plans()[-1], placement=Placement()))
        wait_until(lambda: len(run.plans()) == 4)
        moved_at = run.last_checkpoint().ledger.version
        wait_for_steps(run.path, moved_at + 2)
        assert pids_of(run.path).keys() - before.keys() <= {"generator-2"}
        assert "trainer-1" not in pids_of(run.path)
    finally:
        cli("stop", run.path)
    assert [len(plan.trainer.devices) for plan in run.plans()] == [2, 2, 2, 1]
    released, moved = events_of(run.path, "plan")
    assert "the generators change" in released and "dp 1" in moved
    ledger = run.last_checkpoint().ledger
    _, groups = check_history(run.path, ledger.version, prompts=4, max_staleness=1)
    assert len(groups) == ledger.issued - len(ledger.owed)

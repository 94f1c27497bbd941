"""The simulator, on runs whose speed can be worked out by hand."""

from types import SimpleNamespace

import pytest
from support import cli, cli_json

from areal_hex.controller import router
from areal_hex.costs.generation import DecodeCost
from areal_hex.simulator import generator, workers
from areal_hex.simulator.steady import simulate
from areal_hex.simulator.world import World
from areal_hex.spec.cluster import Cluster
from areal_hex.spec.job import Job
from areal_hex.spec.model import KNOWN_SHAPES, load_shape
from areal_hex.spec.plan import Plan, Predicted
from areal_hex.spec.records import GeneratorTiming, StepRecord

MODEL = next(iter(KNOWN_SHAPES))
RESPONSES, LENGTH, PROMPT = 8, 100, 10


def make(
    staleness,
    slots=(8,),
    gpus=8,
    std=0,
    minibatches=1,
    kv_tokens=10**6,
    engine="embedded",
    advantages="batch",
    pack_tokens=1000,
):
    shape = load_shape(MODEL)
    part = {"pool": "box", "tp": 1, "memory_gb": 1}
    stage = part | {"layers": shape.num_hidden_layers, "dp": 1, "devices": ["box/0/0"]}
    replica = part | {"engine": engine, "kv_tokens": kv_tokens, "tokens_per_s": 1}
    job = Job(
        model=MODEL,
        data={"max_prompt_tokens": PROMPT},
        batch={"prompts": 4, "responses_per_prompt": 2, "minibatches": minibatches},
        max_staleness=staleness,
        algorithm={"advantages": advantages},
        generation={"max_new_tokens": 4 * LENGTH if std else LENGTH},
        lengths={"prompt_mean": PROMPT, "response_mean": LENGTH, "response_std": std},
    )
    pool = {"gpu": "a100-80", "gpus_per_node": gpus}
    figures = {name: 1 for name, field in Predicted.model_fields.items() if field.is_required()}
    return Plan(
        job=job,
        cluster=Cluster(pools={"box": pool}, services={"reward_workers": 2}),
        shape=shape,
        precision="bf16",
        trainer={"stages": [stage], "pack_tokens": pack_tokens, "recompute": False},
        generators=[
            replica | {"max_running": most, "devices": [f"box/0/{(number + 1) % gpus}"]}
            for number, most in enumerate(slots)
        ],
        predicted=figures
        | {"step_seconds": 100, "bottleneck": "generation", "basis": "data sheet"},
    )


@pytest.fixture
def costs(monkeypatch):
    """Round figures in place of the cost model's. A decoding pass takes a second."""

    def use(train=0, proximal=0, hold=0, lag=0, grade=0, swap=0, prefill=0, cached=0):
        """`train` and `proximal` are for a whole batch."""
        trainer = SimpleNamespace(
            hold_seconds=hold,
            lag_seconds=lambda generator: lag,
            grading_seconds=grade,
            update_seconds=0,
            gradient_seconds=lambda lengths, later: train * len(lengths) / RESPONSES,
            ahead_seconds=lambda lengths, later: later * proximal * len(lengths) / RESPONSES,
        )
        decode = DecodeCost((), 1, 0, cached, prefill, 0, swap)
        monkeypatch.setattr(workers, "TrainerCost", lambda plan: trainer)
        for module in (generator, router):
            monkeypatch.setattr(module, "replica_cost", lambda *_: decode)

    return use


def test_a_synchronous_step_is_the_sum_of_its_parts(costs):
    costs(train=14, proximal=6, hold=4, lag=7, grade=2, swap=5, prefill=0.5, cached=0.001)
    result = simulate(make(0, minibatches=2), steps=2)
    decoding = sum(1 + 0.001 * RESPONSES * (PROMPT + made) for made in range(LENGTH))
    step = 11 + 5 + 0.5 * 4 * PROMPT + decoding + 2 * RESPONSES / 2 + 7 + 7 + 3
    assert result.tokens_per_s == pytest.approx(RESPONSES * LENGTH / step)
    assert result.trainer_busy == pytest.approx(17 / step)
    assert result.max_staleness == result.interruptions_per_response == 0


@pytest.mark.parametrize("steps", [1, 2, 7])
@pytest.mark.parametrize(
    ("plan", "seconds", "step"),
    [
        ({"staleness": 3}, {"train": 300, "hold": 20, "lag": 90}, 320),
        ({"staleness": 3, "slots": (2, 2)}, {"train": 30}, 200),
        ({"staleness": 3}, {"grade": 100}, 400),
        ({"staleness": 3, "slots": (99,)}, {"train": 8}, (100 + 8) / 4),
        ({"staleness": 3, "gpus": 1}, {"train": 30, "hold": 1, "lag": 3, "swap": 2}, 136),
    ],
    ids=["trainer", "slots", "rewards", "staleness", "one device"],
)
def test_the_limit_is_found_however_few_the_steps(costs, plan, seconds, step, steps):
    costs(**seconds)
    assert simulate(make(**plan), steps).step_seconds == pytest.approx(step, rel=0.01)


@pytest.mark.parametrize(("advantages", "after_the_last_group"), [("group", 25), ("batch", 40)])
def test_the_wait_for_the_last_groups_is_used(costs, advantages, after_the_last_group):
    costs(train=40, proximal=20)
    plan = make(0, slots=(2,), minibatches=2, advantages=advantages, pack_tokens=2 * LENGTH)
    assert simulate(plan, steps=2).step_seconds == pytest.approx(4 * LENGTH + after_the_last_group)


def test_an_update_costs_the_cache_of_the_responses_that_it_interrupts(costs):
    costs(train=60, prefill=0.05)
    result = simulate(make(3), steps=4)
    prompts = 0.05 * 4 * PROMPT
    rebuilding = prompts + 0.05 * RESPONSES * (60 - prompts)
    assert result.step_seconds == pytest.approx(prompts + LENGTH + rebuilding, rel=0.005)
    assert result.interruptions_per_response == 1


def test_a_small_cache_limits_the_batch_and_evicts(costs):
    costs()
    roomy, tight = (
        simulate(make(3, engine="sglang", kv_tokens=tokens)) for tokens in (10**6, 2 * LENGTH)
    )
    # A response holds half its length on average, for as many passes as it has tokens.
    assert tight.step_seconds > RESPONSES * LENGTH / 2 * LENGTH / (2 * LENGTH) > roomy.step_seconds
    assert tight.evictions_per_response > roomy.evictions_per_response == 0


def test_uneven_lengths_keep_every_slot_busy_under_a_loose_bound(costs):
    costs(train=1)
    result = simulate(make(8, slots=(6, 2), std=70), steps=60)
    assert result.tokens_per_s == pytest.approx(8, rel=0.02)
    assert 0 < result.max_staleness <= 8


def test_the_command_repeats_for_a_seed_and_refuses_too_much(tmp_path):
    plan = make(1, std=70)
    (path := tmp_path / "plan.json").write_text(plan.to_json())
    speed = cli_json("simulate", path, "--steps", 5, "--seed", 3)["tokens_per_s"]
    assert speed == simulate(plan, 5, 3).tokens_per_s != simulate(plan, 5, 4).tokens_per_s
    assert "--steps 100000" in cli("simulate", path, "--steps", 10**9, expect=2).stderr


def test_a_killed_generator_loses_its_last_pass_and_a_new_one_takes_its_place(costs):
    costs(train=1)
    world = World(plan := make(0, slots=(4, 4)), seed=0, timed=True)
    world.run_for(60.5)
    world.kill("generator-1")
    assert (world.tally["lost"], world.tally["under way"]) == (4, 4 * 60)
    world.start_generator(7, plan.generators[0], after_seconds=9.5)
    for _ in range(3):
        world.train_step()
    steps = [record for record in world.records if isinstance(record, StepRecord)]
    assert [step.time for step in steps] == pytest.approx([112, 213, 314])
    assert {step.response_tokens for step in steps} == {RESPONSES * LENGTH}
    assert {r.replica for r in world.records if isinstance(r, GeneratorTiming)} == {0, 7}

"""Rule 6: a plan can run. And the search finds what the cost model allows."""

import functools
import itertools
import json

import numpy as np
import pytest
from exhaustive import every_plan, random_problem
from hypothesis import given, settings
from hypothesis import strategies as st

from areal_hex.launcher.allocations import allocate
from areal_hex.planner.alternatives import alternatives
from areal_hex.planner.generation import Generators, Held
from areal_hex.planner.making import make_plan
from areal_hex.planner.workload import describe
from areal_hex.report.plan import print_plan
from areal_hex.simulator.steady import simulate
from areal_hex.spec.cluster import Cluster, Node, Preemption, load_cluster
from areal_hex.spec.errors import InputError
from areal_hex.spec.gpus import CATALOGUE
from areal_hex.spec.job import Job, load_job
from areal_hex.spec.model import KNOWN_SHAPES, load_shape
from areal_hex.spec.plan import load_plan, node_of
from areal_hex.spec.run import RunFolder
from areal_hex.spec.shipped import EXAMPLES, PROFILES

SMALL, MEDIUM, LARGE = KNOWN_SHAPES


def plan_of(model, pools, goal=None, cluster=None, **job):
    return make_plan(
        Job(model=model, **job),
        Cluster(pools=pools, **cluster or {}),
        load_shape(model),
        **goal or {},
    )


@functools.cache
def shipped(size, profile):
    job = load_job(EXAMPLES / f"r1-distill-{size}.yaml")
    return make_plan(job, load_cluster(PROFILES / f"{profile}.yaml"), load_shape(job.model))


def check_can_run(plan, tmp_path):
    """Worked out here from first principles, apart from the cost model."""
    shape, pools, size = plan.shape, plan.cluster.pools, 4 if plan.precision == "fp32" else 2
    parts, used = [*plan.trainer.stages, *plan.generators], {}
    for part in parts:
        assert plan.precision != "bf16" or pools[part.pool].gpu.bf16
        for device in part.devices:
            assert device not in used or plan.cluster.gpus == 1
            used[device] = used.get(device, 0) + part.memory_gb
            assert used[device] <= pools[part.pool].gpu.memory_gb + 0.1
        groups = [
            part.devices[start : start + part.tp] for start in range(0, len(part.devices), part.tp)
        ]
        assert all(len(set(map(node_of, group))) == 1 for group in groups)
    for stage in plan.trainer.stages:
        assert shape.num_key_value_heads % stage.tp == 0
        least = stage.layers * shape.layer_parameters / stage.tp * (size + 4)
        least += stage.layers * shape.layer_parameters * 8 / len(stage.devices)
        assert stage.memory_gb > least / 1e9
    assert len({pools[stage.pool].gpu.vendor for stage in plan.trainer.stages}) == 1
    for replica in plan.generators:
        assert (
            shape.num_attention_heads % replica.tp == 0 and replica.kv_tokens >= plan.context_tokens
        )
        cache = (
            replica.kv_tokens
            * 2
            * shape.num_hidden_layers
            * shape.num_key_value_heads
            * shape.head_dim
        )
        assert replica.memory_gb > (shape.parameters + cache) * size / replica.tp / 1e9

    predicted = plan.predicted
    assert predicted.tokens_per_s <= predicted.upper_bound_tokens_per_s
    assert predicted.tokens_per_s <= sum(replica.tokens_per_s for replica in plan.generators)
    gpu_price = sum(pools[node_of(device).pool].usd_per_gpu_hour for device in used)
    assert predicted.usd_per_hour == pytest.approx(gpu_price + plan.cluster.services.usd_per_hour)
    jobs = allocate(plan, RunFolder(tmp_path))
    assert sum(job.gpus_per_node * len(job.nodes) for job in jobs) == len(used)
    (tmp_path / "plan.json").write_text(plan.to_json())
    assert load_plan(tmp_path / "plan.json").to_json() == plan.to_json()


POOL = st.fixed_dictionaries(
    {
        "gpu": st.sampled_from(sorted(CATALOGUE)),
        "nodes": st.integers(1, 3),
        "gpus_per_node": st.sampled_from([1, 2, 3, 4, 6, 8]),
        "usd_per_gpu_hour": st.sampled_from([0, 0.5, 2, 5]),
        "network_gb_per_s": st.sampled_from([1, 25]),
    }
)


@pytest.mark.slow
@settings(max_examples=50)
@given(
    pools=st.lists(POOL, min_size=1, max_size=3),
    model=st.sampled_from([SMALL, SMALL, MEDIUM, LARGE]),
    tokens=st.sampled_from([256, 4096, 30_000]),
    prompts=st.sampled_from([2, 256]),
    staleness=st.sampled_from([0, 1, 4, 4]),
)
def test_every_plan_can_run(pools, model, tokens, prompts, staleness, tmp_path_factory):
    job = {
        "generation": {"max_new_tokens": tokens},
        "batch": {"prompts": prompts},
        "max_staleness": staleness,
    }
    try:
        plan = plan_of(model, {f"p{n}": pool for n, pool in enumerate(pools)}, **job)
    except InputError as error:
        assert "does not fit" in str(error) and " GB of " in str(error)
    else:
        check_can_run(plan, tmp_path_factory.mktemp("plan"))


@pytest.mark.parametrize(
    ("size", "profile"),
    [
        ("1.5b", "paper"),
        pytest.param("7b", "university", marks=pytest.mark.slow),
        pytest.param("14b", "cloud", marks=pytest.mark.slow),
    ],
)
def test_shipped_jobs_plan_the_same_every_time(size, profile, tmp_path):
    plan = shipped(size, profile)
    check_can_run(plan, tmp_path)
    assert plan.to_json() == shipped.__wrapped__(size, profile).to_json()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("seed", "algorithm"),
    [
        *((seed, {}) for seed in (*range(8), 40)),
        (2, {"advantages": "gae", "kl": 0.01}),
        (5, {"advantages": "gae"}),
        (7, {"preset": "gspo", "kl": 0.01, "dynamic_sampling": True}),
    ],
)
def test_the_plan_equals_exhaustive_search_which_stays_below_the_bound(seed, algorithm):
    problem = random_problem(seed, 3, 5, **algorithm)
    everything = list(every_plan(*problem))
    if not everything:
        with pytest.raises(InputError, match="does not fit"):
            make_plan(*problem)
        return
    prices = sorted({usd for _, usd in everything})
    for budget in (prices[-1], prices[len(prices) // 2]):
        affordable = [(rate, usd) for rate, usd in everything if usd <= budget]
        best, predicted = max(affordable)[0], make_plan(*problem, budget=budget).predicted
        assert predicted.tokens_per_s == pytest.approx(best, rel=1e-4)
        assert best <= predicted.upper_bound_tokens_per_s <= 1.02 * best
        equals = [usd for rate, usd in affordable if rate >= best * (1 - 1e-5)]
        assert predicted.usd_per_hour == pytest.approx(min(equals))
    target = max(everything)[0] * 0.6
    least = min(usd for rate, usd in everything if rate >= target)
    assert make_plan(*problem, target=target).predicted.usd_per_hour == pytest.approx(least)


@pytest.mark.slow
@pytest.mark.parametrize(("seed", "safe_pools"), [(7, 1), (11, 0), (12, 1), (13, 0)])
def test_the_search_stays_exact_with_preemptible_pools(seed, safe_pools):
    job, cluster, shape = random_problem(seed, 3, 5)
    risks = [Preemption(every_hours=h, back_minutes=m) for h, m in ((1, 5), (4, 60), (2, 20))]
    pools = {
        name: pool.model_copy(update={"preemptible": n >= safe_pools, "preemption": risks[n]})
        for n, (name, pool) in enumerate(cluster.pools.items())
    }
    problem = job, cluster.changed(pools=pools), shape
    safe, risky = list(every_plan(*problem)), list(every_plan(*problem, preempted=True))
    assert len(pools) > 1 and risky
    prices = sorted({usd for _, usd in safe + risky})
    for budget in (prices[-1], prices[len(prices) // 2], prices[0]):
        allowed = [[rate for rate, usd in some if usd <= budget] for some in (safe, risky)]
        best, predicted = (
            max(allowed[0] or allowed[1]),
            make_plan(*problem, budget=budget).predicted,
        )
        assert predicted.tokens_per_s == pytest.approx(best, rel=1e-4)
        assert best <= predicted.upper_bound_tokens_per_s <= 1.02 * best
    target = max(safe or risky)[0] * 0.6
    least = min(usd for rate, usd in safe or risky if rate >= target)
    assert make_plan(*problem, target=target).predicted.usd_per_hour == pytest.approx(least)


def test_preemptible_pools_generate_and_the_risk_is_priced(capsys):
    def plan_with(preemptible, own_gpu="a100-80", **job):
        spot = {"gpu": "h100", "gpus_per_node": 1, "nodes": 2, "usd_per_gpu_hour": 1}
        spot |= {"preemptible": preemptible, "preemption": {"every_hours": 3, "back_minutes": 60}}
        own = {"gpu": own_gpu, "gpus_per_node": 1, "usd_per_gpu_hour": 2}
        return plan_of(SMALL, {"own": own, "spot": spot}, **job)

    def trains(plan):
        return {stage.pool for stage in plan.trainer.stages}

    assert "spot" in trains(plan_with(False)) and trains(plan_with(True)) == {"own"}
    assert "spot" in trains(plan_with(True, own_gpu="l4", generation={"max_new_tokens": 30_000}))

    # Its only generator is away for a quarter of the time, and is not paid for then.
    long = {"generation": {"max_new_tokens": 30_000}, "max_staleness": 64}
    pins = {"stages": ["own"], "generator_pools": ["spot"]}
    calm, risky = (plan_with(p, "b200", placement=pins, **long).predicted for p in (False, True))
    assert risky.tokens_per_s / calm.tokens_per_s == pytest.approx(3 / 4, abs=0.01)
    assert risky.preemption_loss == pytest.approx(1 / 4, abs=0.01) and not calm.preemption_loss
    assert (risky.usd_per_hour, risky.run_usd / risky.run_hours) == pytest.approx((4, 3.5), 1e-4)

    # Every three hours, a trainer loses an hour, half of the ten steps, and one more.
    pins = {"stages": ["spot"], "generator_pools": ["own"]}
    calm, plan = (plan_with(p, placement=pins) for p in (False, True))
    step = calm.predicted.step_seconds
    assert plan.predicted.step_seconds / step == pytest.approx(4 / 3 + 6 * step / 10_800, 1e-4)
    print_plan(plan)
    assert "Preemption spot every 3" in capsys.readouterr().out


def test_a_critic_and_a_reference_take_memory_and_time(tmp_path, capsys):
    pools = {"a": {"gpu": "h200", "gpus_per_node": 2}}
    plain, held, judged = (
        plan_of(SMALL, pools, algorithm=algorithm) for algorithm in ("areal", {"kl": 0.1}, "ppo")
    )
    shape, gb = plain.shape, [plan.trainer.stages[0].memory_gb for plan in (plain, held, judged)]
    critic = shape.parameters - shape.table_parameters
    assert gb[1] - gb[0] == pytest.approx(2 * shape.parameters / 1e9, abs=0.1)
    assert gb[2] - gb[0] == pytest.approx((2 + 4 + 12) * critic / 1e9, abs=0.1)
    # A forward pass is about a third of a step, and the head a seventh of a pass.
    seconds = plain.predicted.training_seconds
    assert held.predicted.training_seconds / seconds == pytest.approx(4 / 3, rel=0.04)
    assert judged.predicted.training_seconds / seconds == pytest.approx(1 + 8 / 7, rel=0.04)

    def host_gb(plan):
        return sum(job.memory_gb_per_node for job in allocate(plan, RunFolder(tmp_path)))

    assert host_gb(judged) - host_gb(plain) == pytest.approx(12 * critic / 1e9, abs=1)
    print_plan(judged)
    assert "with a critic" in capsys.readouterr().out
    with pytest.raises(InputError, match=r"state \(with a critic and a reference model\)"):
        plan_of(MEDIUM, pools, algorithm={"preset": "ppo", "kl": 0.1})


@pytest.mark.slow
@pytest.mark.parametrize("algorithm", [{"preset": "ppo", "kl": 0.1}, {"preset": "dapo"}])
def test_the_simulator_agrees_on_further_models_and_filtered_groups(algorithm):
    pools = {"a": {"gpu": "h100", "gpus_per_node": 8}}
    job = {"batch": {"prompts": 64}, "lengths": {"filtered_share": 0.6}}
    plain, plan = (plan_of(SMALL, pools, algorithm=a, **job) for a in ({}, algorithm))
    assert plan.predicted.tokens_per_s < 0.8 * plain.predicted.tokens_per_s
    assert simulate(plan, 15).tokens_per_s == pytest.approx(plan.predicted.tokens_per_s, rel=0.08)


def test_arithmetic_trains_and_bandwidth_generates():
    def pool(tflops, bandwidth):
        gpu = {"name": "own", "tflops": tflops, "memory_gb": 80, "memory_gb_per_s": bandwidth}
        return {"gpu": gpu | {"link_gb_per_s": 400}, "gpus_per_node": 8}

    pools = {"wide": pool(400, 4000), "fast": pool(800, 2000)}
    plan = plan_of(SMALL, pools, generation={"max_new_tokens": 16_000})
    assert {stage.pool for stage in plan.trainer.stages} == {"fast"}
    assert sum(replica.tp for replica in plan.generators if replica.pool == "wide") == 8


@pytest.mark.slow
def test_a_tight_deadline_calls_for_a_higher_tp():
    def widest(staleness):
        plan = plan_of(
            SMALL,
            {"p": {"gpu": "h200", "nodes": 4, "gpus_per_node": 8, "network_gb_per_s": 50}},
            max_staleness=staleness,
            generation={"max_new_tokens": 30_000},
            lengths={"response_mean": 1000, "response_std": 2500},
        )
        return plan.generators[0].tp

    assert widest(0) > widest(64)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("staleness", "advantages"), [(0, "batch"), (0, "group"), (1, "batch"), (4, "batch")]
)
def test_the_simulator_agrees_with_the_prediction(staleness, advantages):
    plan = plan_of(
        SMALL,
        {gpu: {"gpu": gpu, "gpus_per_node": 4} for gpu in ("h100", "l40s")},
        max_staleness=staleness,
        algorithm={"advantages": advantages},
        batch={"prompts": 96},
        generation={"max_new_tokens": 8192},
        lengths={"response_mean": 3000},
    )
    played = simulate(plan, steps=20, seed=0)
    assert played.tokens_per_s == pytest.approx(plan.predicted.tokens_per_s, rel=0.05)


@pytest.mark.slow
def test_the_published_method_uses_every_gpu_and_is_not_faster(tmp_path):
    pools = {gpu: {"gpu": gpu, "gpus_per_node": 4, "nodes": 2} for gpu in ("h800", "h20")}
    job = {"generation": {"max_new_tokens": 8192}}
    published = plan_of(SMALL, pools, {"method": "paper"}, **job)
    check_can_run(published, tmp_path)
    assert sum(len(part.devices) for part in published.parts) == 16
    ours = plan_of(SMALL, pools, **job).predicted.tokens_per_s
    assert ours * 0.5 < published.predicted.tokens_per_s <= ours * (1 + 1e-4)
    with pytest.raises(InputError, match="uses every GPU"):
        plan_of(SMALL, pools, {"method": "paper", "budget": 5})


@pytest.mark.slow
def test_alternatives_are_plans_of_their_own():
    pools = {
        gpu: {"gpu": gpu, "gpus_per_node": 4, "usd_per_gpu_hour": usd}
        for gpu, usd in (("h100", 3), ("l40s", 1))
    }
    job = {"generation": {"max_new_tokens": 8192}, "max_staleness": 0}
    plan = plan_of(SMALL, pools, **job)
    others = {other.name: other for other in alternatives(plan)}
    for name, changed, goal, settings_ in (
        ("one more h100 node", pools | {"h100": pools["h100"] | {"nodes": 2}}, {}, {}),
        ("max_staleness 1", pools, {}, {"max_staleness": 1}),
        (
            "only l40s, at the same price",
            {"l40s": pools["l40s"] | {"nodes": 9}},
            {"budget": plan.predicted.usd_per_hour},
            {},
        ),
    ):
        direct = plan_of(SMALL, changed, goal, **job | settings_).predicted
        assert others[name].tokens_per_s == pytest.approx(direct.tokens_per_s, rel=0.01)
    assert 0 < others["three quarters generate"].tokens_per_s <= plan.predicted.tokens_per_s * 1.001


PAIR = {name: {"gpu": "h100", "gpus_per_node": 1, "usd_per_gpu_hour": 2} for name in "ab"}


def test_weights_travel_beside_the_step_unless_it_must_wait_for_them():
    def predicted(link, lr=2e-5, **job):
        cluster = {"between_pools_gb_per_s": link}
        return plan_of(SMALL, PAIR, cluster=cluster, optimizer={"lr": lr}, **job).predicted

    fast, slow = predicted(50, max_staleness=0), predicted(0.05, max_staleness=0)
    later = slow.weight_lag_seconds - fast.weight_lag_seconds
    assert slow.weight_seconds == fast.weight_seconds and later > 2
    assert slow.step_seconds - fast.step_seconds == pytest.approx(later, rel=1e-3)
    assert predicted(0.05).step_seconds == pytest.approx(predicted(50).step_seconds, rel=1e-3)
    crawling = predicted(0.0001)
    assert crawling.step_seconds > crawling.weight_lag_seconds > 10 * fast.step_seconds
    assert predicted(0.0001, lr=1e-6).weight_lag_seconds < crawling.weight_lag_seconds / 2


def test_early_work_shortens_a_synchronous_step_but_not_the_trainers_own():
    def predicted(advantages):
        return plan_of(SMALL, PAIR, max_staleness=0, algorithm={"advantages": advantages}).predicted

    late, early = predicted("batch"), predicted("group")
    assert early.training_seconds < early.step_seconds < 0.9 * late.step_seconds
    assert early.training_seconds == late.training_seconds


@pytest.mark.parametrize("staleness", [0, 1, 4])
def test_capacity_grows_with_the_step_and_shrinks_with_the_trainers_time(staleness):
    """The search's bound rests on both."""
    job = load_job(
        EXAMPLES / "r1-distill-7b.yaml",
        [f"max_staleness={staleness}", "algorithm.advantages=group"],
    )
    work = describe(job, load_cluster(PROFILES / "paper.yaml"), load_shape(job.model))
    generators, steps, helds = Generators(work, staleness), np.geomspace(60, 3000, 12), (5, 50, 500)
    shares = np.array([[generators.capacity(s, Held(h, 3, 9)).share for h in helds] for s in steps])
    assert shares.any() and (np.diff(shares, axis=0) > -1e-9).all()
    assert (np.diff(shares, axis=1) < 1e-9).all()


def test_fp8_is_offered_and_runs_only_where_it_can():
    pools = {gpu: {"gpu": gpu, "gpus_per_node": 1} for gpu in ("h20", "a100-80", "b200")}
    long, pins = {"max_new_tokens": 8192}, {"stages": ["b200"]}
    plain = plan_of(MEDIUM, {"h20": pools["h20"], "b200": pools["b200"]}, generation=long)
    offered = {other.name: other.tokens_per_s for other in alternatives(plain)}["generation.fp8"]
    plan = plan_of(MEDIUM, pools, generation=long | {"fp8": True}, placement=pins)
    (replica,) = plan.generators
    assert replica.pool == "h20" and replica.kv_tokens > plain.generators[0].kv_tokens
    assert offered == pytest.approx(plan.predicted.tokens_per_s, rel=0.01)
    with pytest.raises(InputError, match=r"on 'a100-80', it needs an NVIDIA GPU with FP8"):
        plan_of(SMALL, pools, generation={"fp8": True}, placement={"generator_pools": ["a100-80"]})
    with pytest.raises(InputError, match="at tp 4 a GPU has 2240 values of the MLP"):
        wide = {"p": {"gpu": "h100", "gpus_per_node": 8}}
        plan_of(SMALL, wide, generation={"fp8": True}, placement={"generator_tp": 4})


def test_a_plan_admits_that_it_does_not_model_uninterrupted_generation():
    predicted = plan_of(SMALL, PAIR, generation={"interruptible": False}).predicted
    assert predicted.basis == "rough figures" != plan_of(SMALL, PAIR).predicted.basis


def test_growing_responses_make_the_run_longer():
    def hours(**lengths):
        pools = {"p": {"gpu": "h100", "gpus_per_node": 4}}
        job = {"generation": {"max_new_tokens": 16_000}, "lengths": lengths}
        return plan_of(SMALL, pools, **job).predicted.run_hours

    assert hours(response_mean=1000, final_response_mean=7000) > 1.02 * hours(response_mean=4000)


def test_a_node_behind_a_slow_link_is_left_out():
    pool = {"gpu": "h100", "nodes": 4, "gpus_per_node": 2, "network_gb_per_s": 50}
    plan = plan_of(
        SMALL,
        {"p": pool | {"slurm": {"nodes": list("abcd")}}},
        cluster={"links": [{"between": ["p/1", "p"], "gb_per_s": 0.0001}]},
    )
    assert {node_of(d).number for part in plan.parts for d in part.devices} <= {0, 2, 3}


def test_a_fast_pair_of_nodes_is_used_alone():
    pool = {"gpu": "h100", "nodes": 4, "gpus_per_node": 1, "network_gb_per_s": 0.0001}
    plan = plan_of(
        SMALL,
        {"p": pool | {"slurm": {"nodes": list("abcd")}}},
        cluster={"links": [{"between": ["p/2", "p/3"], "gb_per_s": 50}]},
    )
    assert {node_of(d).number for part in plan.parts for d in part.devices} == {2, 3}


def test_links_between_pools_and_nodes_are_explained():
    pools = {
        "a": {"gpu": "h100", "nodes": 2, "gpus_per_node": 1, "slurm": {"nodes": ["x", "y"]}},
        "b": {"gpu": "h20", "gpus_per_node": 2},
    }
    links = [{"between": ["a", "b"], "gb_per_s": 10}, {"between": ["a/0", "b"], "gb_per_s": 0.0001}]
    plan = plan_of(SMALL, pools, cluster={"links": links})
    assert Node("a", 0) not in {node_of(d) for part in plan.parts for d in part.devices}
    assert all(other.tokens_per_s > 0 for other in alternatives(plan))


def test_old_gpus_are_used_in_fp32_only_if_they_must_be():
    old = {"old": {"gpu": "v100-32", "gpus_per_node": 4}}
    plans = [plan_of(SMALL, old | {"new": {"gpu": "h100", "gpus_per_node": n}}) for n in (1, 2)]
    assert [plan.precision for plan in plans] == ["fp32", "bf16"]


def test_fp16_lets_old_gpus_train_and_generate_but_not_with_sglang(tmp_path):
    old = {"gpu": "v100-32", "gpus_per_node": 8}
    slow, fast = (plan_of(SMALL, {"old": old}, precision=p) for p in ("auto", "fp16"))
    check_can_run(fast, tmp_path)
    assert fast.predicted.tokens_per_s > 2 * slow.predicted.tokens_per_s
    assert {replica.engine for replica in fast.generators} == {"embedded"}
    with pytest.raises(InputError, match="from Ampere on"):
        plan_of(SMALL, {"old": old | {"engine": "sglang"}}, precision="fp16")
    with pytest.raises(InputError, match="compute in bf16, not fp16"):
        plan_of(SMALL, {"new": old | {"gpu": "h100"}}, precision="fp16", generation={"fp8": True})


def test_a_generator_that_shares_a_cpu_and_keeps_up_decodes_a_whole_batch_at_once():
    cpu = {"name": "cpu", "tflops": 0.3, "memory_gb": 128, "memory_gb_per_s": 20, "bf16": False}
    plan = plan_of(
        SMALL,
        {"p": {"gpu": cpu, "gpus_per_node": 1, "device": "cpu"}},
        batch={"prompts": 4},
        max_staleness=1,
        generation={"max_new_tokens": 14},
        lengths={"prompt_mean": 40, "response_mean": 13},
    )
    assert plan.generators[0].max_running == 32


def test_a_long_pinned_pipeline_may_mix_freely():
    pools = {name: {"gpu": "h100", "gpus_per_node": 4} for name in "ab"}
    stages = plan_of(SMALL, pools, placement={"stages": list("ababab")}).trainer.stages
    assert [stage.pool for stage in stages] == list("ababab")


def test_pins_and_experts(tmp_path):
    config = KNOWN_SHAPES[SMALL] | {"model_type": "qwen3_moe", "moe_intermediate_size": 768}
    model = tmp_path / "config.json"
    model.write_text(json.dumps(config | {"num_experts": 128, "num_experts_per_tok": 8}))
    pools = {"p": {"gpu": "h100", "nodes": 3, "gpus_per_node": 8, "network_gb_per_s": 50}}
    assert plan_of(str(model), pools, placement={"stages": ["p"]}).trainer.ep > 1
    pins = {"stages": ["p", "p"], "tp": [2, 1], "cp": 2, "ep": 4, "dp": 2}
    trainer = plan_of(str(model), pools, placement=pins).trainer
    assert [(s.tp, len(s.devices)) for s in trainer.stages] == [(2, 8), (1, 4)]
    assert (trainer.cp, trainer.ep) == (2, 4)
    with pytest.raises(InputError, match="No trainer layout agrees"):
        plan_of(str(model), pools, placement={"ep": 3})


def test_among_equal_gpus_the_cheaper_are_used():
    pools = {
        name: {"gpu": "h100", "nodes": 4, "gpus_per_node": 8, "usd_per_gpu_hour": price}
        for name, price in (("dear", 9), ("cheap", 1))
    }
    plan = plan_of(SMALL, pools, batch={"prompts": 4})
    assert {part.pool for part in (*plan.trainer.stages, *plan.generators)} == {"cheap"}


def test_budget_and_target():
    def within(**goal):
        pool = {"gpu": "h100", "gpus_per_node": 6, "usd_per_gpu_hour": 15}
        return plan_of(SMALL, {"p": pool}, goal).predicted

    fastest, capped = within(), within(budget=60)
    assert (
        capped.usd_per_hour <= 60 < fastest.usd_per_hour
        and capped.tokens_per_s < fastest.tokens_per_s
    )
    enough = within(target=capped.tokens_per_s * 0.7)
    assert (
        enough.tokens_per_s >= capped.tokens_per_s * 0.7
        and enough.usd_per_hour < capped.usd_per_hour
    )
    with pytest.raises(InputError, match="cheapest plan that fits costs"):
        within(budget=1)
    with pytest.raises(InputError, match="out of reach"):
        within(target=1e9)
    with pytest.raises(InputError, match="set usd_per_gpu_hour for p"):
        plan_of(SMALL, {"p": {"gpu": "h100", "gpus_per_node": 4}}, {"budget": 5})


@pytest.mark.slow
def test_a_model_that_no_pool_holds_spans_them_with_layers_by_strength():
    gpus = {"a": "h100", "b": "a100-80", "c": "l40s", "d": "a100-40", "e": "h20"}
    plan = plan_of(
        LARGE,
        {
            name: {"gpu": gpu, "gpus_per_node": 2 if name == "e" else 1}
            for name, gpu in gpus.items()
        },
    )
    assert len({stage.pool for stage in plan.trainer.stages}) >= 3
    pools = {
        "fast": {"gpu": "h100", "gpus_per_node": 1},
        "slow": {"gpu": "h20", "gpus_per_node": 2},
    }
    pinned = plan_of(
        SMALL,
        pools,
        cluster={"between_pools_gb_per_s": 100},
        placement={"stages": ["fast", "slow"]},
    )
    fast, slow = pinned.trainer.stages
    assert fast.layers > 3 * slow.layers


@pytest.mark.parametrize(
    ("stages", "dp", "racks"),
    [(1, 3, [{1, 3, 4}]), pytest.param(2, 2, [{0, 4}, {2, 3}], marks=pytest.mark.slow)],
)
def test_the_trainer_stays_on_fast_links(stages, dp, racks):
    def speed(one, other):
        if any({one, other} <= rack for rack in racks):
            return 100
        return 20 if {one, other} <= set().union(*racks) else 1

    links = [
        {"between": [f"p/{a}", f"p/{b}"], "gb_per_s": speed(a, b)}
        for a, b in itertools.combinations(range(6), 2)
    ]
    pool = {
        "gpu": "h100",
        "nodes": 6,
        "gpus_per_node": 1,
        "slurm": {"nodes": [f"n{n}" for n in range(6)]},
    }
    plan = plan_of(
        SMALL, {"p": pool}, cluster={"links": links}, placement={"stages": ["p"] * stages, "dp": dp}
    )
    chosen = [{node_of(device).number for device in stage.devices} for stage in plan.trainer.stages]
    assert sorted(chosen, key=min) == racks


@pytest.mark.parametrize(
    ("edit", "cause"),
    [
        (lambda p: p["trainer"]["stages"][0].update(layers=1), "the model has 28"),
        (lambda p: p["generators"][0].update(tp=1, devices=["h20/9/0"]), "no device h20/9/0"),
        (
            lambda p: p["generators"].append(p["generators"][0]),
            "used 2 times",
        ),
        (
            lambda p: p["generators"][0].update(
                pool="h20", tp=5, devices=[f"h20/5/{n}" for n in range(5)]
            ),
            "with tp 5",
        ),
        (
            lambda p: (
                p["job"]["generation"].update(fp8=True),
                p["shape"].update(model_type="llama"),
            ),
            "generation.fp8 cannot run on",
        ),
        (lambda p: p.update(format=2), "format 2"),
    ],
)
def test_an_edited_plan_that_cannot_run_is_refused(edit, cause, tmp_path):
    stored = json.loads(shipped("1.5b", "paper").to_json())
    edit(stored)
    (tmp_path / "plan.json").write_text(json.dumps(stored))
    with pytest.raises(InputError, match=cause):
        load_plan(tmp_path / "plan.json")

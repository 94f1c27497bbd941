"""`export`, on placements that are written out here."""

import itertools
import json
import shlex

import pytest
import yaml
from support import cli, make_plan

from areal_hex.cli.planning import revise
from areal_hex.export.systems import SYSTEMS, export
from areal_hex.spec.cluster import Cluster
from areal_hex.spec.job import Job
from areal_hex.spec.model import load_shape

MODEL = "deepseek-ai/DeepSeek-R1-Distill-Qwen-1.5B"
MEGATRON = "actor_rollout_ref.actor.megatron."


@pytest.fixture(scope="module")
def base():
    pools = {name: {"gpu": name, "nodes": 6, "gpus_per_node": 4} for name in ("h100", "h20")}
    pins = {"stages": ["h100"], "tp": 1, "dp": 1, "generator_pools": ["h20"], "generator_tp": 1}
    batch = {"prompts": 64, "responses_per_prompt": 8, "minibatches": 2}
    job = Job(model=MODEL, batch=batch, max_staleness=1)
    pinned = Job(**job.model_dump() | {"placement": pins})
    return make_plan(pinned, Cluster(pools=pools), load_shape(MODEL)).model_copy(
        update={"job": job}
    )


def placed(base, stages, generators, dp=2, **trainer):
    """Stages are (pool, layers, tp) and generators (pool, tp). Each takes its pool's next GPUs."""
    free = {pool: iter(range(24)) for pool in base.cluster.pools}

    def part(like, pool, count, **sizes):
        devices = tuple(f"{pool}/{n // 4}/{n % 4}" for n in itertools.islice(free[pool], count))
        return like.model_copy(update={"pool": pool, "devices": devices, **sizes})

    trainer = {"cp": 1, "ep": 1, "pack_tokens": 8192, "recompute": False} | trainer
    trainer["stages"] = tuple(
        part(base.trainer.stages[0], pool, tp * dp * trainer["cp"], layers=layers, tp=tp, dp=dp)
        for pool, layers, tp in stages
    )
    replicas = (
        part(base.generators[0], pool, tp, tp=tp, max_running=50) for pool, tp in generators
    )
    trainer = base.trainer.model_copy(update=trainer)
    return base.model_copy(update={"trainer": trainer, "generators": tuple(replicas)})


@pytest.fixture
def even(base):
    plan = placed(base, [("h20", 15, 2), ("h20", 13, 2)], [("h20", 2)] * 4, cp=2, ep=4)
    return plan.model_copy(update={"shape": base.shape.model_copy(update={"num_experts": 8})})


def test_areal(even):
    found = export(even, "areal")
    assert found.settings["cluster"] == {"n_nodes": 6, "n_gpus_per_node": 4}
    assert found.settings["actor"]["backend"] == "megatron:d2p2t2c2e4"
    assert found.settings["rollout"]["backend"] == "sglang:d4p1t2"
    assert found.settings["rollout"]["max_head_offpolicyness"] == 1
    assert [what.partition(":")[0] for what in found.cannot_express] == [
        "the stages' layers (15 and 13)"
    ]


def test_verl(even):
    expected = {
        "trainer.nnodes=4",
        "trainer.n_gpus_per_node=4",
        "rollout.nnodes=2",
        "rollout.n_gpus_per_node=4",
        f"{MEGATRON}pipeline_model_parallel_size=2",
        f"{MEGATRON}context_parallel_size=2",
        f"{MEGATRON}expert_model_parallel_size=4",
        f"{MEGATRON}expert_tensor_parallel_size=1",
        f"+{MEGATRON}override_transformer_config.num_layers_in_last_pipeline_stage=13",
        "actor_rollout_ref.actor.ppo_max_token_len_per_gpu=4096",
        "actor_rollout_ref.actor.ppo_mini_batch_size=32",
        "actor_rollout_ref.rollout.tensor_model_parallel_size=2",
        "async_training.trigger_parameter_sync_step=2",
    }
    assert expected <= set(SYSTEMS["verl"].write(export(even, "verl").settings).split())


def test_slime(even):
    found = export(even, "slime")
    expected = {
        "--actor-num-nodes 4",
        "--actor-num-gpus-per-node 4",
        "--rollout-num-gpus 8",
        "--rollout-num-gpus-per-engine 2",
        "--tensor-model-parallel-size 2",
        "--sequence-parallel",
        "--decoder-first-pipeline-num-layers 15",
        "--global-batch-size 256",
    }
    assert expected <= set(SYSTEMS["slime"].write(found.settings).splitlines())
    assert not found.cannot_express


ONE_STAGE, GENERATORS = [("h100", 28, 1)], [("h20", 1)] * 4
OBSTACLES = {
    "a trainer on several GPU types": ([("h100", 20, 1), ("h20", 8, 1)], GENERATORS, SYSTEMS),
    "generators on several GPU types": (ONE_STAGE, [("h100", 1), *GENERATORS], SYSTEMS),
    "stages of different tp": ([("h100", 20, 2), ("h100", 8, 1)], GENERATORS, SYSTEMS),
    "generators of different tp": (ONE_STAGE, [("h20", 2), ("h20", 1)], ("areal", "verl")),
    "middle stages": ([("h100", n, 1) for n in (7, 8, 6, 7)], GENERATORS, ("verl", "slime")),
    "a trainer with uneven GPUs": ([("h100", n, 1) for n in (9, 10, 9)], GENERATORS, ("verl",)),
}


@pytest.mark.parametrize("obstacle", OBSTACLES)
def test_what_a_system_cannot_express_gives_no_settings(obstacle, base):
    stages, generators, unable = OBSTACLES[obstacle]
    for name in SYSTEMS:
        found = export(placed(base, stages, generators), name)
        assert (found.settings is None) == (name in unable)
        assert any(obstacle in what for what in found.cannot_express) == (name in unable)


def test_slime_groups_generators_of_different_tp(base):
    found = export(
        placed(base, ONE_STAGE, [("h20", 2), ("h20", 1), ("h20", 1), ("h20", 1)]), "slime"
    )
    groups = found.files[found.settings["--sglang-config"]]["sglang"][0]["server_groups"]
    assert [(group["num_gpus"], group["num_gpus_per_engine"]) for group in groups] == [
        (2, 2),
        (3, 1),
    ]
    assert found.settings["--rollout-num-gpus"] == 5


def test_settings_that_differ_from_the_plan_say_so(base):
    plan = placed(base, ONE_STAGE, [("h20", 1)] * 9)
    verl = export(plan, "verl")
    assert (verl.settings["rollout.nnodes"], verl.settings["rollout.n_gpus_per_node"]) == (2, 4)
    assert "these use 8 of the plan's 9" in " ".join(verl.cannot_express)
    assert "trains on h100 and generates on h20" in verl.cannot_express[0]
    assert "multiples of 4" in " ".join(export(plan, "areal").cannot_express)
    wide = export(placed(base, ONE_STAGE, [("h20", 4)]), "slime")
    assert "could span two nodes" in wide.cannot_express[-1]


def test_what_the_plan_counts_on_beside_the_placement_is_named(even):
    job = Job(**even.job.model_dump() | {"algorithm": {"preset": "ppo", "kl": 0.1}})
    found = export(even.model_copy(update={"job": job, "precision": "fp16"}), "verl")
    assert found.settings and not export(even, "verl").not_carried
    assert [what.split()[1] for what in found.not_carried] == ["fp16", "critic", "reference"]


def test_the_advice_leads_to_settings(base, tmp_path):
    plan = placed(base, [("h100", 20, 1), ("h20", 8, 1)], [("h100", 1), *GENERATORS], dp=3)
    for name in SYSTEMS:
        assert export(revise(plan, tmp_path, None, export(plan, name).pins), name).settings


@pytest.mark.slow
def test_the_command(base, tmp_path):
    path = tmp_path / "plan.json"
    path.write_text(placed(base, ONE_STAGE, [("h100", 1), *GENERATORS]).to_json())
    refused = cli("export", path, "--to", "areal", expect=2)
    assert not refused.stdout and "AReaL cannot express generators on several" in refused.stderr
    assert not json.loads(cli("export", path, "--to", "verl", "--json", expect=2).stdout)[
        "settings"
    ]
    pins = shlex.split(refused.stderr.partition("add to this command:")[2])
    settings = yaml.safe_load(cli("export", path, "--to", "AReaL", *pins).stdout)
    assert settings["actor"]["backend"].startswith("megatron:")

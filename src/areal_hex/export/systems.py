"""Each system's keys for placement, batch and staleness. The model, data and loss are not ours."""

import math
from collections import Counter
from collections.abc import Callable
from typing import Any, NamedTuple

import yaml

from areal_hex.export.placement import (
    Export,
    gpu_types,
    listed,
    memory_fraction,
    node_size,
    obstacles,
    per_node,
    pins,
    tokens_per_gpu,
)
from areal_hex.spec.plan import Plan

SLIME_SERVERS = "sglang.yaml"


def _areal(plan: Plan, found: Export) -> dict[str, Any]:
    job, trainer, generators = plan.job, plan.trainer, plan.generators
    stage, size = trainer.stages[0], node_size(plan, plan.parts)
    training, generating = len(trainer.devices), sum(per_node(generators))
    if training + generating > size and (training % size or generating % size):
        found.cannot_express.append(
            f"parts of nodes under its SLURM scheduler: {training} GPUs train and {generating} "
            f"generate, and it wants multiples of {size}. Round each backend's d to fit"
        )
    if len(trainer.stages) > 1:
        layers = listed(stage.layers for stage in trainer.stages)
        found.cannot_express.append(f"the stages' layers ({layers}): it splits by parameter count")
    sizes = f"d{stage.dp}p{len(trainer.stages)}t{stage.tp}"
    sizes += f"c{trainer.cp}" * (trainer.cp > 1) + f"e{trainer.ep}" * (trainer.ep > 1)
    return {
        "cluster": {"n_nodes": math.ceil((training + generating) / size), "n_gpus_per_node": size},
        "actor": {
            "backend": f"megatron:{sizes}",
            "gradient_checkpointing": trainer.recompute,
            "mb_spec": {"max_tokens_per_mb": trainer.pack_tokens},
            "ppo_n_minibatches": job.batch.minibatches,
            "recompute_logprob": True,
            "use_decoupled_loss": True,
        },
        "rollout": {
            "backend": f"sglang:d{len(generators)}p1t{generators[0].tp}",
            "max_head_offpolicyness": job.max_staleness,
            "max_concurrent_rollouts": (job.max_staleness + 1) * job.batch.prompts,
        },
        "sglang": {
            "max_running_requests": min(generator.max_running for generator in generators),
            "mem_fraction_static": memory_fraction(plan),
        },
        "train_dataset": {"batch_size": job.batch.prompts},
        "gconfig": {"n_samples": job.batch.responses_per_prompt},
    }


def _megatron_sizes(plan: Plan) -> dict[str, int]:
    """In Megatron's own names. Our trainer keeps each expert whole."""
    return {
        "tensor_model_parallel_size": plan.trainer.stages[0].tp,
        "pipeline_model_parallel_size": len(plan.trainer.stages),
        "context_parallel_size": plan.trainer.cp,
        "expert_model_parallel_size": plan.trainer.ep,
        **({"expert_tensor_parallel_size": 1} if plan.shape.num_experts else {}),
    }


def _recomputation(plan: Plan) -> dict[str, Any]:
    full = {"recompute_granularity": "full", "recompute_method": "uniform"}
    return full | {"recompute_num_layers": 1} if plan.trainer.recompute else {}


def _uneven_ends(plan: Plan) -> dict[str, int]:
    layers = [stage.layers for stage in plan.trainer.stages]
    return {"first": layers[0], "last": layers[-1]} if len(set(layers)) > 1 else {}


def _minibatches(plan: Plan, found: Export, total: int, unit: str) -> int:
    wanted = plan.job.batch.minibatches
    count = max(n for n in range(1, wanted + 1) if total % n == 0)
    if count != wanted:
        found.cannot_express.append(f"{wanted} minibatches of {total} {unit}: these make {count}")
    return count


def _verl(plan: Plan, found: Export) -> dict[str, Any]:
    job, generators = plan.job, plan.generators
    training, generating = per_node(plan.trainer.stages), per_node(generators)
    nodes, gpus = max(enumerate(generating, 1), key=math.prod)
    if nodes * gpus < sum(generating):
        found.cannot_express.append(
            f"generators with uneven GPUs a node: these use {nodes * gpus} of the plan's "
            f"{sum(generating)}"
        )
    if job.max_staleness:
        found.cannot_express.append(
            "a bound on a token's age: staleness_threshold bounds only the prompts under way"
        )
    minibatches = _minibatches(plan, found, job.batch.prompts, "prompts")
    actor, rollout = "actor_rollout_ref.actor", "actor_rollout_ref.rollout"
    layers = f"{actor}.megatron.override_transformer_config"
    return {
        "actor_rollout_ref.hybrid_engine": False,
        "trainer.nnodes": len(training),
        "trainer.n_gpus_per_node": training[0],
        "rollout.nnodes": nodes,
        "rollout.n_gpus_per_node": gpus,
        **{f"{actor}.megatron.{key}": size for key, size in _megatron_sizes(plan).items()},
        **{f"{layers}.{key}": value for key, value in _recomputation(plan).items()},
        # Hydra wants a plus before a key that verl's files lack.
        **{f"+{layers}.num_layers_in_{k}_pipeline_stage": n for k, n in _uneven_ends(plan).items()},
        f"{actor}.use_dynamic_bsz": True,
        f"{actor}.ppo_max_token_len_per_gpu": tokens_per_gpu(plan),
        f"{actor}.ppo_mini_batch_size": job.batch.prompts // minibatches,
        f"{rollout}.name": "sglang",
        f"{rollout}.tensor_model_parallel_size": generators[0].tp,
        f"{rollout}.max_num_seqs": min(generator.max_running for generator in generators),
        f"{rollout}.gpu_memory_utilization": memory_fraction(plan),
        f"{rollout}.n": job.batch.responses_per_prompt,
        "data.train_batch_size": 0,
        "async_training.require_batches": 1,
        "async_training.trigger_parameter_sync_step": minibatches,
        "async_training.staleness_threshold": job.max_staleness,
        "async_training.partial_rollout": job.max_staleness > 0,
    }


def _slime(plan: Plan, found: Export) -> dict[str, Any]:
    job, generators, training = plan.job, plan.generators, per_node(plan.trainer.stages)
    if job.max_staleness > 1:
        found.cannot_express.append(
            f"max_staleness {job.max_staleness}: train_async.py generates one batch ahead. "
            "Add --set max_staleness=1 for a placement that suits that"
        )
    replicas = Counter(generator.tp for generator in generators)
    if sum(training) % max(replicas) and len(per_node(plan.parts)) > 1:
        found.cannot_express.append(
            f"idle GPUs after the trainer's {sum(training)}, so a generator of tp {max(replicas)} "
            "could span two nodes. Give Ray only the plan's GPUs on each node"
        )
    running = {tp: min(g.max_running for g in generators if g.tp == tp) for tp in replicas}
    servers: dict[str, Any] = {"sglang_max_running_requests": min(running.values())}
    if len(replicas) > 1:
        groups = [
            {
                "worker_type": "regular",
                "num_gpus": tp * replicas[tp],
                "num_gpus_per_engine": tp,
                "overrides": {"max_running_requests": running[tp]},
            }
            for tp in sorted(replicas, reverse=True)
        ]
        found.files[SLIME_SERVERS] = {"sglang": [{"name": "actor", "server_groups": groups}]}
        servers = {"sglang_config": SLIME_SERVERS}
    minibatches = _minibatches(plan, found, job.batch.responses, "responses")
    settings = {
        # slime takes the product, and packs that many GPUs onto nodes.
        "actor_num_nodes": sum(training) // math.gcd(*training),
        "actor_num_gpus_per_node": math.gcd(*training),
        "num_gpus_per_node": node_size(plan, generators),
        "rollout_num_gpus": sum(per_node(generators)),
        "rollout_num_gpus_per_engine": max(replicas),
        **servers,
        "sglang_mem_fraction_static": memory_fraction(plan),
        **_megatron_sizes(plan),
        **({"sequence_parallel": True} if plan.trainer.stages[0].tp > 1 else {}),
        **{f"decoder_{end}_pipeline_num_layers": n for end, n in _uneven_ends(plan).items()},
        **_recomputation(plan),
        "use_dynamic_batch_size": True,
        "max_tokens_per_gpu": tokens_per_gpu(plan),
        "rollout_batch_size": job.batch.prompts,
        "n_samples_per_prompt": job.batch.responses_per_prompt,
        "global_batch_size": job.batch.responses // minibatches,
    }
    return {f"--{key.replace('_', '-')}": value for key, value in settings.items()}


def _as_overrides(settings: dict[str, Any]) -> str:
    return "".join(f"{key}={value}\n" for key, value in settings.items())


def _as_flags(settings: dict[str, Any]) -> str:
    return "".join(f"{k}\n" if v is True else f"{k} {v}\n" for k, v in settings.items())


def as_yaml(settings: dict[str, Any]) -> str:
    return yaml.safe_dump(settings, sort_keys=False)


class System(NamedTuple):
    title: str
    settings: Callable[[Plan, Export], dict[str, Any]]
    write: Callable[[dict[str, Any]], str]
    usage: str
    choosing_gpus: str
    generator_tps: bool = False
    middle_layers: bool = False
    ragged: bool = False


SYSTEMS = {
    "areal": System(
        "AReaL",
        _areal,
        as_yaml,
        "Merge these keys into the experiment's YAML file.",
        "Give actor and rollout each a scheduling_spec whose nodelist names such nodes",
        middle_layers=True,
        ragged=True,
    ),
    "verl": System(
        "verl",
        _verl,
        _as_overrides,
        "Add these to `python -m verl.experimental.fully_async_policy.fully_async_main "
        "--config-name=fully_async_ppo_megatron_trainer.yaml`.",
        "Ray chooses the nodes, and may mix them",
    ),
    "slime": System(
        "slime",
        _slime,
        _as_flags,
        "Add these to `python train_async.py`, or to train.py if max_staleness is 0.",
        "The trainer takes the GPUs of the Ray nodes with the lowest IP addresses",
        generator_tps=True,
        ragged=True,
    ),
}


def export(plan: Plan, name: str) -> Export:
    system, found = SYSTEMS[name], Export(name)
    if blocking := obstacles(plan, system.generator_tps, system.middle_layers, system.ragged):
        found.cannot_express = blocking
        found.pins = [] if plan.shares_device else pins(plan, system.ragged)
        return found
    if len(types := gpu_types(plan, plan.parts)) > 1:
        found.cannot_express.append(
            f"which GPU type runs which role: the plan trains on {types[0]} and generates on "
            f"{types[1]}. {system.choosing_gpus}"
        )
    if plan.job.generation.fp8:
        found.cannot_express.append("generation.fp8: these settings generate in bf16")
    algorithm = plan.job.algorithm
    counted_on = {
        f"precision {plan.precision}": plan.precision != "bf16",
        "a critic on the trainer's GPUs, in its layout": algorithm.critic,
        "a reference model on the trainer's GPUs, in its layout": algorithm.needs_reference,
        "dynamic sampling": algorithm.dynamic_sampling,
    }
    found.not_carried = [what for what, used in counted_on.items() if used]
    found.settings = system.settings(plan, found)
    return found

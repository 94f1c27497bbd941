"""What a trainer spends on a layer, on the output head, on an update and in its pipeline."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from areal_hex.costs import constants
from areal_hex.costs.hardware import (
    WEIGHT_BYTES,
    Device,
    active_parameters,
    attention_flops,
    device,
)
from areal_hex.costs.links import transfer_seconds
from areal_hex.spec.architecture import Architecture
from areal_hex.spec.cluster import Pool

GRADIENT_BYTES = 4
OPTIMIZER_BYTES = 40  # read and written for each parameter: the norm, clipping and Adam


@dataclass(frozen=True, slots=True)
class StageCost:
    """Seconds for each token of one data-parallel replica."""

    layer_forward: float
    layer_backward: float
    head_forward: float
    head_backward: float
    softmax: float
    """A part of each of the head's two."""


def _device(pool: Pool, precision: str) -> Device:
    kernels = constants.CPU_TRAINING if pool.device == "cpu" else constants.TRAINING
    return device(pool, precision, kernels, pool.calibration.training)


def stage_cost(
    model: Architecture,
    pool: Pool,
    precision: str,
    *,
    tp: int,
    cp: int,
    ep: int,
    pack_tokens: float,
    position: float,
    cp_gb_per_s: float,
    ep_gb_per_s: float,
) -> StageCost:
    """`position` is the mean number of tokens that a token attends to."""
    gpu, gpus = _device(pool, precision), tp * cp
    hidden_bytes = model.hidden_size * gpu.value_bytes
    matrices = 2 * active_parameters(model) / gpus * gpu.matrix_flop
    attention = attention_flops(model) * position / gpus * gpu.attention_flop
    activations = gpu.activation_seconds(model, tp, outer_tp=tp) / cp

    exchanges = 4 * gpu.exchange_seconds(hidden_bytes / cp, tp, pool.gpu.link_gb_per_s)
    latency = 2 * gpu.collective_latency(tp)
    if cp > 1:  # queries, keys and values go out by head, and the result comes back
        heads = 2 * (model.num_attention_heads + model.num_key_value_heads)
        size = heads * model.head_dim * gpu.value_bytes / gpus
        exchanges += gpu.exchange_seconds(size, cp, cp_gb_per_s)
        latency += 2 * gpu.collective_latency(cp)
    if ep > 1:
        size = model.num_experts_per_tok * hidden_bytes / gpus
        exchanges += 2 * gpu.exchange_seconds(size, ep, ep_gb_per_s)
        latency += 2 * gpu.collective_latency(ep)

    # Each pack reads the weights that the GPU holds, and its backward pass adds to their gradients.
    held = (model.layer_parameters - model.expert_parameters) / tp + model.expert_parameters / ep
    read = gpu.weight_bytes * gpu.memory_byte / pack_tokens
    accumulate = 2 * GRADIENT_BYTES * gpu.memory_byte / pack_tokens
    launch = (gpu.kernels.layer_seconds + latency) * gpu.factor.overhead
    either = exchanges + launch / pack_tokens + held * read

    table = model.table_parameters / tp
    head = 2 * table / cp * gpu.plain_flop
    softmax = model.vocab_size / gpus * gpu.logit
    logits = softmax + table * read
    return StageCost(
        layer_forward=matrices + attention + activations + either,
        # Fused attention computes its scores again on the way back.
        layer_backward=2 * (matrices + activations) + 2.5 * attention + either + held * accumulate,
        head_forward=head + logits,
        head_backward=2 * head + logits + table * accumulate,
        softmax=softmax,
    )


def ring_seconds(precision: str, parameters: float, replicas: Any, gb_per_s: Any) -> Any:
    """Reduce-scatter the gradients of a GPU's `parameters`, and gather the weights."""
    size = parameters * (GRADIENT_BYTES + max(WEIGHT_BYTES[precision], 2))
    return transfer_seconds(size * (replicas - 1) / replicas, gb_per_s)


def update_seconds(
    pool: Pool, precision: str, *, parameters: float, replicas: Any, gb_per_s: Any
) -> Any:
    """The ring, and the optimiser's step on this replica's share."""
    touched = parameters * (GRADIENT_BYTES + OPTIMIZER_BYTES / replicas)
    stepping = touched * _device(pool, precision).memory_byte
    return ring_seconds(precision, parameters, replicas, gb_per_s) + stepping


def pipeline_seconds(stage_seconds: Sequence[float], packs: float) -> float:
    """The slowest stage is always busy, but for one pack's way through the others."""
    slowest = max(stage_seconds)
    return slowest + (sum(stage_seconds) - slowest) / max(packs, 1)

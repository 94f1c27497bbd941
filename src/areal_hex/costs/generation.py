"""What one generator replica spends on decoding, prefill and new weights."""

import math
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from areal_hex.costs import constants
from areal_hex.costs.hardware import GB, WEIGHT_BYTES, active_parameters, attention_flops, device
from areal_hex.costs.links import swap_seconds
from areal_hex.spec.architecture import Architecture
from areal_hex.spec.cluster import Pool
from areal_hex.spec.job import Job, Precision
from areal_hex.spec.plan import Generator, Plan

FP8_CACHE_ENGINES = ("trtllm", "vllm")  # beside FP8 weights; SGLang's cache stays 16-bit


@dataclass(frozen=True, slots=True)
class Matrices:
    """Weights that a pass reads and multiplies, whichever takes longer."""

    read_seconds: float
    row_seconds: float
    tile_rows: float
    chosen: float = 1
    """The share of them that one token goes through."""

    def seconds(self, running: Any) -> Any:
        touched = 1 - (1 - self.chosen) ** np.maximum(running, 1)
        rows = np.hypot(running * self.chosen, self.tile_rows * touched)
        return np.hypot(self.read_seconds * touched, self.row_seconds * rows)


@dataclass(frozen=True, slots=True)
class DecodeCost:
    matrices: tuple[Matrices, ...]
    fixed_seconds: float
    sequence_seconds: float
    cached_token_seconds: float
    prefill_token_seconds: float
    prefill_pair_seconds: float
    swap_seconds: float
    """The pause to load and verify staged weights."""

    def pass_seconds(self, running: Any, cached_tokens: Any) -> Any:
        """One new token for each of `running` sequences, whose lengths sum to `cached_tokens`.

        Both may be arrays.
        """
        seconds = self.fixed_seconds + running * self.sequence_seconds
        for matrices in self.matrices:
            seconds = seconds + matrices.seconds(running)
        return seconds + cached_tokens * self.cached_token_seconds

    def prefill_seconds(self, tokens: Any, mean_position: Any) -> Any:
        return tokens * (self.prefill_token_seconds + mean_position * self.prefill_pair_seconds)


def generation_precision(job: Job, precision: Precision, engine: str) -> str:
    """The embedded engine rounds its weights to FP8's values, but computes as without."""
    return "fp8" if job.generation.fp8 and engine == "sglang" else precision


def held_bytes(model: Architecture, precision: str) -> int:
    """Of the weights that a replica decodes with. FP8 serves only the layers."""
    size, in_layers = WEIGHT_BYTES[precision], model.num_hidden_layers * model.layer_parameters
    return in_layers * size + (model.parameters - in_layers) * max(size, 2)


def _kernels(pool: Pool, engine: str) -> constants.Generation:
    kernels = constants.CPU_GENERATION if pool.device == "cpu" else constants.GENERATION
    if engine == "embedded" or pool.device == "cpu":
        return replace(kernels, layer_seconds=constants.EMBEDDED_LAYER_SECONDS)
    return kernels


def decode_cost(
    model: Architecture, pool: Pool, engine: str, precision: str, tp: int
) -> DecodeCost:
    kernels, layers = _kernels(pool, engine), model.num_hidden_layers
    gpu = device(pool, precision, kernels, pool.calibration.generation)

    def matrices(parameters: float, size: int, flop: float, chosen: float = 1) -> Matrices:
        read = parameters / tp * size * gpu.memory_byte
        return Matrices(read, 2 * parameters / tp * flop, kernels.tile_rows, chosen)

    shared = layers * (model.layer_parameters - model.expert_parameters)
    parts = [
        matrices(shared, gpu.weight_bytes, gpu.matrix_flop),
        matrices(model.table_parameters, gpu.value_bytes, gpu.plain_flop),
    ]
    launch = kernels.layer_seconds
    if model.num_experts:
        experts, chosen = model.expert_parameters, model.num_experts_per_tok / model.num_experts
        parts.append(matrices(layers * experts, gpu.weight_bytes, gpu.matrix_flop, chosen))
        launch += kernels.routing_seconds
    launch *= kernels.other_software if engine == "vllm" else 1
    fixed = kernels.pass_seconds + layers * (launch + 2 * gpu.collective_latency(tp))

    hidden_bytes = model.hidden_size * gpu.value_bytes
    all_reduces = 4 * gpu.exchange_seconds(hidden_bytes, tp, pool.gpu.link_gb_per_s)
    token = layers * (gpu.activation_seconds(model, tp, outer_tp=1) + all_reduces)
    pair = layers * attention_flops(model) / tp * gpu.attention_flop
    # With more ranks than key-value heads, each rank still holds a whole head.
    cached = 2 * layers * max(model.num_key_value_heads / tp, 1) * model.head_dim
    cached *= gpu.weight_bytes if engine in FP8_CACHE_ENGINES else gpu.value_bytes
    read = cached / (pool.gpu.memory_gb_per_s * GB * kernels.cache_efficiency)
    sampling = kernels.sequence_seconds * gpu.factor.logits + model.vocab_size * gpu.logit
    return DecodeCost(
        tuple(parts),
        fixed_seconds=fixed * gpu.factor.overhead,
        sequence_seconds=token + sampling,
        cached_token_seconds=math.hypot(read * gpu.factor.attention, pair),
        prefill_token_seconds=token + 2 * layers * active_parameters(model) / tp * gpu.matrix_flop,
        prefill_pair_seconds=pair,
        swap_seconds=swap_seconds(pool, held_bytes(model, precision) / tp),
    )


def replica_cost(plan: Plan, replica: Generator) -> DecodeCost:
    pool = plan.cluster.pools[replica.pool]
    precision = generation_precision(plan.job, plan.precision, replica.engine)
    return decode_cost(plan.shape, pool, replica.engine, precision, replica.tp)

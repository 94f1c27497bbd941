"""A data sheet and the fitted efficiencies become the speeds of one device."""

import math
from dataclasses import dataclass

from areal_hex.costs.constants import Kernels
from areal_hex.spec.architecture import Architecture
from areal_hex.spec.cluster import Correction, Pool

GB = 1e9
WEIGHT_BYTES = {"fp8": 1, "bf16": 2, "fp16": 2, "fp32": 4}
FP32_SHARE = {"cuda": 1 / 16, "cpu": 1 / 2}  # of the 16-bit FLOPS, where no figure is given
LOGIT_BYTES = 24  # read and written for each logit, by a softmax or by its gradient
UNCORRECTED = Correction()


@dataclass(frozen=True, slots=True)
class Device:
    """Seconds for each FLOP, byte or logit. FP8 serves only the layers' matrices."""

    kernels: Kernels
    factor: Correction
    matrix_flop: float
    plain_flop: float
    attention_flop: float
    memory_byte: float
    logit: float
    weight_bytes: int
    value_bytes: int

    def collective_latency(self, ranks: int) -> float:
        return self.kernels.collective_seconds * math.log2(ranks)

    def exchange_seconds(self, size_bytes: float, ranks: int, gb_per_s: float) -> float:
        """An all-gather, reduce-scatter or all-to-all. An all-reduce is two of them."""
        return size_bytes * (ranks - 1) / ranks / (gb_per_s * GB * self.kernels.link_efficiency)

    def activation_seconds(self, model: Architecture, tp: int, outer_tp: int) -> float:
        """A token's way through a layer's small kernels: within its two blocks and around."""
        heads = model.num_attention_heads + 2 * model.num_key_value_heads
        inner = heads * model.head_dim + max(model.num_experts_per_tok, 1) * model.mlp_size
        values = (2 + model.num_experts_per_tok) * model.hidden_size / outer_tp + inner / tp
        return self.kernels.activation_passes * values * self.value_bytes * self.memory_byte


def device(pool: Pool, precision: str, kernels: Kernels, correction: Correction | None) -> Device:
    gpu, bandwidth = pool.gpu, pool.gpu.memory_gb_per_s * GB
    factor, weight_bytes = correction or UNCORRECTED, WEIGHT_BYTES[precision]
    value_bytes = max(weight_bytes, 2)

    def flop_seconds(tflops: float, size: int, flops_per_byte: float) -> float:
        waiting = size / 2 / (flops_per_byte * bandwidth)
        return 1 / (tflops * 1e12 * kernels.matrix_efficiency) + waiting

    plain = gpu.tflops
    if precision == "fp32":
        plain = gpu.fp32_tflops or gpu.tflops * FP32_SHARE[pool.device]
    matrix = (precision == "fp8" and gpu.fp8_tflops) or plain
    byte = 1 / (bandwidth * kernels.memory_efficiency)
    attention = flop_seconds(plain, value_bytes, kernels.attention_flops_per_byte)
    return Device(
        kernels,
        factor,
        matrix_flop=flop_seconds(matrix, weight_bytes, kernels.matrix_flops_per_byte)
        * factor.matrix,
        plain_flop=flop_seconds(plain, value_bytes, kernels.matrix_flops_per_byte) * factor.matrix,
        attention_flop=attention * factor.attention,
        memory_byte=byte * factor.memory,
        logit=LOGIT_BYTES * byte * factor.logits,
        weight_bytes=weight_bytes,
        value_bytes=value_bytes,
    )


def active_parameters(model: Architecture) -> int:
    """Those of one layer that a token meets."""
    idle = model.num_experts - model.num_experts_per_tok if model.num_experts else 0
    return model.layer_parameters - idle * model.mlp_parameters


def attention_flops(model: Architecture) -> int:
    """Of one layer, for one token and one other that it attends to."""
    return 4 * model.num_attention_heads * model.head_dim

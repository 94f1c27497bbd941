"""Every constant of the cost model. `benchmarks/fit_constants.py` prints the fitted ones."""

from dataclasses import dataclass, replace


@dataclass(frozen=True)
class Kernels:
    """How near the data sheet the software comes."""

    matrix_efficiency: float
    """Of the peak FLOPS, were memory infinitely fast."""
    matrix_flops_per_byte: float
    """Arithmetic for each byte that a large 16-bit product waits for. It holds fast chips back."""
    attention_flops_per_byte: float
    """The same for fused attention, which works on smaller tiles."""
    activation_passes: float
    """How often a layer's activations cross memory for norms, rotations and the like."""
    link_efficiency: float
    layer_seconds: float
    """Launching one layer's kernels."""
    other_software: float
    """Only for `estimate`: vLLM's launches over SGLang's, or NeMo's speed over plain Megatron's."""
    memory_efficiency: float
    collective_seconds: float
    """The latency of a collective, for each doubling of its ranks."""


@dataclass(frozen=True)
class Generation(Kernels):
    cache_efficiency: float
    """Of the memory bandwidth, when attention reads the KV cache."""
    tile_rows: float
    """A product with fewer rows costs as much arithmetic as one with this many."""
    routing_seconds: float
    """What choosing and gathering experts adds to a layer."""
    pass_seconds: float
    """Scheduling a pass and fetching its tokens."""
    sequence_seconds: float
    """The engine's bookkeeping, for each running sequence in each pass."""


GENERATION = Generation(
    matrix_efficiency=0.83,
    matrix_flops_per_byte=2270,
    attention_flops_per_byte=85.4,
    activation_passes=4.47,
    link_efficiency=0.517,
    layer_seconds=5.2e-6,
    other_software=4.36,
    memory_efficiency=0.843,
    collective_seconds=4e-6,
    cache_efficiency=0.92,
    tile_rows=76.9,
    routing_seconds=53.1e-6,
    pass_seconds=1.87e-3,
    sequence_seconds=25.1e-6,
)
TRAINING = Kernels(
    matrix_efficiency=1,
    matrix_flops_per_byte=680,
    attention_flops_per_byte=98.7,
    activation_passes=4.9,
    link_efficiency=0.635,
    layer_seconds=876e-6,
    other_software=1.22,
    memory_efficiency=0.85,  # the published steps are too large to show these two
    collective_seconds=10e-6,
)

# Nothing published covers what follows. These are round figures, which `calibrate` corrects.
EMBEDDED_LAYER_SECONDS = 300e-6  # it runs Python where SGLang replays CUDA graphs
CPU_GENERATION = replace(GENERATION, matrix_efficiency=0.5, tile_rows=1, sequence_seconds=100e-6)
CPU_TRAINING = replace(TRAINING, matrix_efficiency=0.5, layer_seconds=1e-3)
NETWORK_EFFICIENCY = 0.8
HOST_GB_PER_S = 5

# By learning rate: the share of values that an update changes, and their bytes over a copy's.
# From `benchmarks/weight_rates.py`, but for the last.
CHANGES = {
    "bf16": {1e-6: (0.019, 0.012), 2e-5: (0.2, 0.083), 1e-4: (0.53, 0.2), 1e-2: (1, 1)},
    "fp16": {1e-6: (0.1, 0.046), 2e-5: (0.64, 0.24), 1e-4: (0.91, 0.39), 1e-3: (1, 1)},
}

"""Where `generation.fp8` runs. The embedded engine only rounds its weights, so it runs anywhere."""

from areal_hex.spec.architecture import Architecture
from areal_hex.spec.cluster import Engine, Pool
from areal_hex.spec.job import Precision

BLOCK = 128  # a matrix has one scale for each square of this side


def fp8_problem(
    shape: Architecture, precision: Precision, pool: Pool, engine: Engine, tp: int
) -> str | None:
    if engine == "embedded":
        return None
    if pool.device == "cpu":
        return "SGLang has no FP8 on a CPU"
    if not pool.gpu.runs("sglang", "fp8"):
        return f"it needs an NVIDIA GPU with FP8 (Ada or later), which {pool.gpu.name} is not"
    if precision != "bf16":
        return f"SGLang's fast FP8 kernels compute in bf16, not {precision}"
    if shape.model_type == "llama":
        return "SGLang's Llama loader drops FP8 block scales"
    widths = {
        "hidden_size": shape.hidden_size,
        "query heads": shape.num_attention_heads * shape.head_dim // tp,
        "key-value heads": max(shape.num_key_value_heads // tp, 1) * shape.head_dim,
        "MLP": shape.mlp_size // tp,
    }
    for name, width in widths.items():
        if width % BLOCK:
            return f"at tp {tp} a GPU has {width} values of the {name}, not a multiple of {BLOCK}"
    return None

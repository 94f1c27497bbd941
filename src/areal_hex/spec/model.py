"""A model's shape and numerics, read from its `config.json`."""

import json
import math
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ConfigDict, PositiveFloat, model_validator

from areal_hex.spec.architecture import Architecture, class_of
from areal_hex.spec.documents import read_bytes, validate
from areal_hex.spec.errors import InputError

MAX_JSON_BYTES = 100_000_000
CLASSES = {
    "llama": "LlamaForCausalLM",
    "qwen2": "Qwen2ForCausalLM",
    "qwen3": "Qwen3ForCausalLM",
    "qwen3_moe": "Qwen3MoeForCausalLM",
}
# Settings that transformers or SGLang would obey, each with the only value that we compute.
UNSUPPORTED = {
    "hidden_act": "silu",
    "attention_bias": False,
    "mlp_bias": False,
    "bias": False,
    "is_causal": True,
    "use_sliding_window": False,
    "dual_chunk_attention_config": {},
    "partial_rotary_factor": 1,
    "rope_is_neox_style": True,
    "decoder_sparse_step": 1,
    "mlp_only_layers": [],
    "per_layer_config": {},
    "quantization_config": {},
    "transformers_weights": "model.safetensors",
}


class ModelShape(Architecture):
    """An architecture that we can train, and how it may be split."""

    FAMILIES = tuple(CLASSES)

    def layout_problem(self, tps: Sequence[int], cp: int, ep: int, dp: int) -> str | None:
        """Why the trainer cannot run stages of these tensor-parallel sizes, or None if it can."""
        if ep > 1 and not self.num_experts:
            return f"ep is {ep}, but the model has no experts; set it to 1"
        if self.num_experts % ep:
            return f"ep {ep} does not divide the model's {self.num_experts} experts"
        split = ["num_key_value_heads", "vocab_size"]
        split += [] if self.num_experts else ["intermediate_size"]  # experts stay whole
        for tp in dict.fromkeys(tps):
            for key in split:
                if getattr(self, key) % tp:
                    return f"tp {tp} does not divide the model's {key} of {getattr(self, key)}"
            if self.num_attention_heads % (tp * cp):
                return (
                    f"tp {tp} × cp {cp} does not divide the model's "
                    f"num_attention_heads of {self.num_attention_heads}"
                )
            if tp * cp * dp % ep:
                return f"ep {ep} does not divide a stage's tp {tp} × cp {cp} × dp {dp} devices"
        return None

    @property
    def sglang_loads(self) -> bool:
        """Its Qwen3-MoE has a head of its own, whatever the config says."""
        return not (self.num_experts and self.tie_word_embeddings)

    def generates_with(self, tp: int, device: str) -> bool:
        """SGLang pads the vocabulary. On GPUs it copies key-value heads if ranks outnumber them."""
        kv = self.num_key_value_heads
        splits = self.num_attention_heads % tp == 0 and self.mlp_size % tp == 0
        splits &= tp <= (self.num_experts or tp)
        return splits and (kv % tp == 0 or (tp % kv == 0 and device == "cuda"))


class Llama3Scaling(BaseModel):
    model_config = ConfigDict(frozen=True, defer_build=True)

    factor: PositiveFloat
    low_freq_factor: PositiveFloat
    high_freq_factor: PositiveFloat
    original_max_position_embeddings: PositiveFloat


class Rope(BaseModel):
    model_config = ConfigDict(frozen=True, defer_build=True)

    rope_theta: PositiveFloat
    llama3: Llama3Scaling | None = None


class ModelConfig(ModelShape):
    """The shape, and what it takes to compute with it."""

    rms_norm_eps: float = 1e-6
    norm_topk_prob: bool = False
    rope: Rope

    @model_validator(mode="before")
    @classmethod
    def _as_transformers_reads_it(cls, config: Any) -> Any:
        if not isinstance(config, dict) or config.get("model_type") not in cls.FAMILIES:
            return config
        given = {key: value for key, value in config.items() if value is not None}
        wanted = CLASSES[given["model_type"]]
        if class_of(given) not in ("", wanted):
            raise ValueError(f"the architecture {class_of(given)} is not supported, only {wanted}")
        rope = given.get("rope_scaling") or given.get("rope_parameters") or {}
        if not isinstance(rope, dict) or any(isinstance(value, dict) for value in rope.values()):
            raise ValueError("rope_scaling or rope_parameters must hold one set of settings")
        if given["model_type"] == "qwen2":  # it has biases, whatever this says
            given.pop("attention_bias", None)
        for key, off in UNSUPPORTED.items():
            if (value := (given | rope).get(key, off)) != off:
                raise ValueError(f"models with {key} {json.dumps(value)[:60]} are not supported")
        if "sliding_attention" in str(given.get("layer_types")):
            raise ValueError("models with sliding_attention in layer_types are not supported")
        if given.get("norm_topk_prob") and given.get("num_experts_per_tok") == 1:
            raise ValueError("models with norm_topk_prob over one expert are not supported")
        kind = rope.get("rope_type", rope.get("type", "default"))
        if kind not in ("default", "llama3"):
            raise ValueError(f"models with RoPE scaling of type '{kind}' are not supported")
        settings = {"rope_theta": rope.get("rope_theta", given.get("rope_theta", 10_000))}
        if kind == "llama3":
            key = "original_max_position_embeddings"
            trained = (rope | given).get(key, given.get("max_position_embeddings"))
            settings["llama3"] = rope | {key: trained}
        return config | {"rope": settings}

    def rope_stretch(self) -> list[float]:
        """The factor on each RoPE frequency: Llama 3 slows the long waves, and blends between."""
        scaling, pairs = self.rope.llama3, range(0, self.head_dim, 2)
        if not scaling:
            return [1.0 for _ in pairs]
        low, high, factors = scaling.low_freq_factor, scaling.high_freq_factor, []
        for pair in pairs:
            wavelength = 2 * math.pi * self.rope.rope_theta ** (pair / self.head_dim)
            turns = scaling.original_max_position_embeddings / wavelength
            kept = (turns - low) / (high - low) if low < turns < high else turns >= high
            factors.append(kept + (1 - kept) / scaling.factor)
        return factors


def _distilled_qwen(hidden: int, inner: int, layers: int, heads: int, kv: int, vocab: int) -> Any:
    return {
        "model_type": "qwen2",
        "hidden_size": hidden,
        "intermediate_size": inner,
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
        "num_key_value_heads": kv,
        "vocab_size": vocab,
        "max_position_embeddings": 131_072,
    }


# The example jobs plan without a download. `launch` compares these with the real config.
KNOWN_SHAPES = {
    "deepseek-ai/DeepSeek-R1-Distill-Qwen-1.5B": _distilled_qwen(1536, 8960, 28, 12, 2, 151_936),
    "deepseek-ai/DeepSeek-R1-Distill-Qwen-7B": _distilled_qwen(3584, 18944, 28, 28, 4, 152_064),
    "deepseek-ai/DeepSeek-R1-Distill-Qwen-14B": _distilled_qwen(5120, 13824, 48, 40, 8, 152_064),
}


def read_json(path: Path) -> Any:
    try:
        return json.loads(read_bytes(path, MAX_JSON_BYTES))
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path}: not valid JSON: {error}") from None


def model_folder(model: str, files: list[str]) -> Path:
    """The local folder, or the hub's `files` of that model, downloaded where they are missing."""
    if Path(model).is_absolute():
        if not Path(model).is_dir():
            raise InputError(f"model: {model} is not a folder")
        return Path(model)
    from huggingface_hub import snapshot_download, utils

    if files == ["config.json"] or not sys.stderr.isatty():
        utils.disable_progress_bars()
    else:
        utils.enable_progress_bars()
    try:
        return Path(snapshot_download(model, allow_patterns=files))
    except Exception as error:  # the hub client raises those of several libraries
        reason = str(error).strip().partition("\n")[0]
        raise InputError(
            f"model: '{model}' is not a folder, and the Hugging Face hub does not give it: {reason}"
        ) from None


def load_shape(model: str) -> ModelShape:
    if model in KNOWN_SHAPES:
        return ModelShape.model_validate(KNOWN_SHAPES[model])
    path = Path(model)
    if path.suffix != ".json":
        path = model_folder(model, ["config.json"]) / "config.json"
    config = validate(ModelConfig, read_json(path), path)  # refused before any weights download
    return ModelShape.model_validate(config.model_dump())


def load_config(folder: Path) -> ModelConfig:
    return validate(ModelConfig, read_json(folder / "config.json"), folder / "config.json")

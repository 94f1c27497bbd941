"""A transformer's sizes and tensors, under the names that `config.json` and checkpoints use."""

import math
from functools import cached_property
from typing import Annotated, Any, ClassVar

from pydantic import BaseModel, ConfigDict, Field, model_validator

Size = Annotated[int, Field(ge=1, le=100_000_000)]
Shapes = dict[str, tuple[int, ...]]
EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"


def class_of(config: dict[str, Any]) -> str:
    classes = config.get("architectures") or ""
    return ", ".join(map(str, classes)) if isinstance(classes, list) else str(classes)


class Architecture(BaseModel):
    """All that the cost model needs. It knows more families than we can train."""

    model_config = ConfigDict(frozen=True, defer_build=True)
    FAMILIES: ClassVar[tuple[str, ...]] = (
        "gpt2", "llama", "mistral", "mixtral", "qwen2", "qwen3", "qwen3_moe",
    )  # fmt: skip

    model_type: str
    hidden_size: Size
    intermediate_size: Size
    num_hidden_layers: int = Field(ge=1, le=1000)
    num_attention_heads: Size
    num_key_value_heads: Size
    head_dim: Size
    vocab_size: Size
    max_position_embeddings: Size
    tie_word_embeddings: bool = False
    num_experts: int = Field(0, ge=0, le=4096)
    num_experts_per_tok: int = Field(0, ge=0, le=4096)
    moe_intermediate_size: Size | None = None

    @model_validator(mode="before")
    @classmethod
    def _usual_defaults(cls, config: Any) -> Any:
        if not isinstance(config, dict):
            return config
        family = config.get("model_type")
        if family not in cls.FAMILIES:
            classes = f"{class_of(config)}: " if class_of(config) else ""
            raise ValueError(
                f"{classes}the architecture '{family}' is not supported; "
                f"choose from {', '.join(cls.FAMILIES)}"
            )
        config = {key: value for key, value in config.items() if value is not None}
        config.setdefault("num_experts", config.get("num_local_experts", 0))
        sparse = family in ("mixtral", "qwen3_moe")
        if sparse and not (config["num_experts"] and config.get("num_experts_per_tok")):
            raise ValueError(f"{family} needs num_experts and num_experts_per_tok")
        hidden, heads = config.get("hidden_size"), config.get("num_attention_heads")
        if isinstance(hidden, int) and isinstance(heads, int) and heads:
            config.setdefault("num_key_value_heads", heads)
            config.setdefault("head_dim", 128 if family == "qwen3" else hidden // heads)
        return config

    @property
    def qk_norm(self) -> bool:
        return self.model_type.startswith("qwen3")

    @property
    def mlp_size(self) -> int:
        """The inner width of the dense MLP, or of one expert."""
        return (self.num_experts and self.moe_intermediate_size) or self.intermediate_size

    def _attention_tensors(self) -> Shapes:
        kv = self.num_key_value_heads * self.head_dim
        rows = {"q": self.num_attention_heads * self.head_dim, "k": kv, "v": kv}
        shapes: Shapes = {f"{x}_proj.weight": (n, self.hidden_size) for x, n in rows.items()}
        if self.model_type == "qwen2":
            shapes |= {f"{x}_proj.bias": (n,) for x, n in rows.items()}
        if self.qk_norm:
            shapes |= {f"{x}_norm.weight": (self.head_dim,) for x in "qk"}
        return shapes | {"o_proj.weight": (self.hidden_size, rows["q"])}

    def _mlp_tensors(self) -> Shapes:
        inward = ("up",) if self.model_type == "gpt2" else ("gate", "up")
        shapes: Shapes = {f"{x}_proj.weight": (self.mlp_size, self.hidden_size) for x in inward}
        return shapes | {"down_proj.weight": (self.hidden_size, self.mlp_size)}

    def layer_tensors(self) -> Shapes:
        """Tensors that the engines fuse (q, k and v; gate and up; the experts) are neighbours."""
        shapes = {f"self_attn.{name}": shape for name, shape in self._attention_tensors().items()}
        if self.num_experts:
            shapes["mlp.gate.weight"] = (self.num_experts, self.hidden_size)
        for mlp in [f"mlp.experts.{n}" for n in range(self.num_experts)] or ["mlp"]:
            shapes |= {f"{mlp}.{name}": shape for name, shape in self._mlp_tensors().items()}
        norms = ("input_layernorm.weight", "post_attention_layernorm.weight")
        return shapes | dict.fromkeys(norms, (self.hidden_size,))

    def tensors(self, layers: range | None = None) -> Shapes:
        """The checkpoint's tensors in one fixed order: all, or those of one pipeline stage."""
        layers, each = layers or range(self.num_hidden_layers), self.layer_tensors()
        table = (self.vocab_size, self.hidden_size)
        shapes: Shapes = {EMBEDDING: table} if layers.start == 0 else {}
        for layer in layers:
            shapes |= {f"model.layers.{layer}.{name}": shape for name, shape in each.items()}
        if layers.stop == self.num_hidden_layers:
            shapes["model.norm.weight"] = (self.hidden_size,)
            if not self.tie_word_embeddings:
                shapes[HEAD] = table
        return shapes

    @cached_property
    def mlp_parameters(self) -> int:
        """Of the dense MLP, or of one expert."""
        return sum(map(math.prod, self._mlp_tensors().values()))

    @cached_property
    def layer_parameters(self) -> int:
        return sum(map(math.prod, self.layer_tensors().values()))

    @property
    def expert_parameters(self) -> int:
        """Of all of a layer's experts."""
        return self.num_experts * self.mlp_parameters

    @property
    def table_parameters(self) -> int:
        return self.vocab_size * self.hidden_size

    @property
    def parameters(self) -> int:
        tables = 1 if self.tie_word_embeddings else 2
        layers = self.num_hidden_layers * self.layer_parameters
        return layers + tables * self.table_parameters + self.hidden_size

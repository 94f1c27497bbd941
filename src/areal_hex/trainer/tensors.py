"""One table between Megatron's parameters and Hugging Face's tensors, for loading and exporting."""

from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from areal_hex.spec.architecture import EMBEDDING, HEAD, Shapes
from areal_hex.trainer.model import VALUE_HEAD, Model
from areal_hex.weights.flat import stored_tensors

Pick = Callable[[Any], Tensor]


def weight(parameter: Any) -> Any:
    return parameter.data


def gradient(parameter: Any) -> Any:
    return parameter.main_grad


class Part(NamedTuple):
    """This rank's chunk of a tensor along `axis`, or all of it where that is None.

    An expert is whole on one rank of each expert group, its `owner`. On the others, `view` is an
    expert of their own and only lends its shape.
    """

    view: Tensor
    axis: int | None
    owner: int | None = None


def _norm_weight(norm: Any, block: Any, first_linear: str) -> Any:
    """Transformer Engine fuses a norm into the linear layer that follows it."""
    return (
        norm.weight if hasattr(norm, "weight") else getattr(block, first_linear).layer_norm_weight
    )


def _projections(gate_up: Tensor, down: Tensor) -> dict[str, Part]:
    gate, up = gate_up.chunk(2)
    return {
        "gate_proj.weight": Part(gate, 0),
        "up_proj.weight": Part(up, 0),
        "down_proj.weight": Part(down, 1),
    }


def _mlp_parts(mlp: Any, pick: Pick) -> dict[str, Part]:
    if not mlp.config.num_moe_experts:
        return _projections(pick(mlp.linear_fc1.weight), pick(mlp.linear_fc2.weight))
    parts = {"gate.weight": Part(pick(mlp.router.weight), None)}
    gate_up, down = pick(mlp.experts.gate_up), pick(mlp.experts.down)
    for number in range(mlp.config.num_moe_experts):
        owner, slot = divmod(number, len(down))
        for name, part in _projections(gate_up[slot], down[slot]).items():
            parts[f"experts.{number}.{name}"] = Part(part.view, None, owner)
    return parts


def _layer_parts(layer: Any, pick: Pick) -> dict[str, Part]:
    attention, mlp, config = layer.self_attention, layer.mlp, layer.config
    norms = {
        "input_layernorm": _norm_weight(layer.input_layernorm, attention, "linear_qkv"),
        "post_attention_layernorm": _norm_weight(layer.pre_mlp_layernorm, mlp, "linear_fc1"),
    }
    if config.qk_layernorm:
        norms["self_attn.q_norm"] = attention.q_layernorm.weight
        norms["self_attn.k_norm"] = attention.k_layernorm.weight
    parts = {f"{name}.weight": Part(pick(norm), None) for name, norm in norms.items()}
    # Fused rows come in blocks: one key-value head's queries, its key, its value.
    queries = config.num_attention_heads // config.num_query_groups
    rows = [config.kv_channels * heads for heads in (queries, 1, 1)]
    for kind in ("weight", "bias") if config.add_qkv_bias else ("weight",):
        blocks = pick(getattr(attention.linear_qkv, kind)).unflatten(0, (-1, sum(rows)))
        for letter, view in zip("qkv", blocks.split(rows, 1), strict=True):
            parts[f"self_attn.{letter}_proj.{kind}"] = Part(view, 0)
    parts["self_attn.o_proj.weight"] = Part(pick(attention.linear_proj.weight), 1)
    return parts | {f"mlp.{name}": part for name, part in _mlp_parts(mlp, pick).items()}


def _parts(model: Model, pick: Pick) -> dict[str, Part]:
    parts = {}
    if model.pre_process:
        parts[EMBEDDING] = Part(pick(model.embedding), 0)
    for layer in model.decoder.layers:
        at = f"model.layers.{layer.layer_number - 1}."
        parts |= {at + name: part for name, part in _layer_parts(layer, pick).items()}
    if model.post_process:
        parts["model.norm.weight"] = Part(pick(model.decoder.final_layernorm.weight), None)
        tied = model.share_embeddings_and_output_weights
        name, axis = (VALUE_HEAD, None) if model.is_critic else (EMBEDDING if tied else HEAD, 0)
        parts[name] = Part(pick(model.head), axis)
    return parts


def load_tensors(model: Model, folder: Path, pick: Pick, absent: str = "") -> None:
    tp, ep = model.pg_collection.tp, model.pg_collection.ep
    with stored_tensors(folder) as read:
        for name, (view, axis, owner) in _parts(model, pick).items():
            if name == absent or owner not in (None, ep.rank()):
                continue
            whole = read(name)
            part = whole if axis is None else whole.chunk(tp.size(), axis)[tp.rank()]
            view.copy_(part.reshape(view.shape))


def load_start(model: Model, folder: Path) -> None:
    load_tensors(model, folder, weight, absent=VALUE_HEAD)


def whole_tensors(
    model: Model, shapes: Shapes, pick: Pick = weight
) -> Iterator[tuple[str, Tensor]]:
    """This stage's `shapes`, one at a time. A rank's tensor and expert groups must follow."""
    tp, ep, parts = model.pg_collection.tp, model.pg_collection.ep, _parts(model, pick)
    for name, shape in shapes.items():
        view, axis, owner = parts[name]
        if owner is not None and ep.size() > 1:
            view = view if owner == ep.rank() else torch.empty_like(view)
            dist.broadcast(view, group=ep, group_src=owner)
        if axis is not None and tp.size() > 1:
            chunks = [view.new_empty(view.shape) for _ in range(tp.size())]
            dist.all_gather(chunks, view.contiguous(), tp)
            view = torch.cat(chunks, axis)
        yield name, view.reshape(shape)

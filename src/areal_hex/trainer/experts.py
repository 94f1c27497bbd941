"""A rank's experts as two stacked weights, in Megatron's layer for routing and exchanging tokens.

Megatron's own module for each expert keeps the host too busy to feed a GPU. And on some GPUs,
torch's `grouped_mm` gives a wrong gradient to an expert without tokens.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.moe.moe_layer import MoELayer, MoESubmodules
from torch import Tensor

from areal_hex.trainer.fused import SwiGLU


def _multiply(lefts: Sequence[Tensor], rights: Sequence[Tensor], outs: Sequence[Tensor]) -> None:
    for left, right, out in zip(lefts, rights, outs, strict=True):
        torch.mm(left, right, out=out)


class _LinearByExpert(torch.autograd.Function):
    """`tokens` are sorted by expert, and `counts` says how many each has."""

    @staticmethod
    def forward(ctx: Any, tokens: Tensor, weights: Tensor, counts: list[int]) -> Tensor:
        ctx.save_for_backward(tokens, weights)
        ctx.counts = counts
        out = tokens.new_empty(len(tokens), weights.shape[1])
        _multiply(tokens.split(counts), weights.mT.unbind(), out.split(counts))
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, None]:
        (tokens, weights), counts = ctx.saved_tensors, ctx.counts
        tokens_grad, weights_grad = torch.empty_like(tokens), torch.empty_like(weights)
        _multiply(grad.split(counts), weights.unbind(), tokens_grad.split(counts))
        _multiply(grad.mT.split(counts, 1), tokens.split(counts), weights_grad.unbind())
        return tokens_grad, weights_grad, None


class Experts(torch.nn.Module):
    def __init__(
        self, count: int, config: TransformerConfig, device: torch.device, **_: Any
    ) -> None:
        super().__init__()

        def stacked(*shape: int) -> torch.nn.Parameter:
            values = torch.empty(count, *shape, dtype=config.params_dtype, device=device)
            weight = torch.nn.Parameter(values)
            # To Megatron: summed over the ranks that hold these experts, and no copy within tp.
            vars(weight).update(allreduce=False, tensor_model_parallel=True)
            return weight

        self.gate_up = stacked(2 * config.moe_ffn_hidden_size, config.hidden_size)
        self.down = stacked(config.hidden_size, config.moe_ffn_hidden_size)
        self.activation = SwiGLU()

    def forward(self, tokens: Tensor, counts: Tensor, shares: Tensor) -> tuple[Any, None]:
        linear: Any = _LinearByExpert.apply
        inner = self.activation(linear(tokens, self.gate_up, sizes := counts.tolist()))
        inner = (inner * shares[:, None]).to(tokens.dtype)
        return linear(inner, self.down, sizes), None


def mixture_spec(device: torch.device) -> Any:
    return partial(MoELayer, submodules=MoESubmodules(experts=partial(Experts, device=device)))


def forget_routing(mixture: Any, *_: Any) -> None:
    """A forward hook. The probabilities' graph would keep a layer's input, and its gradient."""
    mixture.token_dispatcher.probs = None

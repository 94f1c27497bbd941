"""Pieces of a layer that pass over memory fewer times, and keep less, than torch's own."""

from types import SimpleNamespace
from typing import Any

import torch
import torch.nn.functional as F
from megatron.core.tensor_parallel import layers
from torch import Tensor


def add_weight_gradient(inputs: Tensor, output_grad: Tensor, main_grad: Tensor) -> None:
    if inputs.dtype == main_grad.dtype:
        main_grad.addmm_(output_grad.t(), inputs)
    else:
        main_grad.add_(output_grad.t() @ inputs)


# Megatron's linear layers accumulate in place only through this kernel of Apex.
if not layers._grad_accum_fusion_available:
    vars(layers).update(
        _grad_accum_fusion_available=True,
        fused_weight_gradient_mlp_cuda=SimpleNamespace(wgrad_gemm_accum_fp32=add_weight_gradient),
    )


def own_rows(tokens: Tensor, table: Tensor, rank: int) -> tuple[Tensor, Tensor]:
    """Tokens' rows in a tensor-parallel rank's part of a table, and which are really there."""
    rows = tokens - rank * len(table)
    return rows.clamp(0, len(table) - 1), (rows >= 0) & (rows < len(table))


class Lookup(torch.autograd.Function):
    """An embedding whose gradient touches only the rows that were read."""

    @staticmethod
    def forward(ctx: Any, table: Any, tokens: Tensor, rank: int) -> Any:
        ctx.table = table
        ctx.rows, ctx.ours = own_rows(tokens, table, rank)
        return table[ctx.rows] * ctx.ours[:, None]

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[None, None, None]:
        ctx.table.main_grad.index_add_(0, ctx.rows, (grad * ctx.ours[:, None]).float())
        return None, None, None


class _SwiGLU(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, both: Tensor) -> Tensor:
        ctx.save_for_backward(both)
        gate, up = both.chunk(2, -1)
        return F.silu(gate).mul_(up)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        (both,) = ctx.saved_tensors
        both_grad = torch.empty_like(both)
        (gate, up), (gate_grad, up_grad) = both.chunk(2, -1), both_grad.chunk(2, -1)
        torch.ops.aten.silu.out(gate, out=up_grad).mul_(grad)
        torch.mul(grad, up, out=gate_grad)
        torch.ops.aten.silu_backward.grad_input(gate_grad, gate, grad_input=gate_grad)
        return both_grad


class SwiGLU(torch.nn.Module):
    def __init__(self, **_: Any) -> None:
        super().__init__()

    def forward(self, both: Tensor) -> Any:
        return _SwiGLU.apply(both)


class Rotate(torch.autograd.Function):
    """Rotary positions. The gradient is the same turn backwards."""

    @staticmethod
    def forward(ctx: Any, heads: Tensor, cos: Tensor, sin: Tensor, sign: int = 1) -> Tensor:
        ctx.back = cos, sin, -sign
        turned = heads * cos
        (first, second), halves, sin = heads.chunk(2, -1), turned.chunk(2, -1), sin.chunk(2, -1)[0]
        halves[0].addcmul_(second, sin, value=-sign)
        halves[1].addcmul_(first, sin, value=sign)
        return turned

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Any, None, None]:
        return Rotate.apply(grad, *ctx.back), None, None

"""FP8 weights: E4M3 values, with a scale for each block of a projection matrix."""

import torch
import torch.nn.functional as F
from torch import Tensor

from areal_hex.spec.fp8 import BLOCK

FP8 = torch.float8_e4m3fn


def is_quantised(name: str) -> bool:
    return name.endswith("_proj.weight")


def _blocks(matrix: Tensor) -> Tensor:
    rows, columns = matrix.shape
    padded = F.pad(matrix.float(), (0, -columns % BLOCK, 0, -rows % BLOCK))
    return padded.unflatten(1, (-1, BLOCK)).unflatten(0, (-1, BLOCK))


def _scaled(blocks: Tensor, scales: Tensor, shape: torch.Size) -> Tensor:
    return (blocks * scales[:, None, :, None]).flatten(2).flatten(0, 1)[: shape[0], : shape[1]]


def quantise(matrix: Tensor) -> tuple[Tensor, Tensor]:
    """Values and scales. A scale is a power of two, so their product is exact in bf16."""
    blocks = _blocks(matrix)
    scales = (blocks.abs().amax((1, 3)) / torch.finfo(FP8).max).clamp_min(2.0**-64)
    fraction, _ = scales.frexp()
    scales /= fraction
    return _scaled(blocks, 1 / scales, matrix.shape).to(FP8), scales


def dequantise(values: Tensor, scales: Tensor, dtype: torch.dtype) -> Tensor:
    return _scaled(_blocks(values), scales, values.shape).to(dtype)

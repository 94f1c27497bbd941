"""The embedded engine's weights, in the form that multiplies fastest."""

import re

import torch
import torch.nn.functional as F
from torch import Tensor

from areal_hex.generator import fp8
from areal_hex.spec.architecture import EMBEDDING, HEAD
from areal_hex.weights.flat import FlatWeights, require_equal

Tensors = dict[str, Tensor]
FUSED = {r"[qkv]_proj": "qkv_proj", r"(gate|up)_proj": "gate_up_proj"}
USUAL_ROWS = 32  # oneDNN packs for a batch size; this one serves all others too


def stacks(weights: FlatWeights, renames: dict[str, str]) -> dict[str, list[str]]:
    """The checkpoint's names, grouped by what they become under these patterns."""
    found: dict[str, list[str]] = {}
    for name in weights.shapes:
        fused = name
        for pattern, replacement in renames.items():
            fused = re.sub(pattern, replacement, fused)
        found.setdefault(fused, []).append(name)
    return found


def _fused(staged: FlatWeights, names: list[str], round_to_fp8: bool) -> Tensor:
    if round_to_fp8 and fp8.is_quantised(names[0]):
        dtype = staged.buffer.dtype
        return torch.cat([fp8.dequantise(*fp8.quantise(staged[name]), dtype) for name in names])
    return staged.span(names[0], names[-1]).view(-1, *staged.shapes[names[0]][1:])


def linear(x: Tensor, matrix: Tensor, bias: Tensor | None = None) -> Tensor:
    if matrix.is_mkldnn:
        return torch.ops.mkldnn._linear_pointwise(x, matrix, bias, "none", [], "")
    return F.linear(x, matrix, bias)


class PackedWeights:
    """For a CPU. The next version is built beside the live one, and a swap exchanges the two."""

    def __init__(self, round_to_fp8: bool) -> None:
        self.live: Tensors = {}
        self._next: Tensors = {}
        self._round = round_to_fp8

    @staticmethod
    def _packed(tensor: Tensor) -> Tensor:
        """A plain product would rearrange the matrix like this at every call."""
        packs = torch.backends.mkldnn.is_available() and (
            tensor.dtype == torch.float32
            or (tensor.dtype == torch.bfloat16 and torch.ops.mkldnn._is_mkldnn_bf16_supported())
        )
        if packs and tensor.dim() == 2:
            return torch.ops.mkldnn._reorder_linear_weight(tensor, USUAL_ROWS)
        return tensor.clone()

    def prepare(self, staged: FlatWeights) -> None:
        self._next = {EMBEDDING: staged[EMBEDDING].clone()}
        for name, parts in ({HEAD: [EMBEDDING]} | stacks(staged, FUSED)).items():
            if name != EMBEDDING:
                self._next[name] = self._packed(_fused(staged, parts, self._round))

    def swap(self) -> None:
        self.live = self._next


def _sums(tensors: Tensors) -> dict[str, int]:
    sums = [t.flatten().view(torch.int32).sum(dtype=torch.int32) for t in tensors.values()]
    return dict(zip(tensors, torch.stack(sums).tolist(), strict=True))


class ResidentWeights:
    """For a GPU, which has room for one copy, at the addresses that its graphs hold."""

    def __init__(self, round_to_fp8: bool, device: torch.device) -> None:
        self.live: Tensors = {}
        self._round, self._device = round_to_fp8, device

    def prepare(self, staged: FlatWeights) -> None:
        parts = stacks(staged, FUSED)
        self._next = {name: _fused(staged, parts[name], self._round) for name in parts}
        self._sums = _sums(self._next)

    def swap(self) -> None:
        if not self.live:
            self.live = {n: torch.empty_like(t, device=self._device) for n, t in self._next.items()}
            self.live.setdefault(HEAD, self.live[EMBEDDING])
        copies = {n: self.live[n].copy_(t, non_blocking=True) for n, t in self._next.items()}
        require_equal(_sums(copies), self._sums)
        self._next = {}

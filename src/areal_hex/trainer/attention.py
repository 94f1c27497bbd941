"""Causal attention within each sequence of a pack, whose tokens may be spread over ranks."""

import math
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from megatron.core.packed_seq_params import PackedSeqParams
from megatron.core.tensor_parallel import all_to_all
from torch import Tensor
from torch.nn.attention.bias import causal_lower_right

from areal_hex.trainer.fused import Rotate
from areal_hex.trainer.packing import Sequences


@dataclass
class PackParams(PackedSeqParams):
    """To Megatron a pack is one plain sequence. This carries the truth to the attention."""

    sequences: Sequences | None = None
    cos_sin: tuple[Tensor, ...] = ()


def _causal(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """Each is [row, head, position, dim]. The queries belong to the last keys."""
    if q.is_cuda and q.dtype == torch.float32:
        # No fused 32-bit kernel takes grouped heads; the plain one is quadratic in memory.
        k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
    mask = causal_lower_right(q.shape[2], k.shape[2]) if q.shape[2] < k.shape[2] else None
    grouped = k.shape[1] < q.shape[1]
    return F.scaled_dot_product_attention(q, k, v, mask, is_causal=mask is None, enable_gqa=grouped)


def _attend(inputs: list[Tensor], sequences: Sequences) -> Tensor:
    """From queries, keys and values as [tokens, heads, head size] to [tokens, 1, features]."""
    queries, keys = ([(shape[0], shape[axis]) for shape in sequences.shapes] for axis in (1, 2))

    def blocks(tokens: Tensor, picks: Tensor, shapes: list[tuple[int, int]]) -> list[Tensor]:
        parts = tokens.index_select(0, picks).split([math.prod(shape) for shape in shapes])
        return [x.unflatten(0, s).transpose(1, 2) for x, s in zip(parts, shapes, strict=True)]

    keys_values = (blocks(x, sequences.keys, keys) for x in inputs[1:])
    attended = map(_causal, blocks(inputs[0], sequences.queries, queries), *keys_values)
    outputs = [out.transpose(1, 2).flatten(2).flatten(0, 1) for out in attended]
    return torch.cat(outputs).index_select(0, sequences.collect)[:, None]


class PackedAttention(torch.nn.Module):
    def __init__(self, pg_collection: Any, **_: Any) -> None:
        super().__init__()
        self._cp = pg_collection.cp

    def forward(self, *inputs: Tensor, packed_seq_params: PackParams, **_: Any) -> Any:
        sequences, ranks = packed_seq_params.sequences, self._cp.size()
        assert sequences
        q, k, v = (x.squeeze(1) for x in inputs[:3])
        q, k = (Rotate.apply(x, *packed_seq_params.cos_sin) for x in (q, k))
        if ranks == 1:
            return _attend([q, k, v], sequences)
        # Each rank trades all heads of its own tokens for its own heads of all tokens, and back.
        if (copies := ranks // math.gcd(ranks, k.shape[1])) > 1:
            k, v = (x.repeat_interleave(copies, 1) for x in (k, v))
        by_rank = [x.unflatten(1, (ranks, -1)).transpose(0, 1) for x in (q, k, v)]
        whole = all_to_all(self._cp, torch.cat(by_rank, 2).flatten(0, 1))
        attended = _attend(whole.split([x.shape[2] for x in by_rank], 1), sequences)
        return torch.cat(all_to_all(self._cp, attended).chunk(ranks), 2)

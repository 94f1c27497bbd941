"""Weights as SGLang wants them: a safetensors file to read, and the checksums it must then have."""

import ctypes
import json
import math
import mmap
import os
from pathlib import Path

import blake3
import torch
import torch.nn.functional as F

from areal_hex.generator import fp8, matrices
from areal_hex.spec.architecture import EMBEDDING, HEAD, Shapes
from areal_hex.spec.model import ModelShape
from areal_hex.weights.flat import FlatWeights, raw_bytes, size_of

# SGLang pads with zeros up to these, before it splits a tensor over its ranks.
VOCABULARY_MULTIPLE = 64
CPU_MLP_MULTIPLE = 32
# Tensors that SGLang stacks, in the checkpoint's order, under one name.
FUSED = {
    r"experts\.\d+\.(gate|up)_proj\.weight": "experts.w13_weight",
    r"experts\.\d+\.down_proj\.weight": "experts.w2_weight",
    **matrices.FUSED,
}
TYPE_NAMES = {
    torch.bfloat16: "BF16",
    torch.float16: "F16",
    torch.float32: "F32",
    fp8.FP8: "F8_E4M3",
}
MFD_CLOEXEC = 1
SCALE = "_scale_inv"
HASH_DOMAIN = b"sglang-mm-structured-identity-v1"
FP8_CONFIG = {
    "quant_method": "fp8",
    "activation_scheme": "dynamic",
    "weight_block_size": [fp8.BLOCK, fp8.BLOCK],
}


def _memory_file(
    layout: dict[str, tuple[tuple[int, ...], torch.dtype]], folder: Path
) -> tuple[torch.Tensor, matrices.Tensors]:
    """Bytes and their tensors, which also read as `folder/model.safetensors` while we live."""
    bounds, end = {}, 0
    for name, (shape, dtype) in layout.items():
        bounds[name] = (end, end := end + math.prod(shape) * dtype.itemsize)
    header = json.dumps(
        {
            name: {"dtype": TYPE_NAMES[dtype], "shape": shape, "data_offsets": bounds[name]}
            for name, (shape, dtype) in layout.items()
        }
    ).encode()
    header += b" " * (-(8 + len(header)) % 64)
    start = 8 + len(header)
    descriptor = ctypes.CDLL(None).memfd_create(b"weights", MFD_CLOEXEC)  # uv's `os` has none
    os.ftruncate(descriptor, start + end)
    memory = mmap.mmap(descriptor, 0)
    memory[:start] = len(header).to_bytes(8, "little") + header
    (folder / "model.safetensors").symlink_to(f"/proc/{os.getpid()}/fd/{descriptor}")
    data = torch.frombuffer(memory, dtype=torch.uint8, offset=start)
    return data, {
        name: data[slice(*bounds[name])].view(dtype).view(shape)
        for name, (shape, dtype) in layout.items()
    }


class WeightsFile:
    """The staged weights themselves or, in FP8, a quantised copy of them.

    SGLang's own quantisation replaces its parameters, after which it cannot load an update.
    """

    def __init__(self, shapes: Shapes, dtype: torch.dtype, in_fp8: bool, folder: Path) -> None:
        layout = {name: (shape, dtype) for name, shape in shapes.items()}
        for name in filter(fp8.is_quantised, shapes if in_fp8 else ()):
            layout[name] = shapes[name], fp8.FP8
            layout[name + SCALE] = tuple(size // fp8.BLOCK for size in shapes[name]), torch.float32
        data, self._tensors = _memory_file(layout, folder)
        self._in_fp8 = in_fp8
        buffer = torch.empty(size_of(shapes), dtype=dtype) if in_fp8 else data.view(dtype)
        self.staged = FlatWeights(shapes, buffer)

    def write(self, device: torch.device) -> None:
        for name in self.staged.shapes if self._in_fp8 else ():
            if fp8.is_quantised(name):
                values, scales = fp8.quantise(self.staged[name].to(device))
                self._tensors[name].copy_(values)
                self._tensors[name + SCALE].copy_(scales)
            else:
                self._tensors[name].copy_(self.staged[name])

    def as_checked(self, name: str, device: torch.device) -> torch.Tensor:
        """SGLang's checker multiplies FP8 values by their scales, which loses nothing."""
        if name + SCALE not in self._tensors:
            return self.staged[name]
        values, scales = (self._tensors[part].to(device) for part in (name, name + SCALE))
        return fp8.dequantise(values, scales, torch.bfloat16)


def _shard(
    name: str, whole: torch.Tensor, kv_heads: int, tp: int, rank: int, on_cpu: bool
) -> torch.Tensor:
    module = name.split(".")[-2]
    if module.endswith("norm") or module == "gate":  # the experts' router
        return whole
    if module in ("k_proj", "v_proj") and tp > kv_heads:
        return whole.chunk(kv_heads)[rank * kv_heads // tp]
    axis, multiple = int(module in ("o_proj", "down_proj")), 1
    if name in (EMBEDDING, HEAD):
        multiple = VOCABULARY_MULTIPLE
    elif on_cpu and ".mlp." in name:
        multiple = CPU_MLP_MULTIPLE * tp
    size = (whole.shape[axis] + -whole.shape[axis] % multiple) // tp
    part = whole[(slice(None),) * axis + (slice(rank * size, (rank + 1) * size),)]
    zeros = size - part.shape[axis]
    return F.pad(part, (0, zeros) if axis else (0, 0, 0, zeros)) if zeros else part


def _frame(tag: bytes, *parts: bytes) -> bytes:
    return tag + b"".join(len(part).to_bytes(8) + part for part in parts)


def _checksum(parts: list[torch.Tensor], sizes: list[int]) -> int:
    """SGLang's `tensor_hash` of the parts stacked into these sizes, the same on every device."""
    content = blake3.blake3()
    for part in parts:
        content.update(raw_bytes(part))
    shape = _frame(b"tuple", *(_frame(b"int", b"%d" % size) for size in sizes))
    tensor = _frame(b"tensor", str(parts[0].dtype).encode(), shape, content.digest())
    return int.from_bytes(blake3.blake3(HASH_DOMAIN + tensor).digest(8))


def rank_checksums(
    shape: ModelShape, file: WeightsFile, tp: int, rank: int, device: torch.device
) -> dict[str, int]:
    """What `/weights_checker` must report for one rank, by SGLang's names."""
    split, checksums = (shape.num_key_value_heads, tp, rank, device.type == "cpu"), {}
    for fused, names in matrices.stacks(file.staged, FUSED).items():
        parts = [_shard(name, file.as_checked(name, device), *split) for name in names]
        rows = sum(map(len, parts))
        outer = [shape.num_experts, rows // shape.num_experts] if ".experts." in fused else [rows]
        checksums[fused] = _checksum(parts, [*outer, *parts[0].shape[1:]])
    return checksums

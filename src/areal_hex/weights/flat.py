"""A whole model's weights in one buffer, and the digests that prove two copies equal."""

import contextlib
import math
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import torch
import xxhash
from safetensors import safe_open

from areal_hex.spec.architecture import Shapes
from areal_hex.spec.errors import RunError
from areal_hex.spec.job import Precision
from areal_hex.spec.machine import cores
from areal_hex.spec.weight_files import places, weight_files

DTYPES: dict[Precision, torch.dtype] = {
    "bf16": torch.bfloat16,
    "fp16": torch.float16,
    "fp32": torch.float32,
}
MOST_THREADS = 8  # for passes over a whole copy


def size_of(shapes: Shapes) -> int:
    return sum(map(math.prod, shapes.values()))


def buckets(shapes: Shapes, most_values: int) -> Iterator[Shapes]:
    """Runs of whole tensors, in order. One that is larger than the limit goes alone."""
    bucket: Shapes = {}
    size = 0
    for name, shape in shapes.items():
        if bucket and size + math.prod(shape) > most_values:
            yield bucket
            bucket, size = {}, 0
        bucket[name] = shape
        size += math.prod(shape)
    yield bucket


def raw_bytes(tensor: torch.Tensor) -> memoryview:
    return tensor.detach().reshape(-1).cpu().view(torch.uint8).numpy().data


def bits(tensor: torch.Tensor) -> np.ndarray:
    """A flat host tensor's own memory, as unsigned integers."""
    return np.frombuffer(raw_bytes(tensor), f"u{tensor.itemsize}")


@contextlib.contextmanager
def stored_tensors(folder: Path) -> Iterator[Callable[[str], torch.Tensor]]:
    """Reads a model's tensors by name. Those that nobody asks for do not matter."""
    with contextlib.ExitStack() as stack:
        files = [stack.enter_context(safe_open(path, "pt")) for path in weight_files(folder)]
        held = {name: file.get_slice(name) for file in files for name in file.keys()}  # noqa: SIM118
        found = places({name: tuple(tensor.get_shape()) for name, tensor in held.items()})
        yield lambda name: held[found[name].stored][found[name].part or ...]


def digest(tensor: torch.Tensor) -> int:
    return xxhash.xxh3_64_intdigest(raw_bytes(tensor))


class FlatWeights:
    def __init__(self, shapes: Shapes, buffer: torch.Tensor) -> None:
        self.shapes, self.buffer = shapes, buffer
        self.bounds: dict[str, tuple[int, int]] = {}
        start = 0
        for name, shape in shapes.items():
            self.bounds[name] = (start, start := start + math.prod(shape))

    def span(self, first: str, last: str) -> torch.Tensor:
        return self.buffer[self.bounds[first][0] : self.bounds[last][1]]

    def __getitem__(self, name: str) -> torch.Tensor:
        return self.span(name, name).view(self.shapes[name])

    def digests(self) -> dict[str, int]:
        with ThreadPoolExecutor(min(cores(), MOST_THREADS)) as threads:
            found = threads.map(lambda name: digest(self[name]), self.shapes)
            return dict(zip(self.shapes, found, strict=True))

    def verify(self, digests: dict[str, int]) -> None:
        require_equal(self.digests(), digests)


def require_equal(found: dict[str, int], expected: dict[str, int]) -> None:
    wrong = sorted(name for name in found | expected if found.get(name) != expected.get(name))
    if wrong:
        raise RunError(
            f"the weights differ from the trainer's after an update, in {len(wrong)} of "
            f"{len(expected)} tensors: {', '.join(wrong[:3])}"
        )

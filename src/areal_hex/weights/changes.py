"""The difference between two versions of some values, exact to the bit.

A change set holds the gaps between the changed places, and how far each value's bits moved. Both
are small numbers, so their bytes are sorted by significance and each such plane is compressed.
"""

import numpy as np
import zstandard

GAP_PLANES, STEP_PLANES = 3, 2


def _planes(numbers: np.ndarray) -> np.ndarray:
    return numbers.view(np.uint8).reshape(-1, numbers.itemsize).T


def find_changes(old: np.ndarray, new: np.ndarray, most_changed: float) -> bytes | None:
    """Of up to 2**24 values, as uint16. None past that share, or if they are no smaller."""
    differs = old != new
    if (count := int(np.count_nonzero(differs))) > most_changed * len(new):
        return None
    places = np.flatnonzero(differs)
    gaps = places.astype("<u4")
    gaps[1:] -= gaps[:-1].copy()
    steps = (new.take(places) - old.take(places)).view(np.int16)
    steps = (steps << 1) ^ (steps >> 15)  # the sign goes to the lowest bit
    coder = zstandard.ZstdCompressor(level=1).compressobj()
    parts = [count.to_bytes(4, "little")]
    for plane in (*_planes(gaps)[:GAP_PLANES], *_planes(steps)):
        # A block of its own gives each plane its own code table.
        parts += [coder.compress(plane.copy().data), coder.flush(zstandard.COMPRESSOBJ_FLUSH_BLOCK)]
    changes = b"".join([*parts, coder.flush()])
    return changes if len(changes) < new.nbytes else None


def apply_changes(values: np.ndarray, changes: bytes) -> None:
    """Raises ValueError, with `values` untouched, if the changes do not fit them."""
    count, depth = int.from_bytes(changes[:4], "little"), GAP_PLANES + STEP_PLANES
    if count > len(values):
        raise ValueError(f"{count} changes to {len(values)} values")
    try:
        plain = zstandard.ZstdDecompressor().stream_reader(changes[4:]).read(depth * count)
    except zstandard.ZstdError as error:
        raise ValueError(f"damaged changes: {error}") from None
    gaps, steps = np.zeros(count, "<u4"), np.empty(count, "<u2")
    targets = (*_planes(gaps)[:GAP_PLANES], *_planes(steps))
    for target, plane in zip(
        targets, np.frombuffer(plain, np.uint8).reshape(depth, count), strict=True
    ):
        target[:] = plane
    places = gaps.cumsum(dtype=np.intp)
    if count and places[-1] >= len(values):
        raise ValueError(f"a change at {places[-1]}, of {len(values)} values")
    values[places] += (steps >> 1) ^ -(steps & 1)

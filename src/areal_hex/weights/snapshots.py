"""A trainer stage's weights in host memory. All work on them but the copy is in the background."""

from collections import deque
from collections.abc import Iterable
from concurrent.futures import Future, ThreadPoolExecutor

import numpy as np
import torch

from areal_hex.spec.architecture import Shapes
from areal_hex.spec.machine import cores
from areal_hex.weights.changes import find_changes
from areal_hex.weights.flat import MOST_THREADS, FlatWeights, bits, digest, size_of
from areal_hex.weights.pieces import Holding, Key, Piece, cut


class Snapshots:
    """A piece goes as changes if at most `most_changed` of its values changed. 0 never looks."""

    def __init__(self, stage: int, shapes: Shapes, dtype: torch.dtype, most_changed: float) -> None:
        self._stage, self._most_changed = stage, most_changed
        self._copies = deque(
            FlatWeights(shapes, torch.empty(size_of(shapes), dtype=dtype))
            for _ in range(2 if most_changed else 1)
        )
        self.holding = Holding({stage: cut(bits(self._copies[0].buffer), len(shapes))})
        self.holding.filling = True
        self._threads = ThreadPoolExecutor(min(cores(), MOST_THREADS))
        self._last: Future[None] | None = None

    def take(self, version: int, tensors: Iterable[tuple[str, torch.Tensor]]) -> None:
        """`tensors` come in the order of the shapes, and may change once this returns."""
        self.finish()
        if len(self._copies) == 1:
            for key in self.holding.pieces:
                self.holding.withdraw(key)
        self._copies.rotate()
        copy, submit = self._copies[0], self._threads.submit
        *parts, digests = cut(bits(copy.buffer), len(copy.shapes))
        hashing, offering, offered = [], list[Future[None]](), 0
        for name, tensor in tensors:
            copy[name].copy_(tensor)
            while (n := len(offering)) < len(parts) and offered + len(parts[n]) <= copy.bounds[
                name
            ][1]:
                offering.append(submit(self._offer, (self._stage, n), parts[n], version))
                offered += len(parts[n])
            hashing.append(submit(digest, copy[name]))

        def conclude() -> None:
            for offer in offering:
                offer.result()
            digests[:] = [hashed.result() for hashed in hashing]
            self.holding.put((self._stage, len(parts)), Piece(digests, version))

        self._last = submit(conclude)

    def finish(self) -> None:
        """Wait for the background work, which itself waits for no generator."""
        if self._last:
            self._last.result()

    def _offer(self, key: Key, values: np.ndarray, version: int) -> None:
        before, changes = self.holding.pieces[key], None
        if 0 <= before.version == version - 1:
            changes = find_changes(before.values, values, self._most_changed)
        self.holding.put(key, Piece(values, version, changes))

"""A trainer stage's weights in host memory. All work on them but the copy is in the background."""

from collections import deque
from collections.abc import Iterable
from concurrent.futures import Future, ThreadPoolExecutor

import numpy as np
import torch

from areal_hex.spec.architecture import Shapes
from areal_hex.spec.machine import cores
from areal_hex.weights.changes import find_changes
from areal_hex.weights.flat import MOST_THREADS, FlatWeights, bits, size_of
from areal_hex.weights.pieces import Holding, Piece, cut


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
        self._background = ThreadPoolExecutor(1)
        self._last: Future[None] | None = None

    def take(self, version: int, tensors: Iterable[tuple[str, torch.Tensor]]) -> None:
        """`tensors` come in the order of the shapes, and may change once this returns."""
        self.finish()
        if len(self._copies) == 1:
            for key in self.holding.pieces:
                self.holding.withdraw(key)
        self._copies.rotate()
        for name, tensor in tensors:
            self._copies[0][name].copy_(tensor)
        self._last = self._background.submit(self._offer_all, self._copies[0], version)

    def finish(self) -> None:
        """Wait for the background work, which itself waits for no generator."""
        if self._last:
            self._last.result()

    def _offer_all(self, copy: FlatWeights, version: int) -> None:
        *parts, digests = cut(bits(copy.buffer), len(copy.shapes))

        def offer(number: int, values: np.ndarray) -> None:
            before, changes = self.holding.pieces[self._stage, number], None
            if 0 <= before.version == version - 1:
                changes = find_changes(before.values, values, self._most_changed)
            self.holding.put((self._stage, number), Piece(values, version, changes))

        with ThreadPoolExecutor(min(cores(), MOST_THREADS)) as threads:
            list(threads.map(offer, range(len(parts)), parts))
        digests[:] = list(copy.digests().values())
        self.holding.put((self._stage, len(parts)), Piece(digests, version))

"""Weights in host memory, cut into pieces that each have a version of their own."""

import threading
from collections import Counter
from typing import NamedTuple

import numpy as np

PIECE_BYTES = 8 * 2**20
NOTHING = -1  # the version of a piece that is empty, or being written

Key = tuple[int, int]  # a pipeline stage, and a piece's number in it


def cut(values: np.ndarray, tensors: int) -> list[np.ndarray]:
    """A stage's pieces. The last is new memory, for the digests of its tensors."""
    size, digests = PIECE_BYTES // values.itemsize, np.zeros(tensors, np.uint64)
    return [*(values[start : start + size] for start in range(0, len(values), size)), digests]


class Piece(NamedTuple):
    """`changes` lead here from the version before."""

    values: np.ndarray
    version: int = NOTHING
    changes: bytes | None = None


class Holding:
    """What a trainer stage or a generator has.

    Readers take no lock, so that none can hold up the writer. A writer replaces a piece before
    it touches the values, and a reader checks afterwards that its piece is still the one held.
    """

    def __init__(self, stages: dict[int, list[np.ndarray]]) -> None:
        self.pieces = {
            (stage, number): Piece(values)
            for stage, parts in stages.items()
            for number, values in enumerate(parts)
        }
        self.complete = NOTHING  # the last version that all pieces had
        self.filling = False  # a newer version is on its way
        self._versions = Counter({NOTHING: len(self.pieces)})
        self._changed = threading.Condition()

    def put(self, key: Key, piece: Piece) -> None:
        with self._changed:
            self._versions -= Counter([self.pieces[key].version])
            self._versions[piece.version] += 1
            self.pieces[key] = piece
            if len(self._versions) == 1:
                self.complete = max(self.complete, piece.version)
            self._changed.notify_all()

    def withdraw(self, key: Key) -> np.ndarray:
        """The piece's values, for writing."""
        values = self.pieces[key].values
        self.put(key, Piece(values))
        return values

    def wait_for(self, key: Key, version: int, seconds: float) -> Piece | None:
        """The piece at that version, or a newer one."""
        with self._changed:
            arrived = self._changed.wait_for(lambda: self.pieces[key].version >= version, seconds)
            return self.pieces[key] if arrived else None

    @property
    def newest(self) -> int:
        return max(piece.version for piece in self.pieces.values())

    def older_than(self, version: int) -> list[Key]:
        return [key for key, piece in self.pieces.items() if piece.version < version]

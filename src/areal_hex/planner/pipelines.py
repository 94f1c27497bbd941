"""Branch and bound over trainers: those that are fast enough and leave enough to generate with."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from areal_hex.planner.layouts import Layouts
from areal_hex.planner.memory import Frame
from areal_hex.planner.reach import Reach
from areal_hex.planner.remainder import Remainder
from areal_hex.planner.replicas import Kind
from areal_hex.planner.states import States, grow, newest_layers, roots
from areal_hex.planner.worth import Rest, Worth

CROWD = 4  # so many states for each outline repay a tighter bound


class Pipeline(NamedTuple):
    frame: Frame
    kinds: tuple[Kind, ...]
    fresh: tuple[bool, ...]
    """Whether each stage begins a fresh node."""


def pipeline_of(layouts: Layouts, states: States, row: int) -> Pipeline:
    moves = states.moves[row, ::-1].tolist()
    return Pipeline(
        layouts.frame(layouts.outlines[states.outline[row], 0]),
        tuple(layouts.kinds[move // 2] for move in moves),
        tuple(bool(move % 2) for move in moves),
    )


class PipelineSearch:
    def __init__(
        self, layouts: Layouts, reach: Reach, outlines: np.ndarray, seconds: float, worth: Worth
    ) -> None:
        self._layouts, self._reach, self._seconds, self._worth = layouts, reach, seconds, worth
        self.complete, self.work_done = True, 1.0
        self.outlines = outlines = self._sift(outlines)
        """Those that are not ruled out so far."""
        self._promise = np.zeros(0)
        if len(outlines):
            promise = worth.most(self._at_root(outlines))
            self.outlines, self._promise = outlines[promise >= 1], promise[promise >= 1]

    def _sift(self, outlines: np.ndarray) -> np.ndarray:
        """A coarser and much quicker relaxation than `_rest`."""
        layouts, root = self._layouts, roots(outlines[:1], self._reach)
        free, layers = root.free(self._reach), np.array([layouts.work.shape.num_hidden_layers])
        quick_enough = layouts.fewest_seconds[outlines] <= self._seconds
        outlines = outlines[quick_enough & (layouts.fewest_gpus[outlines] <= free.sum())]

        def leave_enough(these: np.ndarray) -> np.ndarray:
            density = self._seconds * layouts.layers_per_gpu_second[these]
            return self._worth.most(Rest(root.blocks, root.spent, free, layers, density)) >= 1

        if len(outlines):  # a frame's shortest pipeline is its most efficient
            first = np.diff(layouts.outlines[outlines, 0], prepend=-1) > 0
            outlines = outlines[leave_enough(outlines[first])[first.cumsum() - 1]]
        return outlines[leave_enough(outlines)] if len(outlines) else outlines

    def _at_root(self, outlines: np.ndarray) -> Rest:
        return self._rest(roots(outlines, self._reach), np.zeros(len(outlines)))

    def _rest(self, states: States, layers: np.ndarray) -> Rest:
        """For pipelines that have `layers` so far, if their missing stages have the best links."""
        layouts, reach, placed = self._layouts, self._reach, states.placed
        used, row = np.unique(states.outline, return_inverse=True)
        frame, count = layouts.outlines[used].T
        stages, gpus = layouts.at_best(frame, reach)
        link = layouts.best_link(gpus, reach)
        # A middle stage (or the first, if there is none), the first, and the last.
        places = np.stack([np.minimum(max(placed, 1), count - 1), count - 1, 0 * count])
        places = places[: 2 if placed else 3, :, None]
        held = (gpus > 0) * stages.layers(self._seconds, count[:, None], places, link, link)
        usual, ends = held[0], held[1:]
        missing = np.stack([count > placed, count > 1])[: len(ends)]
        extra = (missing * np.where(ends > 0, ends - usual, -1e9).max(2)).sum(0)
        most = usual.max(1) * (count - placed) + (missing * (ends.max(2) - usual.max(1))).sum(0)
        needed = layouts.work.shape.num_hidden_layers - layers
        needed = np.where(needed <= most[row], needed - extra[row], 1e9)
        density = layouts.by_pool(usual / gpus.clip(1))[row]
        return Rest(states.blocks, states.spent, states.free(reach), needed, density)

    def finished(self, breadth: int) -> Iterator[States]:
        """Whole pipelines, the shortest first; within a length, those that leave most first.

        Past `breadth` branches at one depth the least promising go, and `complete` turns false.
        """
        layouts, reach, seconds, worth = self._layouts, self._reach, self._seconds, self._worth
        order = np.argsort(-self._promise, kind="stable")
        states, width = roots(self.outlines[order], reach), breadth // (2 * len(layouts.kinds))
        remainder, settled = None, self.outlines[:0]
        while len(states.outline):
            if len(states.outline) > width:
                settled = np.union1d(settled, states.outline[width:])
                states, self.complete = states.pick(np.arange(width)), False
            states = grow(layouts, reach, states, seconds, worth.purse.prices)
            self.work_done += 1 + len(states.outline) / 1000
            frame, count = layouts.outlines[states.outline].T
            link = layouts.best_link(layouts.gpus[frame, states.kind], reach, states.kind)
            held = newest_layers(layouts, states, seconds, link)
            layers = states.layers + held
            rows = np.flatnonzero((held > 0) & (not remainder or remainder.allows(states, layers)))
            if len(rows):
                rows = rows[states.pick(rows).distinct()]
                promise = worth.most(self._rest(states.pick(rows), layers[rows]))
                rows = rows[np.argsort(-promise, kind="stable")[: (promise >= 1).sum()]]

            done, rows = rows[count[rows] == states.placed], rows[count[rows] > states.placed]
            alive = np.unique(states.outline[rows])
            settled = np.union1d(settled, states.outline[done])
            self.outlines = np.union1d(settled, alive)
            if len(done):
                yield states.pick(done)
            if not remainder and len(rows) > CROWD * len(alive):
                remainder = Remainder(layouts, reach, alive, seconds, worth, self._at_root(alive))
                self.work_done += len(alive) / 8
                rows = rows[remainder.allows(states.pick(rows), layers[rows])]
            states = states.pick(rows)

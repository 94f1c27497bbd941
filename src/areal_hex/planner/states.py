"""Partly built pipelines, many at once as arrays, and how they take GPUs.

A pipeline grows from its last stage. A pool's nodes are filled in turn, and a stage either carries
on in the node that is open or begins a fresh one.
"""

from typing import NamedTuple

import numpy as np

from areal_hex.costs.links import IN_NODE
from areal_hex.planner.layouts import Layouts
from areal_hex.planner.reach import Reach
from areal_hex.planner.worth import SIZE
from areal_hex.spec.cluster import MAX_GPUS_PER_NODE

# In a longer pipeline, a pool's stages are neighbours, have one tp, and skip no room that they fit.
FREELY_MIXED_STAGES = 5
BLOCKS_IN = np.arange(MAX_GPUS_PER_NODE + 1)[:, None] // SIZE


class States(NamedTuple):
    outline: np.ndarray
    moves: np.ndarray
    """Twice the kind, plus one for a fresh node, for each stage so far from the last."""
    spread: np.ndarray
    """Whether the newest stage spans nodes."""
    after: np.ndarray
    """The link that follows it."""
    layers: np.ndarray
    """Of the other stages. The newest one's depend on the link that comes next."""
    open_gpus: np.ndarray
    fresh_nodes: np.ndarray
    blocks: np.ndarray
    """By pool and size, how many sets of GPUs on one node are left."""
    spent: np.ndarray

    @property
    def placed(self) -> int:
        return self.moves.shape[1]

    @property
    def kind(self) -> np.ndarray:
        return self.moves[:, -1] // 2

    def pick(self, rows: np.ndarray | list[int]) -> "States":
        return States(*(field.take(rows, 0) for field in self))

    def free(self, reach: Reach) -> np.ndarray:
        return self.open_gpus + self.fresh_nodes * reach.node_gpus - reach.kept

    def distinct(self) -> np.ndarray:
        """The rows that have the most layers among those with the same future."""
        newest = self.kind, self.spread, self.after.view(np.int64)
        left = self.open_gpus, self.fresh_nodes, self.blocks.reshape(len(self.outline), -1)
        order = np.argsort(-self.layers, kind="stable")
        keys = np.column_stack([self.outline, *newest, *left])[order]
        return order[np.unique(keys.view(f"V{keys[0].nbytes}"), return_index=True)[1]]


def roots(outline: np.ndarray, reach: Reach) -> States:
    blocks = reach.nodes[:, None] * BLOCKS_IN[reach.node_gpus]
    once = (np.zeros(0, int), False, IN_NODE, 0.0, 0 * reach.nodes, reach.nodes, blocks, 0.0)
    return States(outline, *(np.array([x]).repeat(len(outline), 0) for x in once))


def newest_layers(
    layouts: Layouts, states: States, seconds: float, before: np.ndarray
) -> np.ndarray:
    frame, count = layouts.outlines[states.outline].T
    stages = layouts.stages(frame, states.kind, states.spread)
    return stages.layers(seconds, count, states.placed - 1, before, states.after)


def _moves(layouts: Layouts, reach: Reach, states: States) -> tuple[np.ndarray, ...]:
    """Each state, kind of stage that can come next, and whether it begins a fresh node."""
    frame, count = layouts.outlines[states.outline].T
    gpus, pool = layouts.gpus[frame], layouts.pool
    mixed = (count[:, None] <= FREELY_MIXED_STAGES) | bool(layouts.work.job.placement.stages)
    fits = (gpus > 0) & (gpus <= states.free(reach)[:, pool]) & layouts.allowed(states.placed)
    untouched = states.fresh_nodes == reach.nodes
    fits &= ~(untouched[:, reach.twin] & (reach.twin < np.arange(len(reach.twin))))[:, pool]
    if states.placed:
        fits &= mixed | untouched[:, pool] | (states.kind[:, None] == np.arange(len(pool)))
    room = states.open_gpus[:, pool]
    may_skip = (room >= layouts.block[frame]) & (mixed | (room < gpus))
    return np.nonzero(np.stack([fits, fits & may_skip], -1))


def grow(
    layouts: Layouts, reach: Reach, states: States, seconds: float, prices: np.ndarray
) -> States:
    """Each state with each stage that can come before it."""
    parent, kind, fresh = _moves(layouts, reach, states)
    grown, rows, pool = states.pick(parent), np.arange(len(parent)), layouts.pool[kind]
    frame = layouts.outlines[grown.outline, 0]
    gpus, block = layouts.gpus[frame, kind], layouts.block[frame, kind]

    node, was_open = reach.node_gpus[pool], grown.open_gpus[rows, pool]
    beside, filled = (
        np.minimum(gpus, was_open // block * block) * (1 - fresh),
        node // block * block,
    )
    whole, rest = np.divmod(gpus - beside, filled)
    begun = whole + (rest > 0)

    def broken(had: np.ndarray, taken: np.ndarray) -> np.ndarray:
        return BLOCKS_IN[had] - BLOCKS_IN[had - taken]

    on_last = np.where(rest, rest, filled)
    grown.open_gpus[rows, pool] = np.where(begun, node - on_last, was_open - gpus)
    grown.fresh_nodes[rows, pool] -= begun
    grown.blocks[rows, pool] -= (
        broken(was_open, beside) + whole[:, None] * broken(node, filled) + broken(node, rest)
    )
    possible = (grown.fresh_nodes[rows, pool] >= 0) & (grown.free(reach)[rows, pool] >= 0)
    link, layers = grown.after, grown.layers
    if states.placed:
        later = layouts.pool[grown.kind]
        together = (later == pool) & ~grown.spread & (begun == 0)
        link = np.where(together, IN_NODE, reach.links[pool, later])
        held = newest_layers(layouts, grown, seconds, link)
        possible, layers = possible & (held > 0), layers + held
    return grown._replace(
        moves=np.column_stack([grown.moves, 2 * kind + fresh]),
        spread=begun + (beside > 0) > 1,
        after=link,
        layers=layers,
        spent=grown.spent + gpus * prices[pool],
    ).pick(np.flatnonzero(possible))

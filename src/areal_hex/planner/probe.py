"""Whether some plan finishes a step in a given time, at a given price.

Branch and bound settles it: over the part of the cluster in use, over the trainer's own time, on
which the responses' deadline depends, and over pipelines.
"""

import functools
import itertools
import math
from collections import deque
from typing import NamedTuple

import numpy as np

from areal_hex.costs.steps import links_of
from areal_hex.planner.generation import GATES, Generators, Held
from areal_hex.planner.layouts import Layouts
from areal_hex.planner.milp import Aim, best_fleet, fill
from areal_hex.planner.pipelines import Pipeline, PipelineSearch, pipeline_of
from areal_hex.planner.placement import place
from areal_hex.planner.reach import Reach
from areal_hex.planner.replicas import Kind
from areal_hex.planner.states import States
from areal_hex.planner.training import split_layers
from areal_hex.planner.workload import SIZES, Workload
from areal_hex.planner.worth import SIZE, Purse, Worth, gains


class Effort(NamedTuple):
    """Limits in work, not in time, so that the same inputs give the same plan."""

    tolerance: float
    """Speeds or prices this close count as the same."""
    splits: int
    breadth: int


class Design(NamedTuple):
    pipeline: Pipeline
    trainer: States
    held: Held
    replicas: tuple[Kind, ...]
    step: float
    gpus: np.ndarray
    """By pool, and those of them that are `generating`."""
    generating: np.ndarray


class Branch(NamedTuple):
    """Plans within `reach` whose trainer is held between `low` and `high` seconds a step."""

    reach: Reach
    outlines: np.ndarray
    low: float = 0
    high: float = math.inf
    depth: int = 0


class Outcome(NamedTuple):
    design: Design | None
    branches: list[Branch]
    """Those that are not ruled out. They hold all plans that are as fast and as cheap."""


class Prober:
    def __init__(self, work: Workload, layouts: Layouts) -> None:
        self.work, self.layouts = work, layouts
        self.generators = Generators(work, work.job.max_staleness)
        self.shares = functools.lru_cache(64)(self._shares)
        self.work_done = 0.0
        """About a millisecond for each unit."""
        kinds, names = self.generators.kinds, list(work.pools)
        self._places = [names.index(k.pool) for k in kinds], [SIZES.index(k.tp) for k in kinds]

    def by_pool(self, share: np.ndarray) -> np.ndarray:
        """From kind and gate to gate, pool and size."""
        shares = np.zeros((len(GATES), len(self.work.pools), len(SIZES)))
        shares[:, *self._places] = share.T
        return shares

    def _shares(self, step: float, held: Held) -> np.ndarray:
        return self.by_pool(self.generators.capacity(step, held).share)

    def _least_held(self, branch: Branch) -> Held:
        pools = itertools.compress(self.work.pools, branch.reach.nodes)
        holds, lags = zip(*(self.work.update(p, branch.reach.slowest) for p in pools), strict=True)
        return Held(branch.low, min(holds), min(lags))

    def held(self, trainer: States, reach: Reach) -> Held:
        work, pipeline = self.work, pipeline_of(self.layouts, trainer, 0)
        links = links_of(work.cluster, place(work.cluster, pipeline)[0], [])
        split = split_layers(work, pipeline.frame, pipeline.kinds, links)
        assert split
        update = work.update(pipeline.kinds[-1].pool, reach.slowest)
        return Held(split.seconds + update.hold, *update)

    def trainers(self, branch: Branch, step: float, purse: Purse) -> PipelineSearch:
        least = self._least_held(branch)
        seconds, worth = branch.high - least.snapshot, Worth(self.shares(step, least).max(0), purse)
        return PipelineSearch(self.layouts, branch.reach, branch.outlines, seconds, worth)

    def design(self, trainer: States, held: Held, counts: np.ndarray | None = None) -> Design:
        """Without `counts` of replicas, all GPUs that the trainer leaves generate."""

        def fleet(share: np.ndarray) -> np.ndarray:
            if counts is None:
                return (gains(self.by_pool(share)) * trainer.blocks).sum((1, 2))
            return counts[self._places] @ share

        step = self.generators.fewest_seconds(fleet, held, self.work.shortest_step(held.seconds))
        if counts is None:
            share = self.generators.capacity(step, held).share
            counts = fill(self.by_pool(share)[fleet(share).argmax()], trainer.blocks[0])
        names, pipeline = list(self.work.pools), pipeline_of(self.layouts, trainer, 0)
        replicas = tuple(
            Kind(name, tp)
            for name, row in zip(names, counts.tolist(), strict=True)
            for tp, count in zip(SIZES[::-1], row[::-1], strict=True)
            for _ in range(count)
        )
        gpus = counts @ SIZE
        for name, tp in pipeline.kinds:
            gpus[names.index(name)] += tp * pipeline.frame.cp * pipeline.frame.dp
        return Design(pipeline, trainer, held, replicas, step, gpus, counts @ SIZE)

    def _narrowed(self, branch: Branch, step: float, purse: Purse) -> Branch:
        branch = branch._replace(high=min(branch.high, step))
        return branch._replace(outlines=self.trainers(branch, step, purse).outlines)

    def probe(
        self, step: float, branches: list[Branch], purse: Purse, aim: Aim, effort: Effort
    ) -> Outcome:
        work, queue, undecided, splits = self.work, deque(branches), [], 0
        if step < work.reward_seconds or not self.generators.kinds:
            return Outcome(None, [])
        while queue:
            branch = queue.popleft()
            branch = branch._replace(high=min(branch.high, step))
            if branch.high < branch.low:
                continue
            hopeful = self.shares(step, self._least_held(branch))
            search, found, proven = self.trainers(branch, step, purse), None, True
            for trainers in search.finished(effort.breadth):
                found, certain = best_fleet(hopeful, trainers.blocks, trainers.spent, purse, aim)
                proven &= certain
                if found:
                    break
            self.work_done += search.work_done
            branch = branch._replace(outlines=search.outlines)
            if not found:
                undecided += [] if proven and search.complete else [branch]
                continue

            trainer = trainers.pick([found.trainer])
            held = self.held(trainer, branch.reach)
            if not np.array_equal(real := self.shares(step, held), hopeful):
                found, _ = best_fleet(real, trainer.blocks, trainer.spent, purse, aim)
            if found and held.seconds <= step:
                others = (self._narrowed(other, step, purse) for other in (*queue, *undecided))
                kept = [branch, *(other for other in others if len(other.outlines))]
                return Outcome(self.design(trainer, held, found.counts), kept)
            if branch.high - branch.low < effort.tolerance * step or splits == effort.splits:
                undecided.append(branch)
                continue
            # Halving narrows a crowd of trainers; a cut at this one's time settles it for good.
            at_trainer = branch.depth % 2 and branch.low < held.seconds < branch.high
            cut = held.seconds if at_trainer else (branch.low + branch.high) / 2
            branch, splits = branch._replace(depth=branch.depth + 1), splits + 1
            queue += [branch._replace(high=cut * (1 - 1e-9)), branch._replace(low=cut)]
        return Outcome(None, undecided)

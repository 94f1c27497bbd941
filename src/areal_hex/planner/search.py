"""One optimisation over the split, the trainer's layout and the replicas.

Bisection on the step time gives the bound. Lowering that time, and then the price, gives the plan.
"""

import math
from collections.abc import Callable

import numpy as np

from areal_hex.planner.layouts import Layouts
from areal_hex.planner.milp import best_fleet
from areal_hex.planner.probe import Branch, Design, Effort, Outcome, Prober
from areal_hex.planner.reach import reaches
from areal_hex.planner.workload import Workload
from areal_hex.planner.worth import SIZE, Purse

FOREVER = 1e12
USD_FOR_A_GPU = 1e-4  # among equally cheap plans, take the one with fewer GPUs
MOST_ROUNDS = 24
THOROUGH = Effort(tolerance=1e-5, splits=48, breadth=150_000)
WIDE, WIDEN_UNTIL = THOROUGH._replace(breadth=1_000_000), 3000
HURRIED = THOROUGH._replace(splits=8, breadth=15_000)
QUICK = HURRIED._replace(tolerance=0.005)
# How much work it takes before a search settles for each distance from the bound.
PATIENCE = ((0, 0.005), (500, 0.016), (20_000, math.inf))


class Search:
    """A `quick` one, for weighing alternatives, proves nothing.

    `layouts` may be those of the same pools and links with more nodes.
    """

    def __init__(self, work: Workload, quick: bool = False, layouts: Layouts | None = None) -> None:
        self.work, self._quick, self._prober = work, quick, Prober(work, layouts or Layouts(work))
        self.prices = np.array([pool.usd_per_gpu_hour for pool in work.pools.values()])
        self._gpus = np.array([pool.gpus for pool in work.pools.values()])
        outlines = np.arange(len(self._prober.layouts.outlines))
        self._roots = [Branch(reach, outlines) for reach in reaches(work)]

    @property
    def _good_enough(self) -> float:
        done = math.inf if self._quick else self._prober.work_done
        return max(distance for after, distance in PATIENCE if done >= after)

    def _effort(self, distance: float = 0) -> Effort:
        if self._quick:
            return QUICK
        return HURRIED if max(distance, PATIENCE[0][1]) < self._good_enough else THOROUGH

    def _purse(self, budget: float) -> Purse:
        return Purse(self.prices, math.inf if budget >= self.prices @ self._gpus else budget + 1e-9)

    def _descend(
        self,
        best: Outcome,
        floor: float,
        measure: Callable[[Design], float],
        attempt: Callable[[float, list[Branch], Effort], Outcome],
        bound: float | None = None,
    ) -> Outcome:
        """Asks in turn for anything better than `best`, and for half of what there is to gain."""
        for turn in range(MOST_ROUNDS):
            assert best.design
            effort = self._effort(measure(best.design) / bound - 1 if bound else 0)
            barely = measure(best.design) * (1 - effort.tolerance)
            if barely <= floor:
                break
            goal = (floor + barely) / 2 if turn % 2 else barely
            if (found := attempt(goal, best.branches, effort)).design:
                best = found
            else:
                floor = goal
        return best

    def fastest(self, budget: float, guess: float = 0) -> tuple[Outcome, float]:
        """The fastest design within `budget`, and a step time that is proven out of reach."""
        prober, purse = self._prober, self._purse(budget)

        def attempt(step: float, branches: list[Branch], effort: Effort) -> Outcome:
            return prober.probe(step, branches, purse, "speed", effort)

        peak = prober.by_pool(prober.generators.peak_rates[:, None])[0] / SIZE
        low = self.work.step_tokens / max(peak.max(1) @ self._gpus, 1e-3)
        step = max(2 * low, guess)
        while not (best := attempt(step, self._roots, self._effort(1))).design:
            if step > FOREVER:
                return best, low
            low, step = low if best.branches else step, step * (1.5 if step < 100 * low else 100)
        high, branches = min(step, best.design.step), best.branches
        while high > low * (1 + self._good_enough):
            step = math.sqrt(low * high)
            found = attempt(step, branches, THOROUGH)
            if found.branches and not found.design and prober.work_done < WIDEN_UNTIL:
                found = attempt(step, found.branches, WIDE)
            if not found.branches:
                low = step
                continue
            high, branches = step, found.branches
            if found.design and best.design and found.design.step <= best.design.step:
                best, high = found, min(high, found.design.step)
        return self._descend(best, low, lambda design: design.step, attempt, low), low

    def cheapest(self, step: float, budget: float, best: Outcome | None = None) -> Design | None:
        """Of the designs within `budget` that take `step` seconds at most."""
        prober, prices = self._prober, self.prices + USD_FOR_A_GPU

        def attempt(cap: float, branches: list[Branch], effort: Effort) -> Outcome:
            found = prober.probe(step, branches, Purse(prices, cap), "price", effort)
            over = found.design and found.design.gpus @ self.prices > budget + 1e-9
            return Outcome(None, []) if over else found

        best = best or prober.probe(step, self._roots, self._purse(budget), "price", THOROUGH)
        if not (design := best.design):
            return None
        # First the fewest replicas for the same trainer.
        purse = Purse(prices, design.gpus @ prices - USD_FOR_A_GPU / 2)
        spent = (design.gpus - design.generating) @ prices
        shares = prober.shares(step, design.held)
        if fleet := best_fleet(shares, design.trainer.blocks, np.array([spent]), purse, "price")[0]:
            best = best._replace(design=prober.design(design.trainer, design.held, fleet.counts))
        if not self._quick:
            best = self._descend(best, 0, lambda design: design.gpus @ prices, attempt)
        return best.design

    def split_at(self, trainer_gpus: np.ndarray) -> Design | None:
        """The fastest trainer on so many GPUs of each pool, with all others generating."""
        prober, effort, purse = (
            self._prober,
            QUICK if self._quick else THOROUGH,
            self._purse(math.inf),
        )
        branches = [
            Branch(reach._replace(kept=np.maximum(reach.kept, self._gpus - trainer_gpus)), outlines)
            for reach, outlines, *_ in self._roots
            if np.array_equal(reach.nodes, self._roots[0].reach.nodes)
        ]
        low, high, best = 0.0, FOREVER, None
        for turn in range(2 * MOST_ROUNDS):
            goal = (low + high) / 2 if turn % 2 else high
            for number, branch in enumerate(branches):
                search = prober.trainers(branch._replace(high=goal), FOREVER, purse)
                if trainers := next(search.finished(effort.breadth), None):
                    trainer = trainers.pick([0])
                    best = trainer, prober.held(trainer, branch.reach)
                    branches[number] = branch._replace(outlines=search.outlines)
                    high = min(best[1].seconds, goal) * (1 - effort.tolerance)
                    break
            else:
                low = goal
            if low >= high:
                break
        return best and prober.design(*best)

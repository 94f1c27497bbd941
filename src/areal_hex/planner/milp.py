"""The integer program: one of several trainers, and how many replicas of each kind beside it."""

from typing import Literal, NamedTuple

import numpy as np

from areal_hex.planner.worth import SIZE, Purse, Rest, Worth, gains

Aim = Literal["speed", "price"]
# One worker, and a limit in work and not in time, so that the same inputs give the same plan.
SOLVER_SETTINGS = "num_workers:1 mip_presolve_level:0 max_deterministic_time:0.1"
WHOLE = 10**9  # the solver counts in integers: this many make a batch
USD = 10**7
MOST_TRAINERS = 24


class Fleet(NamedTuple):
    trainer: int
    counts: np.ndarray | None
    """By pool and size. None where the price is no object: whatever is left generates."""


def fill(shares: np.ndarray, blocks: np.ndarray) -> np.ndarray:
    """The counts, by pool and size, that deliver most where the price is no object."""
    counts, useful = np.zeros_like(blocks), gains(shares) > 0
    for size in reversed(range(len(SIZE))):
        counts[:, size] = useful[:, size] * (blocks[:, size] - counts @ SIZE // SIZE[size])
    return counts


def _solve(
    shares: np.ndarray, blocks: np.ndarray, spent: np.ndarray, purse: Purse, aim: Aim
) -> tuple[Fleet | None, bool]:
    from ortools.linear_solver import pywraplp

    # Not SCIP: it has called answers optimal that broke the budget.
    solver = pywraplp.Solver.CreateSolver("CP_SAT")
    solver.SetSolverSpecificParametersAsString(SOLVER_SETTINGS)
    picks = [solver.BoolVar("") for _ in spent]
    counts = {
        (pool, size): solver.IntVar(0, int(blocks[:, pool, size].max()), "")
        for pool, size in np.argwhere(gains(shares) > 0).tolist()
    }
    solver.Add(solver.Sum(picks) == 1)
    # The sizes divide each other, so these sums are all it takes for replicas to fit on nodes.
    for pool, size in counts:
        needed = [n * 2 ** (s - size) for (p, s), n in counts.items() if p == pool and s >= size]
        left = zip(picks, blocks[:, pool, size].tolist(), strict=True)
        solver.Add(solver.Sum(needed) <= solver.Sum(pick * count for pick, count in left))
    delivered = solver.Sum(n * int(min(shares[at], 4) * WHOLE + 1) for at, n in counts.items())
    price = solver.Sum(
        [pick * round(usd * USD) for pick, usd in zip(picks, spent, strict=True)]
        + [n * round(purse.prices[pool] * SIZE[size] * USD) for (pool, size), n in counts.items()]
    )
    solver.Add(delivered >= WHOLE)
    solver.Add(price <= int(purse.cap * USD))
    solver.Minimize(price if aim == "price" else -delivered)
    if (status := solver.Solve()) not in (solver.OPTIMAL, solver.FEASIBLE):
        return None, status == solver.INFEASIBLE
    chosen = np.zeros_like(blocks[0])
    for at, count in counts.items():
        chosen[at] = round(count.solution_value())
    return Fleet(int(np.argmax([pick.solution_value() for pick in picks])), chosen), True


def best_fleet(
    shares: np.ndarray, blocks: np.ndarray, spent: np.ndarray, purse: Purse, aim: Aim
) -> tuple[Fleet | None, bool]:
    """A trainer and replicas that deliver a batch, and whether that answer is proven.

    `shares` are by gate, pool and size. Each trainer leaves `blocks`, and has `spent`.
    """
    if purse.cap == np.inf:
        delivered = np.einsum("npk,gpk->ng", blocks, gains(shares)).max(1)
        return Fleet(int(delivered.argmax()), None) if delivered.max() >= 1 else None, True
    covers = (shares[:, None] <= shares).all((2, 3))
    gates = shares[~(covers & (~covers.T | np.tri(len(shares), k=-1, dtype=bool))).any(1)]
    none = np.zeros(blocks.shape[:2])
    rest = Rest(blocks, spent, none, none[:, 0], none)
    hopes, proven = np.array([Worth(gate, purse).most(rest) for gate in gates]), True
    for gate in np.argsort(-hopes.max(1), kind="stable")[: (hopes.max(1) >= 1).sum()]:
        rows = np.argsort(-hopes[gate], kind="stable")[: (hopes[gate] >= 1).sum()]
        kept: list[int] = []
        while len(rows) and len(kept) < MOST_TRAINERS:
            kept.append(best := rows[0])
            rows = rows[(blocks[rows] > blocks[best]).any((1, 2)) | (spent[rows] < spent[best])]
        found, certain = _solve(gates[gate], blocks[kept], spent[kept], purse, aim)
        if found:
            return found._replace(trainer=kept[found.trainer]), True
        proven &= certain and not len(rows)
    return None, proven

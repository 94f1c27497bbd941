"""Which replica trains on which responses, in which packs. The simulator deals the same way."""

import heapq
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from areal_hex.costs.hardware import active_parameters, attention_flops
from areal_hex.spec.architecture import Architecture

# Attention copies a prompt's keys and values for each further response. This is their room in a
# pack, against that of a token which passes through the whole layer.
PROMPT_COPY = 1 / 8


class _Run(NamedTuple):
    """Responses that share one copy of their prompt."""

    cost: float
    size: float
    members: list[int]


class _Dealer:
    def __init__(
        self, shape: Architecture, prompts: Sequence[int], responses: Sequence[int]
    ) -> None:
        """Costs count tokens' ways through the layers' matrices."""
        layer = active_parameters(shape)
        head = shape.table_parameters / shape.num_hidden_layers / layer
        pair = attention_flops(shape) / 2 / layer
        prompt, own = np.array(prompts, float), np.array(responses, float)
        self._prompts, self._responses = prompts, responses
        self._prompt_costs = (prompt * (1 + pair * prompt / 2)).tolist()
        self._own_costs = (own * (1 + head + pair * (prompt + own / 2))).tolist()

    def cut(self, members: list[int], room: float, worth: float = math.inf) -> Iterator[_Run]:
        """A run ends before it outgrows `room`, or passes `worth` by more than a cut would cost."""
        prompt, prompt_cost = self._prompts[members[0]], self._prompt_costs[members[0]]
        start, cost, size = 0, prompt_cost, prompt * (1 - PROMPT_COPY)
        for place, index in enumerate(members):
            dearer, longer = self._own_costs[index], self._responses[index] + prompt * PROMPT_COPY
            if place > start and (size + longer > room or cost + dearer / 2 > worth + prompt_cost):
                yield _Run(cost, size, members[start:place])
                start, cost, size = place, prompt_cost, prompt * (1 - PROMPT_COPY)
            cost, size = cost + dearer, size + longer
        yield _Run(cost, size, members[start:])

    def share_out(self, runs: list[_Run], replicas: int) -> list[list[_Run]]:
        """The dearest run goes to the idlest replica, cut short where it passes a fair share."""
        shares: list[list[_Run]] = [[] for _ in range(replicas)]
        loads = [(0.0, replica) for replica in range(replicas)]
        total = sum(run.cost for run in runs)
        waiting = sorted((-run.cost, run) for run in runs)
        while waiting:
            whole, (load, replica) = heapq.heappop(waiting)[1], loads[0]
            run = next(self.cut(whole.members, math.inf, total / replicas - load))
            if rest := whole.members[len(run.members) :]:
                left = next(self.cut(rest, math.inf))
                heapq.heappush(waiting, (-left.cost, left))
                total += run.cost + left.cost - whole.cost
            shares[replica].append(run)
            heapq.heapreplace(loads, (load + run.cost, replica))
        return shares


def _fill(runs: list[_Run], budget: int, count: int) -> list[list[int]]:
    """Each run joins the cheapest of `count` packs that has room, or else opens another."""
    packs: list[list[int]] = [[] for _ in runs]
    room, costs = np.full(len(runs), float(budget)), np.zeros(len(runs))
    for run in sorted(runs, reverse=True):
        size = min(run.size, budget)  # one sequence beyond the budget goes alone
        chosen = np.where(room[:count] >= size, costs[:count], np.inf).argmin()
        if room[chosen] < size:
            chosen, count = np.intp(count), count + 1
        packs[chosen] += run.members
        room[chosen] -= size
        costs[chosen] += run.cost
    return [packs[index] for index in np.argsort(-costs, kind="stable") if packs[index]]


def deal(
    shape: Architecture,
    groups: Sequence[object],
    prompts: Sequence[int],
    responses: Sequence[int],
    replicas: int,
    budget: int,
) -> list[list[list[int]]]:
    """Indices by replica and pack, given each response's group, prompt length and own length.

    Replicas cost about the same. So do a replica's packs, which keeps its stages in step.
    """
    dealer = _Dealer(shape, prompts, responses)
    by_group: dict[object, list[int]] = {}
    for index, group in enumerate(groups):
        by_group.setdefault(group, []).append(index)
    runs = [run for members in by_group.values() for run in dealer.cut(members, budget)]
    return [
        _fill(share, budget, len(_fill(share, budget, 1)))  # the inner one counts the packs
        for share in dealer.share_out(runs, replicas)
    ]

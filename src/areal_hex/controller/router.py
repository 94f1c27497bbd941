"""Which generator gets the next group."""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass

from areal_hex.costs.generation import replica_cost
from areal_hex.costs.lengths import lengths_of
from areal_hex.spec.plan import Generator, Plan

# Responses end in bursts, so rates over a single step are noisy enough to unbalance the load.
HORIZON_STEPS, SHORTEST_HORIZON_SECONDS = 8, 30


@dataclass(slots=True)
class Replica:
    rate: float
    max_running: int
    pass_seconds: Callable[[int], float] = lambda running: 1
    """What the cost model expects a token to take, beside so many responses."""
    version: int | None = None
    running: int = 0
    pinned: bool = False
    """It keeps its weights for an evaluation."""
    gpu: str = ""


class Router:
    """Keeps each generator's share of the work in proportion to the rate that it delivers.

    A rate is tokens per second of having work, as a moving average over `horizon` seconds that
    starts at the plan's figure.
    """

    def __init__(self, replicas: dict[str, Replica], group_size: int, horizon: float) -> None:
        self.replicas, self.group_size, self.horizon = replicas, group_size, horizon
        self._free = dict(replicas)

    @property
    def has_room(self) -> bool:
        return bool(self._free)

    def add(self, name: str, replica: Replica) -> None:
        self.replicas[name] = self._free[name] = replica

    def remove(self, name: str) -> None:
        del self.replicas[name]
        self._free.pop(name, None)

    def pass_time(self, seconds: float) -> None:
        kept = math.exp(-seconds / self.horizon)
        for replica in self.replicas.values():
            if replica.running:
                replica.rate = max(replica.rate * kept, 1e-9)

    def _wait(self, name: str) -> tuple[bool, float]:
        # An idle generator goes first, or one bad measurement could shut it out for good.
        replica = self.replicas[name]
        return replica.running > 0, (replica.running + self.group_size) / replica.rate

    def assign(self, version: int, room: Callable[[int], int]) -> str | None:
        """`version` is the newest, and `room` says how many groups may be born at a version."""
        if not self._free or not room(version):
            return None
        free = self._free.values()
        allowed = {v for v in {replica.version for replica in free} if v is not None and room(v)}
        names = [name for name, replica in self._free.items() if replica.version in allowed]
        if names and len(names) < len(free):
            # The first to hold new weights must leave the others their share, but need not idle.
            sharing = [r for r in free if r.version in allowed or not r.pinned]
            if len(names) < len(sharing):
                work = sum(replica.running for replica in sharing) + room(version) * self.group_size
                level = work / sum(replica.rate for replica in sharing)
                names = [name for name in names if self._wait(name) <= (True, level)]
        return self.assign_among(names, self.group_size)

    def assign_among(self, names: list[str], responses: int) -> str | None:
        if name := min(filter(self._free.__contains__, names), key=self._wait, default=None):
            self.load(name, responses)
        return name

    def load(self, name: str, responses: int) -> None:
        replica = self.replicas[name]
        replica.running += responses
        if replica.running < replica.max_running:
            self._free[name] = replica
        else:
            self._free.pop(name, None)

    def delivered(self, name: str, tokens: int) -> None:
        self.replicas[name].rate += tokens / self.horizon
        self.load(name, -1)


def horizon_of(plan: Plan) -> float:
    return max(HORIZON_STEPS * plan.predicted.step_seconds, SHORTEST_HORIZON_SECONDS)


def replica_for(plan: Plan, planned: Generator) -> Replica:
    position, cost = lengths_of(plan.job, plan.shape).mean_position, replica_cost(plan, planned)
    seconds = functools.cache(lambda size: float(cost.pass_seconds(size, size * position)))
    gpu = plan.cluster.pools[planned.pool].gpu.name
    return Replica(planned.tokens_per_s, planned.max_running, seconds, gpu=gpu)

"""Groups that the trainer waits for move to the generator that would finish them first."""

import heapq
from collections import Counter
from dataclasses import dataclass

from areal_hex.controller.groups import Group
from areal_hex.controller.router import Router

# A move costs a prefill of all that the responses have, so it must win more than noise.
LEAST_SPEED_UP = 1.5
MOST_MOVES = 3
KEPT = 0.98  # of a generator's record, at each response that it ends


@dataclass(slots=True)
class _Pace:
    """`passes` is a clock that ticks as the cost model expects this generator to make a token."""

    expected: float
    made: float
    passes: float = 0


class Stragglers:
    def __init__(self, router: Router, longest: int) -> None:
        self._router, self._longest = router, longest
        self._paces = {name: _Pace(longest, longest) for name in router.replicas}

    def pass_time(self, seconds: float) -> None:
        for name, replica in self._router.replicas.items():
            if running := min(replica.running, replica.max_running):
                self._paces[name].passes += seconds / replica.pass_seconds(running)

    def started(self, group: Group) -> None:
        group.first_pass = self._paces[group.replica].passes

    def ended(self, group: Group, tokens: int) -> None:
        pace = self._paces[group.replica]
        pace.expected = KEPT * pace.expected + pace.passes - group.first_pass
        pace.made = KEPT * pace.made + tokens
        if group.destination:  # it ended before the recall reached it
            self._router.load(group.destination, -1)

    def _token_seconds(self, name: str, more: int = 0, least_slowness: float = 0) -> float:
        replica, pace = self._router.replicas[name], self._paces[name]
        running = min(replica.running + more, replica.max_running)
        return replica.pass_seconds(running) * max(pace.expected / pace.made, least_slowness)

    def move(self, due: dict[int, Group]) -> list[int]:
        """Give groups a `destination`, the slowest first, and return them."""
        replicas, slowness = self._router.replicas, dict.fromkeys(self._paces, 0.0)
        for group in due.values():  # a generator that ends nothing has no record to show it
            overdue = (self._paces[group.replica].passes - group.first_pass) / self._longest
            slowness[group.replica] = max(slowness[group.replica], overdue)

        def seconds(name: str, more: int = 0) -> float:
            return self._token_seconds(name, more, slowness[name])

        # Weights older than a group's own could take it past its deadline.
        birth = max((group.birth for group in due.values()), default=0)
        fastest = [
            (seconds(name, 1), name)
            for name, replica in replicas.items()
            if replica.version is not None and replica.version >= birth
        ]
        heapq.heapify(fastest)
        moved, left = [], Counter[str]()
        for number, group in sorted(due.items(), key=lambda item: -seconds(item[1].replica)):
            if not fastest or group.destination or group.moves >= MOST_MOVES:
                continue
            name, count = fastest[0][1], len(group.open)
            if LEAST_SPEED_UP * seconds(name, count) < seconds(group.replica, -left[group.replica]):
                group.destination = name
                self._router.load(name, count)
                heapq.heapreplace(fastest, (seconds(name, 1), name))
                moved.append(number)
                left[group.replica] += count
        return moved

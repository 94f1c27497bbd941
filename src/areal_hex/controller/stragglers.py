"""Groups that near their deadline move to the generator that would finish them first."""

import heapq
from collections import defaultdict
from collections.abc import Iterable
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
        self._paces: dict[str, _Pace] = {}

    def join(self, name: str) -> None:
        self._paces[name] = _Pace(self._longest, self._longest)

    def pass_time(self, seconds: float) -> None:
        for name, replica in self._router.replicas.items():
            if running := min(replica.running, replica.max_running):
                self._paces[name].passes += seconds / replica.pass_seconds(running)

    def started(self, group: Group, responses: Iterable[int]) -> None:
        group.first_pass |= dict.fromkeys(responses, self._paces[group.replica].passes)

    def ended(self, group: Group, index: int, tokens: int) -> None:
        pace = self._paces[group.replica]
        pace.expected = KEPT * pace.expected + pace.passes - group.first_pass[index]
        pace.made = KEPT * pace.made + tokens
        if group.destination:  # it ended before the recall reached it
            self._router.load(group.destination, -1)

    def move(self, due: dict[int, Group]) -> list[int]:
        """Give groups a `destination`, those of the slowest generators first, and return them."""
        replicas, paces = self._router.replicas, self._paces
        slowness = {name: pace.expected / pace.made for name, pace in paces.items()}
        movable = defaultdict(list)
        for number, group in due.items():
            name = group.replica
            # A generator that ends nothing has no record to show how slow it is.
            oldest = group.first_pass[next(iter(group.open))]
            overdue = (paces[name].passes - oldest) / self._longest
            slowness[name] = max(slowness[name], overdue)
            if not group.destination and group.moves < MOST_MOVES:
                movable[name].append(number)

        def token_seconds(name: str, more: int = 0) -> float:
            replica = replicas[name]
            running, most = replica.running + more, replica.max_running
            queueing = max(running / most, 1)
            return replica.pass_seconds(min(running, most)) * queueing * slowness[name]

        # Weights older than a group's own could take it past its deadline.
        birth = max(group.birth for group in due.values())
        fastest = sorted(
            (token_seconds(name, 1), name)
            for name, replica in replicas.items()
            if replica.version is not None and replica.version >= birth
        )
        moved = []
        for source in sorted(movable, key=token_seconds, reverse=True) if fastest else ():
            left = 0
            for number in movable[source]:
                name, count = fastest[0][1], len(due[number].open) + len(due[number].recalled)
                if LEAST_SPEED_UP * token_seconds(name, count) >= token_seconds(source, -left):
                    break
                due[number].destination = name
                self._router.load(name, count)
                heapq.heapreplace(fastest, (token_seconds(name, 1), name))
                moved.append(number)
                left += count
        return moved

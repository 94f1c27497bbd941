"""When the room that a step has made is given out."""

import statistics
from collections import deque
from collections.abc import Iterable

from areal_hex.controller.router import Replica

# Where a full batch slows a response less than this, holding new groups back only delays them.
LEAST_SLOWDOWN = 3


class Pacer:
    """New groups slow the responses beside them, and the trainer may be waiting for those.

    Left alone, a step that ends early buries the next one's last responses, and steps swing
    between short and very long. So while the trainer waits for late groups, the newest batch of
    places opens no sooner than an average step after the one before.
    """

    def __init__(self, max_staleness: int) -> None:
        self._step_ends: deque[float] = deque(maxlen=max_staleness + 1)
        self._opened = 0.0
        self._closed_until: float | None = None

    def stepped(self, now: float) -> None:
        ends = self._step_ends
        if ends:
            self._closed_until = self._opened + (now - ends[0]) / len(ends)
        else:
            self._opened = now
        ends.append(now)

    def holds(self, now: float, trainer_waits: bool) -> bool:
        if self._closed_until is not None and not (trainer_waits and now < self._closed_until):
            self._opened, self._closed_until = now, None
        return self._closed_until is not None


def needs_pacing(replicas: Iterable[Replica]) -> bool:
    slowdowns = (r.pass_seconds(r.max_running) / r.pass_seconds(1) for r in replicas)
    return statistics.median(slowdowns) >= LEAST_SLOWDOWN

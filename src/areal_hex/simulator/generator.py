"""A modelled generator: continuous batching, from one change of its batch to the next."""

import bisect
import functools
import itertools
import math
from collections import Counter, deque
from collections.abc import Callable
from dataclasses import dataclass, field
from operator import attrgetter
from typing import cast

from areal_hex.costs.generation import replica_cost
from areal_hex.costs.lengths import lengths_of
from areal_hex.simulator.clock import Clock
from areal_hex.spec.plan import FORESEEN_TOKENS, Generator, Plan
from areal_hex.wire import messages as m

# SGLang admits a response if the cache has room for its foreseen tokens, besides this share of
# each running one's. A full cache evicts until it has room for this many passes.
FORESEEN_SHARE, SPARE_PASSES = 0.098, 20


@functools.cache
def _blank(tokens: int) -> memoryview:
    return memoryview(bytes(4 * tokens))


def final_length(response: m.Response) -> int:
    """A modelled response has room for the log-probabilities of all that it is going to have."""
    return len(response.logprobs) // 4


@dataclass(slots=True)
class _Request:
    deadline: int
    group: int
    index: int
    length: int
    begun: m.Response
    spans: list[tuple[int, int]] = field(default_factory=list)
    made: int = 0
    """Tokens that it had when it last joined the batch."""
    last_pass: int = 0


_LAST_PASS, _DEADLINE = attrgetter("last_pass"), attrgetter("deadline")


class ModelledGenerator:
    """Its work comes in stretches: a swap or a prefill, then passes over an unchanged batch."""

    def __init__(
        self,
        plan: Plan,
        replica: Generator,
        clock: Clock,
        report: Callable[[m.Message], None],
        tally: dict[str, float],
    ) -> None:
        self._cost, self.pool = replica_cost(plan, replica), replica.pool
        self._bare_pass = functools.cache(lambda size: float(self._cost.pass_seconds(size, 0)))
        self._replica, self._clock, self._report, self._tally = replica, clock, report, tally
        self._longest = plan.job.generation.max_new_tokens
        self._prompt = min(
            round(lengths_of(plan.job, plan.shape).prompt),
            max(plan.context_tokens - self._longest, 0),
        )
        self._tokens = _blank(self._longest)
        self._waiting: deque[_Request] = deque()
        self._running: list[_Request] = []  # the next to end comes first
        self._recalled: set[int] = set()
        self._groups: Counter[int] = Counter()
        self._version, self._passes, self._made = -1, 0, 0
        self._staged: int | None = None
        self._wanted = self._offered = -1
        self._fetching, self._shares_device = False, plan.shares_device
        self._held_until = self._lag = 0.0
        self._alarm, self._wakes_at = 0, math.inf
        self._activity, self._start, self._lead, self._planned = "idle", 0.0, 0.0, 0

    def generate(self, order: m.Generate, lengths: dict[int, int]) -> None:
        for index, length in lengths.items():
            request = _Request(order.deadline, order.group, index, length, order.begun[index])
            request.spans, request.made = list(request.begun.spans), request.begun.length
            self._queue(request)
        self._interrupt()

    def recall(self, group: int) -> None:
        self._recalled.add(group)
        self._interrupt()

    def die(self, unreported_seconds: float) -> None:
        """Its reports come as one, which lacks the tokens of its last moments."""
        running, decoded = self._running, self._now() - self._start - self._lead
        passes = bisect.bisect_left(range(self._planned), decoded, key=self._seconds)
        lost = math.ceil(unreported_seconds / self._seconds(1)) if running else 0
        self._passes += max(passes - 1, 0)
        parts: list[tuple[int, int, m.Response]] = []
        for request in (*running, *self._waiting):
            unreported = 0
            if len(parts) < len(running):
                unreported = min(lost, self._leave(request).made - request.begun.length)
            self._tally["lost"] += unreported
            self._tally["under way"] += request.made
            versions = [version for version, count in request.spans for _ in range(count)]
            new = versions[request.begun.length : request.made - unreported]
            spans = [(version, len(list(run))) for version, run in itertools.groupby(new)]
            room = bytes(4 * request.length - len(request.begun.logprobs))
            part = m.Response(bytes(4 * len(new)), room, spans, False, True)
            parts.append((request.group, request.index, part))
        self._report(m.Pulse(parts))
        self._activity = "awake"  # and never asleep again, so nothing wakes it
        self._alarm += 1

    def _queue(self, request: _Request) -> None:
        bisect.insort(self._waiting, request, key=_DEADLINE)

    def want(self, version: int) -> None:
        self._wanted = version
        self._fetch()

    def offer(self, version: int, lag: float) -> None:
        """The trainer has that version ready, and it takes `lag` seconds to stage."""
        self._offered, self._lag = version, lag
        self._fetch()

    def _fetch(self) -> None:
        if not self._fetching and self._version < self._wanted <= self._offered:
            self._fetching = True
            if self._shares_device:
                self.hold(self._lag)
            self._clock.at(self._clock.now + self._lag, self._stage, self._offered)

    def _stage(self, version: int) -> None:
        """A prefill under way is lost with the rest of the cache."""
        self._staged = version
        self._lead = min(self._lead, self._now() - self._start)
        self._interrupt()

    def hold(self, seconds: float) -> None:
        """The trainer takes its turn on a shared device."""
        self._held_until = self._now() + seconds
        self._start += seconds
        if self._wakes_at < math.inf:
            self._wake_at(self._wakes_at + seconds)

    def _now(self) -> float:
        return max(self._clock.now, self._held_until)

    def _wake_at(self, time: float) -> None:
        self._alarm, self._wakes_at = self._alarm + 1, time
        self._clock.at(time, self._wake, self._alarm)

    def _seconds(self, passes: int) -> float:
        running = len(self._running)
        midway = self._made + running * (self._prompt + (passes - 1) / 2)
        return passes * (self._bare_pass(running) + midway * self._cost.cached_token_seconds)

    def _interrupt(self) -> None:
        """End the stretch with the pass under way."""
        if self._activity == "awake":
            return
        now, decoding_from = self._now(), self._start + self._lead
        self._planned = bisect.bisect_left(
            range(self._planned), now - decoding_from, key=self._seconds
        )
        self._wake_at(max(now, decoding_from + self._seconds(self._planned)))

    def _wake(self, alarm: int) -> None:
        if alarm != self._alarm:
            return
        ended, self._activity, self._wakes_at = self._activity, "awake", math.inf
        running, tally = self._running, self._tally
        tally[ended] += self._lead
        if self._planned:
            seconds = self._clock.now - self._start - self._lead
            tally["decode"] += seconds
            tally["slots"] += seconds * len(running)
            self._passes += self._planned
            self._made += self._planned * len(running)
        while running and running[0].last_pass == self._passes:
            self._deliver(self._leave(running.pop(0)))
        if self._recalled:
            self._hand_in_recalled()
        if ended == "swap":
            self._fetching = False
            self._report(m.Synced(self._version, self._cost.swap_seconds))
            self._fetch()

        self._start, self._planned = self._now(), 0
        if self._staged is None:
            self._evict()
            self._lead = self._admit()
            self._activity = "rebuild" if ended == "swap" else "prefill"
            if not running:
                return
            self._planned = min(running[0].last_pass - self._passes, self._passes_until_full())
        else:
            longest_first = map(self._leave, sorted(running, key=self._made_by, reverse=True))
            self._waiting = deque(sorted([*longest_first, *self._waiting], key=_DEADLINE))
            running.clear()
            self._version, self._staged = self._staged, None
            self._activity, self._lead = "swap", self._cost.swap_seconds
        self._wake_at(self._start + self._lead + self._seconds(self._planned))

    def _hand_in_recalled(self) -> None:
        groups, self._recalled = self._recalled, set()
        leaving = [self._leave(r) for r in self._running if r.group in groups]
        leaving += [r for r in self._waiting if r.group in groups]
        self._running[:] = [r for r in self._running if r.group not in groups]
        self._waiting = deque(r for r in self._waiting if r.group not in groups)
        for request in leaving:
            self._deliver(request)

    def _made_by(self, request: _Request) -> int:
        return request.length - (request.last_pass - self._passes)

    def _leave(self, request: _Request) -> _Request:
        made = self._made_by(request)
        if new := made - request.made:
            if request.spans and request.spans[-1][0] == self._version:
                new += request.spans.pop()[1]
            request.spans.append((self._version, new))
        request.made = made
        self._made -= made
        self._groups[request.group] -= 1
        if not self._groups[request.group]:
            self._groups.pop(request.group)
        return request

    def _deliver(self, request: _Request) -> None:
        made, length = request.made, request.length
        tokens, room = cast(
            tuple[bytes, bytes], (self._tokens[: 4 * made], self._tokens[: 4 * length])
        )
        response = m.Response(tokens, room, request.spans, made == self._longest, made < length)
        self._report(m.Generated(request.group, request.index, response))

    def _free_tokens(self) -> int:
        """A group's responses share one copy of their prompt."""
        return self._replica.kv_tokens - self._made - self._prompt * len(self._groups)

    def _passes_until_full(self) -> int:
        return max(self._free_tokens() // len(self._running), 1)

    def _evict(self) -> None:
        """A full cache sends the latest deadlines, and of those the shortest, back to the queue."""
        running = self._running
        if self._free_tokens() < len(running):
            running.sort(key=lambda request: (request.deadline, -self._made_by(request)))
            while len(running) > 1 and self._free_tokens() < SPARE_PASSES * len(running):
                self._queue(self._leave(running.pop()))
                self._tally["evictions"] += 1
            running.sort(key=_LAST_PASS)

    def _has_room(self, request: _Request, tokens: int) -> bool:
        running = len(self._running)
        if not running:
            return True
        others = min(running * FORESEEN_TOKENS, running * self._longest - self._made)
        own = min(FORESEEN_TOKENS, self._longest - request.made)
        return tokens + own + FORESEEN_SHARE * others <= self._free_tokens()

    def _admit(self) -> float:
        """Fill the batch from the queue, and say how long the prefill takes."""
        seconds, before = 0.0, len(self._running)
        while self._waiting and len(self._running) < self._replica.max_running:
            request = self._waiting[0]
            tokens = request.made + self._prompt * (request.group not in self._groups)
            if not self._has_room(request, tokens):
                break
            seconds += self._cost.prefill_seconds(tokens, self._prompt + request.made - tokens / 2)
            request.last_pass = self._passes + request.length - request.made
            bisect.insort(self._running, self._waiting.popleft(), key=_LAST_PASS)
            self._made += request.made
            self._groups[request.group] += 1
        # However short, a prefill reads all weights. SGLang runs one even for a cached prompt.
        if seconds or (self._replica.engine == "sglang" and len(self._running) > before):
            return max(seconds, self._bare_pass(1))
        return 0

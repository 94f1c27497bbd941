"""How much of a step's batch one replica delivers, under its KV cache and the staleness bound.

New weights open the gate. A replica then pauses to swap, stays full while the gate is open, and
drains until the next weights come. All replicas see the gate close at the same moment, and the
longest response admitted by then must end in time for the step that it is due at.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from areal_hex.costs.generation import decode_cost, generation_precision
from areal_hex.costs.lengths import filtered_share
from areal_hex.costs.links import IN_NODE
from areal_hex.costs.preemption import working_share
from areal_hex.planner.backlog import Backlog
from areal_hex.planner.replicas import allowed_kinds, cache_tokens
from areal_hex.planner.workload import Workload

MOST_RUNNING = 512
LOADS = 16
PRECISION = 5e-7
GATES = np.linspace(0, 1, 17)  # for how much of a step the gate may stay open
BURST = 1 / 8
UNLUCKY_SIGMAS = 2
REOPENING = 2  # the share of the way, over that of filtered groups
DRAIN_PASSES = np.concatenate([[0], np.geomspace(0.005, 1, 30), [1.001, 1000]])  # of the longest


class Held(NamedTuple):
    """The trainer's seconds in a step, those of them for its snapshot, and the weights' lag."""

    seconds: float = 0
    snapshot: float = 0
    lag: float = 0


class Capacity(NamedTuple):
    """By kind of replica and by gate: the share of a batch that it delivers, and at what load."""

    share: np.ndarray
    running: np.ndarray


def _most_running(work: Workload, cache: int, staleness: int) -> int:
    on_average = cache / work.lengths.mean_position
    fitting = max(cache / work.context, on_average - math.sqrt(on_average))  # lengths' sum wavers
    return int(min(fitting, MOST_RUNNING, (staleness + 1) * work.job.batch.responses))


def _drains(
    work: Workload, values: np.ndarray, passes: np.ndarray, staleness: int
) -> tuple[np.ndarray, np.ndarray]:
    """By gate and passes since it closed: a slot's tokens, and what is left of a full cache."""
    lengths, weights = work.lengths, work.lengths.weights
    reached = np.minimum(values, passes[:, None])
    # Kept full for long, a replica holds responses of every age.
    steady = (values * reached - reached**2 / 2) @ weights / lengths.mean(values)
    steady_left = (values - reached) @ weights / lengths.mean(values)
    # Filled in one go, it holds new ones, and what is left of the earlier steps' bursts.
    ages = passes[:, None] * np.arange(1, min(staleness, 64) + 1)
    alive = np.interp(ages, values, 1 - weights.cumsum(), left=1, right=0)
    bursts = 1 + alive.sum(1)
    burst = np.minimum(values, passes[:, None] * (ages.shape[1] + 1)) @ weights / bursts
    prompt = lengths.prompt / work.job.batch.responses_per_prompt
    full_cache = lengths.mean_position - lengths.prompt + prompt
    burst_left = (alive * (ages + prompt)).sum(1) / bursts / full_cache
    left = steady_left + (1 - GATES[:, None]) ** 2 * (burst_left - steady_left)
    return np.where(GATES[:, None] == 0, burst, steady), left


def _locate(rows: np.ndarray, values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The interval of each rising row that holds its value, and how far into it that is."""
    index = (rows[..., 1:-1] <= values[..., None]).sum(-1)
    flat = index + rows.shape[-1] * np.arange(index.size).reshape(index.shape)
    low, high = rows.take(flat), rows.take(flat + 1)
    return index, ((values - low) / np.maximum(high - low, 1e-12)).clip(0, 1)


class Generators:
    """Every kind of replica that fits. Arrays run over kinds, loads, gates and drain passes."""

    def __init__(self, work: Workload, staleness: int, taken_bytes: float = 0) -> None:
        self._work, self._staleness = work, staleness
        lengths, group = work.lengths, work.job.batch.responses_per_prompt
        caches = {kind: cache_tokens(work, kind, taken_bytes) for kind in allowed_kinds(work)}
        self.caches = {kind: cache for kind, cache in caches.items() if cache >= work.context}
        self.kinds = list(self.caches)
        # One figure for all trainers, so that a quicker snapshot can never lower a capacity.
        self._snapshot = max(work.update(name, IN_NODE).hold for name in work.pools)

        # A stall waits for the longest response of all batches under way.
        self._longest = lengths.longest_of(work.job.batch.responses * (min(staleness, 64) + 1))
        values = np.minimum(lengths.values, self._longest)
        # A filtered group is replaced when it ends. Without staleness, the step waits for the
        # place with the most tries. With it, the latest start moves towards the step's end.
        filtered, awaited = filtered_share(work.job), self._longest
        self._reopened = min(REOPENING * filtered, 1) * (staleness > 0)
        if filtered and not staleness:
            tries = (1 - (1 - filtered ** np.arange(500)) ** work.job.batch.prompts).sum()
            awaited = max(awaited, tries * lengths.longest_of(group))
        self._mean, self._passes = lengths.mean(values), DRAIN_PASSES * self._longest
        self._tokens, self._left = _drains(work, values, self._passes, staleness)
        occupied = np.diff(self._tokens) / np.diff(self._passes)

        shape = (len(self.kinds), LOADS, 1)
        self._running, self._pass, self._needed, self._refill, self._swap = np.zeros((5, *shape))
        self._working = np.ones((len(self.kinds), 1))
        self._draining = np.zeros((*shape[:2], *self._tokens.shape))
        own_prompt, position = lengths.prompt / group, lengths.mean_position
        spread = math.sqrt(lengths.mean((values / self._mean - 1) ** 2))
        alone = lengths.prompt + self._passes[:-1].clip(0, self._longest) * (staleness == 0)
        for number, (kind, cache) in enumerate(self.caches.items()):
            pool, most = work.pools[kind.pool], _most_running(work, cache, staleness)
            most = min(most, dict(work.slots).get(kind, most))
            precision = generation_precision(work.job, work.precision, engine := work.engine(pool))
            cost = decode_cost(work.shape, pool, engine, precision, kind.tp)
            prompts = cost.prefill_seconds(own_prompt, lengths.prompt / 2) / lengths.response
            full = np.geomspace(min(group, most), most, LOADS)[:, None]
            self._running[number], self._swap[number] = full, cost.swap_seconds
            self._pass[number] = cost.pass_seconds(full, full * position) + full * prompts
            if engine == "sglang":  # responses join in a pass of their own
                joining = -np.expm1(-full / lengths.response) * (1 - 1 / group)
                self._pass[number] += joining * cost.pass_seconds(1, 0)
            cached = own_prompt + position - lengths.prompt
            refill = cost.prefill_seconds(cached, lengths.cached_position)
            if staleness:  # new weights void the cache of whatever is running
                self._refill[number] = full * refill
            if work.cluster.gpus > 1:  # or else it is lost with the trainer
                self._working[number] = working_share(pool, most * refill)
            running = full[..., None] * occupied[:2]
            each = cost.pass_seconds(running.clip(1), np.maximum(running * position, alone))
            seconds = ((each + running * prompts) * np.diff(self._passes)).cumsum(-1)
            self._draining[number, ..., 1:] = seconds[:, (GATES > 0).astype(int)]
            # Some replica draws longer responses than the others, and the step waits for that one.
            chance = UNLUCKY_SIGMAS * spread / np.sqrt(full)
            loaded = 1 - cost.pass_seconds(1, 0) / self._pass[number]
            self._needed[number] = awaited * (1 + chance * loaded)
        self._cycle = np.maximum.accumulate(
            self._draining + self._refill[..., None] * self._left, axis=-1
        )
        # Work comes in whole groups, so half of one is still queued when the gate closes.
        self._queued = (GATES > 0) * (group - 1) / 2 * self._mean / self._running * self._pass
        self._grading, self._early_work = (
            Backlog(lengths, size, self._longest, self._passes, self._draining)
            for size in (1, group)
        )

    @property
    def peak_rates(self) -> np.ndarray:
        """Tokens a second of each kind, were it always full."""
        return (self._running / self._pass).max((1, 2))

    def slots(self, capacity: Capacity, gate: int) -> list[int]:
        """`max_running` for each kind. In a burst the router deals, and nothing may queue."""
        running = capacity.running[:, gate] + 1e-6
        if self._staleness and GATES[gate] <= BURST:
            running = 1.1 * running + self._work.job.batch.responses_per_prompt
        return running.clip(1, self._running[:, -1, 0] + 1e-6).astype(int).tolist()

    def _backlog(self, early: float, full: np.ndarray) -> np.ndarray:
        """Seconds from a batch's last response until it is graded, and the `early` work is done."""
        filled = full, self._pass, full / self._pass + self._tokens[:, -1]
        grading = self._grading.seconds(self._work.reward_seconds, *filled)
        return grading + (self._early_work.seconds(early, *filled) if early else 0)

    def capacity(self, step: float, held: Held) -> Capacity:
        """In steps of `step` seconds."""
        staleness, batch, gate = self._staleness, self._work.job.batch, np.arange(len(GATES))
        early = self._work.early_share * max(held.seconds - self._snapshot, 0)
        lost = held.seconds - early + held.lag
        span = step - self._swap - (0 if staleness else lost)
        most = (span - self._refill).clip(0)
        full = np.minimum(GATES * most + self._queued, most)
        index, part = _locate(self._cycle, span - full)

        def drained(table: np.ndarray) -> np.ndarray:
            return table[gate, index] * (1 - part) + table[gate, index + 1] * part

        grid = np.arange(len(self._passes))
        passes = full / self._pass + np.interp(index + part, grid, self._passes)
        tokens = self._running * (full / self._pass + drained(self._tokens))
        # A response has `staleness` whole steps, and its last one until the trainer needs it.
        latest = full + self._reopened * (most - full)
        last = step - lost - self._swap - self._refill * drained(self._left) - latest
        last -= self._backlog(early, full)
        last_passes = np.interp(sum(_locate(self._draining, last)), grid, self._passes)
        last_passes += last.clip(-latest, 0) / self._pass
        spare = staleness * passes + last_passes - self._needed

        # The highest load that is in time lies between two of those worked out.
        usable = (spare >= 0) & (most > 0)
        usable &= (
            step >= held.snapshot + held.lag + self._swap
        )  # a replica takes one version at a time
        usable[..., 0] &= self._running[..., 0] >= batch.responses_per_prompt
        if staleness:  # only a deadline closes the gate, so a run may drift to any later one
            tokens = np.minimum.accumulate(tokens[..., ::-1], -1)[..., ::-1]
        onward = np.zeros_like(spare)
        crosses = usable[:, :-1] & (spare[:, 1:] < 0) & (np.diff(tokens, axis=1) > 0)
        np.divide(spare[:, :-1], -np.diff(spare, axis=1), out=onward[:, :-1], where=crosses)
        tokens, running = (
            usable * (x + onward * np.diff(x, axis=1, append=0)) for x in (tokens, self._running)
        )
        responses = tokens / self._mean
        if not staleness:
            groups = np.floor(running[..., 0] / batch.responses_per_prompt + 1e-9)
            responses[..., 0] = running[..., 0] = groups * batch.responses_per_prompt
        best = responses.argmax(1)[:, None]
        share = np.take_along_axis(responses, best, 1)[:, 0] / self._work.made_responses
        share *= self._working
        # Rounding must not make whole shares that sum to a batch fall short of it.
        return Capacity(share * (1 + 1e-12), np.take_along_axis(running, best, 1)[:, 0])

    def fewest_seconds(
        self, fleet: Callable[[np.ndarray], np.ndarray], held: Held, at_least: float
    ) -> float:
        """The shortest step in which a batch is delivered. `fleet` sums up shares, by gate."""

        def shortfall(step: float) -> float:
            return 1 - fleet(self.capacity(step, held).share).max()

        low, missing = at_least, shortfall(at_least)
        if missing <= 0:
            return low
        high = low * (1.02 / max(1 - missing, 0.25))
        while (over := shortfall(high)) > 0:
            low, missing, high = high, over, high * 2
        # False position. Whole groups make jumps and plateaus, so every fourth turn bisects.
        turn = 0
        while high - low > 2 * (margin := PRECISION * high):
            part = missing / (missing - over) if (turn := turn + 1) % 4 else 0.5
            step = min(max(low + (high - low) * part, low + margin), high - margin)
            if (found := shortfall(step)) > 0:
                low, missing = step, found
            else:
                high, over = step, found
        return high

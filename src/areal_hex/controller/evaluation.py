"""Held-out prompts, answered by generators that keep one version while the others move on."""

import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from statistics import fmean
from typing import NamedTuple

from areal_hex.controller.groups import Group
from areal_hex.controller.router import Router
from areal_hex.spec.job import Job
from areal_hex.spec.records import EvaluationRecord


class HeldOut(NamedTuple):
    """`last_step` is that of the latest evaluation on record."""

    rows: Sequence[int]
    tokens: Callable[[int], bytes]
    file: Callable[[int], str]
    last_step: int | None = None


class _Result(NamedTuple):
    rewards: list[float]
    tokens: int
    truncated: int


def pass_at_k(responses: int, passed: int, k: int) -> float:
    """The chance that k of the responses hold one that passed (Chen et al., arXiv 2107.03374)."""
    return 1 - math.comb(responses - passed, k) / math.comb(responses, k)


class Evaluation:
    """A chosen generator is told of weights once more, and then pinned until the end.

    It may be given a newer version than it was told of, so the first to report settles which
    version is evaluated. If all that hold it are lost, the groups under way run out unrecorded,
    and the evaluation begins again.
    """

    def __init__(self, job: Job, router: Router, held_out: HeldOut) -> None:
        self._job, self._router, self._held_out = job, router, held_out
        self._last_step, self._size = held_out.last_step, job.evaluation.responses_per_prompt
        self._chosen: set[str] = set()
        self.ready: list[str] = []
        self._told: dict[str, int] = {}
        self._verified: dict[str, int] = {}
        self._due = self._version = self._issued = self._open = 0
        self._results: defaultdict[str, list[_Result | None]] = defaultdict(list)

    def lacks(self, version: int) -> bool:
        return self._last_step != version

    def choose(self, version: int) -> list[str]:
        """Generators that are newly needed, for an evaluation that is due or has just begun."""
        last, every, final = self._last_step, self._job.evaluation.every_steps, self._job.steps
        if not self._chosen:
            due = last is None or version // every > last // every or last < version == final
            if self._open or not due:
                return []
            self._due, self._issued = version, 0
            self._results.clear()
        elif version > self._due:
            return []
        # The last generators pass weights on to no others. Half stay with the trainer.
        names = sorted(self._router.replicas, key=lambda name: (len(name), name), reverse=True)
        if version < final:
            room = itertools.accumulate(self._router.replicas[n].max_running for n in names)
            enough = 1 + sum(places < len(self._held_out.rows) * self._size for places in room)
            wanted = max(min(enough, len(names) // 2), 1)
        else:
            wanted = len(names)
        new = [name for name in names if name not in self._chosen]
        new = new[: max(wanted - len(self._chosen), 0)]
        self._chosen.update(new)
        return new

    def leave(self, name: str) -> None:
        self._verified.pop(name, None)
        self._chosen.discard(name)
        if name in self.ready:
            self.ready.remove(name)
            for other in () if self.ready else list(self._chosen):
                self._release(other)

    def told(self, name: str, version: int) -> None:
        self._told[name] = version
        self._router.replicas[name].pinned = name in self._chosen
        self.synced(name, self._verified.get(name, -1))

    def synced(self, name: str, version: int) -> None:
        self._verified[name] = version
        if not self._router.replicas[name].pinned or version < self._told[name]:
            return
        if self.ready and version != self._version:
            self._release(name)
        elif name not in self.ready:
            self._version = version
            self.ready.append(name)

    def awaits(self, name: str) -> bool:
        return name not in self.ready

    def next_groups(self) -> Iterator[tuple[int, Group, str]]:
        """Their numbers are negative, and in a queue they come after the trainer's."""
        version, rows = self._version, self._held_out.rows
        while self.ready and self._issued < len(rows):
            if not (name := self._router.assign_among(self.ready, self._size)):
                return
            row, deadline = int(rows[self._issued]), version + self._job.max_staleness + 1
            self._issued, self._open = self._issued + 1, self._open + 1
            prompt = self._held_out.tokens(row)
            yield -1 - row, Group(row, 0, prompt, self._size, version, deadline, True), name

    def settle(self, group: Group, now: float) -> list[EvaluationRecord]:
        """After the last group, a record for each file."""
        responses = group.responses.values()
        result = _Result(
            group.rewards, sum(r.sampled for r in responses), sum(r.truncated for r in responses)
        )
        self._results[self._held_out.file(group.row)].append(None if group.failures else result)
        self._open -= 1
        if self._open or self._issued < len(self._held_out.rows) or not self.ready:
            return []
        records = [
            self._record(file, self._results.pop(file), now) for file in sorted(self._results)
        ]
        for name in list(self._chosen):
            self._release(name)
        self._last_step, self.ready = self._version, []
        return records

    def _release(self, name: str) -> None:
        self._chosen.remove(name)
        self._router.replicas[name].pinned = False

    def _record(self, file: str, rows: list[_Result | None], now: float) -> EvaluationRecord:
        size, graded = self._size, [row for row in rows if row]
        record = EvaluationRecord(self._version, now, file, len(rows), len(rows) - len(graded))
        if graded:
            mark = self._job.evaluation.pass_mark
            passed = [sum(reward >= mark for reward in row.rewards) for row in graded]
            ks = sorted({size, *(2**n for n in range(size.bit_length()))})
            record.accuracy = fmean(passed) / size
            record.pass_at = {k: fmean(pass_at_k(size, n, k) for n in passed) for k in ks}
            record.reward_mean = fmean(reward for row in graded for reward in row.rewards)
            record.response_mean = fmean(row.tokens for row in graded) / size
            record.truncated = sum(row.truncated for row in graded)
        return record

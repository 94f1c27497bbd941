"""Which groups are under way, and the hard staleness bound."""

from collections import Counter, defaultdict

from areal_hex.spec.records import LedgerState


class Ledger:
    """A group's deadline is the last version that may train on it.

    The invariant: for every version, the batches from now up to that version have room for all
    open groups that are due by then. Admitting a group and placing one both keep it, so no
    group is ever late and none is dropped. AReaL's gate is the same rule for the latest deadline.
    """

    def __init__(self, batch: int, max_staleness: int, steps: int, state: LedgerState) -> None:
        self._batch, self._max_staleness, self._steps = batch, max_staleness, steps
        self._next_version = state.version  # the one that the next batch will be trained by
        self._issued = state.issued
        self._owed = sorted(state.owed, reverse=True)
        self._deadlines: dict[int, int] = {}
        self._due: Counter[int] = Counter()
        self._ready: defaultdict[int, list[int]] = defaultdict(list)
        self._placed: list[int] = []  # in the next batch, and counted as due by it
        self._room: dict[int, int] = {}  # asked at every response, and changed only by groups

    def _spare(self, first: int, last: int) -> int:
        """The fewest places left free up to any version from `first` to `last`."""
        waiting, spare = 0, []
        for deadline in sorted({first, *self._due}):
            waiting += self._due[deadline]
            if first <= deadline <= last:
                spare.append((deadline - self._next_version + 1) * self._batch - waiting)
        return max(min(spare), 0)

    def _deadline(self, version: int) -> int:
        return min(version + self._max_staleness, self._steps - 1)

    def room(self, version: int) -> int:
        """How many more groups the generators that hold `version` may start."""
        if version not in self._room:
            self._room[version] = self._spare(self._deadline(version), self._steps)
        return self._room[version]

    def awaits_late_group(self) -> bool:
        """Whether the next batch must have a group that is not in it yet."""
        return self._due[self._next_version] > len(self._placed)

    def deadline(self, group: int) -> int:
        return self._deadlines[group]

    def admit(self, version: int) -> int:
        if self._owed:
            group = self._owed.pop()
        else:
            group, self._issued = self._issued, self._issued + 1
        self._deadlines[group] = self._deadline(version)
        self._due[self._deadlines[group]] += 1
        self._room.clear()
        return group

    def mark_ready(self, group: int) -> None:
        self._ready[self._deadlines[group]].append(group)

    def give_back(self, group: int) -> None:
        """End a group that is not ready and will never be trained."""
        self._due[self._deadlines.pop(group)] -= 1
        self._room.clear()

    def place(self) -> list[int]:
        """Put ready groups in the next batch, urgent ones first, but in no older group's place."""
        before, version = len(self._placed), self._next_version
        for deadline in sorted(self._ready):
            count = self._spare(version, deadline - 1) if deadline > version else self._batch
            ready = self._ready[deadline]
            taken, ready[:count] = ready[:count], []
            self._placed += taken
            self._due[deadline] -= len(taken)
            self._due[version] += len(taken)
            if ready:
                break
            del self._ready[deadline]
        if len(self._placed) > before:
            self._room.clear()
        return self._placed[before:]

    def close_batch(self) -> list[int] | None:
        """The next batch, once it is full."""
        if len(self._placed) < self._batch:
            return None
        batch, self._placed = self._placed, []
        for group in batch:
            del self._deadlines[group]
        del self._due[self._next_version]
        self._next_version += 1
        self._room.clear()
        return batch

    def state(self) -> LedgerState:
        """Valid between steps. Open groups are owed: a resumed run generates them again."""
        return LedgerState(
            self._next_version, self._issued, sorted([*self._deadlines, *self._owed])
        )

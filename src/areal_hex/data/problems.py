"""Rows that cannot be used, gathered by kind so that one report has them all."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, TypeVar

ROWS_NAMED = 20
Made = TypeVar("Made")


class Unusable(Exception):
    """Of each kind, the `detail` of the first row with the greatest `size` is shown."""

    def __init__(self, kind: str, detail: str, size: int = 0) -> None:
        super().__init__(kind, detail)
        self.kind, self.detail, self.size = kind, detail, size


Place = int | str | None  # a line; or, of several files, the file and its line
Record = tuple[Place, dict[str, Any] | Unusable]


@dataclass
class _Kind:
    detail: str = ""
    shown: int = 0
    size: int = -1
    count: int = 0
    places: list[tuple[int, Place]] = field(default_factory=list)

    def __str__(self) -> str:
        rows, lines = zip(*self.places, strict=True)
        plural = "s" * (self.count > 1)
        text = f"row{plural} {', '.join(map(str, rows))}"
        if lines[0]:
            unit = f"line{plural} " * isinstance(lines[0], int)
            text += f" ({unit}{', '.join(map(str, lines))})"
        if more := self.count - len(rows):
            text += f" and {more:,} more"
        return f"{text}{f'. Row {self.shown}' * (self.count > 1)}: {self.detail}"


class Problems:
    """Those of one source."""

    def __init__(self) -> None:
        self.rows = self.count = 0
        self._kinds: dict[str, _Kind] = {}

    def sift(
        self, records: Iterable[Record], make: Callable[[dict[str, Any]], Made]
    ) -> Iterator[Made | str]:
        """For each record, what `make` makes of it, or why it is unusable."""
        for line, record in records:
            try:
                if isinstance(record, Unusable):
                    raise record
                yield make(record)
            except Unusable as problem:
                self._add(problem, self.rows, line)
                yield f"{problem.kind}: {problem.detail}"
            self.rows += 1

    def _add(self, problem: Unusable, row: int, line: Place) -> None:
        kind = self._kinds.setdefault(problem.kind, _Kind())
        if problem.size > kind.size:
            kind.detail, kind.shown, kind.size = problem.detail, row, problem.size
        self.count += 1
        kind.count += 1
        if kind.count <= ROWS_NAMED:
            kind.places.append((row, line))

    def report(self, path: str, fate: str = "cannot be used") -> str:
        head = f"{path}: {self.count:,} of {self.rows:,} rows {fate} (rows count from 0)"
        return "\n  ".join([head, *(f"{name}: {kind}" for name, kind in self._kinds.items())])

"""Rows that cannot be used, gathered by kind so that one report has them all."""

from dataclasses import dataclass, field

ROWS_NAMED = 20


class Unusable(Exception):
    """Of each kind, the `detail` of the first row with the greatest `size` is shown."""

    def __init__(self, kind: str, detail: str, size: int = 0) -> None:
        super().__init__(kind, detail)
        self.kind, self.detail, self.size = kind, detail, size


@dataclass
class _Kind:
    detail: str = ""
    shown: int = 0
    size: int = -1
    count: int = 0
    places: list[tuple[int, int | None]] = field(default_factory=list)

    def __str__(self) -> str:
        rows, lines = zip(*self.places, strict=True)
        plural = "s" * (self.count > 1)
        text = f"row{plural} {', '.join(map(str, rows))}"
        if lines[0]:
            text += f" (line{plural} {', '.join(map(str, lines))})"
        if more := self.count - len(rows):
            text += f" and {more:,} more"
        return f"{text}{f'. Row {self.shown}' * (self.count > 1)}: {self.detail}"


class Problems:
    """Those of one file."""

    def __init__(self) -> None:
        self.count = 0
        self._kinds: dict[str, _Kind] = {}

    def add(self, problem: Unusable, row: int, line: int | None) -> None:
        kind = self._kinds.setdefault(problem.kind, _Kind())
        if problem.size > kind.size:
            kind.detail, kind.shown, kind.size = problem.detail, row, problem.size
        self.count += 1
        kind.count += 1
        if kind.count <= ROWS_NAMED:
            kind.places.append((row, line))

    def report(self, path: str, rows: int, fate: str = "cannot be used") -> str:
        head = f"{path}: {self.count:,} of {rows:,} rows {fate} (rows count from 0)"
        return "\n  ".join([head, *(f"{name}: {kind}" for name, kind in self._kinds.items())])

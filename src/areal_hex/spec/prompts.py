"""The run's own copy of the data: rows and their tokens, read by row number and never all held."""

import json
import mmap
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np


class Row(NamedTuple):
    """`columns` is the row as the user wrote it, and `source` the place of its file in the job."""

    prompt: str | list[dict[str, Any]]
    answer: Any
    columns: dict[str, Any]
    source: int = 0


def write_prompts(folder: Path, rows: Iterable[tuple[Row, list[int]]]) -> None:
    folder.mkdir()
    bounds = [(0, 0)]
    with (folder / "rows.jsonl").open("wb") as text, (folder / "tokens.bin").open("wb") as tokens:
        for row, ids in rows:
            text.write(json.dumps(row._asdict()).encode() + b"\n")
            tokens.write(np.array(ids, "<i4").tobytes())
            bounds.append((text.tell(), tokens.tell()))
    np.save(folder / "bounds.npy", np.array(bounds, np.int64))


class Prompts:
    def __init__(self, folder: Path) -> None:
        self._bounds = np.load(folder / "bounds.npy", mmap_mode="r")
        self._files = []
        for name in ("rows.jsonl", "tokens.bin"):
            with (folder / name).open("rb") as file:
                self._files.append(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))

    def __len__(self) -> int:
        return len(self._bounds) - 1

    def _read(self, row: int, file: int) -> bytes:
        return self._files[file][self._bounds[row, file] : self._bounds[row + 1, file]]

    def row(self, row: int) -> Row:
        return Row(**json.loads(self._read(row, 0)))

    def tokens(self, row: int) -> bytes:
        return self._read(row, 1)

    @property
    def longest(self) -> int:
        return int(np.diff(self._bounds[:, 1]).max()) // 4

"""The run's own copy of the data: rows and their prompts, read by row number and never all held."""

import contextlib
import mmap
from collections.abc import Iterable
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import msgspec
import numpy as np
from tokenizers import Tokenizer

Prompt = str | list[dict[str, Any]]
# For each row: where it ends in the two files, its source, and its `Rendered` but for the text.
INDEX = np.dtype([("ends", "<i8", 2), ("source", "<i2"), ("add_start", "?"), ("at_most", "<i4")])
FILES = ("rows.jsonl", "prompts.txt")
_encode = msgspec.json.Encoder(enc_hook=str).encode


class Row(NamedTuple):
    """`columns` is the row as the user wrote it, and `source` the place of its file in the job."""

    prompt: Prompt
    answer: Any
    columns: dict[str, Any]
    source: int = 0

    def as_stored(self) -> "Row":
        return Row(*msgspec.json.decode(_encode(self)))


class Rendered(NamedTuple):
    """The text that the model gets, whether the tokenizer adds its start, and its most tokens."""

    text: str
    add_start: bool
    at_most: int


Entry = tuple[Row, Rendered] | str  # or the reason why the row is skipped


def write_prompts(folder: Path, entries: Iterable[Entry], tokenizer: Tokenizer) -> None:
    """Skipped rows keep their place, so that a row has the number that its user knows it by."""
    folder.mkdir()
    tokenizer.save(str(folder / "tokenizer.json"), pretty=False)
    with contextlib.ExitStack() as stack:
        rows, texts = (stack.enter_context((folder / name).open("wb")) for name in FILES)

        def written() -> Iterable[tuple[tuple[int, int], int, bool, int]]:
            row_end = text_end = 0
            for entry in entries:
                if isinstance(entry, str):
                    row_end += rows.write(_encode({"skipped": entry}) + b"\n")
                    yield (row_end, text_end), -1, False, 0
                else:
                    row, (text, add_start, at_most) = entry
                    row_end += rows.write(_encode(row._asdict()) + b"\n")
                    text_end += texts.write(text.encode())
                    yield (row_end, text_end), row.source, add_start, at_most

        np.save(folder / "index.npy", np.fromiter(written(), INDEX))


class Prompts:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._index = np.asarray(np.load(folder / "index.npy", mmap_mode="r"))
        self._ends = self._index["ends"]
        self._files = []
        for name in FILES:
            with (folder / name).open("rb") as file:
                self._files.append(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))

    @property
    def usable(self) -> np.ndarray:
        """The numbers of the rows that were not skipped."""
        return np.flatnonzero(self._index["source"] >= 0)

    def of_source(self, source: int) -> np.ndarray:
        return np.flatnonzero(self._index["source"] == source)

    def source(self, row: int) -> int:
        return int(self._index["source"][row])

    @cached_property
    def _tokenizer(self) -> Tokenizer:
        return Tokenizer.from_file(str(self._folder / "tokenizer.json"))

    def _read(self, row: int, file: int) -> bytes:
        return self._files[file][self._ends[row - 1, file] if row else 0 : self._ends[row, file]]

    def row(self, row: int) -> Row:
        return Row(**msgspec.json.decode(self._read(row, 0)))

    def text(self, row: int) -> str:
        return self._read(row, 1).decode()

    def tokens(self, row: int) -> bytes:
        """Made on demand: of a large data set, most runs use a small part."""
        text, add_start = self.text(row), bool(self._index["add_start"][row])
        ids = self._tokenizer.encode(text, add_special_tokens=add_start).ids
        return np.array(ids, "<i4").tobytes()

    def one_longer_than(self, tokens: int) -> int | None:
        doubtful = np.flatnonzero(self._index["at_most"] > tokens).tolist()
        return next((row for row in doubtful if len(self.tokens(row)) > 4 * tokens), None)

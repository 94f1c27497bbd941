"""One file's records, a few at a time. No type is inferred, so 007 in a CSV file stays 007."""

import bz2
import csv
import gzip
import io
import itertools
import json
import lzma
import re
import zipfile
import zlib
from collections.abc import Callable, Collection, Iterator
from pathlib import Path
from typing import IO, Any

import msgspec

from areal_hex.data.cells import structure
from areal_hex.data.problems import Record, Unusable
from areal_hex.spec.errors import InputError

MAX_ROW_CHARACTERS = 50_000_000
TOO_LARGE = f"a row is longer than the limit of {MAX_ROW_CHARACTERS:,} characters"
FORMATS = "JSON Lines, or a file named .json, .parquet, .csv or .tsv"
ROWS_AT_ONCE = 256
HEADER_WITHIN_LINES = 30
BETWEEN_VALUES = re.compile(r"[\s,\[\]]*")


def _zstd(path: Path) -> Any:
    import pyarrow

    return io.BufferedReader(pyarrow.input_stream(path, compression="zstd"))


def _only_member(path: Path) -> IO[bytes]:
    with zipfile.ZipFile(path) as archive:
        names = [name for name in archive.namelist() if not re.search(r"(^|/)(\.|$)", name)]
        if len(names) != 1:
            raise ValueError(f"holds {len(names)} files; unpack it, and name those that you want")
        return archive.open(names[0])


UNPACK: dict[str, Callable[[Path], Any]] = {
    ".gz": gzip.open, ".bz2": bz2.open, ".xz": lzma.open, ".zst": _zstd, ".zstd": _zstd,
    ".zip": _only_member,
}  # fmt: skip


def _lines(file: IO[str]) -> Iterator[str]:
    while line := file.readline(MAX_ROW_CHARACTERS + 1):
        if len(line) > MAX_ROW_CHARACTERS:
            raise ValueError(TOO_LARGE)
        yield line


def _object(text: str) -> dict[str, Any] | Unusable:
    try:
        try:
            value = msgspec.json.decode(text)
        except ValueError:  # Python writes NaN for a missing number, which strict JSON lacks
            value = msgspec.json.decode(msgspec.json.encode(json.loads(text)))
    except (ValueError, RecursionError) as error:
        reason = "nested too deeply" if isinstance(error, RecursionError) else error
        found = f"{getattr(error, 'msg', reason)} in {text.strip()!r:.40}"
        return Unusable("not JSON", f"{found}; data must be {FORMATS}")
    return value if isinstance(value, dict) else Unusable("not an object", f"{text.strip():.40}")


def _json_values(file: IO[str], text: str, line: int) -> Iterator[Record]:
    """Objects that may span lines, in a list or not. `text` is what was read, from `line` on."""
    decode, at, ended, opened = json.JSONDecoder().raw_decode, 0, False, 0
    while True:
        gap = BETWEEN_VALUES.match(text, at)[0]  # type: ignore[index]
        at, line = at + len(gap), line + gap.count("\n")
        opened += gap.count("[") - gap.count("]")
        try:
            end = decode(text, at)[1]
        except json.JSONDecodeError as error:
            if ended and at == len(text) and not opened:
                return
            if ended or len(text) - at > MAX_ROW_CHARACTERS:
                line += text.count("\n", at, error.pos)
                raise ValueError(
                    f"line {line}: not JSON ({error.msg}), or cut short"
                    + f", or {TOO_LARGE}" * (not ended)
                ) from None
            more = file.read(max(len(text) - at, 1 << 20))
            text, at, ended = text[at:] + more, 0, not more
        else:
            yield line, _object(text[at:end])
            at, line = end, line + text.count("\n", at, end)


def _json(file: IO[str]) -> Iterator[Record]:
    """Only with an object on each line can reading go on past a broken one."""
    start = file.read(4096)
    if re.match(r"\s*(\[\s*(\{|\]|$)|\{ *\n)", start):
        yield from _json_values(file, start, 1)
        return
    lines = _lines(file)
    first = io.StringIO(start + next(lines, ""))
    for number, line in enumerate(itertools.chain(first, lines), 1):
        if not line.isspace():
            yield number, _object(line)


def _header(lines: list[str], separators: str, known: Collection[str]) -> tuple[int, str]:
    """The line and the separator that show the most known names, of those that may be a header.

    Only titles stand above one, and they fill fewer columns."""
    merits = {(0, separators[0]): (-1, 0, 0)}
    for separator in separators:
        widest = quotes = 0
        for number, line in enumerate(lines):
            cells = next(csv.reader([line], delimiter=separator, skipinitialspace=True))
            names = [cell.strip().lower() for cell in cells]
            width = max((column for column, name in enumerate(names, 1) if name), default=0)
            if width > widest and not quotes % 2:
                merits[number, separator] = len(set(names).intersection(known)), -number, width
            widest, quotes = max(widest, width), quotes + line.count('"')
    return max(merits, key=merits.__getitem__)


def _cell(text: str | None, plain: bool) -> Any:
    """A `plain` cell is a prompt or an answer, where [] and {"a": 1} are text."""
    value = structure(text) if text else None
    return text if plain and value is not None and (not value or isinstance(value, dict)) else value


def _table(file: IO[str], separators: str, known: Collection[str]) -> Iterator[Record]:
    lines = _lines(file)
    if not (top := list(itertools.islice(lines, HEADER_WITHIN_LINES))):
        return
    csv.field_size_limit(MAX_ROW_CHARACTERS)
    above, separator = _header(top, separators, known)
    reader = csv.reader(
        itertools.chain(top[above:], lines),
        delimiter=separator,
        skipinitialspace=f"{separator} " in top[above],
        strict=True,
    )
    line = above + 1
    try:
        header = next(reader)
        names = [name.strip() for name in header]
        if twice := [name for name in names if name.lower() in known and names.count(name) > 1]:
            raise ValueError(f"line {line}: two columns are called `{twice[0]}`")
        holders = {name.rpartition(".")[0] for name in known}
        plain = {name for name in names if name.lower() in known and name.lower() not in holders}
        line = above + reader.line_num + 1
        for cells in reader:
            if any(map(str.strip, cells[len(names) :])):
                found = f"{len(cells)} cells under {len(names)} names"
                yield line, Unusable("too many cells", f"{found}; quote text with {separator!r}")
            elif len(cells) == 1 < len(names) and cells[0].strip():  # a footer, more than a row
                yield line, Unusable("no separator", f"{cells[0]!r:.40} has no {separator!r}")
            elif cells != header and any(map(str.strip, cells)):
                pairs = itertools.zip_longest(names, cells)
                yield line, {name: _cell(text, name in plain) for name, text in pairs if name}
            line = above + reader.line_num + 1
    except csv.Error as error:
        raise ValueError(
            f"line {line}: {error}; a cell that starts with a quote must end with one, "
            "and double those inside"
        ) from None


def _parquet(file: IO[bytes]) -> Iterator[Record]:
    from pyarrow.parquet import ParquetFile

    table = ParquetFile(file, buffer_size=1 << 20, pre_buffer=False)
    maps = "strict" if "map<" in str(table.schema_arrow) else None  # asking is slow
    for batch in table.iter_batches(ROWS_AT_ONCE, use_threads=False):
        yield from zip(itertools.repeat(None), batch.to_pylist(maps_as_pydicts=maps))


def read_file(path: Path, known: Collection[str]) -> Iterator[Record]:
    """Blank lines are not records. `known` has the column names by which a header is found."""
    unpack = UNPACK.get(path.suffix.lower())
    try:
        with unpack(path) if unpack else path.open("rb") as file:
            name = file.name if unpack is _only_member else path.stem if unpack else path.name
            kind = Path(name).suffix.lower()
            if kind in (".xlsx", ".xls", ".ods"):
                raise ValueError("is a workbook; save the sheet as CSV in UTF-8")
            if kind == ".parquet":
                yield from _parquet(file)
                return
            text = io.TextIOWrapper(file, encoding="utf-8-sig")
            if kind in (".csv", ".tsv"):
                yield from _table(text, ",;\t|" if kind == ".csv" else "\t,;|", known)
            else:
                yield from _json(text)
    except UnicodeDecodeError:
        raise InputError(f"{path}: not text in UTF-8; save it in UTF-8, as {FORMATS}") from None
    except RecursionError:
        raise InputError(f"{path}: nested too deeply") from None
    except (OSError, ValueError, EOFError, zlib.error, lzma.LZMAError, zipfile.BadZipFile) as error:
        raise InputError(f"{path}: {getattr(error, 'strerror', None) or error}") from None

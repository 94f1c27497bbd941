"""A file of responses to be scored, with each row as training would have it."""

from collections.abc import Iterator
from pathlib import Path

from areal_hex.data.layouts import Layout, missing
from areal_hex.data.problems import Problems, Unusable
from areal_hex.data.sources import records
from areal_hex.spec.data import Source
from areal_hex.spec.errors import InputError
from areal_hex.spec.prompts import Row


def _response(columns: dict[str, object]) -> str:
    """An empty response is a wrong one, and so no fault of the file."""
    for key, value in columns.items():
        if key.strip().lower() == "response":
            if isinstance(value, list | dict):
                raise Unusable("bad response", "it must be text")
            return "" if value is None else str(value)
    raise missing("response", columns, ("response",))


def read_responses(path: Path) -> Iterator[tuple[Row, str]]:
    source = Source(path=str(path))
    layout, problems = Layout(source), Problems()
    for number, (line, record) in enumerate(records(source, True, layout.names)):
        try:
            if isinstance(record, Unusable):
                raise record
            yield layout.row(record, None).as_stored(), _response(record)
        except Unusable as problem:
            problems.add(problem, number, line)
    if problems.count:
        raise InputError(problems.report(str(path), number + 1))

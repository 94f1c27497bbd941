"""A file of responses to be scored, with each row as training would have it."""

from collections.abc import Iterator
from pathlib import Path

from areal_hex.data.layouts import Columns, Layout, missing
from areal_hex.data.problems import Problems, Unusable
from areal_hex.data.sources import Records
from areal_hex.spec.data import Source
from areal_hex.spec.errors import InputError
from areal_hex.spec.prompts import Row
from areal_hex.spec.reward import Reward


def _response(columns: Columns) -> str:
    """An empty response is a wrong one, and so no fault of the file."""
    for key, value in columns.items():
        if key.strip().lower() == "response":
            if isinstance(value, list | dict):
                raise Unusable("bad response", "it must be text")
            return "" if value is None else str(value)
    raise missing("response", columns, ("response",))


def read_responses(path: Path, reward: Reward) -> Iterator[tuple[Row, str]]:
    source = Source(path=str(path))
    layout, problems = Layout(source, reward), Problems()
    records = Records(source, None, layout.names)

    def make(columns: Columns) -> tuple[Row, str]:
        return layout.row(columns, checked=False).as_stored(), _response(columns)

    yield from (made for made in problems.sift(records, make) if not isinstance(made, str))
    if problems.count:
        raise InputError(problems.report(records.name))

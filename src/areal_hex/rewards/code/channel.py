"""Plain data between a program and its tests. Reading it runs nothing of the sender's."""

import builtins
import collections
import datetime
import functools
import json
import os
import sys
from collections.abc import Callable
from decimal import Decimal
from fractions import Fraction
from typing import Any

MESSAGE_BYTES = 64 << 20
TYPES = {kind.__name__: kind for kind in (bool, int, float, str, bytes, list, tuple, set, dict)}
SEQUENCES = (list, tuple, set, frozenset, collections.deque)
MAPPINGS = (collections.OrderedDict, collections.Counter, dict)
DATES = (datetime.datetime, datetime.date, datetime.time)


def lineage(kind: type) -> list[str]:
    """The names of an exception's classes, up to the first of Python's own."""
    own = [base for base in kind.__mro__ if issubclass(base, Exception)]
    last = [base.__module__ for base in own].index("builtins")
    return [base.__name__ for base in own[: last + 1]]


@functools.cache
def error_class(name: str, *bases: str) -> type[Exception]:
    """Stands for the sender's class, of which it has only the name and the lineage."""
    kind = type(name, (error_class(*bases),), {}) if bases else getattr(builtins, name)
    if not issubclass(kind, Exception):
        raise TypeError(name)
    return kind


@functools.cache
def _named_tuple(*fields: str) -> Any:
    return collections.namedtuple("Named", fields, rename=True)


BUILDERS: dict[str, Callable[[Any], Any]] = {
    **{kind.__name__: kind for kind in (*SEQUENCES, bytes, bytearray, complex, Decimal, Fraction)},
    **{kind.__name__: lambda pairs, kind=kind: kind(dict(pairs)) for kind in MAPPINGS},
    **{kind.__name__: kind.fromisoformat for kind in DATES},
    "timedelta": lambda parts: datetime.timedelta(*parts),
    "named": lambda parts: _named_tuple(*parts[0])(*parts[1]),
    # Never one of Python's own, or `except MyError` could catch the test's failed assertion.
    "error": lambda names: error_class(names[0], names[1], *names[2:]),
    "range": lambda bounds: range(*bounds),
    "type": TYPES.__getitem__,
}


class Channel:
    """Any other object travels as a number, which `number_of` gives and `object_of` takes."""

    def __init__(
        self, descriptor: int, number_of: Callable[[Any], int], object_of: Callable[[int], Any]
    ) -> None:
        self._descriptor = descriptor
        self._number_of, self._builders = number_of, {**BUILDERS, "object": object_of}
        self._decoder = json.JSONDecoder(object_hook=self._built)

    def _plain(self, value: Any) -> Any:
        if value is None or isinstance(value, (int, float, str)):
            return value
        for kind in SEQUENCES:
            if isinstance(value, kind):
                items = [self._plain(item) for item in value]
                if kind is tuple and hasattr(value, "_fields"):
                    return {"named": [value._fields, items]}
                return items if kind is list else {kind.__name__: items}
        for mapping in MAPPINGS:
            if isinstance(value, mapping):
                return {mapping.__name__: [list(map(self._plain, pair)) for pair in value.items()]}
        if (numpy := sys.modules.get("numpy")) and isinstance(value, numpy.ndarray | numpy.generic):
            return self._plain(value.tolist())
        if type(value) in (bytes, bytearray):
            return {type(value).__name__: list(value)}
        if isinstance(value, range):
            return {"range": [value.start, value.stop, value.step]}
        if type(value) in (complex, Decimal, Fraction):
            return {type(value).__name__: str(value)}
        if isinstance(value, type) and value in TYPES.values():
            return {"type": value.__name__}
        if isinstance(value, type) and issubclass(value, Exception) and lineage(value)[1:]:
            return {"error": lineage(value)}
        if type(value) in DATES:
            return {type(value).__name__: value.isoformat()}
        if type(value) is datetime.timedelta:
            return {"timedelta": [value.days, value.seconds, value.microseconds]}
        return {"object": self._number_of(value)}

    def _built(self, tagged: dict[str, Any]) -> Any:
        ((tag, content),) = tagged.items()
        return self._builders[tag](content)

    def send(self, *message: Any) -> None:
        data = json.dumps(self._plain(list(message))).encode() + b"\n"
        while data:
            data = data[os.write(self._descriptor, data) :]

    def receive(self) -> Any:
        """The two sides take turns, so a message ends where the data does."""
        data = bytearray()
        while not data.endswith(b"\n"):
            if not (piece := os.read(self._descriptor, 1 << 16)) or len(data) > MESSAGE_BYTES:
                raise EOFError
            data += piece
        return self._decoder.raw_decode(data.decode())[0]

"""Plain data between a program and its tests. Reading it runs nothing of the sender's."""

import collections
import json
import sys
from collections.abc import Callable
from decimal import Decimal
from fractions import Fraction
from typing import Any

MESSAGE_BYTES = 64 << 20
TYPES = {kind.__name__: kind for kind in (bool, int, float, str, bytes, list, tuple, set, dict)}
SEQUENCES = (list, tuple, set, frozenset, collections.deque)
MAPPINGS = (collections.OrderedDict, collections.Counter, dict)
BUILDERS: dict[str, Callable[[Any], Any]] = {
    **{kind.__name__: kind for kind in (*SEQUENCES, bytes, bytearray, complex, Decimal, Fraction)},
    **{kind.__name__: lambda pairs, kind=kind: kind(dict(pairs)) for kind in MAPPINGS},
    "range": lambda bounds: range(*bounds),
    "type": TYPES.__getitem__,
}


class Channel:
    """Any other object travels as a number, which `number_of` gives and `object_of` takes."""

    def __init__(
        self, descriptor: int, number_of: Callable[[Any], int], object_of: Callable[[int], Any]
    ) -> None:
        self._reader = open(descriptor, "rb", closefd=False)  # noqa: SIM115
        self._writer = open(descriptor, "wb", closefd=False)  # noqa: SIM115
        self._number_of, self._builders = number_of, {**BUILDERS, "object": object_of}

    def _plain(self, value: Any) -> Any:
        if value is None or isinstance(value, int | float | str):
            return value
        for kind in SEQUENCES:
            if isinstance(value, kind):
                items = [self._plain(item) for item in value]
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
        return {"object": self._number_of(value)}

    def _built(self, tagged: dict[str, Any]) -> Any:
        ((tag, content),) = tagged.items()
        return self._builders[tag](content)

    def send(self, *message: Any) -> None:
        self._writer.write(json.dumps(self._plain(list(message))).encode() + b"\n")
        self._writer.flush()

    def receive(self) -> Any:
        return json.loads(self._reader.readline(MESSAGE_BYTES).decode(), object_hook=self._built)

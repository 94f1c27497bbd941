"""Lists and mappings that were saved as text, by JSON, by Python or by NumPy."""

import ast
import re
import warnings
from typing import Any

import msgspec

OPENING = re.compile(r"""\s*(\[\s*(['"{\]]|array\()|\{\s*['"])""")
# NumPy, and so pandas and `datasets`, write a list as ['a' 'b'], which Python reads as ['ab'].
NUMPY = re.compile(
    r"""('[^'\\]*(?:\\.[^'\\]*)*'|"[^"\\]*(?:\\.[^"\\]*)*"|[\])}])(\s+(?=['"\[{a]))?"""
    r"|array(?=\()|,\s*dtype=\w+"
)


def structure(text: str) -> Any:
    """The mapping, or the list of texts or mappings, that `text` spells. Or else `text`.

    A list of numbers stays text, since [1, 2] is more often an interval."""
    if not OPENING.match(text):
        return text
    try:
        return msgspec.json.decode(text)
    except (ValueError, RecursionError):
        python = NUMPY.sub(lambda found: (found[1] or "") + "," * bool(found[2]), text.strip())
    try:
        with warnings.catch_warnings(action="ignore"):
            value = ast.literal_eval(python)
        return text if isinstance(value, set | tuple) else msgspec.to_builtins(value)
    except (ValueError, SyntaxError, TypeError, MemoryError, RecursionError):
        return text

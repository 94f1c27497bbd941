"""When what a program printed or returned counts as the expected answer."""

import math
import re
from typing import Any

DECIMAL = re.compile(rb"[-+]?[0-9]{1,400}(\.[0-9]*)?([eE][-+]?[0-9]+)?")


def _close(given: float, wanted: float) -> bool:
    return math.isclose(given, wanted, rel_tol=1e-9, abs_tol=1e-6)


def _same_word(given: bytes, wanted: bytes) -> bool:
    if given == wanted:
        return True
    numbers = b"." in wanted and DECIMAL.fullmatch(wanted) and DECIMAL.fullmatch(given)
    return bool(numbers) and _close(float(given), float(wanted))


def same_output(given: bytes, wanted: bytes) -> bool:
    """The same words on the same lines. Only a number with a decimal point may be a little off."""
    lines = [text.strip().splitlines() for text in (given, wanted)]
    if lines[0] == lines[1]:
        return True
    if len(lines[0]) != len(lines[1]):
        return False
    pairs = ((ours.split(), theirs.split()) for ours, theirs in zip(*lines, strict=True))
    return all(len(a) == len(b) and all(map(_same_word, a, b)) for a, b in pairs)


def same_value(given: Any, wanted: Any) -> bool:
    """`wanted` was stored as JSON, which has no tuples, and only text for keys."""
    if isinstance(wanted, list):
        fits = isinstance(given, list | tuple) and len(given) == len(wanted)
        return fits and all(map(same_value, given, wanted))
    if isinstance(wanted, dict) and isinstance(given, dict) and len(given) == len(wanted):
        named = {str(key): value for key, value in given.items()}
        return all(key in named and same_value(named[key], wanted[key]) for key in wanted)
    if isinstance(wanted, float) and isinstance(given, int | float):
        return _close(given, wanted)
    return bool(given == wanted)

"""Sets of real numbers, whether written as intervals, inequalities or their unions."""

import functools
import operator
import re
from collections.abc import Callable

from areal_hex.rewards.maths.formulas import LETTER, Number, Point, inexact, mp, points, value
from areal_hex.rewards.maths.kinds import Answer

_FLIPPED = str.maketrans("<>≤≥", "><≥≤")


def flipped(relation: Answer) -> Answer:
    return Answer("relation", relation.parts[::-1], relation.text[::-1].translate(_FLIPPED))


def solved_for(relation: Answer) -> int | None:
    """The place of the unknown, if it stands alone."""
    places = {2: [0, 1], 3: [1]}.get(len(relation.parts), [])
    return next((i for i in places if re.fullmatch(LETTER, relation.parts[i].text)), None)


def _is_region(answer: Answer) -> bool:
    spread = answer.kind in ("relation", "∪", "∩", "∖") or answer.text == "ℝ"
    return spread or any(map(_is_region, answer.parts))


class _Line:
    """The real line cut at each number met. A set has a bit for each cut and each gap between."""

    def __init__(self, point: Point, answers: tuple[Answer, Answer]) -> None:
        self._point = point
        self.unknowns: set[str] = set()
        texts = {text for answer in answers for text in answer.texts()} - {"ℝ"}
        self._cuts = sorted({self._number(text) for text in texts} | {mp.inf, -mp.inf})
        self._all = (1 << 2 * len(self._cuts) - 2) - 2

    def _number(self, text: str) -> Number:
        number = inexact(value(text, self._point))
        if number.imag:
            raise ValueError("not real")
        return mp.fadd(number, 0, dps=80)

    def _where(self, sign: str, bound: Answer) -> int:
        if bound.kind != "atom" or bound.unit not in ("", "°"):
            raise ValueError("not a bound")
        at = 1 << 2 * self._cuts.index(self._number(bound.text))
        below, above = at - 1, -2 * at
        sides = {"<": below, "≤": below | at, ">": above, "≥": above | at, "=": at, "≠": ~at}
        return sides.get(sign, 0) & self._all

    def bits(self, answer: Answer) -> int:
        kind, parts = answer.kind, answer.parts
        if kind == "atom":
            return self._all if answer.text == "ℝ" else self._where("=", answer)
        if kind == "named":
            self.unknowns.add(answer.text)
            return self.bits(parts[0])
        if kind in ("()", "[]", "(]", "[)") and len(parts) == 2:
            lower = self._where(">" if kind[0] == "(" else "≥", parts[0])
            return lower & self._where("<" if kind[1] == ")" else "≤", parts[1])
        if kind == "relation" and (place := solved_for(answer)) is not None:
            self.unknowns.add(parts[place].text)
            left = self._where(answer.text[0].translate(_FLIPPED), parts[0]) if place else self._all
            return left & (self._where(answer.text[-1], parts[-1]) if parts[place + 1 :] else left)
        if kind not in ("list", "∪", "∩", "∖"):
            raise ValueError("not a set of numbers")
        sets = [self.bits(part) for part in parts]
        if kind == "∖":
            return sets[0] & ~functools.reduce(operator.or_, sets[1:])
        meet = kind == "list" and not answer.text and functools.reduce(operator.and_, sets)
        join: Callable[[int, int], int] = operator.and_ if kind == "∩" or meet else operator.or_
        whole = functools.reduce(join, sets)
        others = (functools.reduce(join, sets[:i] + sets[i + 1 :]) for i in range(len(sets)))
        if kind == "list" and whole in others:
            raise ValueError("x > 1 or x > 2 is two answers")
        return whole


def same_region(reference: Answer, given: Answer) -> bool:
    if not (_is_region(reference) or _is_region(given)):
        return False
    found = False
    for point in points(*reference.texts(), *given.texts()):
        line = _Line(point, (reference, given))
        if (bits := line.bits(reference)) != line.bits(given) or len(line.unknowns) > 1:
            return False
        found |= bool(bits)
    return found

"""Whether two numbers, formulas, equations or words are the same."""

import contextlib
import re
from collections.abc import Callable, Iterator, Sequence
from fractions import Fraction

from areal_hex.rewards.maths.formulas import (
    LETTER,
    Number,
    Point,
    apply,
    close,
    inexact,
    letters,
    mp,
    points,
    value,
)
from areal_hex.rewards.maths.kinds import Answer
from areal_hex.rewards.maths.units import meaning

_WORDS = re.compile(r"(?:[^\W\d_]{2}|[A-Z]$)(?:[^\W\d_]|[ '.]|(?<=\w{3})-(?=\w{3}))*")
_IDLE = re.compile(
    r"^(?:[nk] (?:is |must be )?|it is )?(?:(?:the|an?|any|all|every) (?=\w\w))?"
    r"|(?: (?:number|integer)s?(?: of \w+)?| triangle| wins|(?<=prime)s)?(?: [nk])?$|['.-]"
)
_SYNONYMS = {"true": "yes", "possible": "yes", "false": "no", "impossible": "no", "∅": "no"}
_SYNONYMS |= {"infinite": "∞", "infinitely many": "∞"}


def rounds_to(exact: Number, decimal: str) -> bool:
    half = mp.mpf(10) ** -len(decimal.partition(".")[2]) / 2
    return bool(abs(inexact(exact) - inexact(Fraction(decimal))) <= half)


def _stands_for(decimal: str, exact: Number, digits: int) -> bool:
    """A decimal of enough digits stands for a number that no decimal can write."""
    if (
        not re.fullmatch(r"-?\d*\.\d\d+", decimal)
        or len(re.sub(r"^[-0.]+|\.", "", decimal)) < digits
    ):
        return False
    ends = type(exact) is Fraction and not pow(
        10, exact.denominator.bit_length(), exact.denominator
    )
    return not ends and rounds_to(exact, decimal)


def _pairs(
    a: Callable[[Point], Number], b: Callable[[Point], Number], where: Sequence[Point]
) -> list[tuple[Number, Number]]:
    """The values of two functions where both have one; only the real ones, if there are enough."""
    pairs = []
    for point in where:
        with contextlib.suppress(ValueError, ArithmeticError):
            pairs.append((a(point), b(point)))
    real = [(x, y) for x, y in pairs if not (x.imag or y.imag)]
    enough = min(3, len(where))
    return real if len(real) >= enough else pairs if len(pairs) >= enough else []


def _is_arithmetic(text: str) -> bool:
    text = re.sub(r"\\frac ?\{\d+\} ?\{\d+\}", "1", text)
    return bool(re.fullmatch(r"[-+*/().\d ]+", text) and re.search(r"[\d)] ?[-+*]", text))


def _same_value(reference: str, given: str, factor: Number) -> bool:
    if _is_arithmetic(given) and not _is_arithmetic(reference):
        return False  # the question, not its answer
    where = points(reference, given)
    pairs = _pairs(
        lambda p: value(reference, p), lambda p: apply("Mul", value(given, p), factor), where
    )
    if pairs and all(close(a, b) for a, b in pairs):
        return True
    if not pairs or where[0]:
        return False
    ((a, b),) = pairs
    return _stands_for(reference, b, 3) or _stands_for(given, over(a, factor), 6)


def over(a: Number, b: Number) -> Number:
    return apply("Mul", a, apply("Pow", b, Fraction(-1)))


def _factors(reference: Answer, given: Answer) -> Iterator[Number]:
    """What the given number may be multiplied by to be in the reference's unit."""
    scale, words, dimensions, size = meaning(reference.unit)
    given_scale, given_words, given_dimensions, given_size = meaning(given.unit)
    factor = Fraction(given_scale, scale)
    if words <= given_words or given_words <= words:
        yield factor
    elif dimensions and dimensions == given_dimensions:
        yield factor * given_size / size
    for ours, theirs, other, power in (
        (given_words, words, reference, 1),
        (words, given_words, given, -1),
    ):
        if ours == {"%"} and not theirs:
            yield Fraction(1, 100) ** power
        if ours == {"°"} and theirs <= {"rad", "radian"} and "\\pi" in other.text:
            yield (mp.pi / 180) ** power


def _spelling(text: str) -> str:
    if _WORDS.fullmatch(re.sub(r"^[nk] (?=is|must|odd|even)", "", text)) or text in "abcde":
        text = _IDLE.sub("", text.casefold()) or text
    return re.sub(r"(?<!\d) | (?!\d)", "", _SYNONYMS.get(text, text))


def same_atom(reference: Answer, given: Answer) -> bool:
    a, b = reference.text, given.text
    if _spelling(a + reference.unit) == _spelling(b + given.unit):
        return True
    if {reference.unit, given.unit} & letters(a, b):  # the m of "3 m" is a letter after all
        return _same_value(a + reference.unit, b + given.unit, Fraction(1))
    if any(_WORDS.fullmatch(text) and (len(text) > 3 or not text.islower()) for text in (a, b)):
        return False  # or "east" would be "seat"
    return any(
        (factor == 1 and _spelling(a) == _spelling(b)) or _same_value(a, b, factor)
        for factor in _factors(reference, given)
    )


def _difference(sides: Sequence[str]) -> Callable[[Point], Number]:
    return lambda p: apply(
        "Add", value(sides[0], p), apply("Mul", Fraction(-1), value(sides[1], p))
    )


def _solves(solution: Sequence[str], equation: Sequence[str], where: Sequence[Point]) -> bool:
    """Whether y = f(x) is the one solution of an equation that is linear in y."""
    unknown, difference = solution[0], _difference(equation)
    if not re.fullmatch(LETTER, unknown):
        return False
    for point in where[:4]:
        root = value(solution[1], point)
        at = [difference({**point, unknown: apply("Add", root, Fraction(n))}) for n in range(3)]
        if at[0] or not at[1] or not close(apply("Add", at[1], at[1]), at[2]):
            return False
    return True


def same_equation(reference: Sequence[str], given: Sequence[str], sign: str, solved: bool) -> bool:
    """Up to rearrangement, except that 2x = 10 does not do for a `solved` x = 5."""
    where = points(*reference, *given)
    pairs = _pairs(_difference(reference), _difference(given), where)
    ratios = [over(a, b) for a, b in pairs if b]
    if (
        ratios
        and all(bool(a) == bool(b) for a, b in pairs)
        and all(close(r, ratios[0]) for r in ratios)
    ):
        ratio = ratios[0]
        return (sign in "=≠" or ratio.real > 0) and not (solved and abs(ratio) != 1)
    if sign != "=" or solved:
        return False
    return _solves(reference, given, where) or _solves(given, reference, where)

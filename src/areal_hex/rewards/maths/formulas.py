"""The value of a formula, exact where it is rational, at a bounded cost.

math-verify's parser computes while it reads, and hands some text to `sympify`. So it sees only a
formula's shape: known signs, with a placeholder for each number and letter. The arithmetic is ours.
"""

import functools
import math
import random
import re
from collections.abc import Mapping, Sequence
from fractions import Fraction
from typing import Any

import mpmath

Number = Any  # a Fraction, or one of mpmath's real or complex numbers
Point = Mapping[str, Number]

mp = mpmath.MPContext()
mp.dps = 120
_NOISE = mp.mpf(10) ** -100
_MOST_BITS, _MOST_TOKENS, _DEEPEST = 100_000, 150, 6

DECIMAL = r"(?:\d+(?:\.\d*)?|\.\d+)"
_GREEK = (
    "alpha|beta|gamma|[dD]elta|epsilon|zeta|eta|theta|kappa|lambda|mu|nu|xi|rho|sigma|tau|phi|chi"
    "|psi|[oO]mega|ell"
)
LETTER = rf"(?:[a-zA-Z]|\\(?:{_GREEK})(?![a-z]))(?:_(?:\d+|[a-zA-Z]|\{{[^{{}}]+\}}))?"
_PLAIN = re.compile(rf"([-+]?) ?(?:({DECIMAL})(?:/({DECIMAL}))?|\\frac\{{(-?\d+)\}}\{{(\d+)\}})")
_TOKEN = re.compile(
    rf"\s*(?:(?P<number>[2-9](?=e-[12]\b)|{DECIMAL}(?:(?:e-?|E[-+]?|e\+(?=\d\d))\d{{1,4}}(?!\d))?)"
    rf"|(?P<letter>{LETTER}|\\pi|∞)|(?P<sign>[-+*/^_()\[\]{{}}|]|!(?!!)"
    r"|\\(?:frac|binom|sqrt|[lr]floor|[lr]ceil|(?:sin|cos|tan)h|(?:arc)?(?:sin|cos|tan|cot)"
    r"|sec|csc|ln|log|exp)))"
)
_CONSTANTS = {"\\pi": +mp.pi, "e": +mp.e, "i": mp.j, "∞": mp.inf}
_OPENING, _CLOSING = {"(", "[", "{", r"\lfloor", r"\lceil"}, {")", "]", "}", r"\rfloor", r"\rceil"}


@functools.lru_cache(maxsize=4096)
def _shape(text: str) -> tuple[str, tuple[Fraction | str, ...]]:
    """The formula with placeholders, and the number or letter that each stands for."""
    if re.search(r"(?<![\\a-zA-Z])[a-zA-Z]{2,} [a-zA-Z]{2}", text):
        raise ValueError("words")
    text = re.sub(rf"({DECIMAL}) ?°", r"(\1\\pi/180)", text).strip()
    text = re.sub(
        rf"(\^|\\sqrt(?:\[\w+\])?|\\log_) ?(-?(?:{DECIMAL}|\\pi|{LETTER}))", r"\1{\2}", text
    )
    text = re.sub(
        r"(?<![\d.{/])\d+/\d+(?= ?[a-z\\])(?!e-?\d)", r"(\g<0>)", text
    )  # 1/2x is half of x
    shape: list[str] = [""]
    atoms: list[Fraction | str] = []
    closers: list[str] = []
    end, after_number = 0, False
    while end < len(text):
        token = _TOKEN.match(text, end)
        if not token or (after_number and token["number"]):
            raise ValueError("not a formula")
        if len(shape) > _MOST_TOKENS or len(closers) > _DEEPEST:
            raise ValueError("too long a formula")
        end, after_number, sign = token.end(), bool(token["number"]), token["sign"]
        if not sign:
            sign = rf"\variable{{v{len(atoms)}}}"
            atoms.append(token["letter"] or Fraction(token["number"]))
        elif sign == "(" and shape[-1] in ("^", r"\sqrt"):
            sign = "{"
            closers.append("}")
        elif sign == "|" and (closers[-1:] != [r"\rvert"] or shape[-1] in ("+", "-", r"\lvert")):
            sign = r"\lvert"
            closers.append(r"\rvert")
        elif sign in _OPENING:
            closers.append("")
        elif sign in _CLOSING or sign == "|":
            sign = (closers.pop() if closers else "") or sign
        shape.append(sign)
    return " ".join(shape), tuple(atoms)


@functools.lru_cache(maxsize=4096)
def _tree(shape: str) -> Any:
    from latex2sympy2_extended import latex2sympy  # slow to import, and plain numbers do without

    try:
        return latex2sympy(shape, normalization_config=None)
    except Exception:  # which is what it raises for bad syntax
        return None


def inexact(number: Number) -> Number:
    return mp.mpf(number.numerator) / number.denominator if type(number) is Fraction else number


def _settled(number: Number, scale: Number) -> Number:
    """Without rounding noise, so that sin(pi) is 0 and the floor of log(1000) is 3."""
    if not mp.isfinite(number):
        if number not in (mp.inf, -mp.inf):
            raise ValueError("undefined")
        return number
    if number and abs(mp.mag(number)) > _MOST_BITS:
        raise ValueError("too large")
    noise = scale * _NOISE
    if abs(number.imag) > noise:
        return number
    whole = mp.nint(number.real)
    return Fraction(int(whole)) if abs(number.real - whole) <= noise < 1e-30 else number.real


def _exactly(name: str, numbers: Sequence[Fraction]) -> Fraction | None:
    a, b = numbers[0], numbers[-1]
    sizes = [n.numerator.bit_length() + n.denominator.bit_length() for n in numbers]
    if sum(sizes) > _MOST_BITS or (name == "Pow" and (sizes[0] - 2) * abs(b) > _MOST_BITS):
        raise ValueError("too large")
    whole = a.denominator == b.denominator == 1
    match name:
        case "Add":
            return sum(numbers, Fraction())
        case "Mul":
            return math.prod(numbers, start=Fraction(1))
        case "Pow" if b.denominator == 1 and abs(b) <= _MOST_BITS:
            return a**b.numerator
        case "Abs":
            return abs(a)
        case "floor" | "ceiling":
            return Fraction(math.floor(a) if name == "floor" else math.ceil(a))
        case "factorial" if whole and a <= 5000:
            return Fraction(math.factorial(int(a)))
        case "binomial" if whole and a >= 0 and min(b, a - b) * sizes[0] <= _MOST_BITS:
            return Fraction(math.comb(int(a), int(b)))
    return None


def apply(name: str, *numbers: Number) -> Number:
    """One operation, by its name in sympy."""
    if all(type(n) is Fraction for n in numbers) and (exact := _exactly(name, numbers)) is not None:
        return exact
    values = [inexact(n) for n in numbers]
    largest = max(map(abs, values))
    if name == "Add":
        return _settled(mp.fsum(values), largest)
    if name == "Mul":
        result = mp.fprod(values)
    elif name != "log" and abs(values[-1] if name == "Pow" else largest) > _MOST_BITS:
        raise ValueError("too large")
    elif name == "Pow":
        odd_root = getattr(numbers[1], "denominator", 2) % 2 and not values[0].imag
        sign = -1 if odd_root and values[0].real < 0 else 1
        result = (sign * values[0]) ** values[1] * (
            sign ** (numbers[1].numerator % 2) if odd_root else 1
        )
    else:
        result = getattr(mp, {"Abs": "fabs", "ceiling": "ceil"}.get(name, name))(*values)
        if name in ("sin", "cos", "tan", "cot", "log"):
            return _settled(result, min(largest, 1))
    return _settled(result, abs(result))


def _evaluate(tree: Any, atoms: Sequence[Number]) -> Number:
    if tree.is_Symbol:
        return atoms[int(tree.name[1:])]
    if tree.is_Rational:
        return Fraction(tree.p, tree.q)
    if (name := type(tree).__name__) == "Exp1":
        return _CONSTANTS["e"]
    if not tree.is_scalar or not tree.args:
        raise ValueError("not a number")
    return apply(name, *(_evaluate(part, atoms) for part in tree.args))


def value(text: str, point: Point) -> Number:
    """Raises ValueError or ArithmeticError where there is none."""
    if plain := _PLAIN.fullmatch(text):
        number = Fraction(plain[2] or plain[4]) / Fraction(plain[3] or plain[5] or 1)
        return -number if plain[1] == "-" else number
    if text.lstrip("+- ") == "∞":
        return -mp.inf if "-" in text else mp.inf
    shape, atoms = _shape(text)
    if (tree := _tree(shape)) is None:
        raise ValueError("not a formula")
    known = {**_CONSTANTS, **point}
    if any(isinstance(atom, str) and atom not in known for atom in atoms):
        raise ValueError("a letter has no value")
    return _evaluate(tree, [known[a] if isinstance(a, str) else a for a in atoms])


def letters(*texts: str) -> set[str]:
    found = re.findall(rf"({LETTER})|\\[a-z]+_?|(?<=\d)E[-+]?\d", " ".join(texts))
    return set(found) - {"", *_CONSTANTS}


def close(a: Number, b: Number) -> bool:
    if type(a) is type(b) is Fraction:
        return bool(a == b)
    a, b = inexact(a), inexact(b)
    return bool(a == b or abs(a - b) <= min(abs(a), abs(b)) * _NOISE < mp.inf)


@functools.lru_cache(maxsize=1024)
def _samples(letter: str, signed: bool) -> list[Fraction]:
    chance = random.Random(letter)
    large = [Fraction(n) for n in chance.sample(range(50, 150), 2)]
    if letter in "kmnN":  # counts, with every remainder that a floor or a sign could turn on
        return [Fraction(n) for n in chance.sample(range(2, 14), 12)] + large
    signs = chance.sample([1, -1 if signed or letter in "xyzt" else 1] * 6, 12)
    sizes = [Fraction(chance.randrange(1, 4000 * 4 ** (i % 3)), 4001) for i in range(12)]
    return [sign * size for sign, size in zip(signs, sizes, strict=True)] + large


def points(*texts: str) -> list[Point]:
    """Values of their letters at which to compare formulas, the same on every run."""
    signed = any("|" in text for text in texts)
    samples = {letter: _samples(letter, signed) for letter in letters(*texts)}
    count = 14 if re.search(r"\||floor|ceil", "".join(texts)) else 12  # steps may lie far out
    return [{k: v[i] for k, v in samples.items()} for i in range(count if samples else 1)]

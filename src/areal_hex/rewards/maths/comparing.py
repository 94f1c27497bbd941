"""Whether a given answer says what the reference says."""

import contextlib
import dataclasses
import itertools
import re
from collections.abc import Iterator, Sequence

from areal_hex.rewards.maths.formulas import LETTER, close, letters, points, value
from areal_hex.rewards.maths.kinds import Answer
from areal_hex.rewards.maths.regions import flipped, same_region, solved_for
from areal_hex.rewards.maths.scalars import over, rounds_to, same_atom, same_equation


def _in_order(references: Sequence[Answer], given: Sequence[Answer]) -> bool:
    return len(references) == len(given) and all(map(_same, references, given))


def _in_any_order(references: Sequence[Answer], given: Sequence[Answer]) -> bool:
    if len(references) != len(given):
        return False
    left = list(given)
    for reference in references:
        candidates = sorted(left, key=lambda answer: answer != reference)
        if (match := next((a for a in candidates if _same(reference, a)), None)) is None:
            return False
        left.remove(match)
    return True


def _entries(answer: Answer) -> Sequence[Answer] | None:
    """The parts of anything that can stand for a tuple."""
    parts = answer.parts
    if answer.kind == "matrix" and parts and all(len(row.parts) == 1 for row in parts):
        return [row.parts[0] for row in parts]
    if answer.kind == "matrix":
        return parts[0].parts if len(parts) == 1 else parts
    if answer.kind == "record" and {part.text for part in parts} <= set("xyzabcd"):
        return sorted(parts, key=lambda part: part.text)
    return parts if answer.kind in ("()", "[]", "record") else None


def _sides(answer: Answer) -> Answer:
    if answer.kind == "named":
        return Answer("relation", (Answer("atom", (), answer.text), *answer.parts), "=")
    return flipped(answer) if answer.kind == "relation" and answer.text[0] in ">≥" else answer


def _same_relation(reference: Answer, given: Answer) -> bool:
    a, b = _sides(reference), _sides(given)
    if (a.kind, a.text) != (b.kind, b.text):
        return False
    if _in_order(a.parts, b.parts):
        return True
    if len(a.parts) != 2 or any(part.kind != "atom" for part in a.parts + b.parts):
        return False
    solved = solved_for(a) is not None and len(letters(*a.texts())) == 1
    return same_equation(a.texts(), b.texts(), a.text, solved)


def _clock(answer: Answer) -> tuple[int, str] | None:
    if time := re.fullmatch(r"([01]?\d|2[0-4]):([0-5]\d)", ":".join(answer.texts())):
        hour = int(time[1])
        return {"am": hour % 12, "pm": hour % 12 + 12}.get(answer.unit, hour), time[2]
    return None


def _same_ratio(reference: Answer, given: Answer) -> bool:
    a, b = reference.texts(), given.texts()
    if reference.kind == given.kind and (reference.unit or _clock(reference)) and _clock(given):
        return _clock(reference) == _clock(given) or (
            a == b and not (reference.unit and given.unit)
        )
    a, b = ([*terms, "1"] if len(terms) == 1 else terms for terms in (a, b))
    if len(a) != len(b) or any(part.unit for part in (reference, given, *given.parts)):
        return False
    return all(
        close(*(over(value(t[i], p), value(t[-1], p)) for t in (a, b)))
        for p in points(*a, *b)
        for i in range(len(a) - 1)
    )


def _quantity(equation: Answer) -> bool:
    """Whether it gives the value of something, like a + b = 5 and unlike the line x + y = 5."""
    if equation.text.strip("="):
        return False
    if letters(*equation.parts[-1].texts()):
        return _same(*equation.parts[-2:])  # one formula in two forms
    left, right = equation.parts[0].text, equation.parts[-1].text
    if re.fullmatch(r"[^-+]*\\(?:sin|cos|tan|frac|lim)[^-+]*", left):
        return True
    return not letters(left) & set("xy") and right != "0"


def _same_choice(reference: Answer, given: Answer) -> bool:
    if reference.kind == given.kind:
        contents = not (reference.parts and given.parts) or _in_order(reference.parts, given.parts)
        return reference.text == given.text and contents
    if "atom" in (reference.kind, given.kind) and reference.text.upper() == given.text.upper():
        return True
    return _in_order(*(a.parts if a.kind == "choice" else [a] for a in (reference, given)))


def _same_kind(reference: Answer, given: Answer) -> bool:
    a, b = reference.parts, given.parts
    match reference.kind, given.kind:
        case "atom", "atom":
            return same_atom(reference, given)
        case "≈", _:
            return any(_same(part, given) for part in a)
        case _, "≈":
            if (exact := _same(reference, b[0])) or "." not in b[-1].text:
                return exact
            return rounds_to(value(b[0].text, {}), b[-1].text) and _same(reference, b[-1])
        case ("choice", _) | (_, "choice"):
            return _same_choice(reference, given)
        case "named", "named" if reference.text != given.text:
            if all(re.fullmatch(LETTER, name) for name in (reference.text, given.text)) and (
                reference.text[0].lower() != given.text[0].lower()
            ):
                return _same_relation(reference, given)
            return _same(a[0], b[0])
        case ("named" | "relation", "relation") | ("relation", "named"):
            return _same_relation(reference, given)
        case "relation", "atom":
            return _quantity(reference) and _same(a[-1], given)
        case "atom", "relation":
            return _quantity(given) and _same(reference, b[-1])
        case ("atom", "list") | ("list", "atom"):  # one value in two forms, as in 1/2 or 0.5
            return bool(reference.text and given.text) and all(
                _same(x, y) for x in a or [reference] for y in b or [given]
            )
        case "named", _:
            return _same(a[0], b[0] if given.kind == "named" else given)
        case _, "named":
            return _same(reference, b[0])
        case "record", "record" if a[0].text and b[0].text:
            a, b = (tuple(sorted(parts, key=lambda part: part.text)) for parts in (a, b))
            return [p.text[:3] for p in a] == [p.text[:3] for p in b] and _in_order(a, b)
        case "list", "list" if reference.text != given.text and {p.text for p in a} <= {*"<>≤≥≠"}:
            return False  # "and" is not "or"
        case ("list", "list" | "record") | ("∪", "∪"):
            return (_in_order if "…" in reference.texts() else _in_any_order)(a, b)
        case ("()" | "list", "()" | "list") if len(a) > 2:
            return not given.text and _in_order(a, b)
        case "record", "list":
            return not given.text and _in_order(a, b)
        case "relation", "list":  # an ordering
            return len(a) > 2 and reference.text in ("<" * len(a[1:]), ">" * len(a[1:])) and a == b
        case (":", ":" | "atom") | ("atom", ":"):
            return _same_ratio(reference, given)
        case kind, other if kind == other:
            return reference.text == given.text and _in_order(a, b)
        case ("()", "[]") | ("[]", "()") if len(a) == 2:
            return False
    first, second = _entries(reference), _entries(given)
    return first is not None and second is not None and _in_order(first, second)


def _same(reference: Answer, given: Answer) -> bool:
    if reference == given:
        return True
    for comparison in (_same_kind, same_region):
        with contextlib.suppress(ValueError, ArithmeticError):  # it has no value
            if comparison(reference, given):
                return True
    return False


def _dummies(answer: Answer) -> set[str]:
    """Letters that any other would do for: parameters, and the letters of a function."""
    found = {letter for part in answer.parts for letter in _dummies(part)}
    if answer.kind == "family":
        return found | letters(answer.text)
    if answer.kind == "named" and "(" in answer.text[1:]:
        return found | letters(*answer.texts())
    return found | set(re.findall(r"\+ ?(C)$", answer.text))


def _renamed(answer: Answer, names: dict[str, str]) -> Answer:
    text = answer.text
    if answer.kind == "atom":
        text = re.sub(rf"{LETTER}|\\[a-z]+", lambda found: names.get(found[0], found[0]), text)
    parts = tuple(_renamed(part, names) for part in answer.parts)
    return dataclasses.replace(answer, text=text, parts=parts)


def _spellings(reference: Answer, given: Answer) -> Iterator[Answer]:
    yield given
    ours, theirs = letters(*reference.texts()), letters(*given.texts())
    old, new = sorted(theirs - ours), sorted(ours - theirs)
    if 0 < len(old) == len(new) <= 3:
        dummies = _dummies(reference) | _dummies(given)
        periodic = set("kmn" if re.search(r"\\pi|°", "".join(reference.texts())) else "")
        for order in itertools.permutations(new):
            names = dict(zip(old, order, strict=True))
            if all(dummies & {*pair} or periodic >= {*pair} for pair in names.items()):
                yield _renamed(given, names)


def same(reference: Answer, given: Answer) -> bool:
    domains = [answer.unit for answer in (reference, given) if answer.kind == "family"]
    if len(set(domains)) > 1 or (len(domains) == 1 and domains[0] not in ("", "integer")):
        return False
    plain = reference.parts[0] if reference.kind == "family" else reference
    return any(
        _same(plain, spelling.parts[0] if spelling.kind == "family" else spelling)
        for spelling in _spellings(reference, given)
    )

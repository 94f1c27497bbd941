"""The kinds of answer, and how text is read as one."""

import functools
import itertools
import re
from dataclasses import dataclass

from areal_hex.rewards.maths.formulas import LETTER, letters
from areal_hex.rewards.maths.notation import DOUBT, normalised
from areal_hex.rewards.maths.units import split_unit


@dataclass(frozen=True)
class Answer:
    """`kind` is one of:

    atom       a number, a formula or words in `text`, with a `unit`
    named      `text` = its one part; `choice` is the same for an option's letter
    list       parts in any order
    record     named parts that belong together, as in x = 1, y = 2
    () [] (] [)  a tuple, or an interval
    matrix     rows
    relation   parts with the signs in `text` between them
    a sign     parts with that sign between them: a ratio, an approximation, a union, …
    family     its one part, for any value of the letters in `text`, which are of the kind `unit`
    """

    kind: str
    parts: tuple["Answer", ...] = ()
    text: str = ""
    unit: str = ""

    def texts(self) -> list[str]:
        return [self.text] if self.kind == "atom" else [t for p in self.parts for t in p.texts()]


_MOST_SIGNS = 4  # each ± doubles an answer
_FILLER = re.compile(
    r"(?i)^(?:(?:only|about|approximately|exactly|option|choice|both|the(?= \d))\b|≈) ?"
    r"|^(?:the )?(?:final )?answer(?: is\b| ?:) ?| only$| ?respectively$| is the only \w+$"
    r"|^(?:(?:for )?(?:all|any|every) )?"
    r"(?:(?:real |positive )?(?:integer|number)s? )?(?=\w ?[<>≤≥≠])"
)
_LABEL = re.compile(
    rf"(?i)(?!.*\b(?:not|no|or|if|wrong|{DOUBT})\b)([a-z]{{3}}[a-z ]*?|the [^=:]*?(?= is ))"
    r"(?<!than)(?<!than ) ?(?:\b(?:is|are|will be|equals)\b|:|=) ?(.+)"
)
_CHOICE = re.compile(r"(?:\( ?([A-J]) ?\)|([A-J]) ?(?:\)|[.:] (?![A-Z]\b)))[.: ]*(.*)")
_NAME = re.compile(
    rf"{LETTER}(?:'*|\^\{{-1\}})(?: ?\([\w, ]+\))?|(?:m? ?\\angle ?)?(?:[A-Z] ?){{1,4}}"
    r"|\\frac\{d\w\}\{d\w\}|[|\[][A-Z]{2,4}[|\]]"
)
_MATRIX = re.compile(r"([^=]*?)[(\[]? ?\\begin\{([pb]?matrix|array|cases)\}(.*)\\end\{\2\} ?[)\]]?")
_NAMES = rf"{LETTER}(?:(?: ?, ?| and ){LETTER})*"
_DOMAIN = (
    r"(?:(?:an?|any|some|arbitrary|positive|non-?negative|real) )*"
    r"(?:integer|constant|number|real)s?|[ℝZNQR](?:[_^](?:[+*]|\{(?:[+*]|>0)\}))?"
)
_FAMILY = re.compile(
    rf"(.+?)(?:[,;(]| (?=for|where|with))[ ,(]*(?:(?:for|where|with) (?:all |any |some |every )?)?"
    rf"(?:({_NAMES}) ?(?:∈|is|are) ?({_DOMAIN})|({_DOMAIN}) ({_NAMES})(?: ?∈ ?ℝ)?"
    rf"|(?<=all )({_NAMES})(?: ?(?:> ?0|≥ ?[01]))?) ?\)?"
)
_PART = r"(?:^|[;,.] ?| )\(?([1-6a-e]|i{1,3})\) +(?=[\w\\(\[]|-\S)"
_ORDERS = re.compile(
    r"(?i)(?:all |any )?permutations? of (.*\))|(.*\)),? (?:in any order|(?:and|up to|or) "
    r"(?:(?:all|its|their|any) )*permutations?(?: thereof)?)"
)


def _split(text: str, separator: str) -> tuple[list[str], list[str]]:
    """The pieces between the separators outside all brackets, and those separators."""
    pieces, signs, depth, start = [], [], 0, 0
    for found in re.finditer(rf"([(\[{{]|\\begin)|([)\]}}]|\\end)|{separator}", text):
        if found[1] or found[2]:
            depth += 1 if found[1] else -1
        elif not depth:
            pieces.append(text[start : found.start()].strip())
            signs.append(found[0])
            start = found.end()
    return [*pieces, text[start:].strip()], signs


def _inside(text: str) -> tuple[str, str] | None:
    """The brackets that enclose all of a text, and what they hold."""
    found = re.fullmatch(r"(\\\{|[(\[{])(.*?)(\\\}|[)\]}])", text)
    if not found:
        return None
    depths = [0, *itertools.accumulate((c in "([{") - (c in ")]}") for c in found[2])]
    return None if -1 in depths or depths[-1] else (found[1][-1] + found[3][-1], found[2].strip())


def _signs(text: str) -> list[str]:
    """What ± stands for: every combination, unless ∓ ties the signs together."""
    if "\\{" in text or not 0 < (count := text.count("±") + text.count("∓")) <= _MOST_SIGNS:
        return [text]
    if "∓" in text:
        return [text.replace("±", a).replace("∓", b) for a, b in ("+-", "-+")]
    template = text.replace("%", "%%").replace("±", "%s")
    return [template % signs for signs in itertools.product("+-", repeat=count)]


def _records(items: list[Answer]) -> list[Answer]:
    """x = 1, y = 2, x = 3, y = 4 is two solutions, but x_1 and x_2 are two values of x."""
    names = [re.sub(r"(?<=^[xyzt])_\d$", "", item.text) for item in items]
    size = len(set(names))
    if any(item.kind != "named" for item in items):
        return items
    items = [Answer("named", item.parts, name) for item, name in zip(items, names, strict=True)]
    if size < 2 or names != names[:size] * (len(names) // size):
        return items
    return [Answer("record", tuple(items[i : i + size])) for i in range(0, len(items), size)]


def _list(text: str) -> Answer:
    items: list[Answer] = []
    alternatives, signs = _split(text, r"(?:, ?)?\bor\b|;")
    for alternative in alternatives:
        pieces = _split(alternative, r"(?:, ?)?\band\b|[,¶]")[0]
        items += _records([_item(signed) for piece in pieces for signed in _signs(piece)])
    if not (either := "or" in "".join(signs)):
        items = _records([item for item in items if item != Answer("atom")] or items)
    flat = [p for item in items for p in (item.parts if item.kind == "list" else [item])]
    return items[0] if len(items) == 1 else Answer("list", tuple(flat), "or" if either else "")


def _equation(sides: list[str]) -> Answer:
    *before, last = sides
    if len(before) > 1 and all(_NAME.fullmatch(side) for side in before):
        return Answer("record", tuple(_equation([side, last]) for side in before))
    if _NAME.fullmatch(before[0]):
        name = re.sub(r"m? ?\\angle|[ |]|^\w_\{\\?(?=m(?:ax|in))", "", before[0])
        return Answer("named", (_item(last),), name)
    left, right = _item(before[0]), _item(last)
    if left.kind == right.kind == "()" and len(left.parts) == len(right.parts):
        pairs = zip(left.parts, right.parts, strict=True)
        return Answer("record", tuple(Answer("named", (v,), name.text) for name, v in pairs))
    if _NAME.fullmatch(last) and not letters(*left.texts()):
        return _equation([last, before[0]])
    if left.kind != "atom" or not letters(*left.texts(), *right.texts()):
        rounded = "\\" in left.text and re.fullmatch(r"-?\d+\.\d+", right.text)
        return Answer("≈", (right, left)) if rounded else right  # working, as in 3 + 4 = 7
    if len(before) > 1 and all(letters(side) for side in before):
        return Answer("relation", tuple(map(_item, sides)), "=" * len(before))
    return Answer("relation", (left, right), "=")


def _matrix(factor: str, environment: str, body: str) -> Answer:
    body = re.sub(r"^ ?\{[lcr| ]+\}", "", body)
    rows = [row.strip(" ,") for row in body.split("¶") if row.strip()]
    if environment == "cases" or factor == "\\{":
        if any(re.search(r"&(?! ?=)", row) for row in rows):
            rows = [re.sub(r",? ?& ?(?:if|for|when)?", ",", f"({row})") for row in rows]
        return _list(",".join(rows).replace("&", ""))
    cell = f"({'-1' if factor == '-' else factor})({{}})" if factor else "{}"
    cells = [[_item(c.join(cell.rsplit("{}", 1))) for c in row.split("&")] for row in rows]
    return Answer("matrix", tuple(Answer("()", tuple(row)) for row in cells))


def _bracketed(brackets: str, text: str) -> Answer:
    if brackets == "{}":
        builder = re.fullmatch(rf"(?:{LETTER}|\(x, ?y\)) ?(?:∈ ?ℝ ?)?[|:](.*[<>≤≥≠=].*)", text)
        return read(builder[1] if builder else re.sub(rf"[|:] ?(?={_NAMES} ?∈)", ",", text))
    pieces = _split(text, "[,;]")[0]
    parts = tuple(map(_item, pieces))
    if brackets == "[]" and all(part.kind == "[]" for part in parts):
        return Answer("matrix", tuple(Answer("()", row.parts) for row in parts))
    return Answer(brackets, parts) if len(parts) > 1 else parts[0]


def _item(text: str) -> Answer:
    text = _FILLER.sub("", text.strip())
    if (choice := _CHOICE.fullmatch(text)) and not re.search(r"\b[A-J]\b ?(?:[.:)]|$)", choice[3]):
        content = (_item(choice[3]),) if choice[3] else ()
        return Answer("choice", content, choice[1] or choice[2])
    if label := _LABEL.fullmatch(text):
        return Answer("named", (_item(label[2]),), label[1].lower().removeprefix("the "))
    if inside := _inside(re.sub(r"^[A-Z] ?(?=\([^a-z]*,)", "", text)):  # a point may bear a name
        return _bracketed(*inside)
    if (
        len(case := _split(text, r" (?:if|for|when) (?!all|every)(?=.{0,20}\b[b-z]\b(?<!'.))")[0])
        == 2
    ):
        return Answer("()", tuple(map(_item, case)))
    sides, signs = _split(text, "[=∈<>≤≥≠]")
    if signs == ["∈"]:
        return Answer("named", (_item(sides[1]),), sides[0].replace(" ", ""))
    if set(signs) == {"="}:
        return _equation(sides)
    if signs and any(sides):
        return Answer("relation", tuple(map(_item, sides)), "".join(signs))
    if matrix := _MATRIX.fullmatch(text):
        return _matrix(matrix[1].strip(), matrix[2], matrix[3])
    for kind, separator in (
        ("≈", "≈"),
        ("∖", r"∖|- ?(?=\\\{)"),
        ("∪", "∪|U(?= ?[(\\[])"),
        ("∩", "∩"),
    ):
        if len(pieces := _split(text, separator)[0]) > 1:
            if kind == "≈" and _NAME.fullmatch(pieces[0]):
                return _equation(pieces)
            return Answer(kind, tuple(map(_item, pieces)))
    text, unit = split_unit(text)
    if len(pieces := _split(text, r":|(?<=\d )to(?= \d)")[0]) > 1:
        return Answer(":", tuple(map(_item, pieces)), unit=unit)
    return Answer("atom", (), text, unit)


def read(text: str) -> Answer:
    if verdict := re.fullmatch(
        rf"(?i)(yes|no)[,.!](?!.*\b(?:yes|no|or|{DOUBT})\b)[a-z ,.']*", text
    ):
        return Answer("atom", (), verdict[1])
    before, *asked = re.split(_PART, text)  # the numbered parts of a question
    if not before and re.fullmatch("123?4?5?6?|abc?d?e?|iii(?:iii)?", "".join(asked[::2])):
        return Answer("record", tuple(Answer("named", (read(part),)) for part in asked[1::2]))
    if orders := _ORDERS.fullmatch(text):
        found = _list(orders[1] or orders[2])
        tuples = found.parts if found.kind == "list" else (found,)
        if all(len(t.parts) <= 4 and t.kind == "()" for t in tuples):
            every = (Answer("()", p) for t in tuples for p in itertools.permutations(t.parts))
            return Answer("list", tuple(dict.fromkeys(every)))
    if family := _FAMILY.fullmatch(text):
        names, domain = family[2] or family[5] or family[6], family[3] or family[4] or ""
        if re.search(rf"(?:\w\({re.escape(names)}\)|_{re.escape(names)}) *=", family[1]):
            return read(family[1].strip(" ,"))  # the question says where a function is defined
        whole = "integer" if re.search("integer|Z|N", domain) else "Q" * ("Q" in domain)
        limit = re.search("positive|negative", re.sub(r"[N+>]", "positive", domain))
        unit = f"{limit[0]} {whole}" if limit else whole
        return Answer("family", (read(family[1].strip()),), names, unit)
    return _list(text.strip())


@functools.lru_cache(maxsize=4096)
def readings(text: str) -> tuple[Answer, ...]:
    """None for an empty text, and two where 1,234 or 0,75 or ACD may be one thing or a list."""
    if re.fullmatch(r"-?[0-9]+", text):
        return (Answer("atom", (), text),)
    text = normalised(text)
    thousands = (
        r"(?<![\d.])(?<!\d,)(?<![(\[])[1-9]\d{0,2}(?:([, ])\d{3})(?:\1\d{3})*(?!,?\d| ?[)\]])"
    )
    joined = re.sub(thousands, lambda number: number[0].replace(number[1], ""), text)
    texts = [joined] if joined == text or re.search(r"\d[, ]0\d", text) else [joined, text]
    if re.fullmatch(r"-?0,\d\d+|\d+,\d\d? ?(?:%|[ck]m|kg)|(?=..)A?B?C?D?E?", text):
        texts.append(text.replace(",", ".") if "," in text else ",".join(text))
    return tuple(read(t) for t in texts if t)

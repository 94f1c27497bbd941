"""Where in a text its final answer stands. This never depends on the reference."""

import re

from areal_hex.rewards.maths.notation import DOUBT, FUNCTIONS

LONGEST = 1000  # characters in a final answer, all its parts together
MOST_PARTS = 16

_BOX = re.compile(r"\\(?:boxed|fbox|framebox)(?![a-z])\s*")
_BRACE = re.compile(r"\\.|[{}]")
_MARK = re.compile(
    r"(?<!check our )(?<!check the )(?<!verify our )(?<!verify the )"
    r"(?i:(?:answer|correct (?:option|choice))\**(?: is\b| are\b| would be\b| ?[:：=]|(?=\n)))"
    r"[*: ]*|<answer>|答案[是为：:]+|####(?= *[^\sA-Za-z*#])(?! *\d+\. +[A-Z*])"
    r"|(?:####|(?<=\n)A:)(?=.{0,200}\s*\Z)",
)
_DISPLAY = r"\$\$.+?\$\$|\\\[.+?\\\]|\\\(.+?\\\)"
_SENTENCE = re.compile(
    rf"(?:{_DISPLAY}|(?!</answer>|(?<!\.[a-z])(?<!\b[A-E])[.!?]\**\s+[A-Z]|。"
    r"|,? \(?(?:because|since|which|as|so)\b)[^\n])*",
    re.DOTALL,
)
_WORD = rf"(?<![\\A-Za-z\d])(?!(?:{FUNCTIONS})\b)(?:[A-Za-z]{{2,}}(?:'[a-z]+)?|[aI](?= [a-z]{{3}}))"
_FORMULA = re.compile(
    rf"{_WORD}|((?:{_DISPLAY}|\$[^$\s][^$\n]*\$(?!\d)|\{{[^{{}}]*\}}|(?!{_WORD}|[.!?:]\s)[^\n])+)",
    re.DOTALL,
)
_MATHS = re.compile(r"[\d$\\=π∞½]")
_OPENS_WITH_WORD = re.compile(rf"[\s*]*{_WORD}")
_BOLD = re.compile(r"\*\*(?!\d+\.\s*\*|\d+\. )([^*\n]+)(?<!:)\*\*")
_ALTERNATIVE = re.compile(rf"\W*(?:\w+ ){{0,2}}(?:or|{DOUBT})\b[a-zA-Z ,']{{0,30}}$", re.IGNORECASE)
_NOT_ITSELF = re.compile(
    r"(?i)(?:n't|\b(?:not|never|except|than|least|most|over|under|minus|twice|divisible by"
    r"|(?:root|multiple|power|half)s? of))(?: be| equal(?: to)?)?$"
)


def _boxes(text: str) -> tuple[list[str], int]:
    """What each box holds, and where the last one ends. A box left open holds too much."""
    boxes, end = [], 0
    while box := _BOX.search(text, end):
        start, depth = box.end(), 0
        if not text.startswith("{", start):
            boxes.append(re.split(r"[\s$]", text[start : start + LONGEST])[0])
            end = start + len(boxes[-1])
            continue
        for brace in _BRACE.finditer(text, start):
            depth += {"{": 1, "}": -1}.get(brace[0], 0)
            if not depth:
                break
        if depth:
            return [" " * (LONGEST + 1)], len(text)
        boxes.append(text[start + 1 : brace.start()].strip())
        end = brace.end()
    return [box for box in boxes if box], end


def _sentence(text: str, start: int) -> str:
    found = _SENTENCE.match(text[start : start + LONGEST + 1].lstrip())
    return found[0].strip() if found else ""


def _statements(text: str) -> list[str]:
    """What follows "Answer:" and its like. Words count only if no other statement follows."""
    starts = [mark.end() for mark in _MARK.finditer(text)][-4 * MOST_PARTS :]
    stated = [sentence for start in starts if (sentence := _sentence(text, start))]
    return [s for s in stated[:-1] if not _OPENS_WITH_WORD.match(s)] + stated[-1:]


def _last_formula(text: str) -> list[str]:
    """The last maths in prose, with the words after it and any alternatives before it."""
    runs = [run for run in _FORMULA.finditer(text) if _MATHS.search(run[1] or "")]
    if not runs:
        return re.findall(r"\b(?:is|are) ([^.\n]+)\W*$", text)
    last = runs.pop()
    start = last.start()
    while runs and (
        _ALTERNATIVE.match(gap := text[runs[-1].end() : start]) or gap.strip() == "and"
    ):
        start = runs.pop().start()
    if _NOT_ITSELF.search(text[:start]):
        return []
    if sign := re.search(r"(?i)(?:negative|(?:in|de)crease[sd]? by|loss of)$", text[:start]):
        start = sign.start()
    unit = re.split(r"[,.!?:\n]|\b(?:and|but)\b", text[last.end() :])[0]
    if re.search(r"(?<!\\)[)\]]\$? *$", last[0]) and "or" not in unit.split():
        unit = ""
    return [text[start : last.end()].lstrip(" ,.:!?") + unit]


def _in_prose(text: str) -> list[str]:
    *before, paragraph = text.strip().split("\n\n")
    alone = [line for line in before[-1:] if _BOLD.fullmatch(line.strip())]
    bold = _BOLD.findall("\n".join([*alone, paragraph]))
    bold = [b for b in bold if _MATHS.search(b) and not _OPENS_WITH_WORD.match(b)]
    if bold and not re.search(r"\bor\b", paragraph):
        return bold
    return _last_formula(text.replace("**", ""))


def marked_answers(text: str) -> list[str]:
    """The answers in boxes, with any that follow them; or else those that a phrase announces."""
    boxes, end = _boxes(text)
    if not boxes:
        return list(dict.fromkeys(_statements(text)))
    rest = text[end:]
    later = _statements(rest)
    if other := re.match(
        rf"(?i)(?:[\s$,.(]|\\[)\]]){{0,9}}(?:(?:or|{DOUBT}),? )+(?=\$?-?\d)", rest
    ):
        later.append(_sentence(rest, other.end()))
    later = [s for s in later if _MATHS.search(s) and not _OPENS_WITH_WORD.match(s)]
    return list(dict.fromkeys(boxes + later))


def final_answers(response: str) -> list[list[str]]:
    """The ways to take a response's final answer, each a list of its parts."""
    text = response.rpartition("</think>")[2].replace("\r", "")
    if "<think>" in text:
        return []
    if parts := marked_answers(text):
        ways = [parts]
        if _OPENS_WITH_WORD.match(last := parts[-1]) and not _BOX.search(text):
            after = text[text.rfind(last) :][-LONGEST:]
            ways.append(parts[:-1] + _in_prose(after))
    else:
        ways = [[text], _in_prose(text[-LONGEST:])]
    return [way for way in ways if 0 < len(way) <= MOST_PARTS and sum(map(len, way)) <= LONGEST]

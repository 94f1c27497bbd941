"""The built-in maths grader. docs/maths.md states its rules."""

from decimal import Decimal
from typing import Any

from areal_hex.rewards.maths.comparing import same
from areal_hex.rewards.maths.finding import LONGEST, final_answers, marked_answers
from areal_hex.rewards.maths.kinds import readings


def _whole(parts: list[str]) -> str:
    """Several answers are one answer in parts, in which a repeated part counts once."""
    distinct: list[str] = []
    for part in parts:
        if not any(_equal(earlier, part) for earlier in distinct):
            distinct.append(part)
    return ", ".join(distinct)


def _equal(reference: str, given: str) -> bool:
    return any(same(a, b) for a in readings(reference) for b in readings(given))


def _atoms(texts: list[str]) -> set[str]:
    return {atom for text in texts for answer in readings(text) for atom in answer.texts()}


def _right(reference: str, parts: list[str]) -> bool:
    # Each formula takes time to read, so an answer may not have many more than its reference.
    if len(_atoms(parts)) > 2 * len(_atoms([reference])) + 8:
        return False
    rest = [part for part in parts if not _equal(reference, part)]
    return not rest or (len(rest) > 1 and _equal(reference, _whole(rest)))


def _reference(answer: Any) -> str:
    if isinstance(answer, float):
        answer = f"{Decimal(repr(answer)).normalize():f}"
    text = "" if answer is None else str(answer)
    found = _whole(marked_answers(text)) or text
    if len(found) > LONGEST or not readings(found):
        raise ValueError(f"the reference {text!r:.80} holds no final answer that can be read")
    return found


def score(response: str, answer: Any) -> float:
    """1 if the final answer equals the reference, or one of a list of references; else 0."""
    references = [_reference(a) for a in (answer if isinstance(answer, list) else [answer])]
    if not references:
        raise ValueError("the list of reference answers is empty")
    try:
        return float(any(_right(r, parts) for parts in final_answers(response) for r in references))
    except RecursionError:  # hundreds of nested brackets
        return 0.0

"""Where each layout keeps its prompt and its answer, and what a reward needs of a row."""

import builtins
import functools
import re
from collections.abc import Sequence
from typing import Any

from areal_hex.data.cells import structure
from areal_hex.data.problems import Unusable
from areal_hex.spec.assertions import check_runnable
from areal_hex.spec.cases import cases_of
from areal_hex.spec.data import Source
from areal_hex.spec.errors import InputError
from areal_hex.spec.prompts import Prompt, Row
from areal_hex.spec.reward import Reward

PROMPTS = ("prompt", "messages", "question", "problem", "input", "text")
SOLUTIONS = ("solution", "solutions")
ANSWERS = ("reward_model.ground_truth", "answer", "ground_truth", *SOLUTIONS, "label")
VAGUE = ("input", "text", "label")  # beside a better column, they mean something else
CALLED = re.compile(r"(?<![\w.])(\w+) ?\(")
FIELDS = ("prompt", "answer")
TASKS = ("task", "ability")
EMPTY: tuple[Any, ...] = (None, [], {})
Columns = dict[str, Any]


@functools.lru_cache(maxsize=1024)
def _paths(keys: tuple[str, ...], names: tuple[str, ...]) -> list[tuple[str, str, Sequence[str]]]:
    """For each name that these columns may have: it, its column, and the keys inside that."""
    written = {key.strip().lower(): key for key in keys}
    paths: list[tuple[str, str, Sequence[str]]] = []
    for name in names:
        outer, *inner = name.split(".")
        if key := name if name in keys else written.get(name.lower()):
            paths.append((name, key, ()))
        elif key := written.get(outer.lower()):
            paths.append((name, key, inner))
    return paths


def find(columns: Columns, names: tuple[str, ...]) -> tuple[str | None, Any]:
    """The first of these names that has a value, and the value."""
    for name, key, inner in _paths(tuple(columns), names):
        value = columns[key]
        for part in inner:
            value = structure(value) if isinstance(value, str) else value
            value = value.get(part) if isinstance(value, dict) else None
        if value.strip() if isinstance(value, str) else value not in EMPTY and value == value:
            return name, value
    return None, None


@functools.lru_cache(maxsize=1024)
def _narrowed(names: tuple[str, ...], keys: tuple[str, ...]) -> tuple[str, ...]:
    """Without the vague names that one of these columns outranks."""
    best = next((names.index(name) for name, _, _ in _paths(keys, names)), len(names))
    return tuple(name for rank, name in enumerate(names) if rank <= best or name not in VAGUE)


def missing(what: str, columns: Columns, names: tuple[str, ...]) -> Unusable:
    if empty := _paths(tuple(columns), names):
        return Unusable(f"no {what}", f"`{empty[0][1]}` is empty")
    fix = f"; name the right one in `{what}`, beside `path`" * (what != "response")
    return Unusable(f"no {what}", f"its columns are {', '.join(columns):.200}{fix}")


def _without_nulls(mapping: Columns) -> Columns:
    """Arrow gives each mapping in a column the keys of all the others, as nulls."""
    return {key: value for key, value in mapping.items() if value is not None}


def _message(turn: Any) -> dict[str, Any]:
    turn = _without_nulls(turn) if isinstance(turn, dict) else {}
    content = turn.get("content", "" if "tool_calls" in turn else None)
    if isinstance(content, list) and all(isinstance(part, dict) for part in content):
        texts = [part.get("text") for part in content]
        content = "".join(texts) if all(isinstance(text, str) for text in texts) else None
    if not isinstance(content, str) or not isinstance(turn.get("role"), str):
        raise Unusable("bad prompt", "it must be text, or messages with a role and text as content")
    turn["content"] = content
    return turn


def _naming_function(prompt: str, columns: Columns) -> str:
    """MBPP names the function only in its tests. With all of them shown, a table would pass."""
    tests = find(columns, ("test_list",))[1]
    tests = structure(tests) if isinstance(tests, str) else tests
    if not tests or not isinstance(tests, list):
        return prompt
    test = min(map(str, tests), key=len)
    named = set(CALLED.findall(test)).intersection(re.findall(r"(\w+)[(`]", prompt))
    if test in prompt or named.difference(dir(builtins)):
        return prompt
    return f"{prompt}\nYour code should pass this test:\n{test}"


def _prompt(name: str, prompt: Any, columns: Columns) -> Prompt:
    if isinstance(prompt, str) and prompt.startswith("[") and '"role"' in prompt.replace("'", '"'):
        prompt = structure(prompt)
    if not isinstance(prompt, str):
        messages = [_message(turn) for turn in (prompt if isinstance(prompt, list) else [None])]
        if messages[-1]["role"] == "assistant":
            raise Unusable("bad prompt", "it ends in an assistant message, which tells the answer")
        if not messages[-1]["content"].strip():
            raise Unusable("no prompt", "its last message is empty")
        messages[-1]["content"] = _naming_function(messages[-1]["content"], columns)
        return messages
    if name == "input" and find(columns, ("instruction",))[0]:
        raise Unusable("no prompt", "`input` lacks the `instruction`; join them in one column")
    starter = name == "question" and columns.get("starter_code")
    if isinstance(starter, str) and starter.strip() not in prompt:
        return f"{prompt}\n\nStart from this code:\n```python\n{starter.rstrip()}\n```"
    return _naming_function(prompt, columns)


class Layout:
    """Makes rows of one source's records. `used` gathers the names of the columns it took."""

    def __init__(self, source: Source, reward: Reward, place: int = 0) -> None:
        self._source, self._place = source, place
        self._is_maths, self._needs_answer = reward.uses("math"), reward.needs_answer
        self._reads_tests, self._needs_tests = reward.reads_tests, reward.needs_tests
        self._keys: tuple[str, ...] = ()
        self._has_task, self.code_as_maths = False, 0
        self._prompts: tuple[str, ...] = (source.prompt,) if source.prompt else PROMPTS
        self._answers: tuple[str, ...] = (source.answer,) if source.answer else ANSWERS
        names = (*self._prompts, *self._answers, "response")
        self.names = {part.lower() for name in names for part in (name, name.partition(".")[0])}
        self.used: dict[tuple[str | None, str | None], None] = {}

    def _notice(self, keys: tuple[str, ...]) -> None:
        """A column that any row has is one of the whole source, as it would be in a table."""
        self._keys, self._has_task = keys, bool(_paths(keys, TASKS))
        left = _narrowed(self._prompts, keys), _narrowed(self._answers, keys)
        self._prompts, self._answers = left
        for taken in self.used:
            for what, name, names in zip(FIELDS, taken, left, strict=True):
                if name and name not in names:
                    raise InputError(
                        f"{self._source.path}: only some rows have `{_paths(keys, names)[0][0]}`, "
                        f"and others `{name}`; name the right one in `{what}`, beside `path`"
                    )

    def row(self, columns: Columns, checked: bool = True) -> Row:
        """Unless `checked`, it may lack a prompt, or what its reward needs."""
        if (keys := tuple(columns)) != self._keys:
            self._notice(keys)
        prompt_name, prompt = find(columns, self._prompts)
        answer_name, answer = find(columns, self._answers)
        if not prompt_name and checked:
            raise missing("prompt", columns, self._prompts)
        prompt = _prompt(prompt_name, prompt, columns) if prompt_name else ""
        if answer_name == "solutions" and isinstance(answer, str):
            answer = structure(answer)
        answer = _without_nulls(answer) if isinstance(answer, dict) else answer
        worked = answer_name in SOLUTIONS and not self._source.answer
        tested, flaw = False, None
        try:
            if cases := cases_of(None if worked else answer, columns):
                tested = True
                if checked and self._reads_tests:
                    check_runnable(cases)
        except ValueError as error:
            flaw = str(error)
        task = self._has_task and str(find(columns, TASKS)[1]).lower()
        untested_taco = answer_name == "solutions" and "input_output" in columns and task != "math"
        called_code = task in ("code", "coding") or untested_taco
        # As for the grader, tests make a row code. Nor are reference programs an answer in maths.
        is_code = tested or bool(flaw) or (called_code and (worked or answer is None))
        if is_code and worked and self._reads_tests:
            answer_name = answer = None
        row = Row(prompt, answer, columns, self._place)
        if not checked:
            return row
        # Beside an `answer`, a column called `test` that holds no tests means something else.
        if is_code and self._is_maths and (tested or answer_name != "answer"):
            raise Unusable("code under `reward: math`", "set `reward` to `code`, or to `auto`")
        if self._needs_tests or (is_code and self._reads_tests):
            if flaw:
                raise Unusable("bad tests", flaw)
            if not tested:
                raise Unusable("no tests", f"its columns are {', '.join(columns):.200}")
        elif (answer is None or called_code) and self._needs_answer:
            if answer is None:
                raise missing("answer", columns, self._answers)
            self.code_as_maths += 1
        self.used[prompt_name, answer_name] = None
        return row

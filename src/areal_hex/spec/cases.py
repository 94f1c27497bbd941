"""A row's tests for a program, from any of the layouts that data sets use."""

import contextlib
import functools
import json
import keyword
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

PROGRAM_MB = 1024  # of memory, unless the reward sets `memory_mb`
STATEMENT = r"from \S+ import |import [\w.]+(?:$|,| as )|def |class \w+[(:]|@\w|\w+ = "
# Code in a prompt runs from a statement to a fence, or to prose at the start of a line.
CODE = re.compile(
    rf"""^(?={STATEMENT})(?:[\w ]+|("{{3}}|'{{3}})(?s:.*?)\1|(?!```).|\n(?=[\s)#]|{STATEMENT}))*""",
    re.M,
)
TESTS = re.compile(
    r"""\A\s*+[\[{].*?("inputs?"\s*:|assert)|(^|[:;])[ \t]*+assert[ (]|\bassert\w+\(""", re.M | re.S
)


class Printed(NamedTuple):
    """Given this standard input, the program prints this output."""

    input: str
    output: str


class Returned(NamedTuple):
    """Given these arguments, the program's function returns one of `accepted`."""

    arguments: list[Any]
    accepted: list[Any]


class Asserted(NamedTuple):
    """This code runs to its end."""

    code: str


class Cases(NamedTuple):
    """`given` is code that the program and the tests may both rely on; it may begin `function`."""

    tests: list[Printed] | list[Returned] | list[Asserted]
    function: str = ""
    given: str = ""


@functools.lru_cache(maxsize=4)  # each response of a group brings the same megabytes
def _loaded(text: str, what: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{what} is not valid JSON: {error}") from None


def _text(value: Any, what: str) -> str:
    if isinstance(value, str):
        return value
    lines = value if isinstance(value, list) else [value]
    if not all(isinstance(line, str | int | float) for line in lines):
        raise ValueError(f"{what} must be text or a list of lines, not {value!r:.60}")
    return "\n".join(map(str, lines))


def _pairs(inputs: Any, outputs: Any, function: Any, column: str, unwrap: bool) -> Cases:
    if not isinstance(inputs, list) or not isinstance(outputs, list):
        raise ValueError(f"{column} needs the lists 'inputs' and 'outputs'")
    if len(inputs) != len(outputs):
        raise ValueError(f"{column} has {len(inputs)} inputs but {len(outputs)} outputs")
    pairs = zip(inputs, outputs, strict=True)
    if not function:
        what = f"without a function's name, each input and output in {column}"
        return Cases([Printed(_text(given, what), _text(wanted, what)) for given, wanted in pairs])
    # APPS and TACO wrap the results of some problems in lists, and do not say of which.
    wrapped = unwrap and all(isinstance(output, list) and len(output) == 1 for output in outputs)
    calls = []
    for given, wanted in pairs:
        if isinstance(given, str):  # LiveCodeBench: a line of JSON for each argument
            given = [_loaded(line, f"an argument in {column}") for line in given.splitlines()]
            if isinstance(wanted, str):
                wanted = _loaded(wanted, f"an output in {column}")
        if not isinstance(given, list):
            raise ValueError(f"each input in {column} must be a list of arguments")
        calls.append(Returned(given, [wanted[0], wanted] if wrapped else [wanted]))
    return Cases(calls, str(function))


def _prompt_code(row: Mapping[str, Any], function: str) -> str:
    """The code in a prompt that begins `function`, without the messages and prose around it."""
    for column in ("prompt", "messages", "question", "problem"):
        prompt = row.get(column)
        if isinstance(prompt, str) and prompt.startswith("[{"):
            with contextlib.suppress(ValueError):
                prompt = _loaded(prompt, column)
        while isinstance(prompt, list | dict) and prompt:  # the last message, or its last part
            prompt = (
                prompt[-1]
                if isinstance(prompt, list)
                else prompt.get("content", prompt.get("text"))
            )
        runs = [found[0] for found in CODE.finditer(prompt)] if isinstance(prompt, str) else []
        if any(f"\ndef {function}(" in f"\n{run}" for run in runs):
            return "\n".join(
                run for run in runs if "def " in run or run.startswith(("from", "import"))
            )
    return ""


def _assertions(pieces: list[str], column: str, row: Mapping[str, Any]) -> Cases:
    function = str(row.get("entry_point") or "")
    given = _text(row.get("test_imports") or "", "test_imports")
    if function:
        given += "\n" + _prompt_code(row, function)
    setup, tests = _text(row.get("test_setup_code") or "", "test_setup_code"), []
    if not any("assert" in piece or "raise" in piece for piece in pieces):
        raise ValueError(f"{column} asserts nothing")
    # Items after the last assertion would be the setup of nothing, so they run with it.
    last = max((place for place, piece in enumerate(pieces) if "assert" in piece), default=0)
    for place, piece in enumerate([*pieces[:last], "\n".join(map(str.strip, pieces[last:]))]):
        if place < last and "assert" not in piece:
            setup += "\n" + piece
            continue
        if function and "def check(" in piece and "\ncheck(" not in piece:
            piece += f"\ncheck({function})"
        tests.append(Asserted(f"{setup}\n{piece.strip()}"))
    return Cases(tests, function if function.isidentifier() else "", given)


def _read(value: Any, column: str, row: Mapping[str, Any]) -> Cases:
    if isinstance(value, str) and (column == "input_output" or value.lstrip()[0] in "[{"):
        value = _loaded(value, column)
    function = row.get("fn_name") or row.get("entry_point")
    if not value:
        return Cases([])
    if isinstance(value, dict):
        function = value.get("fn_name") or row.get("fn_name")
        return _pairs(value.get("inputs"), value.get("outputs"), function, column, unwrap=True)
    items = value if isinstance(value, list) else [value]
    if all(isinstance(item, str) for item in items):
        return _assertions(items, column, row)
    if all(isinstance(item, dict) and "input" in item and "output" in item for item in items):
        inputs, outputs = ([item[key] for item in items] for key in ("input", "output"))
        return _pairs(inputs, outputs, function, column, unwrap=False)
    raise ValueError(f"{column} must list either assertions or objects with 'input' and 'output'")


def tested_names(cases: Cases) -> set[str]:
    """What the tests call and do not define."""
    if cases.function:
        return {cases.function}
    code = "\n".join(test.code for test in cases.tests if isinstance(test, Asserted))
    own = re.findall(r"\b(?:def|class) (\w+)", code)
    return set(re.findall(r"(?<![\w.])(\w++)\(", code)).difference(own, keyword.kwlist)


def _holds_tests(answer: Any) -> bool:
    """Tells tests from an answer in maths, which may also be a list or begin with a brace."""
    if isinstance(answer, list):
        return any(map(_holds_tests, answer))
    if isinstance(answer, str):  # the pattern alone would double the time to check GSM8K
        return ("assert" in answer or "input" in answer) and bool(TESTS.search(answer))
    return isinstance(answer, dict) and ("inputs" in answer or "input" in answer)


def _in_columns(row: Mapping[str, Any]) -> Cases | None:
    for column in ("tests", "input_output", "test_list", "test"):
        value = row.get(column)
        # Other text, such as "AMC 12", names an exam.
        sign = r"\S" if column == "input_output" else r"^\s*[\[{]|\w\(|assert"
        could_be = isinstance(value, str) and re.search(sign, value)
        if (could_be or isinstance(value, list | dict)) and (
            cases := _read(value, column, row)
        ).tests:
            return cases
    return None


def _solves(answer: Cases, cases: Cases) -> bool:
    """Whether the answer is a reference program for these tests, which happens to assert."""
    code = "\n".join(test.code for test in answer.tests if isinstance(test, Asserted))
    defined = tested_names(cases).intersection(re.findall(r"\b(?:def|class) (\w+)", code))
    return bool(code and (defined or isinstance(cases.tests[0], Printed)))


def cases_of(answer: Any, columns: Mapping[str, Any]) -> Cases | None:
    """None if the row has no tests. Raises ValueError if it has some that cannot be used."""
    row = {name.lower(): value for name, value in columns.items()}
    cases = _in_columns(row)
    if _holds_tests(answer) and (answered := _read(answer, "the answer", row)).tests:
        return cases if cases and _solves(answered, cases) else answered
    return cases

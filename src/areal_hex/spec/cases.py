"""A row's tests for a program, from any of the layouts that data sets use."""

import functools
import json
from collections.abc import Mapping
from typing import Any, NamedTuple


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


def _assertions(pieces: list[str], column: str, row: Mapping[str, Any]) -> Cases:
    function = str(row.get("entry_point") or "")
    given = _text(row.get("test_imports") or "", "test_imports")
    if function and isinstance(prompt := row.get("prompt"), str) and f"def {function}(" in prompt:
        given += "\n" + prompt
    setup, tests = _text(row.get("test_setup_code") or "", "test_setup_code"), []
    for piece in pieces:
        if "assert" not in piece:
            setup += "\n" + piece
            continue
        if function and "def check(" in piece and "\ncheck(" not in piece:
            piece += f"\ncheck({function})"
        tests.append(Asserted(f"{setup}\n{piece.strip()}"))
    if not tests:
        raise ValueError(f"{column} asserts nothing")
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


def _holds_tests(answer: Any) -> bool:
    """Tells tests from an answer in maths, which may also be a list or begin with a brace."""
    first = answer[0] if isinstance(answer, list) and answer else answer
    if isinstance(first, str):
        start = first.lstrip()
        is_json = start.startswith(("{", "[")) and ('"input' in start or '"assert' in start)
        return is_json or start.startswith("assert ") or "\nassert " in start
    return isinstance(first, dict) and ("inputs" in first or "input" in first)


def cases_of(answer: Any, columns: Mapping[str, Any]) -> Cases | None:
    """None if the row has no tests. Raises ValueError if it has some that cannot be used."""
    row = {name.lower(): value for name, value in columns.items()}
    for column in ("tests", "input_output", "test_list", "test"):
        value = row.get(column)
        if value and not (isinstance(value, str) and value.isspace()):
            cases = _read(value, column, row)
            if cases.tests:
                return cases
    if _holds_tests(answer) and (cases := _read(answer, "the answer", row)).tests:
        return cases
    return None

"""The model's program in its confined process: run as a script, or called by the judge."""

import atexit
import builtins
import contextlib
import linecache
import operator
import os
import random
import sys
import threading
import traceback
import types
from typing import Any

from areal_hex.rewards.code.channel import Channel, lineage

FILE = "solution.py"
STREAMS = {"/dev/stdin": 0, "/dev/stdout": 1, "/dev/stderr": 2, "/dev/null": 2}
OPERATIONS: dict[str, Any] = {
    operation.__name__: operation
    for operation in (
        operator.call,
        operator.getitem,
        getattr,
        setattr,
        isinstance,
        bool,
        len,
        iter,
        next,
        str,
        repr,
    )
}


def _open(file: Any, *arguments: Any, **options: Any) -> Any:
    return open(os.dup(STREAMS[file]) if file in STREAMS else file, *arguments, **options)


def _module(name: str) -> dict[str, Any]:
    module = sys.modules[name] = types.ModuleType(name)
    vars(module).update(open=_open, __file__=FILE, __builtins__=builtins)
    return vars(module)


def run(source: str, as_tool: bool) -> int:
    """Does what `python solution.py` does, without the time that Python takes to shut down."""
    names, status = _module("__main__"), 0
    if as_tool:
        random.seed()
        sys.stdout.reconfigure(line_buffering=True)  # type: ignore[union-attr]
    try:
        exec(compile(source, FILE, "exec"), names)
    except SystemExit as stop:
        status = int(stop.code not in (None, 0))
        if isinstance(stop.code, str):
            print(stop.code, file=sys.stderr)
    except BaseException as error:
        status = 1
        linecache.cache[FILE] = (0, None, source.splitlines(keepends=True), FILE)
        traceback.print_exception(
            type(error), error, error.__traceback__ and error.__traceback__.tb_next
        )
    threading._shutdown()  # type: ignore[attr-defined]
    atexit._run_exitfuncs()
    for file in (sys.stdout, sys.__stdout__, sys.stderr):
        with contextlib.suppress(Exception):  # it may have been closed or replaced
            file.flush()  # type: ignore[union-attr]
    names.clear()  # flushes the files that the program left open
    return status


def serve(descriptor: int, given: types.CodeType, as_builtins: bool, code: types.CodeType) -> None:
    """Answers the judge. What is given `as_builtins` is never taken for the program's own."""
    names = _module("solution")
    exec(given, vars(builtins) if as_builtins else names)
    with contextlib.suppress(BaseException):  # an example of its use may fail, or exit
        exec(code, names)
    objects, numbers = list[Any](), dict[int, int]()

    def find(name: str, or_method: bool) -> Any:
        if or_method and hasattr(names.get("Solution"), name):
            return getattr(names["Solution"](), name)
        return names[name]

    def number_of(value: Any) -> int:
        if id(value) not in numbers:
            numbers[id(value)] = len(objects)
            objects.append(value)
        return numbers[id(value)]

    operations = {**OPERATIONS, "find": find}
    channel = Channel(descriptor, number_of, objects.__getitem__)
    while True:
        operation, arguments, options = channel.receive()
        try:
            result = operations[operation](*arguments, **options)
        except Exception as error:
            channel.send(lineage(type(error)), str(error), [])
        else:
            channel.send(None, result, arguments if result is None else [])

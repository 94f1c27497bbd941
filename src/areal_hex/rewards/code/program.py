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

from areal_hex.rewards.code.channel import Channel

FILE = "solution.py"
STREAMS = {"/dev/stdin": 0, "/dev/stdout": 1, "/dev/stderr": 2, "/dev/null": 2}
OPERATIONS: dict[str, Any] = {
    operation.__name__: operation
    for operation in (operator.call, operator.getitem, getattr, setattr, bool, len, iter, next)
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


def serve(descriptor: int, given: types.CodeType, source: str) -> None:
    """Answers the judge, to whom the program's module is object 0."""
    names = _module("solution")
    exec(given, names)
    exec(compile(source, FILE, "exec"), names)
    objects, numbers = [sys.modules["solution"]], dict[int, int]()

    def number_of(value: Any) -> int:
        if id(value) not in numbers:
            numbers[id(value)] = len(objects)
            objects.append(value)
        return numbers[id(value)]

    channel = Channel(descriptor, number_of, objects.__getitem__)
    while True:
        operation, arguments, options = channel.receive()
        try:
            result = OPERATIONS[operation](*arguments, **options)
        except Exception as error:
            kinds = [kind for kind in type(error).__mro__ if kind.__module__ == "builtins"]
            channel.send(kinds[0].__name__, str(error), [])
        else:
            channel.send(None, result, arguments if result is None else [])

"""Runs a program against a row's tests, each in fresh processes, until the first failure."""

import builtins
import functools
import os
import re
import signal
import socket
import tempfile
import time
from collections.abc import Mapping
from typing import Any

from areal_hex.rewards.code import judge
from areal_hex.rewards.code.extract import program_in
from areal_hex.rewards.code.matching import same_output
from areal_hex.rewards.code.sandbox import Limits, SandboxError, Zygote, started, wait, zygote_with
from areal_hex.spec.assertions import compiled, compiled_given, compiled_test
from areal_hex.spec.cases import PROGRAM_MB, Asserted, Cases, Printed, Returned, cases_of
from areal_hex.spec.errors import InputError

OUTPUT_BYTES = 16 << 20
SHOWN_CHARACTERS = 4000
# Too slow to import for each test, and too large to fork for programs that do not want them.
HEAVY = ("numpy", "sympy")
# Problems that name a function come from sites where these need no import.
TAKEN_FOR_GRANTED = """
import bisect, collections, functools, heapq, itertools, math, re, string, sys
from typing import *
from bisect import *
from collections import *
from functools import *
from heapq import *
from itertools import *
from math import ceil, comb, floor, gcd, inf, sqrt
bisect = partial(bisect)  # both the function and the module
vars(bisect).update(vars(sys.modules["bisect"]))
"""
PROBE = """
import csv, os, socket
for name, attempt in {{
    "read your files": lambda: open({file!r}),
    "write files": lambda: os.mkdir({file!r} + ".folder") or os.rmdir({file!r} + ".folder"),
    "read other processes": lambda: open("/proc/{pid}/environ"),
    "send signals": lambda: os.kill({pid}, 0),
    "open sockets": socket.socket,
    "start processes": lambda: os.fork() or os._exit(0),
    "exceed their memory": lambda: bytes({memory} << 21),
}}.items():
    try:
        attempt()
        print("programs can", name)
    except (OSError, MemoryError):
        pass
print("confined")
"""


def _zygote_for(code: str) -> Zygote:
    return zygote_with(tuple(name for name in HEAVY if name in code))


def _function_of(cases: Cases) -> str:
    """A program replaces one of Python's own functions, such as `sum`, only if asked to."""
    first = cases.tests[0]
    if cases.function or not isinstance(first, Asserted):
        return cases.function
    direct = re.fullmatch(r"\s*assert (\w+)\([^(]*", first.code)
    return direct[1] if direct and hasattr(builtins, direct[1]) else ""


def _prints(zygote: Zygote, source: str, test: Printed, limits: Limits) -> bool:
    text, wanted = (part.encode(errors="replace") for part in test)
    limits = limits._replace(output=max(limits.output, 2 * len(wanted)))
    text = text.replace(b"\r\n", b"\n").removesuffix(b"\n") + b"\n"
    with started(zygote, ("script", source, False), limits, text) as program:
        exceeded = wait(limits, program)
    return not exceeded and program.status == 0 and same_output(program.output, wanted)


def _satisfies(
    zygote: Zygote, source: str, cases: Cases, test: Returned | Asserted, limits: Limits
) -> bool:
    try:
        code = compiled(source)
    except ValueError:
        return False
    is_call = isinstance(test, Returned)
    given = compiled_given(TAKEN_FOR_GRANTED if is_call else cases.given)
    check = tuple(test) if isinstance(test, Returned) else (test.code, *compiled_test(test.code))
    left, right = socket.socketpair()
    with (
        left,
        right,
        started(zygote, ("functions", given, is_call, code), limits, b"", left) as program,
        started(zygote, ("judge", given, _function_of(cases), check), limits, b"", right) as tester,
    ):
        exceeded = wait(limits, tester, program)
    if tester.status == judge.UNUSABLE:
        raise ValueError(tester.errors.decode(errors="replace")[-300:])
    return not exceeded and tester.status == judge.PASSED


def score(
    response: str,
    answer: Any,
    row: Mapping[str, Any],
    *,
    test_seconds: float = 10.0,
    total_seconds: float = 50.0,
    memory_mb: int = PROGRAM_MB,
) -> float:
    """1 if the response's program passes every test within its limits; else 0."""
    limits = Limits(test_seconds, memory_mb << 20, OUTPUT_BYTES, time.monotonic() + total_seconds)
    if (cases := cases_of(answer, row)) is None:
        raise ValueError("the row has no tests")
    check_isolation()
    if not (source := program_in(response, cases)):
        return 0.0
    zygote = _zygote_for(source)
    for test in cases.tests:
        if isinstance(test, Printed):
            passed = _prints(zygote, source, test, limits)
        else:
            passed = _satisfies(zygote, source, cases, test, limits)
        if not passed or time.monotonic() > limits.deadline:
            return 0.0
    return 1.0


def _run(source: str, seconds: float) -> str:
    limits = Limits(seconds, PROGRAM_MB << 20, OUTPUT_BYTES, time.monotonic() + 4 * seconds + 10)
    with started(_zygote_for(source), ("script", source, True), limits, None) as program:
        exceeded = wait(limits, program)
    text = program.output.decode(errors="replace")
    if len(text) > SHOWN_CHARACTERS:
        text = f"{text[: SHOWN_CHARACTERS // 2]}\n[...]\n{text[-SHOWN_CHARACTERS // 2 :]}"
    if exceeded or program.status < 0:
        text += f"\n[stopped: {exceeded or signal.strsignal(-program.status)}]"
    return text


def run_python(source: str, seconds: float = 10.0) -> str:
    """What a script printed, with its error if any. The middle of a long text is left out."""
    check_isolation()
    return _run(source, seconds)


@functools.cache
def check_isolation() -> None:
    """Raises InputError unless a program runs here, and fails at each thing that it must not do."""
    with tempfile.NamedTemporaryFile() as file:
        try:
            said = _run(PROBE.format(file=file.name, pid=os.getpid(), memory=PROGRAM_MB), 10)
        except SandboxError as error:
            said = str(error)
    if said != "confined\n":
        found = "; ".join(said.removesuffix("confined\n").splitlines()[-7:])
        raise InputError(
            f"model-written code cannot be isolated on {socket.gethostname()}: {found}. It needs "
            "seccomp, and either Landlock (Linux 5.13, with 'landlock' in the boot option lsm=) or "
            "user namespaces (sysctl user.max_user_namespaces above 0). Ask your administrator for "
            "one of them, or grade on other nodes"
        )

"""Starts confined processes through a zygote, and holds them to their limits."""

import contextlib
import marshal
import math
import os
import select
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from areal_hex.rewards.code.confine import call_libc

MFD_CLOEXEC = 1
MAX_THREADS = 64
TICK = 0.02
START_SECONDS = 120
START = """
import sys
sys.path.insert(0, sys.argv[1])
from areal_hex.rewards.code import zygote
sys.path[:] = sys.path[1:] + sys.argv[3:]
zygote.main(sys.argv[2].split())
"""


class SandboxError(Exception):
    """The sandbox failed, which says nothing about the program."""


class Limits(NamedTuple):
    seconds: float
    memory: int
    output: int
    deadline: float  # on the monotonic clock


def _memory_file(content: bytes = b"") -> int:
    descriptor = call_libc("memfd_create", b"areal-hex", MFD_CLOEXEC)  # uv's Python has none in os
    os.pwrite(descriptor, content, 0)
    return descriptor


def _content(descriptor: int) -> bytes:
    return os.pread(descriptor, os.fstat(descriptor).st_size, 0)


class Zygote:
    def __init__(self, modules: tuple[str, ...]) -> None:
        packages = [path for path in sys.path if path.endswith(("site-packages", "dist-packages"))]
        command = [sys.executable, "-S", "-P", "-B", "-Xutf8", "-c", START]
        command += [str(Path(__file__).parents[3]), " ".join(modules), *packages]
        environment = {
            "LD_LIBRARY_PATH": os.environ.get("LD_LIBRARY_PATH", ""),  # Python itself may need it
            "PYTHONHASHSEED": "0",
            "MALLOC_ARENA_MAX": "1",  # each thread's own would take 64 MB of the limit
        }
        self._control, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        self._control.settimeout(START_SECONDS)
        self._lock = threading.Lock()
        with theirs:
            self.process = subprocess.Popen(
                command,
                stdin=theirs.fileno(),
                stdout=subprocess.DEVNULL,
                stderr=subprocess.PIPE,
                cwd="/",
                env=environment,
                start_new_session=True,
            )

    def ask(self, message: Any, descriptors: list[int]) -> int:
        with self._lock:
            try:
                socket.send_fds(self._control, [marshal.dumps(message)], descriptors)
                return int(marshal.loads(self._control.recv(64)))
            except BaseException as error:  # after any interruption, answers would be out of step
                self.process.kill()
                self.process.wait()
                if not isinstance(error, OSError | EOFError):
                    raise
                assert self.process.stderr
                said = self.process.stderr.read().decode(errors="replace").splitlines()
                reason = (
                    said[-1] if said else f"the interpreter that runs programs is gone: {error}"
                )
                raise SandboxError(reason.removeprefix("OSError: ")) from None


_zygotes: dict[tuple[str, ...], Zygote] = {}
os.register_at_fork(after_in_child=_zygotes.clear)


def zygote_with(modules: tuple[str, ...]) -> Zygote:
    if modules not in _zygotes or _zygotes[modules].process.poll() is not None:
        _zygotes[modules] = Zygote(modules)
    return _zygotes[modules]


class Child:
    """`status`, `output` and `errors` are set once it has ended."""

    def __init__(self, pid: int, lifeline: socket.socket) -> None:
        self.pid, self.lifeline = pid, lifeline
        self.status, self.output, self.errors = 0, b"", b""

    def usage(self) -> tuple[float, int, bool]:
        """Its CPU seconds, its threads, and whether it is waiting for something but a CPU."""
        fields = Path(f"/proc/{self.pid}/stat").read_text().rpartition(")")[2].split()
        ticks = int(fields[11]) + int(fields[12])
        return ticks / os.sysconf("SC_CLK_TCK"), int(fields[17]), fields[0] not in "RD"


@contextlib.contextmanager
def started(
    zygote: Zygote, task: tuple[Any, ...], limits: Limits, text: bytes | None, *more: socket.socket
) -> Iterator[Child]:
    """With `text` None, the child has no input and its errors go to its output."""
    with contextlib.ExitStack() as stack:
        files = [_memory_file(content) for content in (text or b"", b"", b"", marshal.dumps(task))]
        for file in files:
            stack.callback(os.close, file)
        if text is None:
            files[2] = files[1]
        ours, theirs = map(stack.enter_context, socket.socketpair())
        bounds = [math.ceil(limits.seconds) + 1, limits.memory, limits.output]
        child = Child(zygote.ask(bounds, files + [s.fileno() for s in (theirs, *more)]), ours)
        for given in (theirs, *more):
            given.close()
        try:
            yield child
        finally:
            child.status = zygote.ask(child.pid, [])
        child.output, child.errors = _content(files[1]), _content(files[2])


def wait(limits: Limits, first: Child, *others: Child) -> str | None:
    """Waits for `first` to end, or returns the limit that the children reached before.

    Time is what they compute or sleep, so that a busy machine does not count against them.
    """
    ended = select.poll()
    ended.register(first.lifeline, 0)
    computed = slept = 0.0
    while not ended.poll(TICK * 1000):
        seconds, threads, waiting = zip(*(c.usage() for c in (first, *others)), strict=True)
        if all(waiting) and sum(seconds) == computed:
            slept += TICK
        computed = sum(seconds)
        if max(threads) > MAX_THREADS:
            return f"more than {MAX_THREADS} threads"
        if computed + slept > limits.seconds or time.monotonic() > limits.deadline:
            return f"more than {limits.seconds:g} s"
    if not first.lifeline.recv(1):
        raise SandboxError("a process could not be confined")
    return None

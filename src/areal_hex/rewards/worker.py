"""A worker process. The user's code runs on its main thread, where signal handlers work."""

import asyncio
import functools
import inspect
import os
import signal
import socket
import sys
import traceback
from collections.abc import Awaitable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import msgspec

from areal_hex.rewards.calls import (
    LENGTH_BYTES,
    Call,
    Done,
    Failure,
    Outcome,
    Ready,
    Setup,
    Waiting,
    frame,
    timed_out,
    well_formed,
)
from areal_hex.rewards.loaded import Loaded
from areal_hex.rewards.sources import SOURCES, USERS
from areal_hex.spec.errors import InputError


def _crash(error: BaseException) -> Failure:
    places = [
        f" ({os.path.basename(frame.f_code.co_filename)}, line {line})"
        for frame, line in traceback.walk_tb(error.__traceback__)
        if frame.f_globals.get("__name__", "").startswith(USERS)
    ]
    cause = f"{type(error).__name__}: {error}"[:500]
    return Failure("crash", well_formed(cause + "".join(places[-1:])))


class Worker:
    def __init__(self, channel: socket.socket) -> None:
        self._channel, self._incoming = channel, channel.makefile("rb")
        self._loop = asyncio.new_event_loop()
        asyncio.set_event_loop(self._loop)
        self._waiting: dict[int, asyncio.Task[None]] = {}
        self._setup: Setup = self._receive(Setup)
        threads = sum(code.concurrency or 0 for code in self._setup.code.values())
        self._threads = ThreadPoolExecutor(threads or 1)

    def _receive(self, kind: Any) -> Any:
        if not (length := self._incoming.read(LENGTH_BYTES)):
            os._exit(0)
        return msgspec.msgpack.decode(self._incoming.read(int.from_bytes(length)), type=kind)

    def _send(self, message: object) -> None:
        self._channel.sendall(frame(message))

    def serve(self) -> None:
        SOURCES.update(self._setup.sources)
        try:
            self._loaded = Loaded(self._setup)
        except InputError as error:
            return self._send(Ready(refusal=well_formed(str(error))))
        self._send(
            Ready({n: loaded.traits for n, loaded in self._loaded.code.items()}, sources=SOURCES)
        )
        self._loop.add_reader(self._channel, self._loop.stop)
        while True:
            # The loop stands still during a plain function, which may want a loop of its own.
            if self._waiting:
                self._loop.run_forever()
            self._begin(*self._receive(tuple[int, Call]))

    def _begin(self, number: int, call: Call) -> None:
        logged: dict[str, Any] = {}
        try:
            if self._loaded.code[call.code].threaded:
                returned = self._loop.run_in_executor(self._threads, self._loaded.run, call, logged)
            else:
                returned = self._loaded.run(call, logged)
            if not inspect.isawaitable(returned):
                self._send(Done(number, self._loaded.read(call, returned, logged)))
                return
        except BaseException as error:
            self._send(Done(number, [_crash(error)]))
            return
        self._waiting[number] = self._loop.create_task(self._await(number, call, returned, logged))
        self._loop.call_soon(self._ask_for_more, number)

    def _ask_for_more(self, number: int) -> None:
        if number in self._waiting:
            self._send(Waiting())

    async def _await(self, number: int, call: Call, later: Awaitable[Any], logged: Any) -> None:
        seconds = self._setup.seconds
        timer = self._loop.call_later(seconds, lambda: self._end(number, [timed_out(seconds)]))
        try:
            outcomes = self._loaded.read(call, await later, logged)
        except BaseException as error:
            outcomes = [_crash(error)]
        timer.cancel()
        self._end(number, outcomes)

    def _end(self, number: int, outcomes: list[Outcome]) -> None:
        if self._waiting.pop(number, None):
            self._send(Done(number, outcomes))


def _unblock_signals() -> None:
    """Under SLURM they are blocked, so that roles outlive its warnings. We still do, but what the
    user's code starts can be terminated as usual."""
    for number in signal.pthread_sigmask(signal.SIG_BLOCK, ()):
        signal.signal(number, lambda *_: None)
        os.register_at_fork(after_in_child=functools.partial(signal.signal, number, signal.SIG_DFL))
    signal.pthread_sigmask(signal.SIG_SETMASK, ())


if __name__ == "__main__":
    _unblock_signals()
    descriptor = int(sys.argv[1])
    # If the user's children kept the channel open, our death would go unseen.
    os.set_inheritable(descriptor, False)
    null = os.open(os.devnull, os.O_RDWR)
    os.register_at_fork(after_in_child=lambda: os.dup2(null, descriptor, inheritable=False))
    Worker(socket.socket(fileno=descriptor)).serve()

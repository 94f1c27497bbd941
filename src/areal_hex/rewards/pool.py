"""Worker processes that can be killed. Each takes another call whenever its last one waits."""

import asyncio
import contextlib
import itertools
import os
import signal
import socket
import subprocess
import sys
import time
from collections import deque
from dataclasses import dataclass, field
from typing import Any

import msgspec
import psutil

from areal_hex.rewards import calls
from areal_hex.rewards.calls import Call, Done, Failure, Outcome, Ready, Setup, Traits, Waiting
from areal_hex.spec.errors import InputError

START_SECONDS = 600
GRACE_SECONDS = 1  # for a worker to report the time-out of a call that waits
_decode = msgspec.msgpack.Decoder(Ready | Waiting | Done).decode


class Lost(Exception):
    """The worker went, maybe for another call's fault. A `suspect` call was under way in it."""

    def __init__(self, suspect: bool) -> None:
        self.suspect = suspect


@dataclass
class _Pending:
    call: Call
    alone: bool
    future: "asyncio.Future[tuple[list[Outcome], Worker | None]]" = field(
        default_factory=asyncio.Future
    )
    timer: asyncio.TimerHandle | None = None


class Worker:
    def __init__(self) -> None:
        self._socket, theirs = socket.socketpair()
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", "areal_hex.rewards.worker", str(theirs.fileno())],
                pass_fds=[theirs.fileno()],
                stdin=subprocess.DEVNULL,
                stdout=2,
                process_group=0,
            )
        # However we end, this ends the worker's group, even one that is stuck in C code.
        self._guard = subprocess.Popen(
            "read _; kill -9 0", shell=True, stdin=subprocess.PIPE, process_group=self._process.pid
        )
        self.running: dict[int, _Pending] = {}
        self.queue: deque[_Pending] = deque()
        self.latest: int | None = None  # the call that has neither ended nor begun to wait
        self.taken = -1  # when it last took a call that any worker could
        self.retired = self.hung = False
        self.began = 0.0  # on the latest call

    @property
    def is_free(self) -> bool:
        return self.latest is None and not self.queue and not self.retired

    async def start(self, setup: Setup) -> Ready:
        self._reader, self.writer = await asyncio.open_unix_connection(sock=self._socket)
        self.writer.write(calls.frame(setup))
        try:
            ready = await asyncio.wait_for(self.receive(), START_SECONDS)
        except TimeoutError:
            return Ready(refusal=f"the reward's imports take more than {START_SECONDS} s")
        return ready or Ready(refusal=f"{self.kill()} as it imported the reward")

    async def receive(self) -> Any:
        with contextlib.suppress(EOFError, ConnectionError, msgspec.DecodeError):
            length = int.from_bytes(await self._reader.readexactly(calls.LENGTH_BYTES))
            return _decode(await self._reader.readexactly(length))
        return None

    def kill(self) -> str:
        if self._process.returncode is None:
            self.retired = True
            strays = psutil.Process(self._process.pid).children(recursive=True)
            os.killpg(self._process.pid, signal.SIGKILL)
            for stray in strays:
                with contextlib.suppress(psutil.Error):
                    stray.kill()
            self._guard.communicate()
            with contextlib.suppress(OSError):
                self._socket.shutdown(socket.SHUT_RDWR)
        return f"the grader's process died with exit code {self._process.wait()}"


class Pool:
    def __init__(self, setup: Setup, size: int) -> None:
        self._setup, self._numbers, self.busy_seconds = setup, itertools.count(), 0.0
        self._queue: deque[_Pending] = deque()
        self._workers: set[Worker] = set()
        self._first: asyncio.Future[Ready] = asyncio.Future()
        self._tasks: set[asyncio.Task[None]] = set()
        for _ in range(size):
            self._add_worker()

    async def ready(self) -> dict[int, Traits]:
        if refusal := (await self._first).refusal:
            raise InputError(refusal)
        return self._first.result().traits

    async def call(
        self, call: Call, worker: Worker | None = None, alone: bool = False
    ) -> tuple[list[Outcome], Worker | None]:
        """Raises `Lost`. A call that runs `alone` has its worker to itself, so it has no excuse."""
        if worker and worker.retired:
            raise Lost(suspect=False)
        (worker.queue if worker else self._queue).append(pending := _Pending(call, alone))
        if worker:
            self._feed(worker)
        elif len(self._queue) == 1 and (free := [w for w in self._workers if w.is_free]):
            # In turn, since an episode stays with the worker that began it.
            self._feed(min(free, key=lambda worker: (len(worker.running), worker.taken)))
        return await pending.future

    async def close(self) -> None:
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)

    def _add_worker(self, delay: float = 0) -> None:
        self._tasks.add(task := asyncio.create_task(self._keep(delay)))
        task.add_done_callback(self._tasks.discard)

    async def _keep(self, delay: float) -> None:
        """One worker's life."""
        await asyncio.sleep(delay)
        try:
            worker = Worker()
        except OSError as error:
            return self._started(Ready(refusal=f"no process starts for a grader: {error}"))
        try:
            self._started(ready := await worker.start(self._setup))
            if ready.refusal:
                return None
            self._workers.add(worker)
            self._feed(worker)
            while message := await worker.receive():
                self._handle(worker, message)
            self._retire(worker)
            self._blame(worker, worker.kill())
        finally:
            worker.kill()
            worker.writer.close()

    def _started(self, ready: Ready) -> None:
        if not self._first.done():
            self._first.set_result(ready)
            self._setup.sources.update(ready.sources)
        if ready.refusal:
            while self._queue and not self._workers:
                _settle(self._queue.popleft(), [Failure("crash", ready.refusal)], None)
            self._add_worker(delay=1)

    def _feed(self, worker: Worker) -> None:
        if worker.latest is not None or worker.retired:
            return
        if not worker.queue and self._queue:
            worker.queue.append(self._queue.popleft())
            worker.taken = next(self._numbers)
        if worker.queue and not (worker.queue[0].alone and worker.running):
            worker.latest = number = next(self._numbers)
            worker.began = time.monotonic()
            worker.running[number] = pending = worker.queue.popleft()
            worker.writer.write(calls.frame((number, pending.call)))
            self._time(worker, pending, self._setup.seconds)

    def _time(self, worker: Worker, pending: _Pending, seconds: float) -> None:
        def expire() -> None:
            worker.hung = True
            worker.kill()

        pending.timer = asyncio.get_running_loop().call_later(seconds, expire)

    def _handle(self, worker: Worker, message: Waiting | Done) -> None:
        if isinstance(message, Waiting) or message.number == worker.latest:
            self.busy_seconds += time.monotonic() - worker.began
        if isinstance(message, Waiting):
            assert worker.latest is not None
            pending = worker.running[worker.latest]
            assert pending.timer
            pending.timer.cancel()
            self._time(worker, pending, self._setup.seconds + GRACE_SECONDS)
            worker.latest = worker.latest if pending.alone else None
        else:
            pending, first = worker.running.pop(message.number), message.outcomes[0]
            worker.latest = None if worker.latest == message.number else worker.latest
            if isinstance(first, Failure) and first.kind == "timeout":
                self._retire(worker)  # the call may have left threads or children behind
            if worker.retired and not worker.running:
                worker.kill()
            _settle(pending, message.outcomes, worker)
        self._feed(worker)

    def _retire(self, worker: Worker) -> None:
        if worker in self._workers:
            self._workers.remove(worker)
            self._add_worker()
        worker.retired = True
        while worker.queue:
            _settle(worker.queue.popleft(), Lost(suspect=False), worker)

    def _blame(self, worker: Worker, death: str) -> None:
        fault = calls.timed_out(self._setup.seconds) if worker.hung else Failure("crash", death)
        for pending in worker.running.values():
            _settle(pending, Lost(suspect=True) if len(worker.running) > 1 else [fault], worker)


def _settle(pending: _Pending, result: list[Outcome] | Lost, worker: Worker | None) -> None:
    if pending.timer:
        pending.timer.cancel()
    if pending.future.cancelled():
        return
    if isinstance(result, Lost):
        pending.future.set_exception(result)
    else:
        pending.future.set_result((result, worker))

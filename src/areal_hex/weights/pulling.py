"""A generator pulls the pieces that it lacks, and goes round a relay that is silent or slow."""

import contextlib
import logging
import socket
import threading
import time
from collections import deque
from collections.abc import Iterator
from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait

from areal_hex.spec.errors import RunError
from areal_hex.spec.run import Attempt
from areal_hex.weights import serving
from areal_hex.weights.changes import apply_changes
from areal_hex.weights.channel import Channel
from areal_hex.weights.pieces import NOTHING, Holding, Key, Piece
from areal_hex.weights.serving import COMING, GREETING, REPLY, REQUEST, WHOLE, stage_name
from areal_hex.wire import addresses
from areal_hex.wire.messages import TRAINER
from areal_hex.wire.sockets import Keys

STREAMS = 4
FASTER = 2  # how much faster one stream from the next source must be than all from this one
SHORTEST_TIMED_BYTES = 2**18  # shorter replies show only the latency


class Meter:
    """Bytes that arrived, and for how long any reply was on the wire."""

    def __init__(self) -> None:
        self.bytes = self._replies = self._open = 0
        self.moved = time.monotonic()
        self._seconds, self._lock = 0.0, threading.Lock()

    def add(self, size: int) -> None:
        with self._lock:
            self.bytes, self.moved = self.bytes + size, time.monotonic()

    @contextlib.contextmanager
    def reply(self) -> Iterator[None]:
        self._count(1)
        try:
            yield
        finally:
            self._count(-1)

    def _count(self, change: int) -> None:
        with self._lock:
            if not (self._open and self._open + change):
                self._seconds -= change * time.monotonic()
            self._open += change
            self._replies += change > 0

    @property
    def gb_per_s(self) -> float:
        timed = self.bytes > SHORTEST_TIMED_BYTES * self._replies
        return self.bytes / self._seconds / 1e9 if timed else 0


class Puller:
    """`relays` are the generators to ask before the trainer, in order."""

    def __init__(
        self, attempt: Attempt, holding: Holding, relays: list[str], seconds: float
    ) -> None:
        self._attempt, self._holding, self._relays, self._seconds = (
            attempt,
            holding,
            relays,
            seconds,
        )
        self._secret = Keys.read(attempt).role_secret
        self._addresses: dict[str, addresses.Address] = {}
        self._threads = ThreadPoolExecutor(STREAMS)
        self._sources: list[str] = []
        self.meter = Meter()  # of the last update
        self.link_gb_per_s = 0.0  # from the trainer, as last timed; only a pool's first knows it

    def pull(self, version: int) -> int:
        """Bring every piece to one version, this or a newer one, and return it."""
        holding, self._sources, self.meter = self._holding, [*self._relays, TRAINER], Meter()
        holding.filling = True
        try:
            while stale := holding.older_than(version := max(version, holding.newest)):
                try:
                    self._drain(deque(stale), version)
                except OSError as error:
                    self._addresses.clear()  # one that starts again has a new port
                    if self._sources[0] != TRAINER:
                        logging.warning("going round %s: %s", self._sources.pop(0), error)
                    else:
                        self._check_deadline(version, f": {error}")
                        time.sleep(serving.PATIENCE_SECONDS / 30)
        finally:
            holding.filling = False
        if not self._relays:
            self.link_gb_per_s = self.meter.gb_per_s or self.link_gb_per_s
        return version

    def _check_deadline(self, version: int, cause: str = "") -> None:
        stale = self._holding.older_than(version)
        if stale and time.monotonic() - self.meter.moved > self._seconds:
            relay = "" if self._sources[0] == TRAINER else f" through {self._sources[0]}"
            raise RunError(
                f"nothing of weights version {version} came from {stage_name(stale[0][0])}{relay} "
                f"for {self._seconds:g} s (timeouts.stall_seconds){cause}"
            )

    def _drain(self, todo: deque[Key], version: int) -> None:
        """Pull from the first source, until all is there, it fails, or a newer version shows."""
        channels: list[Channel] = []
        streams = [
            self._threads.submit(self._stream, todo, version, channels)
            for _ in range(min(STREAMS, len(todo)))
        ]
        rival = self._rival(todo, version)
        try:
            while True:
                done, running = wait(streams, serving.PATIENCE_SECONDS, FIRST_EXCEPTION)
                for stream in done:
                    stream.result()
                if not running:
                    return
                self._check_deadline(version)
                if next(rival, False):
                    raise TimeoutError(f"{self._sources[1]} is much faster")
        finally:
            todo.clear()
            while wait(streams, 0.01).not_done:
                for channel in channels:
                    channel.interrupt()

    def _stream(self, todo: deque[Key], version: int, channels: list[Channel]) -> None:
        with contextlib.ExitStack() as stack:
            opened: dict[str, Channel] = {}
            while key := _next(todo):
                if (server := _server(self._sources[0], key)) not in opened:
                    opened[server], _ = stack.enter_context(self._connect(server))
                    channels.append(opened[server])
                if self._fetch(opened[server], key, version, self.meter) > version:
                    todo.clear()  # the pieces so far first, while their changes are to be had

    def _rival(self, todo: deque[Key], version: int) -> Iterator[bool]:
        """Asked now and then during a long update: is the next source much faster than this one?

        Only one that has all of the version can be. It gets a single piece to show it, since a link
        that is slow for everyone must not be crossed twice.
        """
        if len(self._sources) == 1:
            return
        rival, last = self._sources[1], max(self._holding.pieces)
        with contextlib.suppress(OSError):
            complete = NOTHING
            while complete < version:
                with self._connect(_server(rival, last)) as (_, complete):
                    since, before = time.monotonic(), self.meter.bytes
                yield False
            if key := _next(todo):
                with self._connect(_server(rival, key)) as (channel, _):
                    began, trial = time.monotonic(), Meter()
                    self._fetch(channel, key, version, trial)
                now = time.monotonic()
                usual = (self.meter.bytes - before) / (now - since)
                yield trial.bytes / (now - began) > FASTER * usual

    @contextlib.contextmanager
    def _connect(self, server: str) -> Iterator[tuple[Channel, int]]:
        """Also gives the last version that the server had complete."""
        address = self._addresses.get(server) or addresses.reachable(self._attempt, server)
        if not address:
            raise ConnectionError("it has not started")
        self._addresses[server], patience = address, serving.PATIENCE_SECONDS
        with socket.create_connection((address.ip, address.port), patience) as connection:
            channel = Channel(connection, patience)
            channel.prove(self._secret, server, serving=False)
            (complete,) = channel.unpack(GREETING)
            if complete < self._holding.complete:
                raise ConnectionError("it has fallen behind")
            yield channel, complete

    def _fetch(self, channel: Channel, key: Key, version: int, meter: Meter) -> int:
        held, kind, changes = self._holding.pieces[key], COMING, None
        channel.send(REQUEST.pack(*key, held.version, version))
        while kind == COMING:
            kind, version, size = channel.unpack(REPLY)
        if not (size == held.values.nbytes if kind == WHOLE else 0 < size < held.values.nbytes):
            raise ConnectionError(f"it offered {size} bytes for a piece of {held.values.nbytes}")
        if kind == WHOLE:
            with meter.reply():
                channel.read_into(self._holding.withdraw(key), meter.add)
            if channel.read(1) != b"\1":
                return version + 1  # overwritten as it was sent
        else:
            with meter.reply():
                changes = channel.read(size, meter.add)
            try:
                apply_changes(self._holding.withdraw(key), changes)
            except ValueError as error:
                raise ConnectionError(f"it sent {error}") from None
        self._holding.put(key, Piece(held.values, version, changes))
        return version


def _server(source: str, key: Key) -> str:
    return stage_name(key[0]) if source == TRAINER else source


def _next(todo: deque[Key]) -> Key | None:
    with contextlib.suppress(IndexError):
        return todo.popleft()
    return None

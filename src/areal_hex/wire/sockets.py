"""The controller's socket and each role's link to it, encrypted and keyed with CURVE.

A link has two lanes, each a connection of its own. A control message may overtake tokens, and never
the other way round. A broken connection is never made again, since messages could be missing from
it: the role starts a new life instead.
"""

import functools
import logging
import time
from collections import defaultdict, deque
from collections.abc import Iterator
from typing import Any

import msgspec
import zmq
import zmq.asyncio
from zmq.auth.thread import ThreadAuthenticator

from areal_hex.spec.errors import RunError
from areal_hex.spec.run import Attempt, write_record
from areal_hex.wire import addresses
from areal_hex.wire.messages import CONTROLLER, BulkMessage, Gone, Hello, Message

PART_BYTES = 2**20  # the limit on a frame is also what a client without the key can make us hold
MOST_CONNECTING = 4096
CONTROL, BULK = 0, 1
LANES = {CONTROL: CONTROLLER, BULK: f"{CONTROLLER}-bulk"}

encode = msgspec.msgpack.Encoder().encode
decode = msgspec.msgpack.Decoder(Message).decode


class Keys(msgspec.Struct):
    hub_public: bytes
    hub_secret: bytes
    role_public: bytes
    role_secret: bytes

    @staticmethod
    def create(attempt: Attempt) -> None:
        keys = Keys(*zmq.curve_keypair(), *zmq.curve_keypair())
        write_record(attempt.path / "keys.json", keys, mode=0o600)

    @staticmethod
    def read(attempt: Attempt) -> "Keys":
        return msgspec.json.decode((attempt.path / "keys.json").read_bytes(), type=Keys)

    def callback(self, domain: str, key: bytes) -> bool:
        """pyzmq asks this whether to let a client in."""
        return key == self.role_public


def _socket(context: zmq.Context, kind: int, lane: int) -> Any:
    """Its `send` returns a future that is already done."""
    socket = zmq.asyncio.Socket(context.socket(kind))
    socket.affinity = 1 << lane  # a thread for each lane, since that is where encryption runs
    socket.maxmsgsize = PART_BYTES + 1024
    socket.linger = 0
    # Unbounded queues never drop or block a send. The staleness gate bounds what is under way.
    socket.sndhwm = socket.rcvhwm = 0
    return socket


def _parts(body: bytes) -> list[memoryview]:
    return [memoryview(body)[at : at + PART_BYTES] for at in range(0, len(body), PART_BYTES)]


class _Frame(msgspec.Struct, array_like=True):
    """`turn` counts the control messages so far. A frame without a message is a greeting."""

    turn: int
    message: Message | None = None


_decode_frame = msgspec.msgpack.Decoder(_Frame).decode


class Order:
    """Keeps one peer's bulk messages behind the control messages that were sent before them."""

    def __init__(self) -> None:
        self._sent = self._heard = 0
        self._held: deque[_Frame] = deque()

    def frame(self, message: Message) -> tuple[int, bytes]:
        lane = BULK if isinstance(message, BulkMessage) else CONTROL
        self._sent += lane == CONTROL
        return lane, encode(_Frame(self._sent, message))

    def arrived(self, lane: int, body: bytes) -> Iterator[Message]:
        frame = _decode_frame(body)
        if lane == BULK:
            self._held.append(frame)
        elif frame.message:
            self._heard = frame.turn
            yield frame.message
        while self._held and self._held[0].turn <= self._heard:
            if message := self._held.popleft().message:
                yield message


async def _readable(sockets: list[Any], deadline: float) -> int | None:
    """The first lane that has a message."""
    while True:
        for lane, socket in enumerate(sockets):
            if socket.get(zmq.EVENTS) & zmq.POLLIN:
                return lane
        poller = zmq.asyncio.Poller()
        for socket in sockets:
            poller.register(socket, zmq.POLLIN)
        if not await poller.poll(max(int((deadline - time.monotonic()) * 1000), 0)):
            return None


class _Life:
    """One process of a role. What is sent on a lane that has yet to connect waits for it."""

    def __init__(self) -> None:
        self.order, self.over = Order(), False
        self.unsent: dict[int, list[bytes]] = {lane: [] for lane in LANES}


class Hub:
    """The controller's end. It talks to a role's latest life to have said Hello, and no other."""

    def __init__(self, attempt: Attempt) -> None:
        keys, self._context = Keys.read(attempt), zmq.Context(len(LANES))
        self._guard = ThreadAuthenticator(self._context)
        self._guard.start()
        self._guard.configure_curve_callback(credentials_provider=keys)
        self._lives: defaultdict[bytes, _Life] = defaultdict(_Life)
        self._present: dict[str, bytes] = {}
        self._inbox: deque[tuple[bytes, Message]] = deque()
        self._sockets = [_socket(self._context, zmq.ROUTER, lane) for lane in LANES]
        ip = addresses.own_ip()
        for socket, owner in zip(self._sockets, LANES.values(), strict=True):
            socket.curve_server = True
            socket.curve_secretkey = keys.hub_secret
            socket.router_mandatory = True  # a send to a closed connection fails
            socket.backlog = MOST_CONNECTING
            socket.bind(f"tcp://{ip}:*")
            port = int(socket.getsockopt_string(zmq.LAST_ENDPOINT).rpartition(":")[2])
            addresses.publish(attempt, owner, ip, port)

    @property
    def roles(self) -> list[str]:
        return list(self._present)

    def send(self, role: str, message: Message) -> None:
        if peer := self._present.get(role):
            life = self._lives[peer]
            lane, body = life.order.frame(message)
            if lane in life.unsent:
                life.unsent[lane].append(body)
            else:
                self._write(peer, lane, body)

    def _write(self, peer: bytes, lane: int, body: bytes) -> None:
        try:
            self._sockets[lane].send_multipart(
                [peer, *_parts(body)], zmq.NOBLOCK, copy=False
            ).result()
        except zmq.ZMQError:
            self._inbox.append((peer, Gone()))

    def drop(self, role: str) -> str:
        """Hear no more of its present life, and return that."""
        if peer := self._present.pop(role, b""):
            self._lives[peer] = _Life()
            self._lives[peer].over = True
        return peer.partition(b"/")[2].decode()

    async def receive(self, seconds: float) -> tuple[str, Message] | None:
        deadline = time.monotonic() + seconds
        while self._inbox or await self._read(deadline):
            peer, message = self._inbox.popleft()
            role = peer.partition(b"/")[0].decode(errors="replace")
            if isinstance(message, Hello) and not self._lives[peer].over:
                self.drop(role)
                self._present[role] = peer
            if self._present.get(role) == peer:
                return role, message
        return None

    async def _read(self, deadline: float) -> bool:
        while not self._inbox and (lane := await _readable(self._sockets, deadline)) is not None:
            try:
                peer, *parts = await self._sockets[lane].recv_multipart()
                if not (life := self._lives[peer]).over:
                    self._inbox += [
                        (peer, new) for new in life.order.arrived(lane, b"".join(parts))
                    ]
            except (ValueError, RecursionError) as error:
                logging.warning("refused a malformed message: %s", error)
                break
            for waiting in life.unsent.pop(lane, ()):
                self._write(peer, lane, waiting)
            if time.monotonic() > deadline:
                break
        return bool(self._inbox)

    def close(self) -> None:
        self._guard.stop()
        self._context.destroy()


class CutOffError(RunError):
    pass


class Link:
    """A role's end."""

    def __init__(
        self, attempt: Attempt, role: str, start_seconds: float, silence: float, life: str = ""
    ) -> None:
        keys, self._silence = Keys.read(attempt), silence
        self._order, self._inbox = Order(), deque[Message]()
        self._sockets = [_socket(_role_context(), zmq.DEALER, lane) for lane in LANES]
        for socket, owner in zip(self._sockets, LANES.values(), strict=True):
            address = addresses.find(attempt, owner, start_seconds)
            socket.routing_id, socket.reconnect_ivl = f"{role}/{life}".encode(), -1
            socket.curve_serverkey = keys.hub_public
            socket.curve_publickey = keys.role_public
            socket.curve_secretkey = keys.role_secret
            socket.connect(f"tcp://{address.ip}:{address.port}")
            socket.send(encode(_Frame(0))).result()

    def send(self, message: Message) -> None:
        lane, body = self._order.frame(message)
        try:
            self._sockets[lane].send_multipart(_parts(body), zmq.NOBLOCK, copy=False).result()
        except zmq.Again:
            raise CutOffError("the connection to the controller has closed") from None

    async def receive(self) -> Message:
        deadline = time.monotonic() + self._silence
        while not self._inbox:
            if (lane := await _readable(self._sockets, deadline)) is None:
                raise RunError(f"the controller has been silent for {self._silence:g} s")
            parts = await self._sockets[lane].recv_multipart()
            self._inbox += self._order.arrived(lane, b"".join(parts))
        return self._inbox.popleft()


@functools.cache
def _role_context() -> zmq.Context:
    context = zmq.Context(len(LANES))
    context.max_sockets = MOST_CONNECTING
    return context

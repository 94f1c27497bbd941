"""The controller's socket and each role's link to it, encrypted and keyed with CURVE.

A link has two lanes, each a connection of its own. A control message may overtake tokens, and never
the other way round.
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
from areal_hex.wire.messages import CONTROLLER, BulkMessage, Message

MAX_MESSAGE_BYTES = 2**30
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
    socket.maxmsgsize = MAX_MESSAGE_BYTES
    socket.linger = 0
    # Unbounded queues never drop or block a send. The staleness gate bounds what is under way.
    socket.sndhwm = socket.rcvhwm = 0
    return socket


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


class Hub:
    """The controller's end. What it sends to a role that has not connected yet waits for it."""

    def __init__(self, attempt: Attempt) -> None:
        keys, self._context = Keys.read(attempt), zmq.Context(len(LANES))
        self._guard = ThreadAuthenticator(self._context)
        self._guard.start()
        self._guard.configure_curve_callback(credentials_provider=keys)
        self._orders: defaultdict[str, Order] = defaultdict(Order)
        self._inbox: deque[tuple[str, Message]] = deque()
        self._connected: set[tuple[str, int]] = set()
        self._unsent: defaultdict[tuple[str, int], list[bytes]] = defaultdict(list)
        self._sockets = [_socket(self._context, zmq.ROUTER, lane) for lane in LANES]
        ip = addresses.own_ip()
        for socket, owner in zip(self._sockets, LANES.values(), strict=True):
            socket.curve_server = True
            socket.curve_secretkey = keys.hub_secret
            socket.router_handover = True
            socket.backlog = MOST_CONNECTING
            socket.bind(f"tcp://{ip}:*")
            port = int(socket.getsockopt_string(zmq.LAST_ENDPOINT).rpartition(":")[2])
            addresses.publish(attempt, owner, ip, port)

    def send(self, role: str, message: Message) -> None:
        lane, body = self._orders[role].frame(message)
        self._unsent[role, lane].append(body)
        self._flush(role, lane)

    def _flush(self, role: str, lane: int) -> None:
        for body in self._unsent.pop((role, lane), ()) if (role, lane) in self._connected else ():
            self._sockets[lane].send_multipart([role.encode(), body], copy=False).result()

    async def receive(self, seconds: float) -> tuple[str, Message] | None:
        deadline = time.monotonic() + seconds
        while not self._inbox:
            if (lane := await _readable(self._sockets, deadline)) is None:
                return None
            try:
                name, body = await self._sockets[lane].recv_multipart()
                role = name.decode()
                self._inbox += [(role, new) for new in self._orders[role].arrived(lane, body)]
            except ValueError as error:
                logging.warning("refused a malformed message: %s", error)
                return None
            self._connected.add((role, lane))
            self._flush(role, lane)
        return self._inbox.popleft()

    def close(self) -> None:
        self._guard.stop()
        self._context.destroy()


class Link:
    """A role's end."""

    def __init__(self, attempt: Attempt, role: str, start_seconds: float, silence: float) -> None:
        keys, self._silence = Keys.read(attempt), silence
        self._order, self._inbox = Order(), deque[Message]()
        self._sockets = [_socket(_role_context(), zmq.DEALER, lane) for lane in LANES]
        for socket, owner in zip(self._sockets, LANES.values(), strict=True):
            address = addresses.find(attempt, owner, start_seconds)
            socket.routing_id = role.encode()
            socket.curve_serverkey = keys.hub_public
            socket.curve_publickey = keys.role_public
            socket.curve_secretkey = keys.role_secret
            socket.connect(f"tcp://{address.ip}:{address.port}")
            socket.send(encode(_Frame(0))).result()

    def send(self, message: Message) -> None:
        lane, body = self._order.frame(message)
        self._sockets[lane].send(body, copy=False).result()

    async def receive(self) -> Message:
        deadline = time.monotonic() + self._silence
        while not self._inbox:
            if (lane := await _readable(self._sockets, deadline)) is None:
                raise RunError(f"the controller has been silent for {self._silence:g} s")
            self._inbox += self._order.arrived(lane, await self._sockets[lane].recv())
        return self._inbox.popleft()


@functools.cache
def _role_context() -> zmq.Context:
    context = zmq.Context(len(LANES))
    context.max_sockets = MOST_CONNECTING
    return context

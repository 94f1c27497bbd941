"""Trainer stages and generators hand out the pieces that they hold, to whoever of the run asks."""

import contextlib
import logging
import socket
import socketserver
import struct
import threading
import time
from collections import deque
from typing import Any

from areal_hex.spec.run import Attempt
from areal_hex.weights.channel import Channel
from areal_hex.weights.pieces import Holding, Key, Piece
from areal_hex.wire import addresses
from areal_hex.wire.sockets import Keys

PATIENCE_SECONDS = 3.0  # a server that is silent for so long is given up
MOST_UNPROVEN = 256  # a connection beyond these ends the oldest, so strangers hold few threads

GREETING = struct.Struct("<q")  # the server's last complete version
REQUEST = struct.Struct("<iiqq")  # a piece's key, the version held, and the least that is wanted
REPLY = struct.Struct("<bqq")  # the kind, the version, and how many bytes follow
COMING, CHANGES, WHOLE = range(3)  # after WHOLE's bytes, one more says whether they are intact


def stage_name(stage: int) -> str:
    return f"trainer-stage-{stage}"


class Server(socketserver.ThreadingTCPServer):
    """A thread for each connection, so a slow reader delays only itself."""

    daemon_threads = True
    request_queue_size = socket.SOMAXCONN

    def __init__(self, attempt: Attempt, name: str, holding: Holding, seconds: float) -> None:
        self._name, self._holding, self._seconds = name, holding, seconds
        self._secret, ip = Keys.read(attempt).role_secret, addresses.own_ip()
        self._unproven: deque[Channel] = deque()
        self._refused: set[str] = set()
        self._lock = threading.Lock()
        super().__init__((ip, 0), socketserver.BaseRequestHandler)
        threading.Thread(target=self.serve_forever, daemon=True).start()
        addresses.publish(attempt, name, ip, self.server_address[1])

    def _admit(self, channel: Channel, ip: str) -> None:
        with self._lock:
            self._unproven.append(channel)
            if len(self._unproven) > MOST_UNPROVEN:
                self._unproven.popleft().interrupt()
        try:
            channel.prove(self._secret, self._name, serving=True)
        except PermissionError as error:
            if ip not in self._refused:  # or a stranger could fill the disk
                self._refused.add(ip)
                logging.warning("refused weights to %s: %s", ip, error)
            raise
        finally:
            with self._lock, contextlib.suppress(ValueError):
                self._unproven.remove(channel)

    def finish_request(self, request: Any, client_address: Any) -> None:
        with contextlib.suppress(OSError):  # the one who asks has the deadline, and reports
            channel = Channel(request, PATIENCE_SECONDS)
            self._admit(channel, client_address[0])
            channel.allow_silence(self._seconds)
            channel.send(GREETING.pack(self._holding.complete))
            while True:
                stage, number, held, wanted = channel.unpack(REQUEST)
                if not (piece := self._await(channel, (stage, number), wanted)):
                    break
                if piece.changes and piece.version == held + 1:
                    channel.send(REPLY.pack(CHANGES, piece.version, len(piece.changes)))
                    channel.send(piece.changes)
                else:
                    channel.send(REPLY.pack(WHOLE, piece.version, piece.values.nbytes))
                    channel.send(piece.values)
                    channel.send(bytes([self._holding.pieces[stage, number] is piece]))

    def _await(self, channel: Channel, key: Key, version: int) -> Piece | None:
        """None if the piece is not to be expected here."""
        promised = time.monotonic()
        while key in self._holding.pieces and time.monotonic() - promised < PATIENCE_SECONDS:
            if piece := self._holding.wait_for(key, version, PATIENCE_SECONDS / 4):
                return piece
            if self._holding.filling:
                channel.send(REPLY.pack(COMING, version, 0))
                promised = time.monotonic()
        return None

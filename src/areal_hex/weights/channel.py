"""A TCP connection for bulk data, whose ends prove to each other that they hold the run's key.

CURVE would cost several times as much as all the rest of a transfer. So what follows the proof
is not encrypted.
"""

import contextlib
import hmac
import secrets
import socket
import struct
from collections.abc import Callable
from typing import Any

NONCE_BYTES = 32
READ_BYTES = 2**20


class Channel:
    """Whatever goes wrong with it is an OSError."""

    def __init__(self, connection: socket.socket, silence_seconds: float) -> None:
        self._socket = connection
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
        self.allow_silence(silence_seconds)

    def allow_silence(self, seconds: float) -> None:
        # Python's own timeouts would take the interpreter's lock again for every few packets.
        self._seconds, interval = seconds, struct.pack("ll", *divmod(int(seconds * 1e6), 10**6))
        self._socket.setblocking(True)
        for option in (socket.SO_RCVTIMEO, socket.SO_SNDTIMEO):
            self._socket.setsockopt(socket.SOL_SOCKET, option, interval)

    def prove(self, secret: bytes, server: str, *, serving: bool) -> None:
        """Each end signs both nonces, its side and the server's name. The client goes first."""
        self.send(ours := secrets.token_bytes(NONCE_BYTES))
        theirs = self.read(NONCE_BYTES)
        signed = (ours + theirs if serving else theirs + ours) + server.encode()
        proof, expected = (
            hmac.digest(secret, bytes([side]) + signed, "sha256") for side in (serving, not serving)
        )
        if not serving:
            self.send(proof)
        if not hmac.compare_digest(self.read(len(expected)), expected):
            raise PermissionError("it does not have this run's key")
        if serving:
            self.send(proof)

    def send(self, data: Any) -> None:
        self._socket.sendall(data)

    def read_into(self, target: Any, arrived: Callable[[int], object] = int) -> None:
        rest = memoryview(target).cast("B")
        while rest:
            try:
                size = self._socket.recv_into(rest[:READ_BYTES], 0, socket.MSG_WAITALL)
            except BlockingIOError:
                raise TimeoutError(f"it was silent for {self._seconds:g} s") from None
            if not size:
                raise ConnectionError("it closed the connection")
            rest = rest[size:]
            arrived(size)

    def read(self, size: int, arrived: Callable[[int], object] = int) -> bytes:
        self.read_into(data := bytearray(size), arrived)
        return bytes(data)

    def unpack(self, layout: struct.Struct) -> tuple[int, ...]:
        return layout.unpack(self.read(layout.size))

    def interrupt(self) -> None:
        """Wakes a thread that is reading."""
        with contextlib.suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        self._socket.close()

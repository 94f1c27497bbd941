"""Roles find each other through files in their round's folder."""

import os
import socket
import time

import psutil
from msgspec import Struct

from areal_hex.spec.errors import RunError
from areal_hex.spec.run import Attempt, read_record, write_record

INTERFACE_VARIABLE = "AREAL_HEX_INTERFACE"


class Address(Struct):
    host: str
    ip: str
    port: int


def own_ip() -> str:
    """The one address that this node listens on."""
    interface = os.environ.get(INTERFACE_VARIABLE)
    if not interface:
        return socket.gethostbyname(socket.gethostname())
    interfaces = psutil.net_if_addrs()
    for address in interfaces.get(interface, []):
        if address.family == socket.AF_INET:
            return address.address
    raise RunError(
        f"{socket.gethostname()} has no IPv4 interface '{interface}'; "
        f"set slurm.interface to one of {', '.join(interfaces)}"
    )


def publish(attempt: Attempt, owner: str, ip: str, port: int) -> None:
    attempt.round_folder.mkdir(parents=True, exist_ok=True)
    write_record(attempt.round_folder / f"{owner}.address", Address(socket.gethostname(), ip, port))


def published(attempt: Attempt, owner: str) -> Address | None:
    return read_record(attempt.round_folder / f"{owner}.address", Address)


def reachable(attempt: Attempt, owner: str) -> Address | None:
    """None until it is published."""
    address = published(attempt, owner)
    if address and address.ip.startswith("127.") and address.host != socket.gethostname():
        raise RunError(
            f"the {owner} listens on {address.ip}, since {address.host} resolves its own name to "
            "that; set slurm.interface to a network that the nodes share"
        )
    return address


def find(attempt: Attempt, owner: str, seconds: float) -> Address:
    deadline = time.monotonic() + seconds
    while not (address := reachable(attempt, owner)):
        if time.monotonic() > deadline:
            raise RunError(
                f"the {owner} did not start within {seconds:g} s (timeouts.start_seconds)"
            )
        time.sleep(0.05)
    return address

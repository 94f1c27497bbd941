"""The trainer's ranks meet, and all hear what the controller tells the first."""

import functools
import os
import time
from datetime import timedelta

import torch
import torch.distributed as dist

from areal_hex.spec.errors import RunError
from areal_hex.trainer.store import FolderStore
from areal_hex.wire.messages import TRAINER, Message
from areal_hex.wire.process import Context
from areal_hex.wire.sockets import decode, encode

# Cached, since torch holds only the C++ half of a store.
_open_store = functools.cache(FolderStore)


def join_ranks(context: Context, device: torch.device) -> None:
    rank, devices = context.index, context.plan.trainer.devices
    os.environ.setdefault("NCCL_RAS_ENABLE", "0")  # a status port
    if len({name.rpartition("/")[0] for name in devices}) == 1:  # all on one node
        os.environ.update(GLOO_SOCKET_IFNAME="lo", NCCL_SOCKET_IFNAME="lo")
    store = _open_store(context.attempt.round_folder / "trainer.store", context.stall_seconds)
    store.set(f"arrived/{rank}", "")
    # A rank may take far longer to start than any collective should wait.
    seconds = context.job.timeouts.start_seconds
    deadline = time.monotonic() + seconds
    while not store.check([f"arrived/{other}" for other in range(len(devices))]):
        if time.monotonic() > deadline:
            absent = [d for other, d in enumerate(devices) if not store.check([f"arrived/{other}"])]
            raise RunError(
                f"the trainer ranks on {', '.join(absent)} did not start within {seconds:g} s "
                "(timeouts.start_seconds)"
            )
        time.sleep(0.2)
    dist.init_process_group(
        "nccl" if device.type == "cuda" else "gloo",
        store=dist.PrefixStore("trainer", store),
        rank=rank,
        world_size=len(devices),
        timeout=timedelta(seconds=context.stall_seconds),
    )


class SharedLink:
    def __init__(self, context: Context, everyone: dist.ProcessGroup) -> None:
        self._everyone = everyone
        self._link = None if context.index else context.link(TRAINER)

    def send(self, message: Message) -> None:
        if self._link:
            self._link.send(message)

    async def receive(self) -> Message:
        message = await self._link.receive() if self._link else None
        if message is not None and self._everyone.size() == 1:
            return message
        body = bytearray(b"" if message is None else encode(message))
        size = torch.tensor(len(body))
        dist.broadcast(size, 0, self._everyone)
        body = body or bytearray(int(size))
        dist.broadcast(torch.frombuffer(body, dtype=torch.uint8), 0, self._everyone)
        message = decode(body)
        assert message is not None
        return message

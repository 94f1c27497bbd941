"""A role's device, and the store where the trainer's ranks meet. The first rank holds it."""

import socket
from datetime import timedelta

import torch
import torch.distributed as dist

from areal_hex.spec.errors import RunError
from areal_hex.wire import addresses
from areal_hex.wire.messages import TRAINER
from areal_hex.wire.process import Context


def claim_device(context: Context, pool: str) -> torch.device:
    """The node agent shows each process only its own GPUs."""
    if context.plan.cluster.pools[pool].device == "cpu":
        return torch.device("cpu")
    if not torch.cuda.is_available():
        raise RunError(
            f"pool '{pool}' needs a GPU, but torch {torch.__version__} finds none on "
            f"{socket.gethostname()}; check its gres and driver, or set `device: cpu` to rehearse"
        )
    torch.cuda.set_device(0)
    torch.backends.cuda.enable_cudnn_sdp(False)  # it would plan afresh for every new length
    return torch.device("cuda", 0)


def host_store(context: Context) -> dist.Store:
    ip = addresses.own_ip()
    listener = socket.create_server((ip, 0))  # left to itself, torch listens on every interface
    port = listener.getsockname()[1]
    store = dist.TCPStore(
        ip,
        port,
        is_master=True,
        timeout=timedelta(seconds=context.stall_seconds),
        wait_for_workers=False,
        master_listen_fd=listener.detach(),
    )
    addresses.publish(context.attempt, TRAINER, ip, port)
    return store


def join_store(context: Context) -> dist.Store:
    address = addresses.find(context.attempt, TRAINER, context.start_seconds)
    return dist.TCPStore(address.ip, address.port, timeout=timedelta(seconds=context.stall_seconds))

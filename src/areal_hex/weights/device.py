"""The device that a trainer rank or a generator computes on."""

import socket

import torch

from areal_hex.spec.errors import RunError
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

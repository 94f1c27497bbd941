"""The environment variables of a role's process."""

import os
import socket

from areal_hex.spec.errors import RunError
from areal_hex.spec.machine import cores, visible_gpus
from areal_hex.spec.records import Allocation, Process
from areal_hex.wire.addresses import INTERFACE_VARIABLE

# A CPU pool's roles share cores, so an idle thread must give its core up. And torch's large
# buffers are reused from the heap, where fresh ones from the kernel would fault on every page.
CPU_TUNING = {
    "GOMP_SPINCOUNT": "3000",
    "MALLOC_MMAP_MAX_": "0",
    "MALLOC_TRIM_THRESHOLD_": str(2**40),
    "MALLOC_ARENA_MAX": "1",
}


def _own_gpus(job: Allocation, process: Process) -> str:
    if process.device == "cpu":
        return ""
    listed = os.environ.get("CUDA_VISIBLE_DEVICES")
    gpus = [card["uuid"] for card in visible_gpus()] if listed is None else listed.split(",")
    gpus = [gpu for gpu in gpus if gpu]
    if max(process.gpus) >= len(gpus):
        raise RunError(
            f"pool '{job.pool}' needs {job.gpus_per_node} GPUs on this node and finds {len(gpus)}; "
            "check its gres, or set `device: cpu` to rehearse"
        )
    return ",".join(gpus[place] for place in process.gpus)


def environment_of(job: Allocation, process: Process, scratch: str) -> dict[str, str]:
    defaults = {
        "OMP_NUM_THREADS": str(min(process.threads, cores())),
        "TORCH_NCCL_ASYNC_ERROR_HANDLING": "1",
    }
    if job.job_id:
        # Jobs on one node cannot see each other's GPUs, so NCCL must take them for separate hosts.
        defaults["NCCL_HOSTID"] = f"{socket.gethostname()}-{job.job_id}"
    if process.role == "trainer":  # Megatron overlaps its collectives only with this
        defaults["CUDA_DEVICE_MAX_CONNECTIONS"] = "1"
    if process.gpus and process.device == "cpu":
        defaults |= CPU_TUNING
    fixed = {
        "CUDA_VISIBLE_DEVICES": _own_gpus(job, process),
        "TMPDIR": scratch,
        "PYTHONUNBUFFERED": "1",
    }
    if job.interface:
        fixed |= dict.fromkeys((INTERFACE_VARIABLE, "GLOO_SOCKET_IFNAME"), job.interface)
        fixed["NCCL_SOCKET_IFNAME"] = f"={job.interface}"
    return defaults | dict(os.environ) | fixed

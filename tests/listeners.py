"""What a test's own processes listen on, as the kernel sees it."""

import contextlib
import socket
from pathlib import Path

import psutil

ACCEPTING = "00010000"  # a flag in /proc/net/unix


def ports_of(processes):
    """Triples of process, address and port, for TCP and UDP."""
    return [
        (process, *found.laddr)
        for process in processes
        for found in process.net_connections("inet")
        if found.status == psutil.CONN_LISTEN or found.type == socket.SOCK_DGRAM
    ]


def paths_of(processes):
    """Unix sockets that accept connections, and files of shared memory that have a name."""
    held, paths = set(), set()
    for process in processes:
        for descriptor in Path(f"/proc/{process.pid}/fd").iterdir():
            with contextlib.suppress(FileNotFoundError):
                held.add(str(descriptor.readlink()))
        paths |= {m.path for m in process.memory_maps() if m.path.startswith("/dev/shm/")}
    paths = {path for path in paths if Path(path).exists()}
    for line in Path("/proc/net/unix").read_text().splitlines()[1:]:
        _, _, _, flags, _, _, inode, *name = line.split(maxsplit=7)
        if flags == ACCEPTING and f"socket:[{inode}]" in held:
            paths.add(name[0])
    return sorted(paths)


def is_private(path):
    """An abstract socket, whose name starts with @, has no permissions."""
    path = Path(path)
    return path.is_absolute() and any(not p.stat().st_mode & 0o77 for p in (path, *path.parents))


def shows(secret, processes):
    return any(secret in " ".join(process.cmdline()) for process in processes)

"""Confinement without root: seccomp for what a process may do, and a list of what it may read."""

import ctypes
import os
import resource
import signal
import struct
import sys
from typing import Any

from areal_hex.rewards.code.syscalls import filter_for

LANDLOCK_CREATE, LANDLOCK_ADD, LANDLOCK_RESTRICT = 444, 445, 446
EVERY_ACCESS, READ_ACCESS = 0x1FFF, 0xC
PR_SET_PDEATHSIG, PR_SET_SECCOMP, PR_SET_NO_NEW_PRIVS = 1, 22, 38
CLONE_NEWNS, CLONE_NEWUSER, MS_BIND_RECURSIVELY = 0x20000, 0x10000000, 0x5000
CAP_DAC_READ_SEARCH = 1 << 2
_libc = ctypes.CDLL(None, use_errno=True)


def call_libc(function: str, *arguments: Any) -> int:
    wide = [ctypes.c_long(value) if isinstance(value, int) else value for value in arguments]
    if (result := getattr(_libc, function)(*wide)) < 0:
        raise OSError(f"{function}: {os.strerror(ctypes.get_errno())}")
    return int(result)


def _landlock_rules(folders: list[str]) -> int:
    rules = call_libc("syscall", LANDLOCK_CREATE, struct.pack("Q", EVERY_ACCESS), 8, 0)
    for folder in folders:
        handle = os.open(folder, os.O_PATH)
        call_libc("syscall", LANDLOCK_ADD, rules, 1, struct.pack("=Qi", READ_ACCESS, handle), 0)
        os.close(handle)
    return rules


def _change_root(folders: list[str]) -> None:
    """Moves this process into a private file system that holds only these folders."""
    user, group = os.geteuid(), os.getegid()
    call_libc("unshare", CLONE_NEWUSER | CLONE_NEWNS)
    maps = {"setgroups": "deny", "uid_map": f"{user} {user} 1", "gid_map": f"{group} {group} 1"}
    for name, text in maps.items():
        with open(f"/proc/self/{name}", "w") as file:
            file.write(text)
    handles = {folder: os.open(folder, os.O_PATH) for folder in folders}
    call_libc("mount", b"tmpfs", b"/dev", b"tmpfs", 0, None)  # any folder that is not above /proc
    for folder, handle in handles.items():
        os.makedirs(target := os.fsencode("/dev" + folder), exist_ok=True)
        call_libc("mount", b"/proc/self/fd/%d" % handle, target, None, MS_BIND_RECURSIVELY, None)
        os.close(handle)
    os.chroot("/dev")
    os.chdir("/")


def _drop_capabilities() -> None:
    """Root keeps only its right to read, as the interpreter may belong to somebody else."""
    header, held = (ctypes.c_uint32 * 2)(0x20080522, 0), (ctypes.c_uint32 * 6)()
    call_libc("capget", header, held)
    kept = held[0] & CAP_DAC_READ_SEARCH
    call_libc("capset", header, struct.pack("6I", kept, kept, 0, 0, 0, 0))


def _lower(kind: int, value: int) -> None:
    hard = resource.getrlimit(kind)[1]
    value = value if hard == resource.RLIM_INFINITY else min(value, hard)
    resource.setrlimit(kind, (value, value))


class Confinement:
    """Made once by a process with one thread, and entered by each of its children."""

    def __init__(self) -> None:
        with open("/proc/self/statm") as file:
            self._mapped = int(file.read().split()[0]) * resource.getpagesize()
        self._parent, self._filter = os.getpid(), filter_for(os.uname().machine)
        self._program = struct.pack(
            "HP",
            len(self._filter) // 8,
            ctypes.cast(self._filter, ctypes.c_void_p).value,  # type: ignore[arg-type]
        )
        named = [*sys.path, f"{sys.base_prefix}/lib", "/lib", "/lib64", "/usr/lib", "/usr/lib64"]
        folders = sorted(filter(os.path.isdir, {*named, *map(os.path.realpath, named)}))
        try:
            self._rules: int | None = _landlock_rules(folders)
        except OSError as first:
            self._rules = None
            try:
                _change_root(folders)
            except OSError as second:
                raise OSError(f"no Landlock ({first}) and no user namespace ({second})") from None
        _drop_capabilities()
        call_libc("prctl", PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0)
        _lower(resource.RLIMIT_CORE, 1)  # unlike 0, this also stops dumps that go to a pipe
        _lower(resource.RLIMIT_NOFILE, 64)
        _lower(resource.RLIMIT_SIGPENDING, 64)
        most = resource.getrlimit(resource.RLIMIT_STACK)[1]
        resource.setrlimit(resource.RLIMIT_STACK, (most, most))  # RLIMIT_AS bounds recursion

    def enter(self, seconds: int, memory: int, output: int) -> None:
        call_libc("prctl", PR_SET_PDEATHSIG, signal.SIGKILL, 0, 0, 0)
        if os.getppid() != self._parent:
            raise OSError("the parent has gone")
        _lower(resource.RLIMIT_CPU, seconds)
        _lower(resource.RLIMIT_AS, self._mapped + memory)
        _lower(resource.RLIMIT_FSIZE, output)
        if self._rules is not None:
            # Here and not in the parent: those who share a domain can open each other's /proc.
            call_libc("syscall", LANDLOCK_RESTRICT, self._rules, 0)
        call_libc("prctl", PR_SET_SECCOMP, 2, self._program, 0, 0)

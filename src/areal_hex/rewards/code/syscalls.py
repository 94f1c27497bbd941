"""The seccomp filter: a process may compute, read files, start threads and use what it was given.

It cannot write files, open sockets, start processes, or signal or trace any.
"""

import errno
import os
import struct

# Each machine's AUDIT_ARCH, in the order of the numbers below.
MACHINES = {"x86_64": 0xC000003E, "aarch64": 0xC00000B7}
FREE = """
    read:0:63 write:1:64 readv:19:65 writev:20:66 pread64:17:67 lseek:8:62 close:3:57 dup:32:23
    dup2:33: dup3:292:24 pipe:22: pipe2:293:59 stat:4: lstat:6: fstat:5:80 newfstatat:262:79
    statx:332:291 access:21: faccessat:269:48 readlink:89: readlinkat:267:78 getdents64:217:61
    getcwd:79:17 brk:12:214 munmap:11:215 mremap:25:216 mprotect:10:226 madvise:28:233
    futex:202:98 set_robust_list:273:99 rseq:334:293 sched_yield:24:124 sched_getaffinity:204:123
    exit:60:93 exit_group:231:94 restart_syscall:219:128 rt_sigaction:13:134 rt_sigprocmask:14:135
    rt_sigreturn:15:139 sigaltstack:131:132 alarm:37: setitimer:38:103 clock_gettime:228:113
    clock_getres:229:114 gettimeofday:96:169 nanosleep:35:101 clock_nanosleep:230:115 times:100:153
    getrusage:98:165 getpid:39:172 getppid:110:173 gettid:186:178 getuid:102:174 geteuid:107:175
    getgid:104:176 getegid:108:177 uname:63:160 sysinfo:99:179 getrandom:318:278 poll:7:
    ppoll:271:73 select:23: pselect6:270:72 epoll_create1:291:20 epoll_ctl:233:21 epoll_wait:232:
    epoll_pwait:281:22 sendto:44:206 recvfrom:45:207 getsockname:51:204
"""
WRITING = os.O_ACCMODE | os.O_CREAT | os.O_TRUNC
# A call is allowed if this argument, under this mask, has one of these values.
CHECKED = {
    "open:2:": (1, WRITING, [0]),
    "openat:257:56": (2, WRITING, [0]),
    "clone:56:220": (0, 0x10000, [0x10000]),  # CLONE_THREAD
    "mmap:9:222": (3, 0x21, [0, 0x1, 0x20]),  # shared anonymous memory can outgrow RLIMIT_AS
    "fcntl:72:25": (1, 0xFFFFFFFF, [0, 1, 2, 3, 4, 1030]),  # F_SETOWN would send signals
    "ioctl:16:29": (1, 0xFFFFFFFF, [0x5421, 0x5450, 0x5451]),  # FIONBIO, FIONCLEX, FIOCLEX
    "prlimit64:302:261": (0, 0xFFFFFFFF, [0]),  # its own limits
    "socketpair:53:199": (1, 0xF, [1]),  # for asyncio; a datagram socket could send to any address
}
CLONE3 = 435

LOAD, AND, IF_EQUAL, RETURN = 0x20, 0x54, 0x15, 0x06
ALLOW, FAIL, KILL = 0x7FFF0000, 0x50000, 0x80000000
Instruction = tuple[int, int, int, int]  # what, how many to skip if so and if not, the operand


def _allow(values: list[int]) -> list[Instruction]:
    tests = [(IF_EQUAL, len(values) - place, 0, value) for place, value in enumerate(values)]
    return [*tests, (RETURN, 0, 0, FAIL | errno.EPERM), (RETURN, 0, 0, ALLOW)]


def filter_for(machine: str) -> bytes:
    if machine not in MACHINES:
        raise OSError(f"the system calls of {machine} are not known, only {' and '.join(MACHINES)}")
    column = list(MACHINES).index(machine) + 1
    program = [(LOAD, 0, 0, 4), (IF_EQUAL, 1, 0, MACHINES[machine]), (RETURN, 0, 0, KILL)]
    # A filter cannot read the flags of clone3. Told that there is none, libc uses clone.
    program += [(LOAD, 0, 0, 0), (IF_EQUAL, 0, 1, CLONE3), (RETURN, 0, 0, FAIL | errno.ENOSYS)]
    for call, (argument, mask, values) in CHECKED.items():
        if number := call.split(":")[column]:
            check = [(LOAD, 0, 0, 16 + 8 * argument), (AND, 0, 0, mask), *_allow(values)]
            program += [(IF_EQUAL, 0, len(check), int(number)), *check]
    program += _allow([int(number) for call in FREE.split() if (number := call.split(":")[column])])
    return b"".join(struct.pack("HBBI", *instruction) for instruction in program)

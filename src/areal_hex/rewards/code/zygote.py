"""A warm interpreter that forks a confined child on request.

It handles only descriptors, so no child inherits a trace of any test or of another program.
"""

import contextlib
import ctypes
import gc
import importlib
import marshal
import os
import random
import signal
import site
import socket
import sys
from typing import NoReturn

from areal_hex.rewards.code import judge, program
from areal_hex.rewards.code.confine import Confinement

# After the three standard streams. The lifeline shows the grader when a child starts and ends.
TASK, LIFELINE, CHANNEL = 3, 4, 5
# Those that programs often import, and those that link to libraries outside the readable folders.
WARM = "array bisect copy decimal fractions hashlib heapq math string typing zlib"


def _child(confinement: Confinement, limits: list[int], descriptors: list[int]) -> NoReturn:
    status = 1
    try:
        confinement.enter(*limits)
        for place, descriptor in enumerate(descriptors):
            os.dup2(descriptor, place)
        for descriptor in range(len(descriptors), max(descriptors) + 1):
            os.close(descriptor)
        os.write(LIFELINE, b"+")
        role, *task = marshal.loads(os.pread(TASK, os.fstat(TASK).st_size, 0))
        if role == "judge":
            status = judge.run(CHANNEL, *task)
        elif role == "functions":
            program.serve(CHANNEL, *task)
        else:
            status = program.run(*task)
    finally:
        os._exit(status)


def main(modules: list[str]) -> None:
    os.environ.clear()
    os.environ.update(OPENBLAS_NUM_THREADS="1", OMP_NUM_THREADS="1")
    for name in WARM.split() + modules:
        with contextlib.suppress(ImportError):  # then the program's own import fails
            importlib.import_module(name)
    site.setquit()
    # A warning from SLURM must not turn a right program into a wrong one.
    signal.pthread_sigmask(signal.SIG_BLOCK, (signal.SIGTERM, signal.SIGUSR2))
    sys.argv = ["solution.py"]
    sys.set_int_max_str_digits(0)
    signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
    control, confinement = socket.socket(fileno=os.dup(0)), Confinement()
    random.seed(0)  # the same response gets the same reward
    # With one thread, Python's own work after a fork is needless, and a fifth of a test's cost.
    fork = ctypes.PyDLL(None).fork
    compile("", "", "exec")  # the first call builds every class of the syntax tree
    gc.freeze()  # or each child's first collection would copy every page
    while True:
        message, descriptors, _, _ = socket.recv_fds(control, 256, CHANNEL + 1)
        if not message:  # the grader has gone, and the kernel kills our children as we go
            return
        if descriptors:
            if not (answer := fork()):
                _child(confinement, marshal.loads(message), descriptors)
            if answer < 0:
                raise OSError("no more processes can be started")
            for descriptor in descriptors:
                os.close(descriptor)
        else:
            os.kill(child := marshal.loads(message), signal.SIGKILL)
            answer = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        control.send(marshal.dumps(answer))

"""`python guard.py COMMAND...` runs a process until it exits or our standard input closes.

It then kills all that the process started, also what is stopped or has left its session. It prints
the process's pid, and at last its exit code.
"""

import contextlib
import ctypes
import os
import select
import subprocess
import sys
import time

import psutil

PR_SET_CHILD_SUBREAPER = 36
POLL_SECONDS = 0.1
KILL_SECONDS = 60


def _kill_descendants() -> None:
    deadline = time.monotonic() + KILL_SECONDS
    while (left := psutil.Process().children(recursive=True)) and time.monotonic() < deadline:
        for process in left:
            with contextlib.suppress(psutil.Error):
                process.kill()
        time.sleep(0.01)
        with contextlib.suppress(ChildProcessError):
            while os.waitpid(-1, os.WNOHANG)[0]:
                pass


def main() -> None:
    if sys.platform == "linux":  # orphans then become our children, and can be found
        ctypes.CDLL(None).prctl(PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    try:
        # The closing of its standard input tells a role that we have been killed.
        child = subprocess.Popen(
            sys.argv[1:], stdin=subprocess.PIPE, stdout=sys.stderr, start_new_session=True
        )
    except OSError as error:
        sys.exit(f"error: {error}")
    try:
        print(child.pid, flush=True)
        while not select.select([0], [], [], POLL_SECONDS)[0]:
            pid, status = os.waitpid(-1, os.WNOHANG)
            while pid not in (0, child.pid):  # an orphan
                pid, status = os.waitpid(-1, os.WNOHANG)
            if pid:
                print(os.waitstatus_to_exitcode(status), flush=True)
                break
    finally:
        _kill_descendants()


if __name__ == "__main__":
    main()

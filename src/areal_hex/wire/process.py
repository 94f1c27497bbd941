"""A role's start and end: `python -m areal_hex.ROLE ATTEMPT ROUND INDEX LIFE`.

The node agent makes up a new LIFE for each process that it starts.
"""

import asyncio
import logging
import os
import resource
import signal
import sys
import threading
import time
import traceback
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import NoReturn

from areal_hex.spec.errors import InputError, RunError
from areal_hex.spec.plan import Generator
from areal_hex.spec.run import Attempt
from areal_hex.wire.sockets import CutOffError, Link

CAUSE_PREFIX = "error: "
CUT_OFF_SECONDS = 5


class Context:
    """A role's place in its run."""

    def __init__(self, attempt: Attempt, index: int, life: str = "") -> None:
        self.attempt, self.index, self.life = attempt, index, life
        self.run = attempt.run
        self.plan = self.run.plan
        self.job = self.plan.job
        # Longer than the controller's own deadlines, since it can say best who is missing.
        self.start_seconds = self.job.timeouts.start_seconds + 10
        self.stall_seconds = self.job.timeouts.stall_seconds + 10

    @property
    def generator(self) -> Generator:
        """What this process is to be, if it is a generator."""
        return self.plan.numbered[self.index]

    def link(self, role: str) -> Link:
        return Link(self.attempt, role, self.start_seconds, self.stall_seconds, self.life)


def _die_with_agent() -> None:
    """Only the node agent holds the other end of standard input, so this returns when it dies."""
    os.read(0, 1)
    os.killpg(0, signal.SIGKILL)


def run_role(serve: Callable[[Context], Awaitable[None]]) -> NoReturn:
    threading.Thread(target=_die_with_agent, daemon=True).start()
    logging.basicConfig(level=logging.INFO, format="%(asctime)s %(message)s")
    logging.getLogger("megatron").setLevel(logging.WARNING)
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))  # a socket a response
    try:
        path, round_number, index, life = sys.argv[1:]
        context = Context(Attempt(Path(path), int(round_number)), int(index), life)
        # Not asyncio.run: on a failure it would wait for threads that are stuck in a collective.
        asyncio.new_event_loop().run_until_complete(serve(context))
    except Exception as error:
        while isinstance(error, ExceptionGroup):
            error = error.exceptions[0]
        if isinstance(error, CutOffError):
            time.sleep(CUT_OFF_SECONDS)  # if the controller has ended, the agent now ends us
        cause = str(error).strip().partition("\n")[0]
        if not isinstance(error, RunError | InputError):
            traceback.print_exception(error)
            cause = f"{type(error).__name__}: {cause}"
        print(CAUSE_PREFIX + cause, file=sys.stderr, flush=True)
        time.sleep(1)  # if a peer's death broke us, let that be noticed first
        os._exit(1)
    os._exit(0)

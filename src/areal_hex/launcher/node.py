"""The node agent: it starts a node's processes, reports the first to fail, and leaves none behind.

It is the task of every SLURM job, and the whole of a local run.
"""

import contextlib
import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
import uuid
from pathlib import Path

from areal_hex.launcher import slurm
from areal_hex.launcher.environment import environment_of
from areal_hex.launcher.liveness import HEARTBEAT_SECONDS, record_deaths
from areal_hex.spec.errors import RunError
from areal_hex.spec.records import Allocation, NodeRecord, Process
from areal_hex.spec.run import Attempt, last_lines, write_record
from areal_hex.wire.process import CAUSE_PREFIX

MODULES = {
    "controller": "controller",
    "generator": "generator",
    "trainer": "trainer",
    "reward": "rewards",
}
POLL_SECONDS = 0.2
QUEUE_SECONDS = 30
GRACE_SECONDS = 2


class Agent:
    def __init__(self, attempt: Attempt, job: Allocation, node: int, parent: int | None) -> None:
        self._attempt, self._job, self._node, self._parent = attempt, job, node, parent
        self._children: dict[str, subprocess.Popen[bytes]] = {}
        self._started = time.time()
        self._terminated = False

    def run(self) -> None:
        signal.signal(signal.SIGTERM, lambda *_: setattr(self, "_terminated", True))
        with tempfile.TemporaryDirectory(prefix="hex-", ignore_cleanup_errors=True) as scratch:
            try:
                for process in self._job.nodes[self._node] if not self._attempt.outcome() else ():
                    self._children[process.name] = self._start(process, scratch)
                self._watch()
            except (RunError, OSError) as error:
                self._attempt.end("failed", f"{self._job.name}: {error}", self._job.log_name)
            finally:
                self._end_children()
                self._heartbeat()
        if self._node == 0 and (launch := self._attempt.launch()):
            with contextlib.suppress(slurm.SlurmError):  # one that does start will end at once
                slurm.cancel(launch.allocations, only_pending=True)

    def _start(self, process: Process, scratch: str) -> subprocess.Popen[bytes]:
        module = f"areal_hex.{MODULES[process.role]}"
        place = self._attempt.path, self._attempt.round, process.index, uuid.uuid4().hex[:12]
        with self._attempt.run.log(process.name).open("ab") as log:
            log.write(f"--- attempt {self._attempt.path.name} on {socket.gethostname()}\n".encode())
            log.flush()
            return subprocess.Popen(
                [*process.python, "-P", "-m", module, *map(str, place)],
                env=environment_of(self._job, process, scratch),
                stdin=subprocess.PIPE,  # its closing tells the child that we have died
                stdout=log,
                stderr=log,
                start_new_session=True,
            )

    def _heartbeat(self) -> None:
        pids = {name: child.pid for name, child in self._children.items()}
        record = NodeRecord(self._job.name, socket.gethostname(), self._started, time.time(), pids)
        write_record(self._attempt.nodes_folder / f"{self._job.name}.{self._node}.json", record)

    def _watch(self) -> None:
        next_heartbeat, next_query = 0.0, time.monotonic() + QUEUE_SECONDS
        while not self._attempt.outcome():
            exited = [name for name, child in self._children.items() if child.poll() is not None]
            if self._terminated or (
                exited and self._children[exited[0]].returncode == -signal.SIGTERM
            ):
                time.sleep(POLL_SECONDS)  # SLURM signals a job's processes one by one
            if self._terminated:
                why = ": cancelled, preempted or out of time" if self._job.job_id else ""
                raise RunError(f"got SIGTERM{why}")
            if self._parent and os.getppid() != self._parent:
                raise RunError("the command that waited for this run was killed")
            if exited:
                first = min(exited, key=lambda name: self._children[name].returncode)
                self._attempt.end("failed", f"{first}: {self._cause(first)}", first)
            if time.monotonic() > next_heartbeat:
                self._heartbeat()
                next_heartbeat = time.monotonic() + HEARTBEAT_SECONDS
            if self._node == 0 and time.monotonic() > next_query:
                record_deaths(self._attempt)
                next_query = time.monotonic() + QUEUE_SECONDS
            time.sleep(POLL_SECONDS)

    def _cause(self, name: str) -> str:
        code = self._children[name].returncode
        if code < 0:
            hint = ", which often means out of memory" if code == -signal.SIGKILL else ""
            return f"killed by signal {-code} ({signal.strsignal(-code)}){hint}"
        lines = last_lines(self._attempt.run.log(name), 200)
        causes = [
            line.removeprefix(CAUSE_PREFIX) for line in lines if line.startswith(CAUSE_PREFIX)
        ]
        return causes[-1] if causes else f"exited with code {code}: {''.join(lines[-1:])}"

    def _end_children(self) -> None:
        """Each child leads a process group, which also holds whatever it started."""
        for sign in (signal.SIGTERM, signal.SIGKILL):
            deadline = time.monotonic() + GRACE_SECONDS
            for child in self._children.values():
                with contextlib.suppress(ProcessLookupError):
                    os.killpg(child.pid, sign)
            for child in self._children.values():
                with contextlib.suppress(subprocess.TimeoutExpired):
                    child.wait(max(deadline - time.monotonic(), 0))


def run_node(attempt_path: str, job: Allocation) -> None:
    """What submitit calls, once on each node of a job."""
    job.job_id, node = os.environ["SLURM_JOB_ID"], int(os.environ["SLURM_NODEID"])
    if job.node_names:  # SLURM numbers a job's nodes in its own order, not in ours
        node = job.node_names.index(os.environ["SLURMD_NODENAME"])
    Agent(Attempt(Path(attempt_path)), job, node, None).run()


if __name__ == "__main__":
    local = Attempt(Path(sys.argv[1]))
    recorded = local.launch()
    assert recorded
    Agent(local, recorded.allocations[0], 0, int(sys.argv[2]) or None).run()

"""The node agent: it keeps a node's processes running, and leaves none behind.

It is the task of every SLURM job, and the whole of a local run. One agent also supervises the
attempt: the one beside the controller, or while that is away, the next that lives.
"""

import contextlib
import math
import os
import signal
import socket
import sys
import tempfile
import threading
import time
from pathlib import Path

from msgspec.structs import replace

from areal_hex.launcher import rounds
from areal_hex.launcher.children import WARNINGS, Child, Children, kill
from areal_hex.launcher.liveness import Pulse, cancel_jobs, is_live
from areal_hex.launcher.supervisor import Supervisor
from areal_hex.spec.records import Allocation, Launch, NodeRecord
from areal_hex.spec.run import Attempt
from areal_hex.wire.messages import CONTROLLER

POLL_SECONDS = 0.2
SHARED_POLL_SECONDS = 2  # between looks at a run folder that many nodes read


class Agent:
    def __init__(self, attempt: Attempt, record: NodeRecord, parent: int | None = None) -> None:
        self._attempt, self._record, self._parent = attempt.latest(), record, parent
        self._plan = attempt.run.plan
        self._silence = self._plan.job.timeouts.silence_seconds
        self._pulse = Pulse(self._silence)
        self._supervisor: Supervisor | None = None
        self._replanner: Child | None = None
        self._replanned = time.monotonic()
        self._signals: set[int] = set()
        self._writing = threading.Lock()

    def run(self, essential: bool) -> None:
        for number in WARNINGS:
            signal.signal(number, lambda number, _: self._signals.add(number))
        if essential and self._attempt.marked(rounds.BEGUN):
            rounds.interrupt(self._attempt, f"the job {self._record.allocation} has started again")
        self._report(seen=time.time())
        threading.Thread(target=self._beat, daemon=True).start()
        with tempfile.TemporaryDirectory(prefix="hex-", ignore_cleanup_errors=True) as scratch:
            self._children = Children(self._plan.job, scratch)
            try:
                self._watch()
            finally:
                self._end_children()
        own, launch = self._record, self._launch()
        if own.job_id and self._attempt.outcome() and (own.supervises or self._elected(launch)):
            cancel_jobs(self._attempt, launch, but=own.job_id)
        self._report(ended=True, seen=time.time())

    def _report(self, **changes: object) -> None:
        with self._writing:
            if (record := replace(self._record, **changes)) != self._record:
                self._attempt.write_node(record)
                self._record = record

    def _beat(self) -> None:
        """In a thread, since the supervisor may wait long for SLURM."""
        while True:
            time.sleep(self._pulse.seconds)
            with contextlib.suppress(OSError):
                self._report(seen=time.time())
                self._pulse.beat()

    def _launch(self) -> Launch:
        launch = self._attempt.launch()
        assert launch
        return launch

    def _watch(self) -> None:
        failing_since = math.inf
        while True:
            try:
                if not self._tick():
                    return
                failing_since = math.inf
            except OSError:  # a shared file system's errors often pass
                failing_since = min(failing_since, time.monotonic())
                if time.monotonic() - failing_since > self._silence:
                    raise
            self._rest()

    def _rest(self) -> None:
        """A signal or a death is seen at once, since the first to report a cause is believed."""
        until = time.monotonic() + min(SHARED_POLL_SECONDS, self._silence / 10)
        time.sleep(POLL_SECONDS)
        while self._record.job_id and time.monotonic() < until:
            running = self._children.running.items()
            news = (child.exited or child.pid != self._record.pids.get(n) for n, child in running)
            if self._signals or any(news):
                return
            time.sleep(POLL_SECONDS)

    def _tick(self) -> bool:
        """False once this agent has nothing more to do."""
        own, launch = self._record, self._launch()
        if self._parent and os.getppid() != self._parent:
            self._attempt.end("failed", "the command that waited for this run was killed")
        if self._signals and not own.job_id:
            self._attempt.end("failed", "its agent got SIGTERM", launch.allocations[0].log_name)
        if self._attempt.outcome():
            return False
        job = next((job for job in launch.allocations if job.job_id == own.job_id), None)
        if not job:  # its id may not be written yet
            known = any(old.job_id == own.job_id for old in launch.retired)
            return not known and time.time() - own.started < self._silence
        if job.restarts > own.restarts or (signal.SIGTERM in self._signals and not job.essential):
            return False
        self._report(warned=bool(self._signals))
        self._run_round(job)
        if not self._elected(launch):
            self._supervisor = None
        elif self._supervisor:
            self._supervisor.tick(self._attempt)
        else:
            self._supervisor = Supervisor(self._attempt, own.job_id, self._pulse)
        return True

    def _run_round(self, job: Allocation) -> None:
        if (attempt := self._attempt.latest()).round != self._record.round:
            self._end_children()
        self._attempt = attempt
        if attempt.marked(rounds.BEGUN) and not attempt.round_outcome():
            self._report(round=attempt.round)
            self._children.reconcile(attempt, job, job.nodes[self._record.node])
            self._replan()
        else:
            self._end_children()
            self._report(round=0)
        running = self._children.running
        pids = {name: child.pid for name, child in running.items() if child.pid}
        if pids or self._record.round:  # at the end, it says which processes there were
            self._report(pids=pids, restarted=dict(self._children.restarts))

    def _end_children(self) -> None:
        self._children.end()
        kill([self._replanner] if self._replanner else [])
        self._replanner, self._replanned = None, time.monotonic()

    def _replan(self) -> None:
        attempt, settings = self._attempt, self._plan.job.replanning
        if self._replanner and self._replanner.exit_cause():
            kill([self._replanner])
            self._replanner = None
        if (
            settings.enabled
            and not self._plan.shares_device
            and CONTROLLER in self._children.running
            and time.monotonic() - self._replanned > 60 * settings.every_minutes
            and not self._replanner
            and not attempt.proposed_plan_file.exists()
        ):
            command = [sys.executable, "-P", "-m", "areal_hex.replanning"]
            command += [str(attempt.path), str(attempt.round)]
            self._replanner = Child(attempt, "replanning", command, "", dict(os.environ))
            self._replanned = time.monotonic()

    def _elected(self, launch: Launch) -> bool:
        """We raise our flag before we look for another's, so two cannot both find none."""
        own = self._record
        if own.node or not own.job_id:
            return not own.node
        jobs = sorted(launch.allocations, key=lambda job: not job.holds("controller"))
        live = (
            node
            for node in self._attempt.latest_nodes(jobs)
            if not node.node and is_live(node, self._silence)
        )
        first = next(live, own)
        if not self._pulse.steady:
            return False
        self._report(supervises=(first.job_id, first.restarts) == (own.job_id, own.restarts))
        return self._record.supervises and not any(node.supervises for node in live)


def _record(job: Allocation, node: int, restarts: int) -> NodeRecord:
    host = socket.gethostname()
    return NodeRecord(job.name, host, time.time(), 0, {}, job.job_id, node, restarts)


def run_node(attempt_path: str, job: Allocation) -> None:
    """What submitit calls, once on each node of a job."""
    job.job_id, node = os.environ["SLURM_JOB_ID"], int(os.environ["SLURM_NODEID"])
    if job.node_names:  # SLURM numbers a job's nodes in its own order, not in ours
        node = job.node_names.index(os.environ["SLURMD_NODENAME"])
    record = _record(job, node, int(os.environ.get("SLURM_RESTART_COUNT", 0)))
    record.deadline = float(os.environ.get("SLURM_JOB_END_TIME", 0)) or None
    attempt = Attempt(Path(attempt_path))
    launch = attempt.launch()
    assert launch
    Agent(attempt, record).run(
        job.essential and all(j.job_id != job.job_id for j in launch.retired)
    )


if __name__ == "__main__":
    local = Attempt(Path(sys.argv[1]))
    recorded = local.launch()
    assert recorded
    Agent(local, _record(recorded.allocations[0], 0, 0), int(sys.argv[2]) or None).run(False)

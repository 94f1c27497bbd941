"""One node's processes: those that should run in this round, against those that do."""

import contextlib
import os
import signal
import socket
import subprocess
import sys
import time
import uuid
from collections import Counter
from collections.abc import Collection
from pathlib import Path

import psutil

from areal_hex.launcher.environment import environment_of
from areal_hex.launcher.rounds import back_off_seconds, gave_up
from areal_hex.spec.errors import RunError
from areal_hex.spec.job import Job
from areal_hex.spec.records import Allocation, Outcome, Process
from areal_hex.spec.run import Attempt, last_lines
from areal_hex.wire.process import CAUSE_PREFIX

MODULES = {
    "controller": "controller",
    "generator": "generator",
    "trainer": "trainer",
    "reward": "rewards",
}
GUARD = str(Path(__file__).with_name("guard.py"))
WARNINGS = (signal.SIGTERM, signal.SIGUSR2)
KILL_SECONDS = 10


class Child:
    """One life of a process, under a guard that leaves nothing of it, even if we are killed."""

    def __init__(
        self, attempt: Attempt, name: str, command: list[str], life: str, env: dict[str, str]
    ) -> None:
        self.life, self.started, self.log = life, time.monotonic(), attempt.run.log(name)
        self._awake, self._said = self.started, b""
        with self.log.open("ab", buffering=0) as log:
            place = f"attempt {attempt.path.name}, round {attempt.round}, on {socket.gethostname()}"
            log.write(f"--- {place} at {time.strftime('%F %T')}\n".encode())
            # SLURM may warn every process of a job, and the roles must live on to save.
            mask = signal.pthread_sigmask(signal.SIG_BLOCK, WARNINGS * ("SLURMD_NODENAME" in env))
            try:
                self.guard = subprocess.Popen(
                    [sys.executable, "-P", GUARD, *command],
                    env=env,
                    bufsize=0,
                    stdin=subprocess.PIPE,
                    stdout=subprocess.PIPE,
                    stderr=log,
                    start_new_session=True,
                )
            finally:
                signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        assert self.guard.stdout
        os.set_blocking(self.guard.stdout.fileno(), False)

    def _heard(self) -> list[int]:
        assert self.guard.stdout
        self._said += self.guard.stdout.read() or b""
        return [int(line) for line in self._said.split(b"\n")[:-1]]

    @property
    def pid(self) -> int | None:
        return next(iter(self._heard()), None)

    @property
    def exited(self) -> bool:
        return len(self._heard()) > 1 or self.guard.poll() is not None

    def stopped_seconds(self) -> float:
        with contextlib.suppress(psutil.Error):
            if (pid := self.pid) and psutil.Process(pid).status() == psutil.STATUS_STOPPED:
                return time.monotonic() - self._awake
        self._awake = time.monotonic()
        return 0

    def exit_cause(self) -> str | None:
        guard_code = self.guard.poll()
        if (code := next(iter(self._heard()[1:]), guard_code)) is None:
            return None
        if code < 0:
            hint = ", which often means out of memory" if code == -signal.SIGKILL else ""
            return f"killed by signal {-code} ({signal.strsignal(-code)}){hint}"
        return self.complaint() or f"exited with code {code}: {''.join(last_lines(self.log, 1))}"

    def complaint(self) -> str | None:
        causes = [line for line in last_lines(self.log, 200) if line.startswith(CAUSE_PREFIX)]
        return causes[-1].removeprefix(CAUSE_PREFIX) if causes else None


def kill(children: Collection[Child]) -> None:
    deadline = time.monotonic() + KILL_SECONDS
    for child in children:
        assert child.guard.stdin
        child.guard.stdin.close()
        child.guard.send_signal(signal.SIGCONT)
    for child in children:
        with contextlib.suppress(subprocess.TimeoutExpired):
            child.guard.wait(max(deadline - time.monotonic(), 0))
        if child.guard.returncode and (pid := child.pid):  # the guard itself was killed
            with contextlib.suppress(ProcessLookupError):
                os.killpg(pid, signal.SIGKILL)


class Children:
    def __init__(self, settings: Job, scratch: str) -> None:
        self._settings, self._scratch = settings, scratch
        self.running: dict[str, Child] = {}
        self.restarts: Counter[str] = Counter()
        self._faults: dict[str, list[Outcome]] = {}  # in a row, with no progress in those lives

    def end(self, but: Collection[str] = ()) -> None:
        kill([self.running.pop(name) for name in list(self.running) if name not in but])

    def reconcile(self, attempt: Attempt, job: Allocation, wanted: list[Process]) -> None:
        lost = attempt.given_up()
        processes = {process.name: process for process in wanted if process.name not in lost}
        self.end(but=processes)
        causes = {
            name: self._trouble(attempt, processes[name], child)
            for name, child in self.running.items()
        }
        # A process that was killed is the cause, and its peers' errors are consequences.
        for name in sorted(processes, key=lambda n: "killed by" not in (causes.get(n) or "")):
            if cause := causes.get(name) or (
                name not in causes and self._start(attempt, job, processes[name])
            ):
                self._failed(attempt, processes[name], f"{name}: {cause}")

    def _start(self, attempt: Attempt, job: Allocation, process: Process) -> str | None:
        """Returns why it cannot be started."""
        faults = self._faults.get(process.name)
        if faults and time.time() < faults[-1].time + back_off_seconds(len(faults)):
            return None
        life = uuid.uuid4().hex[:12]
        command = [*process.python, "-P", "-m", f"areal_hex.{MODULES[process.role]}"]
        command += map(str, (attempt.path, attempt.round, process.index, life))
        (attempt.round_folder / f"{process.name}.ready").unlink(missing_ok=True)
        try:
            env = environment_of(job, process, self._scratch)
        except RunError as error:
            return str(error)
        self.running[process.name] = Child(attempt, process.name, command, life, env)
        return None

    def _trouble(self, attempt: Attempt, process: Process, child: Child) -> str | None:
        timeouts = self._settings.timeouts
        if cause := child.exit_cause():
            return cause
        if child.stopped_seconds() > timeouts.silence_seconds:
            return f"stopped by a signal for {timeouts.silence_seconds:g} s"
        if process.ends_round:
            return None
        if (dismissal := attempt.dismissal(process.name)) and dismissal.life == child.life:
            return child.complaint() or dismissal.cause
        late = time.monotonic() - child.started > timeouts.start_seconds
        if late and not attempt.marked(f"{process.name}.ready"):
            return f"did not start within {timeouts.start_seconds:g} s (timeouts.start_seconds)"
        return None

    def _failed(self, attempt: Attempt, process: Process, cause: str) -> None:
        name, run = process.name, attempt.run
        if attempt.outcome() or attempt.round_outcome():
            return
        if process.ends_round:
            attempt.end_round("failed", cause, name)
            return
        dismissal, child = attempt.dismissal(name), self.running.pop(name, None)
        dismissed = dismissal if child and dismissal and dismissal.life == child.life else None
        kill([child] if child else [])
        faults, ready = self._faults.setdefault(name, []), attempt.round_folder / f"{name}.ready"
        # So many steps could not have been made if it had kept its work to itself.
        steps = run.steps_if_readable()[: -self._settings.max_staleness - 1]
        if steps and ready.exists() and steps[-1].time > ready.stat().st_mtime:
            faults.clear()
        faults.append(Outcome("failed", time.time(), cause, name))
        if dismissed and dismissed.for_good:
            attempt.give_up(
                [name], Outcome("failed", time.time(), f"{name}: {dismissed.cause}", name)
            )
        elif len(faults) > self._settings.max_restarts:
            attempt.give_up([name], gave_up(faults))
        else:
            self.restarts[name] += 1
            run.add_event("restart", f"{cause}. It starts again", name)

"""An attempt's SLURM jobs: those that `launch.json` wants, against those that SLURM has."""

import contextlib
import math
import time

from msgspec.structs import replace

from areal_hex.launcher import rounds, sbatch, slurm
from areal_hex.launcher.liveness import ending_of, is_live
from areal_hex.spec.job import Job
from areal_hex.spec.records import Allocation, Launch, NodeRecord, Outcome
from areal_hex.spec.run import Attempt, write_record

ASKING_SECONDS = 30
LEAVING_SECONDS = 60  # before its limit, a job that has nothing to save is requeued
POLITE_SECONDS = 20
NO_FAULT = ("PREEMPTED", "NODE_FAIL", "BOOT_FAIL", "TIMEOUT", "COMPLETED")


class Fleet:
    """A local run's one allocation has no job id, and is always there."""

    def __init__(self, attempt: Attempt, settings: Job, own_job_id: str | None) -> None:
        self._attempt, self._settings, self._own = attempt, settings, own_job_id
        self._timeouts = settings.timeouts
        self._states: dict[str, slurm.JobState] = {}
        self._agents: dict[str | None, list[NodeRecord]] = {}
        self._silent_since: dict[str | None, float] = {}
        self._generated = time.time()  # when a generator's job was last held
        self._news: object = None
        self._asked = self._interval = self._retry_at = self._stopping_seconds = 0.0

    def survey(
        self, attempt: Attempt, launch: Launch, ended: Outcome | None, stopping_seconds: float
    ) -> None:
        """Asks SLURM at once when something has changed, and then less and less often."""
        self._stopping_seconds = stopping_seconds
        self._agents = {job.job_id: [] for job in launch.allocations}
        for node in attempt.latest_nodes(launch.allocations):
            if is_live(node, self._timeouts.silence_seconds):
                self._agents[node.job_id].append(node)
        news = ended, {k: [(n.restarts, n.warned) for n in v] for k, v in self._agents.items()}
        if news != self._news:
            self._news, self._interval = news, 0
        if self._own and time.time() - self._asked >= self._interval:
            self._interval = min(2 * self._interval + 1, ASKING_SECONDS)
            try:
                self._states = slurm.states(launch.allocations)
            except slurm.SlurmError:  # which is no reason to disturb a run
                self._states = {k: state for k, state in self._states.items() if state.running}
            self._asked = time.time()
        if not self._queued_generators(launch):
            self._generated = time.time()
        if attempt.marked(rounds.BEGUN):
            self._end_round_if_due(attempt, launch)

    def _end_round_if_due(self, attempt: Attempt, launch: Launch) -> None:
        # Well before the controller would end the run for want of a generator.
        patience = min(self._timeouts.idle_seconds, self._timeouts.start_seconds / 2)
        if time.time() - self._generated > patience:
            attempt.request_pause("every generator is in the queue")
        for job in (job for job in launch.allocations if job.essential):
            if not self._present(job):
                state = self._state(job)
                ended_as = state and state.ended and ending_of(job, state).cause
                rounds.interrupt(attempt, ended_as or f"{job.label} lost its node")
            elif reason := self._warning(job):
                attempt.mark(rounds.INTERRUPTED)
                if self._near_limit(job) and not self._warned(job):
                    attempt.mark(rounds.OUT_OF_TIME)
                attempt.request_pause(reason)

    def _state(self, job: Allocation) -> slurm.JobState | None:
        return self._states.get(job.job_id or "")

    def is_held(self, job: Allocation) -> bool:
        state = self._state(job)
        return state.running if state else bool(self._agents.get(job.job_id))

    def _present(self, job: Allocation) -> bool:
        """An agent may outlive its job, on a node that SLURM cannot reach."""
        state, agents = self._state(job), self._agents.get(job.job_id, [])
        current = [node for node in agents if not state or node.restarts >= state.restarts]
        return not self._own or (self.is_held(job) and len(current) == len(job.nodes))

    def _warned(self, job: Allocation) -> bool:
        return self._present(job) and any(node.warned for node in self._agents[job.job_id])

    def _near_limit(self, job: Allocation) -> bool:
        if not (state := self._state(job)) or not state.running:
            return False
        lead = LEAVING_SECONDS + 2 * self._stopping_seconds * job.essential
        return time.time() > state.end - min(lead, (state.end - state.start) / 2)

    def _warning(self, job: Allocation) -> str | None:
        if self._warned(job):
            return f"{job.label} was signalled that it is about to end"
        return f"{job.label} is near its time limit" if self._near_limit(job) else None

    def _queued_generators(self, launch: Launch) -> list[Allocation]:
        """All of them or none. A pool that has never started is not worth days of waiting."""
        jobs = [job for job in launch.allocations if job.holds("generator")]
        if not self._own or any(map(self.is_held, jobs)):
            return []
        metrics = self._attempt.run.metrics_file
        return jobs if metrics.exists() and metrics.stat().st_size else []

    def missing(self, launch: Launch) -> list[Allocation]:
        """What a round must wait for: every essential job, and then any one generator's."""
        needed = (job for job in launch.allocations if job.essential)
        absent = [job for job in needed if not self._present(job) or self._warning(job)]
        return absent or self._queued_generators(launch)

    def still_running(self, round_number: int) -> bool:
        launch = self._attempt.launch()
        assert launch
        jobs = (job for job in launch.allocations if job.essential and self._present(job))
        return any(node.round == round_number for j in jobs for node in self._agents[j.job_id])

    def reconcile(self, attempt: Attempt, launch: Launch, begun: bool) -> None:
        if not self._own:
            return
        before = Attempt(attempt.path, attempt.round - 1).round_outcome()
        since = math.inf if begun else before.time if before else launch.time
        missing = [] if begun else self.missing(launch)
        if missing and time.time() - since > (most := self._timeouts.queue_seconds):
            cause = f"{missing[0].label} did not start within {most:g} s (timeouts.queue_seconds)"
            attempt.end("failed", cause)
        launch.submitting, lost = False, attempt.given_up()
        # Our own job comes last, since SLURM ends us with it.
        for job in sorted(launch.allocations, key=lambda job: job.job_id == self._own):
            if attempt.outcome():
                return
            if all(process.name in lost for process in job.processes):
                self._retire(launch, job)
            elif job.job_id:
                self._tend(launch, job, begun, since, missing)
            else:
                self._submit_again(launch, job, None)

    def _tend(
        self, launch: Launch, job: Allocation, begun: bool, since: float, missing: list[Allocation]
    ) -> None:
        if not (state := self._state(job)):
            return
        run, timeouts, now = self._attempt.run, self._timeouts, time.time()
        if state.restarts > job.restarts and not state.ended:
            job.restarts = state.restarts
            write_record(self._attempt.launch_file, launch)
            run.add_event("requeue", f"{job.label} was requeued")
        if self._present(job) or not state.running:
            self._silent_since.pop(job.job_id, None)
        queued = [other for other in missing if other is not job and not self.is_held(other)]
        patience = timeouts.start_seconds if job.holds("trainer") else timeouts.idle_seconds
        if not job.holds("trainer") and any(
            o.submitted > max(since, job.submitted) for o in queued
        ):
            # It gave way to us. Waiting longer each time, we cannot miss each other for ever.
            patience = max(patience, state.start - since)

        if state.ended and (ending := ending_of(job, state)).state == "stopped":
            self._give_up(job, ending)
        elif state.ended:
            self._submit_again(launch, job, ending, fault=state.state not in NO_FAULT)
        elif not state.running:
            return
        elif not self._present(job):
            lives = self._attempt.latest_nodes([job])
            started = sum(node.restarts == state.restarts for node in lives) == len(job.nodes)
            most = timeouts.silence_seconds if started else timeouts.start_seconds
            if now - self._silent_since.setdefault(job.job_id, now) > most:
                cause = f"{job.label} runs, but has had no agent for {most:g} s"
                self._submit_again(launch, job, Outcome("failed", now, cause, job.log_name), True)
        elif (reason := self._warning(job)) and not (begun and job.essential):
            try:
                slurm.ask("scontrol", "requeue", job.job_id or "")
                self._states.pop(job.job_id or "")
                self._agents[job.job_id] = []
            except slurm.SlurmError:  # the site forbids it
                self._submit_again(launch, job, Outcome("stopped", now, reason))
        elif job.pool and queued and now - max(since, state.start) > patience:
            cause = f"{job.label} gave way, as {queued[0].label} is in the queue"
            self._submit_again(launch, job, Outcome("stopped", now, cause), after=queued)

    def _submit_again(
        self,
        launch: Launch,
        job: Allocation,
        why: Outcome | None,
        fault: bool = False,
        after: list[Allocation] | None = None,
    ) -> None:
        if time.time() < self._retry_at:
            return
        attempt, run = self._attempt, self._attempt.run
        starts = [node.started for node in attempt.latest_nodes([job])]
        saves = [folder.stat().st_mtime for folder in run.saved_checkpoints()]
        progress = job.job_id and starts and saves and max(saves) > max(starts)
        faults = ([] if progress else job.faults) + ([why] if why and fault else [])
        new = replace(job, job_id=None, restarts=0, faults=faults)
        if len(faults) > self._settings.max_restarts:
            self._give_up(job, rounds.gave_up(faults))
            return
        try:
            every = "," if after and after[0].essential else "?"
            needed = (f"after:{other.job_id}" for other in after or () if other.job_id)
            sbatch.submit(attempt, new, every.join(needed))
        except slurm.SlurmError as error:
            self._retry_at = time.time() + ASKING_SECONDS
            if self._present(job):  # it is better than none
                return
            cause = f"{job.name} could not be submitted: {error}"
            new.faults.append(Outcome("failed", time.time(), cause))
        if why:
            then = f"Job {new.job_id} takes its place" if new.job_id else new.faults[-1].cause
            run.add_event("resubmit", f"{why.cause}. {then}")
        self._retire(launch, job, new)

    def _give_up(self, job: Allocation, why: Outcome) -> None:
        if job.essential:
            self._attempt.end(why.state, why.cause, why.process)
        else:
            self._attempt.give_up([process.name for process in job.processes], why)

    def _retire(self, launch: Launch, job: Allocation, successor: Allocation | None = None) -> None:
        wanted = (successor if one is job else one for one in launch.allocations)
        sbatch.want(self._attempt, launch, [one for one in wanted if one])

    def release(self) -> None:
        """Once the attempt has ended. Agents that live end their jobs themselves."""
        attempt, deadline = self._attempt, time.monotonic() + POLITE_SECONDS
        launch = attempt.launch()
        if not launch or not self._own:
            return
        others = [job for job in launch.allocations if job.job_id != self._own]
        with contextlib.suppress(slurm.SlurmError):
            slurm.cancel([*others, *launch.retired], only_pending=True)
        while time.monotonic() < deadline and any(
            is_live(node, self._timeouts.silence_seconds) for node in attempt.latest_nodes(others)
        ):
            time.sleep(0.2)
        done = {node.job_id for node in attempt.latest_nodes(others) if node.ended}
        done -= {node.job_id for node in attempt.latest_nodes(others) if not node.ended}
        with contextlib.suppress(slurm.SlurmError):
            slurm.cancel([job for job in others if job.job_id not in done])
        attempt.environment_file.unlink(missing_ok=True)

"""An attempt's SLURM jobs: those that `launch.json` wants, against those that SLURM has."""

import math
import time

from msgspec.structs import replace

from areal_hex.launcher import rounds, sbatch, slurm
from areal_hex.launcher.liveness import Pulse, ending_of, is_live, queued_too_long
from areal_hex.spec.job import Job
from areal_hex.spec.records import Allocation, Launch, NodeRecord, Outcome
from areal_hex.spec.run import Attempt, write_record

ASKING_SECONDS = 30
LEAVING_SECONDS = 60  # before its limit, a job that has nothing to save is requeued
NO_FAULT = ("PREEMPTED", "NODE_FAIL", "BOOT_FAIL", "TIMEOUT", "COMPLETED")


class Fleet:
    """A local run's one allocation has no job id, and is always there."""

    def __init__(
        self, attempt: Attempt, settings: Job, own_job_id: str | None, pulse: Pulse
    ) -> None:
        self._attempt, self._settings, self._own = attempt, settings, own_job_id
        self._timeouts, self._pulse, self._answers = settings.timeouts, pulse, True
        self._states: dict[str, slurm.JobState] = {}
        self._agents: dict[str | None, list[NodeRecord]] = {}
        self._silent_since: dict[str | None, float] = {}
        self._generated = time.time()  # when a generator's job was last held
        self._news: object = None
        self._asked = self._interval = self._retry_at = self._stopping_seconds = 0.0

    def survey(
        self, attempt: Attempt, launch: Launch, ended: Outcome | None, stopping_seconds: float
    ) -> bool:
        """Asks SLURM at once after a change, and then ever less often. False if nothing is sure."""
        self._stopping_seconds = stopping_seconds
        self._agents = {job.job_id: [] for job in launch.allocations}
        for node in attempt.latest_nodes(launch.allocations):
            if is_live(node, self._timeouts.silence_seconds):
                self._agents[node.job_id].append(node)
        if self._own and not self._pulse.steady:
            return False
        news = ended, {k: [(n.restarts, n.warned) for n in v] for k, v in self._agents.items()}
        if news != self._news:
            self._news, self._interval = news, 0
        if self._own and time.time() - self._asked >= self._interval:
            self._interval = min(2 * self._interval + 1, ASKING_SECONDS)
            self._ask(launch)
            self._asked = time.time()
        if not self._queued_generators(launch):
            self._generated = time.time()
        if attempt.marked(rounds.BEGUN):
            self._end_round_if_due(attempt, launch)
        return True

    def _ask(self, launch: Launch) -> None:
        try:
            self._states, self._answers = slurm.states(launch.allocations), True
        except slurm.SlurmError as error:  # which is no reason to disturb a run
            if self._answers:
                text = f"No job can be requeued while SLURM cannot be asked: {error}"
                self._attempt.run.add_event("slurm", text)
            told = {
                job_id: slurm.JobState("RUNNING", "", node.started, node.deadline, node.restarts)
                for job_id, nodes in self._agents.items()
                for node in nodes
                if job_id and node.deadline
            }
            self._states = told | {k: state for k, state in self._states.items() if state.running}
            self._answers = False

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
        """All of them or none."""
        jobs = [job for job in launch.allocations if job.holds("generator")]
        return jobs if self._own and not any(map(self.is_held, jobs)) else []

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
        if missing and (late := queued_too_long(missing[0], since, self._timeouts.queue_seconds)):
            attempt.end(late.state, late.cause)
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
        waited = max(state.start - state.eligible, 0) if state.running else job.queued_seconds
        requeued = state.restarts > job.restarts and not state.ended
        if requeued or waited != job.queued_seconds:
            job.restarts, job.queued_seconds = state.restarts, waited
            write_record(self._attempt.launch_file, launch)
        if requeued:
            run.add_event("requeue", f"{job.label} was requeued")
        if self._present(job) or not state.running:
            self._silent_since.pop(job.job_id, None)
        queued = [other for other in missing if other is not job and not self.is_held(other)]

        if state.ended and (ending := ending_of(job, state)).state == "stopped":
            self._give_up(job, ending)
        elif state.ended:
            self._submit_again(launch, job, ending, fault=state.state not in NO_FAULT)
        elif state.stuck:
            cause = f"{job.label} could not start: {state.reason}"
            self._submit_again(launch, job, Outcome("failed", now, cause, job.log_name), True)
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
            self._requeue(launch, job, reason)
        elif job.pool and queued:
            self._give_way(launch, job, state, now - max(since, state.start), queued)

    def _requeue(self, launch: Launch, job: Allocation, reason: str) -> None:
        if time.time() < self._retry_at:
            return
        try:
            slurm.ask("scontrol", "requeue", job.job_id or "")
            self._states.pop(job.job_id or "")
            self._agents[job.job_id] = []
        except slurm.SlurmError:  # the site forbids it
            self._submit_again(launch, job, Outcome("stopped", time.time(), reason))

    def _give_way(
        self,
        launch: Launch,
        job: Allocation,
        state: slurm.JobState,
        idle_seconds: float,
        queued: list[Allocation],
    ) -> None:
        """Each job is expected to queue for as long as it last did."""
        cause = f"{job.label} gave way, as {queued[0].label} is in the queue"
        states = [(other, self._state(other)) for other in queued]
        arrivals = [
            s.eligible + other.queued_seconds if s and s.eligible < math.inf else 0
            for other, s in states
        ]
        timeouts, wait = self._timeouts, job.queued_seconds
        patience = timeouts.start_seconds if job.holds("trainer") else timeouts.idle_seconds
        # Behind the others, its wait would come on top of theirs. Beside them, the two overlap.
        too_late = (max if queued[0].essential else min)(arrivals) > state.end
        slow = wait > (state.end - state.start) / 4
        if slow and too_late:
            self._requeue(launch, job, cause)
        elif not slow and idle_seconds > max(patience, wait):
            self._submit_again(launch, job, Outcome("stopped", time.time(), cause), after=queued)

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
            refusal = f"{job.name} could not be submitted: {error}"
            if not job.job_id:
                if time.time() - job.submitted > self._timeouts.start_seconds:
                    self._give_up(job, Outcome("failed", time.time(), refusal))
                return
            new.submitted, then = time.time(), f"{refusal}. It is tried again"
        else:
            then = f"Job {new.job_id} takes the place"
        run.add_event("resubmit", f"{why.cause if why else job.name + ' is accepted'}. {then}")
        self._retire(launch, job, new)

    def _give_up(self, job: Allocation, why: Outcome) -> None:
        if job.essential:
            self._attempt.end(why.state, why.cause, why.process)
        else:
            self._attempt.give_up([process.name for process in job.processes], why)

    def _retire(self, launch: Launch, job: Allocation, successor: Allocation | None = None) -> None:
        wanted = (successor if one is job else one for one in launch.allocations)
        sbatch.want(self._attempt, launch, [one for one in wanted if one])

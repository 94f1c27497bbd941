"""The decisions about a whole attempt. All that they rest on is in the run folder or with SLURM,
so any agent can take them over."""

import statistics
import time
from itertools import pairwise

from areal_hex.launcher import changes, rounds
from areal_hex.launcher.fleet import Fleet
from areal_hex.launcher.liveness import Pulse
from areal_hex.launcher.spending import spent_usd
from areal_hex.spec.records import Launch, Outcome
from areal_hex.spec.run import Attempt
from areal_hex.wire.messages import REWARD, generator_name

SUBMITTING_SECONDS = 300
PACE_SECONDS = 30
ACCOUNTING_SECONDS = 600
RECENT_STEPS = 10


class Supervisor:
    def __init__(self, attempt: Attempt, own_job_id: str | None, pulse: Pulse) -> None:
        self._run = attempt.run
        self._job = self._run.plan.job
        self._fleet = Fleet(attempt, self._job, own_job_id, pulse)
        self._not_before = self._paced = self._stopping_seconds = 0.0
        self._accounted = (0.0, 0.0, 0.0)  # when, the dollars so far, and the price of an hour

    def tick(self, attempt: Attempt) -> None:
        launch, fleet = attempt.launch(), self._fleet
        assert launch
        if launch.submitting and time.time() - launch.time < SUBMITTING_SECONDS:
            return
        self._measure_pace()
        ended, begun = attempt.round_outcome(), attempt.marked(rounds.BEGUN)
        if not fleet.survey(attempt, launch, ended, self._stopping_seconds):
            return
        self._keep_to_cap(attempt, launch)
        stop, lost = attempt.stop_request(), self._lost_for_good(attempt)
        if ended and fleet.still_running(attempt.round):
            return
        if begun and not ended:
            if lost:
                attempt.request_pause(lost.cause or "")
        elif stop is not None:
            attempt.end("stopped", stop or None)
        elif lost:
            attempt.end(lost.state, lost.cause, lost.process)
        elif ended:
            self._not_before = rounds.open_next(attempt, ended, self._job.max_restarts)
            return
        if attempt.outcome():
            return
        if changes.adopt_proposal(attempt, self._run, launch, begun):
            return
        fleet.reconcile(attempt, launch, begun)
        if not begun and not fleet.missing(launch) and time.time() >= self._not_before:
            attempt.mark(rounds.BEGUN)

    def _measure_pace(self) -> None:
        """How long it may take to finish a step and write a checkpoint."""
        if time.time() - self._paced > PACE_SECONDS:
            plan, steps = self._run.plan, self._run.steps_if_readable()[-RECENT_STEPS:]
            measured = statistics.median([b.time - a.time for a, b in pairwise(steps)] or [0])
            step_seconds = max(plan.predicted.step_seconds, measured)
            self._paced, self._stopping_seconds = time.time(), step_seconds + plan.saving_seconds

    def _keep_to_cap(self, attempt: Attempt, launch: Launch) -> None:
        if not (cap := self._job.max_usd) or attempt.stop_request() is not None:
            return
        held = [job for job in launch.allocations if self._fleet.is_held(job)]
        now, price = time.time(), sum(job.usd_per_hour for job in held)
        if price != self._accounted[2] or now - self._accounted[0] > ACCOUNTING_SECONDS:
            self._accounted = now, spent_usd(self._run), price
        then, spent, _ = self._accounted
        if spent + price * (now - then + self._stopping_seconds) / 3600 >= cap:
            reason = f"its cost has reached max_usd (${cap:,.2f})"
            attempt.request_stop(reason)
            self._run.add_event("stop", reason)

    def _lost_for_good(self, attempt: Attempt) -> Outcome | None:
        """Why the run cannot go on, if it has no reward server or no generator any more."""
        lost = attempt.given_up()
        if REWARD in lost:
            return lost[REWARD]
        names = [generator_name(number) for number in self._run.plan.numbered]
        if not all(name in lost for name in names):
            return None
        first = min((lost[name] for name in names), key=lambda outcome: outcome.time)
        state = lost[max(names, key=lambda name: lost[name].time)].state
        return Outcome(state, first.time, f"no generator is left: {first.cause}", first.process)

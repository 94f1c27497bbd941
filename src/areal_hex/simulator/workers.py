"""The modelled trainer and reward server."""

import random
from collections import deque
from collections.abc import Callable, Collection

from areal_hex.costs.lengths import filtered_share
from areal_hex.costs.steps import TrainerCost
from areal_hex.simulator.clock import Clock
from areal_hex.simulator.generator import ModelledGenerator
from areal_hex.spec.plan import Generator, Plan
from areal_hex.wire import messages as m


class ModelledTrainer:
    """It does what the controller says, in order. A checkpoint takes no time."""

    def __init__(
        self,
        plan: Plan,
        generators: Collection[ModelledGenerator],
        clock: Clock,
        report: Callable[[m.Message], None],
        tally: dict[str, float],
    ) -> None:
        self._plan, self._cost, self._generators = plan, TrainerCost(plan), generators
        self._clock, self._report, self._tally = clock, report, tally
        self._inbox: deque[m.Message] = deque()
        self._lengths: list[int] = []
        self._busy, self._prepared = False, 0
        self._lags: dict[str, float] = {}
        self._published, self._worked = -1, 0.0
        self._early_gradient = plan.job.algorithm.judges_groups_alone
        self._first, *self._minibatches = ((p.start, p.stop) for p in plan.job.minibatch_places)

    def serve(self, generator: ModelledGenerator, planned: Generator) -> None:
        if planned.pool not in self._lags:
            self._lags[planned.pool] = self._cost.lag_seconds(planned)
        generator.offer(self._published, self._lags[planned.pool])

    def receive(self, message: m.Message) -> None:
        self._inbox.append(message)
        self._work()

    def _work(self) -> None:
        while self._inbox and not self._busy:
            match message := self._inbox.popleft():
                case m.Group():
                    self._lengths += [response.length for response in message.responses]
                case m.Prepare():
                    self._worked += (seconds := self._prepare())
                    self._occupy("train", seconds, m.Prepared())
                case m.Train():
                    seconds, early, self._worked = self._step(), self._worked, 0
                    self._occupy("train", seconds, m.Trained(0, 0, 0, None, early + seconds))
                case m.Sync():
                    self._occupy("send", self._cost.hold_seconds, message)
                case m.Save():
                    self._occupy("save", 0, m.Saved())

    def _prepare(self) -> float:
        (start, end), done, lengths = self._first, self._prepared, self._lengths
        first, later = (
            lengths[max(start, done) : end],
            lengths[done:start] + lengths[max(end, done) :],
        )
        self._prepared = len(lengths)
        seconds = self._cost.ahead_seconds(later, True) if later else 0
        seconds += self._cost.ahead_seconds(first, False) if first else 0
        return seconds + (
            self._cost.gradient_seconds(first, False) if first and self._early_gradient else 0
        )

    def _step(self) -> float:
        left = self._minibatches + [self._first] * (not self._early_gradient)
        seconds = self._prepare() + self._plan.job.batch.minibatches * self._cost.update_seconds
        seconds += sum(
            self._cost.gradient_seconds(self._lengths[slice(*part)], part != self._first)
            for part in left
        )
        self._lengths, self._prepared = [], 0
        return seconds

    def _occupy(self, activity: str, seconds: float, result: m.Message) -> None:
        self._busy = True
        self._tally[activity] += seconds
        if self._plan.shares_device:
            for generator in self._generators:
                generator.hold(seconds)
        self._clock.at(self._clock.now + seconds, self._finish, result)

    def _finish(self, result: m.Message) -> None:
        self._busy = False
        if isinstance(result, m.Sync):
            self._published = result.version
            for generator in self._generators:
                generator.offer(result.version, self._lags[generator.pool])
        else:
            self._report(result)
        self._work()


class ModelledGraders:
    """A group's first response is right, unless dynamic sampling is to filter the group."""

    def __init__(
        self, plan: Plan, clock: Clock, report: Callable[[m.Message], None], tally: dict[str, float]
    ) -> None:
        self._free_at = deque([0.0] * plan.cluster.services.reward_workers)
        self._seconds, self._filtered = TrainerCost(plan).grading_seconds, filtered_share(plan.job)
        self._clock, self._report, self._tally = clock, report, tally

    def grade(self, request: m.Grade) -> None:
        done = max(self._free_at.popleft(), self._clock.now) + self._seconds
        self._free_at.append(done)
        right = not request.index and random.Random(request.group).random() >= self._filtered
        graded = m.Graded(request.group, request.index, float(right), busy_seconds=self._seconds)
        self._clock.at(done, self._finish, graded)

    def _finish(self, graded: m.Graded) -> None:
        self._tally["grade"] += self._seconds
        self._report(graded)

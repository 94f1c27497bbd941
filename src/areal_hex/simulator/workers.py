"""The modelled trainer and reward server."""

import itertools
from collections import deque
from collections.abc import Callable, Sequence

from areal_hex.costs.steps import TrainerCost
from areal_hex.simulator.clock import Clock
from areal_hex.simulator.generator import ModelledGenerator
from areal_hex.spec.plan import Plan
from areal_hex.wire import messages as m


class ModelledTrainer:
    """It does what the controller says, in order. A checkpoint takes no time."""

    def __init__(
        self,
        plan: Plan,
        generators: Sequence[ModelledGenerator],
        clock: Clock,
        report: Callable[[m.Message], None],
        tally: dict[str, float],
    ) -> None:
        self._plan, self._cost, self._generators = plan, TrainerCost(plan), generators
        self._clock, self._report, self._tally = clock, report, tally
        self._inbox: deque[m.Message] = deque()
        self._lengths: list[int] = []
        self._busy, self._swapping = False, 0

    def receive(self, message: m.Message) -> None:
        self._inbox.append(message)
        self._work()

    def swapped(self) -> None:
        """A generator can take weights again. A broadcast waits for them all."""
        self._swapping -= 1
        self._work()

    def _work(self) -> None:
        while self._inbox and not self._busy:
            match message := self._inbox[0]:
                case m.Group():
                    self._lengths += [response.length for response in message.responses]
                case m.Train():
                    seconds, self._lengths = self._step_seconds(), []
                    self._occupy("train", seconds, m.Trained(0, 0, 0, None, seconds))
                case m.Prepare():
                    self._occupy("train", 0, m.Prepared(0))
                case m.Sync() if self._swapping:
                    return
                case m.Sync():
                    self._occupy("send", self._cost.send_seconds, message)
                case m.Save():
                    self._occupy("save", 0, m.Saved())
            self._inbox.popleft()

    def _step_seconds(self) -> float:
        lengths, count = self._lengths, self._plan.job.batch.minibatches
        bounds = (len(lengths) * part // count for part in range(count + 1))
        return sum(
            self._cost.minibatch_seconds(lengths[start:end], proximal=start > 0)
            for start, end in itertools.pairwise(bounds)
        )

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
            self._swapping = len(self._generators)
            for generator in self._generators:
                generator.stage(result.version)
        else:
            self._report(result)
        self._work()


class ModelledGraders:
    def __init__(
        self, plan: Plan, clock: Clock, report: Callable[[m.Message], None], tally: dict[str, float]
    ) -> None:
        self._free_at = deque([0.0] * plan.cluster.services.reward_workers)
        self._seconds = TrainerCost(plan).grading_seconds
        self._clock, self._report, self._tally = clock, report, tally

    def grade(self, request: m.Grade) -> None:
        done = max(self._free_at.popleft(), self._clock.now) + self._seconds
        self._free_at.append(done)
        self._clock.at(done, self._finish, m.Graded(request.group, request.index, 0))

    def _finish(self, graded: m.Graded) -> None:
        self._tally["grade"] += self._seconds
        self._report(graded)

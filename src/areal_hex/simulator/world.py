"""The real controller, wired to modelled workers."""

from collections import defaultdict
from functools import partial

import numpy as np

from areal_hex.controller.machine import Send, controller_for
from areal_hex.controller.router import horizon_of, replica_for
from areal_hex.controller.stopwatch import Stopwatch
from areal_hex.costs.lengths import lengths_of
from areal_hex.simulator.clock import Clock
from areal_hex.simulator.generator import ModelledGenerator, final_length
from areal_hex.simulator.workers import ModelledGraders, ModelledTrainer
from areal_hex.spec.plan import Generator, Plan
from areal_hex.spec.records import LedgerState, StepRecord, Timing
from areal_hex.wire import messages as m

ENDLESS = 10**9
TICKS_PER_HORIZON = 400


class World:
    """A run that never ends, and so never drains. `tally` holds its totals so far.

    `lengths` may be replaced between steps. If it is `timed`, `records` has the timings too.
    """

    def __init__(self, plan: Plan, seed: int, timed: bool = False) -> None:
        self.max_staleness = self._steps = 0
        self.tally: dict[str, float] = defaultdict(float)
        self.records: list[StepRecord | Timing] = []
        self.lengths = lengths_of(plan.job, plan.shape)
        self._plan, self._random = plan, np.random.default_rng(seed)
        self._clock = clock = Clock()
        self._tick_seconds = horizon_of(plan) / TICKS_PER_HORIZON
        job = plan.job.model_copy(update={"steps": ENDLESS})
        prompt = bytes(4 * round(self.lengths.prompt))
        self._controller = controller_for(
            plan.model_copy(update={"job": job}), lambda number: (0, 0, prompt), LedgerState()
        )
        self._stopwatch = Stopwatch(plan, self.records.append) if timed else None
        self._generators: dict[str, ModelledGenerator] = {}
        self._trainer = ModelledTrainer(
            plan, self._generators.values(), clock, partial(self._hear, m.TRAINER), self.tally
        )
        self._graders = ModelledGraders(plan, clock, partial(self._hear, m.REWARD), self.tally)
        for number, planned in plan.numbered.items():
            self._join(m.generator_name(number), planned)
        for role in (m.REWARD, m.TRAINER):
            self._hear(role, m.Hello())
        self._tick()

    @property
    def now(self) -> float:
        return self._clock.now

    def start_generator(self, number: int, planned: Generator, after_seconds: float) -> None:
        self._clock.at(self.now + after_seconds, self._join, m.generator_name(number), planned)

    def kill(self, name: str) -> None:
        """A generator dies, at a random moment between two of its reports."""
        self._generators.pop(name).die(self._random.uniform(0, m.PULSE_SECONDS))
        self._hear(name, m.Gone())

    def run_for(self, seconds: float) -> None:
        self._clock.at(end := self.now + seconds, lambda: None)
        while self.now < end:
            self._clock.step()

    def train_step(self) -> None:
        before, step = self._steps, self._clock.step
        while self._steps == before:
            step()

    def _join(self, name: str, planned: Generator) -> None:
        report = partial(self._hear, name)
        generator = ModelledGenerator(self._plan, planned, self._clock, report, self.tally)
        self._generators[name] = generator
        self._trainer.serve(generator, planned)
        if self._stopwatch:
            self._stopwatch.join(name, planned)
        self._controller.join(name, replica_for(self._plan, planned), self.now)
        self._carry_out()

    def _tick(self) -> None:
        self._controller.tick(self._clock.now, self._tick_seconds)
        self._carry_out()
        self._clock.at(self._clock.now + self._tick_seconds, self._tick)

    def _hear(self, sender: str, said: m.Message) -> None:
        if self._stopwatch:
            self._stopwatch.note(sender, said, self.now)
        self._controller.handle(sender, said, self._clock.now)
        self._carry_out()

    def _lengths_of(self, order: m.Generate) -> dict[int, int]:
        if any(begun is not m.NOT_BEGUN for begun in order.begun.values()):
            return {index: final_length(begun) for index, begun in order.begun.items()}
        (drawn,) = self.lengths.sample(self._random, 1, len(order.begun))
        return dict(enumerate(drawn.tolist()))

    def _carry_out(self) -> None:
        effects, self._controller.effects = self._controller.effects, []
        for effect in effects:
            if isinstance(effect, Send):
                role, message = effect
                if self._stopwatch:
                    self._stopwatch.note(role, message, self.now)
                if isinstance(message, m.Grade):
                    self._graders.grade(message)
                elif isinstance(message, m.Generate):
                    self._generators[role].generate(message, self._lengths_of(message))
                elif isinstance(message, m.Recall):
                    self._generators[role].recall(message.group)
                elif role == m.TRAINER:
                    self._trainer.receive(message)
                elif isinstance(message, m.Sync):
                    self._generators[role].want(message.version)
            elif isinstance(effect, StepRecord):
                self._steps = effect.step
                self.records.append(effect)
                self.max_staleness = max(self.max_staleness, effect.max_staleness)
                self.tally["seconds"] = effect.time
                self.tally["tokens"] += effect.response_tokens
                self.tally["interruptions"] += effect.interruptions

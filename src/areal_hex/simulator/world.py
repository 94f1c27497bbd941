"""The real controller, wired to modelled workers."""

import functools
from collections import defaultdict

import numpy as np

from areal_hex.controller.machine import Send, controller_for
from areal_hex.controller.router import horizon_of, replica_for
from areal_hex.costs.lengths import lengths_of
from areal_hex.simulator.clock import Clock
from areal_hex.simulator.generator import ModelledGenerator, final_length
from areal_hex.simulator.workers import ModelledGraders, ModelledTrainer
from areal_hex.spec.plan import Plan
from areal_hex.spec.records import LedgerState, StepRecord
from areal_hex.wire import messages as m

ENDLESS = 10**9
TICKS_PER_HORIZON = 400


class World:
    """A run that never ends, and so never drains. `tally` holds its totals so far."""

    def __init__(self, plan: Plan, seed: int) -> None:
        self.max_staleness = self._steps = 0
        self.tally: dict[str, float] = defaultdict(float)
        self._clock = clock = Clock()
        self._tick_seconds = horizon_of(plan) / TICKS_PER_HORIZON
        job = plan.job.model_copy(update={"steps": ENDLESS})
        self._controller = controller_for(
            plan.model_copy(update={"job": job}), lambda number: (0, 0, b""), LedgerState()
        )
        self._draw = functools.partial(
            lengths_of(job, plan.shape).sample,
            np.random.default_rng(seed),
            1,
            job.batch.responses_per_prompt,
        )
        roles = m.TRAINER, m.REWARD, *map(m.generator_name, range(len(plan.generators)))
        report = {role: functools.partial(self._hear, role) for role in roles}
        self._generators = {
            name: ModelledGenerator(plan, replica, clock, report[name], self.tally)
            for index, replica in enumerate(plan.generators)
            for name in [m.generator_name(index)]
        }
        self._trainer = ModelledTrainer(
            plan, list(self._generators.values()), clock, report[m.TRAINER], self.tally
        )
        self._graders = ModelledGraders(plan, clock, report[m.REWARD], self.tally)
        for name, planned in zip(self._generators, plan.generators, strict=True):
            self._controller.join(name, replica_for(plan, planned), clock.now)
        for role in (m.REWARD, m.TRAINER):
            self._hear(role, m.Hello())
        self._tick()

    def train_step(self) -> None:
        before, step = self._steps, self._clock.step
        while self._steps == before:
            step()

    def _tick(self) -> None:
        self._controller.tick(self._clock.now, self._tick_seconds)
        self._carry_out()
        self._clock.at(self._clock.now + self._tick_seconds, self._tick)

    def _hear(self, sender: str, said: m.Message) -> None:
        self._controller.handle(sender, said, self._clock.now)
        self._carry_out()

    def _lengths_of(self, order: m.Generate) -> dict[int, int]:
        if any(begun is not m.NOT_BEGUN for begun in order.begun.values()):
            return {index: final_length(begun) for index, begun in order.begun.items()}
        return dict(enumerate(self._draw()[0].tolist()))

    def _carry_out(self) -> None:
        effects, self._controller.effects = self._controller.effects, []
        for effect in effects:
            if isinstance(effect, Send):
                role, message = effect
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
                self.max_staleness = max(self.max_staleness, effect.max_staleness)
                self.tally["seconds"] = effect.time
                self.tally["tokens"] += effect.response_tokens
                self.tally["interruptions"] += effect.interruptions

"""A response gets its reward: each part from the right workers, and then their weighted sum."""

import asyncio
import logging
import math
from collections.abc import Awaitable, Callable, Iterable
from typing import NamedTuple

import msgspec
from msgspec.structs import replace

from areal_hex.rewards.calls import Call, Code, Failure, Outcome, Score, Setup, Traits, Turn
from areal_hex.rewards.pool import Lost, Pool
from areal_hex.spec.job import Job
from areal_hex.spec.reward import Environment, Located, Part, Reward

ENVIRONMENT = -1  # among the numbers of the parts
CONCURRENCY = 256
Later = asyncio.Future[Outcome]
Run = Callable[[Call], Awaitable[list[Outcome]]]


class Member(NamedTuple):
    """A response's place in its group."""

    group: int
    place: int
    size: int


def parts_of(rewards: Iterable[Reward]) -> list[Part]:
    every = [part for reward in rewards for part in reward.parts]
    return [part for n, part in enumerate(every) if every.index(part) == n]


def code_of(rewards: Iterable[Reward], environment: Environment | None = None) -> dict[int, Code]:
    located: dict[int, Located] = dict(enumerate(parts_of(rewards)))
    located |= {ENVIRONMENT: environment} if environment else {}
    return {
        n: msgspec.convert(one.model_dump(mode="json") | {"is_environment": n == ENVIRONMENT}, Code)
        for n, one in located.items()
    }


def setup_of(job: Job) -> Setup:
    return Setup(code_of(job.rewards, job.environment), job.timeouts.reward_seconds, job.steps)


def total(reward: Reward, outcomes: list[Outcome]) -> Score | Failure:
    value, several = None, len(reward.parts) > 1
    parts: dict[str, float] = {}
    for part, outcome in zip(reward.parts, outcomes, strict=True):
        if isinstance(outcome, Failure):
            return replace(outcome, reason=f"{part.label}: " * several + outcome.reason)
        assert isinstance(outcome, Score)
        if outcome.value is not None:
            value = (value or 0.0) + part.weight * outcome.value
            parts |= {part.label: outcome.value} if several else {}
            parts |= {f"{part.label}/" * several + name: n for name, n in outcome.parts.items()}
    if value is None or not math.isfinite(value):
        return Failure("not_finite", f"the reward is {value}, not a finite number")
    # Weights of 0.7, 0.2 and 0.1 must reach 1, and equal sums of different parts must be equal.
    return Score(round(value, 12) if several else value, parts)


class Grader:
    """Plain functions, those that wait, and environments each have workers of their own.

    Otherwise a slow plain function would hold up calls that wait, and a hung one end episodes.
    """

    def __init__(self, rewards: list[Reward], setup: Setup, workers: int) -> None:
        parts = parts_of(rewards)
        self._numbers = {reward: [parts.index(p) for p in reward.parts] for reward in rewards}
        self._setup, self._workers = setup, workers
        self._first = Pool(setup, workers)
        self.pools = dict.fromkeys(setup.code, self._first)
        self._traits: dict[int, Traits] = {}
        self._limits = {
            n: asyncio.Semaphore(code.concurrency or max(CONCURRENCY, 2 * workers))
            for n, code in setup.code.items()
        }
        self._gathering: dict[tuple[int, int], dict[int, tuple[list[Turn], Later]]] = {}

    async def ready(self) -> None:
        """Raises InputError if something cannot be loaded."""
        self._traits = await self._first.ready()
        lanes: dict[object, dict[int, Code]] = {}
        for n, traits in sorted(self._traits.items()):
            lane = "episodes" if n == ENVIRONMENT or traits.reads_environment else traits.waits
            lanes.setdefault(lane, {})[n] = self._setup.code[n]
        for code in list(lanes.values())[1:]:
            self.pools |= dict.fromkeys(code, Pool(replace(self._setup, code=code), self._workers))
        for pool in set(self.pools.values()):
            await pool.ready()

    @property
    def busy_seconds(self) -> float:
        """Summed over the workers. One whose calls all wait is not busy."""
        return sum(pool.busy_seconds for pool in set(self.pools.values()))

    async def close(self) -> None:
        for pool in set(self.pools.values()):
            await pool.close()

    async def grade(
        self, reward: Reward, call: Call, member: Member, in_episode: Run | None = None
    ) -> Score | Failure:
        calls = [
            self._part(replace(call, code=n), member, in_episode) for n in self._numbers[reward]
        ]
        return total(reward, await asyncio.gather(*calls) if calls[1:] else [await calls[0]])

    async def go_without(self, reward: Reward, call: Call, member: Member) -> None:
        """A response that will not be graded must not keep its group waiting."""
        for n in {n for n in self._numbers[reward] if self._traits[n].group}:
            await self._join(replace(call, code=n, turns=[]), member)

    async def _part(self, call: Call, member: Member, in_episode: Run | None) -> Outcome:
        traits = self._traits[call.code]
        if traits.group:
            return await (await self._join(call, member))
        return (await ((traits.reads_environment and in_episode) or self._run)(call))[0]

    async def _run(self, call: Call) -> list[Outcome]:
        alone = False
        async with self._limits[call.code]:
            while True:
                try:
                    return (await self.pools[call.code].call(call, alone=alone))[0]
                except Lost as lost:
                    alone |= lost.suspect

    async def _join(self, call: Call, member: Member) -> Later:
        group = self._gathering.setdefault((member.group, call.code), {})
        group[member.place] = call.turns, (mine := Later())
        if len(group) == member.size:
            del self._gathering[member.group, call.code]
            present = [
                (turn, future) for _, (turns, future) in sorted(group.items()) for turn in turns
            ]
            outcomes = await self._together(replace(call, turns=[turn for turn, _ in present]))
            for (_, future), outcome in zip(present, outcomes, strict=True):
                future.set_result(outcome)
        return mine

    async def _together(self, call: Call) -> list[Outcome]:
        outcomes = await self._run(call) if call.turns else []
        if len(outcomes) == len(call.turns):
            return outcomes
        if not self._traits[call.code].separable:
            return outcomes * len(call.turns)
        # One by one, so that the failure falls on the response that causes it.
        singly = await asyncio.gather(*(self._run(replace(call, turns=[t])) for t in call.turns))
        if all(isinstance(outcome, Score) for (outcome,) in singly):
            logging.warning("%s failed on a group, but on none of its responses: %s",
                            self._setup.code[call.code].use, outcomes[0])  # fmt: skip
        return [outcome for (outcome,) in singly]

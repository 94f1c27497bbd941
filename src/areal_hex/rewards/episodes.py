"""One response's environment. It lives in a worker, and is played again if that worker goes."""

import contextlib

from msgspec.structs import replace

from areal_hex.rewards.calls import Call, Failure, Observation, Outcome, Turn
from areal_hex.rewards.grader import ENVIRONMENT
from areal_hex.rewards.pool import Lost, Pool, Worker

DIVERGED = "its environment was lost with a process, and answered differently when played again"


class Episode:
    def __init__(self, pool: Pool, call: Call) -> None:
        self._pool, self._call = pool, replace(call, code=ENVIRONMENT)
        self._history: list[tuple[Turn, Outcome]] = []
        self._worker: Worker | None = None
        self._alone = False

    @property
    def turns(self) -> int:
        return len(self._history)

    async def step(self, turn: Turn) -> Observation | Failure:
        (outcome,) = await self.run(replace(self._call, turns=[turn]))
        self._history.append((turn, outcome))
        assert isinstance(outcome, Observation | Failure)
        return outcome

    async def run(self, call: Call) -> list[Outcome]:
        """Make a call where the environment is."""
        while True:
            try:
                for turn, before in self._history if not self._worker else ():
                    if (await self._there(replace(self._call, turns=[turn]))) != [before]:
                        return [Failure("crash", DIVERGED)]
                return await self._there(call)
            except Lost as lost:
                self._worker, self._alone = None, self._alone or lost.suspect

    async def _there(self, call: Call) -> list[Outcome]:
        outcomes, self._worker = await self._pool.call(call, self._worker, self._alone)
        return outcomes

    async def close(self) -> None:
        with contextlib.suppress(Lost):
            if self._worker:
                await self._pool.call(replace(self._call, turns=[]), self._worker)

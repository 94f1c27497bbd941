"""The reward server's answer to each `Grade`: a reward, a failure, or an observation."""

import logging
from array import array
from collections.abc import Callable
from typing import cast

from msgspec.structs import replace

from areal_hex.data.templates import load_tokenizer
from areal_hex.rewards.calls import Call, Failure, Score, Turn, opens_reasoning
from areal_hex.rewards.episodes import DIVERGED, Episode
from areal_hex.rewards.grader import ENVIRONMENT, Grader, Member, setup_of
from areal_hex.rewards.observations import Observations
from areal_hex.spec.job import Job
from areal_hex.spec.prompts import Prompts
from areal_hex.spec.records import GradingFault
from areal_hex.spec.run import RunFolder
from areal_hex.wire.messages import Grade, Graded, GradingFailed, Message, Observed


class Server:
    """`sources` holds the user's files as they were first read, and gains those read here."""

    def __init__(
        self,
        job: Job,
        run: RunFolder,
        workers: int,
        send: Callable[[Message], None],
        sources: dict[str, bytes] | None = None,
    ) -> None:
        self._job, self._run, self._send = job, run, send
        setup, folders = setup_of(job), [run.data, run.eval_data]
        self.sources = setup.sources = sources or {}
        setup.model, setup.rows = str(run.model), [str(f) for f in folders if f.is_dir()]
        self._prompts = [Prompts(folder) for folder in folders if folder.is_dir()]
        self._grader = Grader(job.rewards, setup, workers)
        self._episodes: dict[tuple[int, int], Episode] = {}
        self.close, self._reported_seconds = self._grader.close, 0.0

    async def ready(self) -> None:
        await self._grader.ready()
        if self._job.environment:
            self._observations = Observations(load_tokenizer(self._run.model), self._job)

    async def answer(self, request: Grade) -> None:
        job, key = self._job, (request.group, request.index)
        reward = job.reward_of(
            self._prompts[request.held_out].source(request.row), request.held_out
        )
        size = (job.evaluation if request.held_out else job.batch).responses_per_prompt
        member, turn = Member(*key, size), self._turn(request, 0, len(request.tokens) // 4, 1)
        call = Call(0, request.row, [turn], request.held_out, key, request.step)
        if not job.environment:
            return self._report(request, await self._grader.grade(reward, call, member))

        episode = self._episodes.pop(key, None) or Episode(self._grader.pools[ENVIRONMENT], call)
        turn, outcome = await self._play(request, episode)
        if isinstance(outcome, Failure):
            self._report(request, Failure(outcome.kind, f"environment: {outcome.reason}"))
            await self._grader.go_without(reward, call, member)
        elif outcome:
            self._episodes[key] = episode
            return self._send(Observed(*key, outcome))
        else:
            call = replace(call, turns=[turn])
            self._report(request, await self._grader.grade(reward, call, member, episode.run))
        return await episode.close()

    def _turn(self, request: Grade, start: int, end: int, number: int) -> Turn:
        if start:
            before = self._observations.ending(array("i", request.tokens[: 4 * start]))
        else:
            before = self._prompts[request.held_out].text(request.row)
        truncated = request.truncated and 4 * end == len(request.tokens)
        return Turn(
            request.tokens[4 * start : 4 * end], truncated, number, None, opens_reasoning(before)
        )

    async def _play(self, request: Grade, episode: Episode) -> tuple[Turn, Failure | bytes | None]:
        """Every turn that the episode has yet to see: the last, or all if the server is new."""
        length = len(request.tokens) // 4
        while True:
            done = episode.turns
            start = request.observed[done - 1][1] if done else 0
            end, after = (*request.observed, (length, length))[done]
            outcome = await episode.step(turn := self._turn(request, start, end, done + 1))
            if isinstance(outcome, Failure):
                return turn, outcome
            observed = self._observed(request, end, turn, outcome.text)
            if end == length:
                return turn, observed
            if observed != request.tokens[4 * end : 4 * after]:
                return turn, Failure("crash", DIVERGED)

    def _observed(self, request: Grade, end: int, turn: Turn, text: str | None) -> bytes | None:
        """None if the episode is over."""
        assert self._job.environment
        if text is None or turn.truncated or turn.number >= self._job.environment.max_turns:
            return None
        response = array("i", request.tokens[: 4 * end])
        prompt = None
        if not self._job.data.chat_template:
            prompt = array("i", self._prompts[request.held_out].tokens(request.row)).tolist()
        room = self._job.generation.max_new_tokens - len(response) - 1
        return array(
            "i", self._observations.tokens(text, prompt, response[-1], room) or []
        ).tobytes()

    def _report(self, request: Grade, outcome: Score | Failure) -> None:
        if isinstance(outcome, Failure):
            logging.warning(
                "%srow %d: %s", "held-out " * request.held_out, request.row, outcome.reason
            )
            kind = cast(GradingFault, outcome.kind)
            self._send(GradingFailed(request.group, request.index, outcome.reason, kind))
        else:
            assert outcome.value is not None
            before, self._reported_seconds = self._reported_seconds, self._grader.busy_seconds
            seconds = self._reported_seconds - before
            self._send(Graded(request.group, request.index, outcome.value, outcome.parts, seconds))

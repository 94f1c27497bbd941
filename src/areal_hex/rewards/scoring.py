"""A file of responses goes through the grader that training uses."""

import asyncio
import itertools
from array import array
from collections.abc import Iterator
from pathlib import Path

import msgspec

from areal_hex.data.problems import Unusable
from areal_hex.data.rows import read_responses
from areal_hex.data.templates import Template, load_tokenizer
from areal_hex.rewards.calls import Call, Failure, Given, Score, Setup, Turn, opens_reasoning
from areal_hex.rewards.grader import Grader, Member
from areal_hex.spec.data import Data
from areal_hex.spec.errors import InputError
from areal_hex.spec.prompts import Row
from areal_hex.spec.reward import Reward

LARGEST_GROUP = 1024
GROUPS_AT_ONCE = 1024


class _Turns:
    """With a tokenizer, a response gets the tokens that a generator would have handed in."""

    def __init__(self, model: str | None, data: Data) -> None:
        self._tokenizer = load_tokenizer(Path(model)) if model else None
        self._template = Template(self._tokenizer, data) if model else None

    def _tokens(self, text: str, add_start: bool) -> bytes:
        assert self._tokenizer is not None
        ids = self._tokenizer.backend_tokenizer.encode(text, add_special_tokens=add_start).ids
        return array("i", ids).tobytes()

    def of(self, row: Row, response: str) -> Turn:
        columns = {k: v for k, v in row.columns.items() if k.strip().lower() != "response"}
        given = Given(msgspec.json.encode(row._replace(columns=columns)), None, response)
        if self._tokenizer is None or not self._template:
            reasoning = isinstance(row.prompt, str) and opens_reasoning(row.prompt)
            return Turn(None, given=given, reasoning=reasoning)
        text, add_start = self._template.text(row.prompt)
        given.prompt, end = self._tokens(text, add_start), self._tokenizer.eos_token or ""
        tokens = self._tokens(response.removesuffix(end) + end, add_start=False)
        return Turn(tokens, given=given, reasoning=opens_reasoning(text))


def _groups(path: Path, reward: Reward, turns: _Turns) -> Iterator[list[Turn]]:
    """Neighbours with the same prompt and answer are a group."""
    rows, ordinal = read_responses(path, reward), itertools.count()
    for _, same in itertools.groupby(rows, lambda r: r[0][:2] if r[0].prompt else next(ordinal)):
        try:
            while group := [turns.of(*pair) for pair in itertools.islice(same, LARGEST_GROUP)]:
                yield group
        except Unusable as problem:
            raise InputError(f"{path}: a prompt cannot be used: {problem.detail}") from None


async def score_file(
    path: Path, reward: Reward, setup: Setup, data: Data, workers: int
) -> list[Score | Failure]:
    async def grade(number: int, place: int, size: int, turn: Turn) -> Score | Failure:
        call = Call(0, 0, [turn], episode=(number, place))
        return await grader.grade(reward, call, Member(number, place, size))

    async def work() -> None:
        for number, group in waiting:
            gradings = [grade(number, n, len(group), turn) for n, turn in enumerate(group)]
            scores[number] = await asyncio.gather(*gradings) if group[1:] else [await gradings[0]]

    grader = Grader([reward], setup, workers)
    try:
        # In a thread, so that the workers start meanwhile.
        groups = await asyncio.to_thread(
            lambda: list(_groups(path, reward, _Turns(setup.model, data)))
        )
        await grader.ready()
        waiting = enumerate(groups)
        scores: list[list[Score | Failure]] = [[] for _ in groups]
        await asyncio.gather(*(work() for _ in groups[:GROUPS_AT_ONCE]))
    finally:
        await grader.close()
    return list(itertools.chain.from_iterable(scores))

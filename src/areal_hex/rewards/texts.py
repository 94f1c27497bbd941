"""A row and a turn, in each of the ways that some reward function wants them."""

import functools
from array import array
from pathlib import Path
from typing import Any, NoReturn

import msgspec
from tokenizers import Tokenizer

from areal_hex.rewards.calls import Call, Setup, Turn
from areal_hex.spec.prompts import Prompts, Row

ROWS_KEPT = 16


class NoTokens(BaseException):
    """Not an `Exception`, which many reward functions turn into a score of 0."""

    def __str__(self) -> str:
        return "the reward reads token ids; give `score` a --model or a --job"


class _Unknown(list[int]):
    def _refuse(self, *_: Any) -> NoReturn:
        raise NoTokens

    __len__ = __iter__ = __getitem__ = __contains__ = __add__ = __radd__ = __eq__ = _refuse


class Texts:
    def __init__(self, setup: Setup) -> None:
        self._prompts = [Prompts(Path(folder)) for folder in setup.rows]
        self._parsed = functools.lru_cache(ROWS_KEPT)(self._parse)
        self._tokenizer: Any = setup.model and Tokenizer.from_file(f"{setup.model}/tokenizer.json")
        added = self._tokenizer.get_added_tokens_decoder() if self._tokenizer else {}
        # Pairs such as <think> and </think> are part of what the model says, special or not.
        names = {token.content[2:] for token in added.values() if token.content.startswith("</")}
        tags = {start + name for name in names - {"s>"} for start in ("<", "</")}
        self._markers = {n for n, t in added.items() if t.special and t.content not in tags}

    def _parse(self, held_out: bool, row: int | bytes) -> Row:
        if isinstance(row, bytes):
            return Row(*msgspec.json.decode(row))
        return self._prompts[held_out].row(row)

    def row(self, call: Call, turn: Turn) -> Row:
        return self._parsed(call.held_out, turn.given.row if turn.given else call.row)

    def prompt_ids(self, call: Call) -> list[int]:
        given = call.turns[0].given
        return self.ids(given.prompt if given else self._prompts[call.held_out].tokens(call.row))

    def ids(self, tokens: bytes | None) -> list[int]:
        return array("i", tokens or b"").tolist() if self._tokenizer else _Unknown()

    def whole(self, ids: list[int], otherwise: Any) -> Any:
        """With every special token, as AReaL and slime decode."""
        return self._tokenizer.decode(ids, False) if self._tokenizer else otherwise

    def bare(self, turn: Turn) -> str:
        """With no special token, as verl and TRL decode."""
        if turn.given and turn.tokens is None:
            return turn.given.response
        return str(self._tokenizer.decode(self.ids(turn.tokens), True))

    def said(self, turn: Turn) -> str:
        if turn.given and turn.tokens is None:
            return turn.given.response
        return str(self.whole([n for n in self.ids(turn.tokens) if n not in self._markers], ""))

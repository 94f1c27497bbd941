"""A response in the making, which may have begun on another generator."""

import functools
import logging
from array import array
from collections.abc import Collection, Iterable

from areal_hex.wire.messages import Response


@functools.cache
def _log_first_token() -> None:
    logging.info("first token")


class Draft:
    def __init__(self, begun: Response, most_tokens: int, stop_tokens: Collection[int]) -> None:
        self.tokens, self._logprobs = array("i", begun.tokens), array("f", begun.logprobs)
        self._spans = list(begun.spans)
        self._most_tokens, self._stop_tokens = most_tokens, stop_tokens

    def extend(self, tokens: list[int], logprobs: Iterable[float], version: int) -> None:
        if not tokens:
            return
        _log_first_token()
        self.tokens.extend(tokens)
        self._logprobs.extend(logprobs)
        before = self._spans.pop()[1] if self._spans and self._spans[-1][0] == version else 0
        self._spans.append((version, before + len(tokens)))

    @property
    def _stopped(self) -> bool:
        return bool(self.tokens) and self.tokens[-1] in self._stop_tokens

    @property
    def room(self) -> int:
        """How many more tokens it may get."""
        return 0 if self._stopped else self._most_tokens - len(self.tokens)

    def response(self, recalled: bool) -> Response:
        unfinished = recalled and self.room > 0
        truncated = not (unfinished or self._stopped)
        return Response(
            self.tokens.tobytes(), self._logprobs.tobytes(), self._spans, truncated, unfinished
        )

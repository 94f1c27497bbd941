"""A response in the making, which may have begun on another generator."""

import functools
import logging
import threading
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
        self._reported, self._lock = len(self.tokens), threading.Lock()

    def extend(self, tokens: list[int], logprobs: Iterable[float], version: int) -> None:
        if not tokens:
            return
        _log_first_token()
        with self._lock:
            self.tokens.extend(tokens)
            self._logprobs.extend(logprobs)
            before = self._spans.pop()[1] if self._spans and self._spans[-1][0] == version else 0
            self._spans.append((version, before + len(tokens)))

    def news(self) -> Response | None:
        """The tokens since the last call, unless they end it: only an open one can carry on."""
        with self._lock:
            start, left = self._reported, len(self.tokens) - self._reported
            if not left or not self.room:
                return None
            self._reported, spans = len(self.tokens), list[tuple[int, int]]()
            for version, count in reversed(self._spans):
                if left > 0:
                    spans.insert(0, (version, min(count, left)))
                left -= count
            tokens, logprobs = self.tokens[start:].tobytes(), self._logprobs[start:].tobytes()
        return Response(tokens, logprobs, spans, truncated=False, unfinished=True)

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

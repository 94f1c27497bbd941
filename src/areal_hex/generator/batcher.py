"""Continuous batching: responses join and leave the running batch at every token."""

import bisect
import math
from array import array
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

import torch

from areal_hex.generator.cache import Feed, Run, pages_for
from areal_hex.generator.decoder import Decoder
from areal_hex.generator.draft import Draft
from areal_hex.generator.sampler import sample
from areal_hex.spec.errors import RunError
from areal_hex.spec.job import Job
from areal_hex.wire.messages import Response

PREFILL_TOKENS = 1024  # in a pass
FEED_TOKENS = 128  # in a piece of it, whose attention leaves out all later pieces


@dataclass(eq=False)
class Prompt:
    """What a group's requests share."""

    group: int
    deadline: int
    tokens: list[int]
    pages: "array[int]" = field(default_factory=lambda: array("q"))

    def run(self) -> Run:
        return Run(self.pages, len(self.tokens))


@dataclass(eq=False)
class Request:
    prompt: Prompt
    draft: Draft
    finish: Callable[[Response], object]
    pages: "array[int]" = field(default_factory=lambda: array("q"))

    def urgency(self) -> tuple[int, int]:
        return self.prompt.deadline, self.prompt.group

    def newest(self) -> Feed:
        """All before this token is in the cache."""
        if tokens := self.draft.tokens:
            return Feed([tokens[-1]], [self.prompt.run(), Run(self.pages, len(tokens))])
        return Feed(self.prompt.tokens[-1:], [self.prompt.run()])


def _feeds(before: list[Run], pages: "array[int]", tokens: list[int]) -> Iterator[Feed]:
    for start in range(0, len(tokens), FEED_TOKENS):
        piece = tokens[start : start + FEED_TOKENS]
        yield Feed(piece, [*before, Run(pages, start + len(piece))])


class Batcher:
    """Both lists of requests have the most urgent first, and so keep a group together."""

    def __init__(
        self, decoder: Decoder, most_running: int, job: Job, random: torch.Generator
    ) -> None:
        self.passes = 0
        self._decoder, self._cache, self._most_running = decoder, decoder.cache, most_running
        self._temperature, self._random = job.generation.temperature, random
        self._keeps_prompts = bool(job.environment)  # for the next turn, while there is room
        self._waiting: list[Request] = []
        self._running: list[Request] = []
        self._cached: set[Prompt] = set()
        self._version = -1

    def add(self, requests: list[Request]) -> None:
        self._waiting = sorted(self._waiting + requests, key=Request.urgency)

    def recall(self, group: int) -> None:
        for requests in (self._waiting, self._running):
            for request in [r for r in requests if r.prompt.group == group]:
                self._hand_in(request, requests)

    def restart(self, version: int) -> None:
        """New weights void the cache, so running requests go back to the queue."""
        self._version = version
        while self._running:
            self._evict()
        self._drop_idle_prompts()

    @torch.inference_mode()
    def step(self) -> bool:
        """Returns whether there was anything to do."""
        if not (self._waiting or self._running):
            return False
        self.passes += 1
        if not self._admit():
            self._make_room()
            if self._running:
                self._decode()
        return True

    def _hand_in(self, request: Request, requests: list[Request]) -> None:
        requests.remove(request)
        self._cache.release(request.pages)
        request.finish(request.draft.response(recalled=True))

    def _evict(self) -> None:
        request = self._running.pop()
        self._cache.release(request.pages)
        bisect.insort_left(self._waiting, request, key=Request.urgency)

    def _drop_idle_prompts(self) -> bool:
        idle = self._cached - {request.prompt for request in self._running}
        for prompt in idle:
            self._cache.release(prompt.pages)
        self._cached -= idle
        return bool(idle)

    def _make_room(self) -> None:
        """For each running request's newest token."""
        if not self._keeps_prompts:
            self._drop_idle_prompts()
        while self._cache.free_pages < sum(
            pages_for(len(request.draft.tokens)) - len(request.pages) for request in self._running
        ):
            if not self._drop_idle_prompts():
                self._evict()
        for request in self._running:
            self._cache.grow(request.pages, len(request.draft.tokens))

    def _admit(self) -> bool:
        feeds: list[Feed] = []
        while self._waiting and len(self._running) < self._most_running:
            request = self._waiting[0]
            prompt, tokens = request.prompt, request.draft.tokens.tolist()
            needed = pages_for(len(prompt.tokens)) - len(prompt.pages) + pages_for(len(tokens))
            # With a page in hand for each running request, the newcomer is not evicted at once.
            if needed + len(self._running) >= self._cache.free_pages:
                if self._drop_idle_prompts():
                    continue
                break
            if prompt not in self._cached:
                self._cached.add(prompt)
                self._cache.grow(prompt.pages, len(prompt.tokens))
                feeds += _feeds([], prompt.pages, prompt.tokens)
            self._cache.grow(request.pages, len(tokens))
            feeds += _feeds([prompt.run()], request.pages, tokens[:-1])
            bisect.insort(self._running, self._waiting.pop(0), key=Request.urgency)
            if sum(len(feed.tokens) for feed in feeds) >= PREFILL_TOKENS - FEED_TOKENS:
                break  # so that a recall or a swap gets its turn
        passes: dict[int, list[Feed]] = {}
        start = 0
        for feed in feeds:
            passes.setdefault(start // PREFILL_TOKENS, []).append(feed)
            start += len(feed.tokens)
        for some in passes.values():
            self._decoder.prefill(some)
        return bool(feeds)

    def _decode(self) -> None:
        # A group's first tokens come from one row.
        sources = [r if r.draft.tokens else r.prompt for r in self._running]
        feeds = {source: r.newest() for source, r in zip(sources, self._running, strict=True)}
        rows = {source: row for row, source in enumerate(feeds)}
        probabilities = self._decoder.decode(list(feeds.values()), self._temperature)
        tokens, logprobs = sample(probabilities, [rows[s] for s in sources], self._random)
        if not math.isfinite(sum(logprobs)):
            raise RunError(f"weights version {self._version} gives logits that are not finite")
        for request, token, logprob in list(zip(self._running, tokens, logprobs, strict=True)):
            request.draft.extend([token], [logprob], self._version)
            if not request.draft.room:
                self._hand_in(request, self._running)

"""Continuous batching: responses join and leave the running batch at every token."""

from collections.abc import Callable
from dataclasses import dataclass

import torch

from areal_hex.generator.decoder import Decoder, Piece
from areal_hex.generator.draft import Draft
from areal_hex.spec.errors import RunError
from areal_hex.spec.job import Generation
from areal_hex.wire.messages import Response

PREFILL_TOKENS = 2048


@dataclass
class Request:
    """The requests of a group hold the same `prompt` list, which is how they are recognised."""

    group: int
    prompt: list[int]
    deadline: int
    draft: Draft
    finish: Callable[[Response], object]

    @property
    def position(self) -> int:
        """Where the newest token stands. All before it are in the cache."""
        return len(self.prompt) + len(self.draft.tokens) - 1


class Batcher:
    """A running request's place in the list is its slot in the cache."""

    def __init__(
        self,
        decoder: Decoder,
        slots: int,
        settings: Generation,
        random: torch.Generator,
    ) -> None:
        self.waiting: list[Request] = []
        self.running: list[Request] = []
        self.passes = 0
        self._decoder, self._slots, self._settings = decoder, slots, settings
        self._random = random
        self._version = -1

    def restart(self, version: int) -> None:
        """New weights void the cache, so running requests go back to the head of the queue."""
        self._version = version
        self.waiting[:0] = self.running
        self.running.clear()

    @torch.inference_mode()
    def recall(self, group: int) -> None:
        for request in self.waiting + self.running:
            if request.group == group:
                request.finish(request.draft.response(recalled=True))
        self.waiting = [request for request in self.waiting if request.group != group]
        for slot in reversed(range(len(self.running))):
            if self.running[slot].group == group:
                self._free(slot)

    def _free(self, slot: int) -> None:
        last = self.running.pop()
        if slot < len(self.running):  # the last one fills the gap, so decoding skips no slot
            self.running[slot] = last
            self._decoder.move(len(self.running), slot, last.position)

    @torch.inference_mode()
    def step(self) -> None:
        self.passes += 1
        if self.waiting and len(self.running) < self._slots:
            self._admit()
        else:
            self._decode()

    def _admit(self) -> None:
        holders = {id(request.prompt): slot for slot, request in enumerate(self.running)}
        pieces, total = [], 0
        self.waiting.sort(key=lambda request: request.deadline)
        while self.waiting and len(self.running) < self._slots and total < PREFILL_TOKENS:
            request, slot = self.waiting.pop(0), len(self.running)
            source = holders.setdefault(id(request.prompt), slot)
            start = 0 if source == slot else len(request.prompt) - 1
            pieces.append(
                Piece(slot, source, start, [*request.prompt, *request.draft.tokens][start:-1])
            )
            total += len(pieces[-1].tokens)
            self.running.append(request)
        self._decoder.prefill(pieces)

    def _sample(self, logits: torch.Tensor) -> tuple[list[int], list[float]]:
        """Inverts the distribution: one random number a row, where multinomial draws one a word."""
        logprobs = logits.div_(self._settings.temperature).log_softmax(-1)
        cumulative = logprobs.exp().cumsum(-1, dtype=torch.float64)
        total = cumulative[:, -1:]
        if not total.isfinite().all():
            raise RunError(f"weights version {self._version} gives logits that are not finite")
        draws = torch.empty_like(total).uniform_(generator=self._random)
        tokens = torch.searchsorted(cumulative, (1 - draws) * total)
        return tokens[:, 0].tolist(), logprobs.gather(1, tokens)[:, 0].tolist()

    def _decode(self) -> None:
        running = self.running
        newest = [(request.draft.tokens or request.prompt)[-1] for request in running]
        tokens, logprobs = self._sample(self._decoder.decode(newest, [r.position for r in running]))
        for slot in reversed(range(len(running))):
            request = running[slot]
            request.draft.extend([tokens[slot]], [logprobs[slot]], self._version)
            if not request.draft.room:
                request.finish(request.draft.response(recalled=False))
                self._free(slot)

"""A generator's weights follow the trainer's."""

import asyncio
import logging
from collections.abc import Callable
from pathlib import Path

from areal_hex.generator.engine import Engine
from areal_hex.spec.plan import node_of
from areal_hex.weights.flat import bits, require_equal, stored_tensors
from areal_hex.weights.pieces import NOTHING, Holding, Piece, cut
from areal_hex.weights.pulling import Puller
from areal_hex.weights.routes import relays_of
from areal_hex.weights.serving import Server
from areal_hex.wire import messages as m
from areal_hex.wire.process import Context

TIMED_PIECES = 8


class Updater:
    def __init__(self, context: Context, engine: Engine, send: Callable[[m.Message], None]) -> None:
        self._context, self._engine, self._send = context, engine, send
        plan, staged, seconds = context.plan, engine.staged, context.stall_seconds
        stages = [list(plan.shape.tensors(layers)) for layers in plan.trainer.layer_ranges]
        self._pieces = [cut(bits(staged.span(names[0], names[-1])), len(names)) for names in stages]
        self._holding = Holding(dict(enumerate(self._pieces)))
        nodes = [node_of(replica.devices[0]) for replica in plan.generators]
        numbers = list(plan.numbered)
        relays = [
            m.generator_name(numbers[n]) for n in relays_of(nodes, numbers.index(context.index))
        ]
        # Changes are too short to time a link, so a pool's first takes a little of version 0 whole.
        self._timed = 0 if relays else min(TIMED_PIECES, len(self._pieces[0]) // TIMED_PIECES)
        self._puller = Puller(context.attempt, self._holding, relays, seconds)
        Server(context.attempt, m.generator_name(context.index), self._holding, seconds)
        self._wanted, self._is_wanted = NOTHING, asyncio.Event()

    def want(self, version: int) -> None:
        """This version or a newer one. Those that were wanted before may be skipped."""
        self._wanted = version
        self._is_wanted.set()

    async def run(self) -> None:
        from_folder = None
        if not self._context.run.saved_checkpoints():
            from_folder = await asyncio.to_thread(self._load_folder)
            self._send(m.Synced(0, await self._engine.swap(0, from_folder), verified=False))
        while await self._is_wanted.wait():
            self._is_wanted.clear()
            if self._wanted <= self._holding.complete:
                continue
            version = await self._pull()
            published = (int(digest) for pieces in self._pieces for digest in pieces[-1])
            digests = dict(zip(self._engine.staged.shapes, published, strict=True))
            if from_folder and version == 0:
                require_equal(from_folder, digests)
                self._send(m.Synced(0))
            else:
                pause = await self._engine.swap(version, digests)
                self._send(m.Synced(version, pause, self._puller.link_gb_per_s))
            logging.info(
                "weights version %d verified (%d bytes came)", version, self._puller.meter.bytes
            )

    def _load_folder(self) -> dict[str, int]:
        """Version 0 is the model as it came. Only the trainer's digests are then missing."""
        staged = self._engine.staged
        with stored_tensors(Path(self._context.run.info.model_folder)) as stored:
            for name in staged.shapes:
                staged[name].copy_(stored(name))
        for stage, pieces in enumerate(self._pieces):
            for number, values in enumerate(pieces[:-1]):
                if stage or number >= self._timed:
                    self._holding.put((stage, number), Piece(values, 0))
        return staged.digests()

    async def _pull(self) -> int:
        pulling = asyncio.create_task(asyncio.to_thread(self._puller.pull, self._wanted))
        seconds, before = self._context.job.timeouts.stall_seconds / 4, 0
        while not (await asyncio.wait([pulling], timeout=seconds))[0]:
            if before != (before := self._puller.meter.bytes):
                self._send(m.Alive())
        return pulling.result()

"""A generator's weights follow the trainer's."""

import asyncio
import logging
import time
from collections.abc import Callable

from areal_hex.generator.engine import Engine
from areal_hex.weights.rendezvous import join_store
from areal_hex.weights.transfer import StageChannel
from areal_hex.wire import messages as m
from areal_hex.wire.process import Context


class Updater:
    def __init__(self, context: Context, engine: Engine, send: Callable[[m.Message], None]) -> None:
        self._context, self._engine, self._send = context, engine, send
        self._channels: list[StageChannel] = []
        self._wanted: asyncio.Queue[int] = asyncio.Queue()

    def want(self, version: int) -> None:
        self._wanted.put_nowait(version)

    async def run(self) -> None:
        while True:
            version = await self._wanted.get()
            digests = await asyncio.to_thread(self._receive)
            began = time.monotonic()
            await self._engine.swap(version, digests)
            self._send(m.Synced(version, time.monotonic() - began, self._channels[0].gb_per_s))
            logging.info("weights version %d verified", version)

    def _receive(self) -> dict[str, int]:
        context = self._context
        if not self._channels:
            store, rank = join_store(context), context.index + 1
            self._channels = [
                StageChannel(context.plan, stage, store, rank, context.stall_seconds)
                for stage in range(len(context.plan.trainer.stages))
            ]
        staged = self._engine.staged
        return {
            name: d for channel in self._channels for name, d in channel.receive(staged).items()
        }

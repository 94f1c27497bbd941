"""One generator replica: prompts in, responses out, and new weights at any moment."""

import asyncio
from collections.abc import Awaitable

import numpy as np

from areal_hex.generator.draft import Draft
from areal_hex.generator.embedded import EmbeddedEngine
from areal_hex.generator.engine import Engine
from areal_hex.generator.updates import Updater
from areal_hex.weights.device import claim_device
from areal_hex.wire import messages as m
from areal_hex.wire.process import Context, run_role


def _build_engine(context: Context) -> Engine:
    replica = context.generator
    device = claim_device(context, replica.pool)
    entropy = [context.job.seed, context.index, context.run.last_checkpoint().ledger.version]
    seed = int(np.random.SeedSequence(entropy).generate_state(1)[0])
    if replica.engine == "embedded":
        return EmbeddedEngine(context.run, replica, device, seed)
    from areal_hex.generator.sglang_engine import SglangEngine  # its extra may not be installed

    return SglangEngine(context.run, replica, device, seed)


class Replica:
    def __init__(self, context: Context, engine: Engine) -> None:
        self._context, self._engine = context, engine
        self._limits = context.job.generation.max_new_tokens, set(context.run.info.stop_tokens)
        self._link = context.link(m.generator_name(context.index))
        self._updater = Updater(context, engine, self._link.send)

    async def serve(self) -> None:
        self._link.send(m.Hello())
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(self._engine.run())
            tasks.create_task(self._updater.run())
            tasks.create_task(self._report_progress())
            while True:
                match await self._link.receive():
                    case m.Generate(group, prompt, deadline, begun):
                        tokens = np.frombuffer(prompt, np.int32).tolist()
                        drafts = [Draft(response, *self._limits) for response in begun.values()]
                        results = self._engine.generate(group, tokens, deadline, drafts)
                        for index, response in zip(begun, results, strict=True):
                            tasks.create_task(self._deliver(group, index, response))
                    case m.Recall(group):
                        self._engine.recall(group)
                    case m.Sync(version):
                        self._updater.want(version)

    async def _deliver(self, group: int, index: int, response: Awaitable[m.Response]) -> None:
        self._link.send(m.Generated(group, index, await response))

    async def _report_progress(self) -> None:
        before = None
        while True:
            await asyncio.sleep(min(10, self._context.job.timeouts.stall_seconds / 4))
            if (now := await self._engine.progress()) != before:
                self._link.send(m.Alive())
            before = now


async def serve(context: Context) -> None:
    engine = _build_engine(context)
    await engine.start()
    await Replica(context, engine).serve()


if __name__ == "__main__":
    run_role(serve)

"""One generator replica: prompts in, responses out, and new weights at any moment."""

import asyncio
import itertools
from collections.abc import Awaitable

import numpy as np

from areal_hex.generator.draft import Draft
from areal_hex.generator.embedded import EmbeddedEngine
from areal_hex.generator.engine import Engine
from areal_hex.generator.updates import Updater
from areal_hex.weights.device import claim_device
from areal_hex.wire import messages as m
from areal_hex.wire.process import Context, run_role


def _next_seed(context: Context) -> int:
    """The same in every run of a job, and never that of an earlier start."""
    attempt, name = context.attempt, m.generator_name(context.index)
    start = next(n for n in itertools.count() if not attempt.marked(f"{name}.start-{n}"))
    attempt.mark(f"{name}.start-{start}")
    entropy = [context.job.seed, context.index, int(attempt.path.name), attempt.round, start]
    return int(np.random.SeedSequence(entropy).generate_state(1)[0])


def _build_engine(context: Context) -> Engine:
    replica, seed = context.generator, _next_seed(context)
    device = claim_device(context, replica.pool)
    if replica.engine == "embedded":
        return EmbeddedEngine(context.run, replica, device, seed)
    from areal_hex.generator.sglang_engine import SglangEngine  # its extra may not be installed

    return SglangEngine(context.run, replica, device, seed)


class Replica:
    def __init__(self, context: Context, engine: Engine) -> None:
        self._context, self._engine = context, engine
        self._limits = context.job.generation.max_new_tokens, set(context.run.info.stop_tokens)
        self._drafts: dict[tuple[int, int], Draft] = {}
        self._link = context.link(m.generator_name(context.index))
        self._updater = Updater(context, engine, self._link.send)

    async def serve(self) -> None:
        self._link.send(m.Hello(self._context.generator.model_dump_json()))
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(self._engine.run())
            tasks.create_task(self._updater.run())
            tasks.create_task(self._report_progress())
            tasks.create_task(self._report_tokens())
            while True:
                match await self._link.receive():
                    case m.Generate(group, prompt, deadline, begun):
                        tokens = np.frombuffer(prompt, np.int32).tolist()
                        drafts = [Draft(response, *self._limits) for response in begun.values()]
                        results = self._engine.generate(group, tokens, deadline, drafts)
                        for index, draft, response in zip(begun, drafts, results, strict=True):
                            self._drafts[group, index] = draft
                            tasks.create_task(self._deliver(group, index, response))
                    case m.Recall(group):
                        self._engine.recall(group)
                    case m.Sync(version):
                        self._updater.want(version)

    async def _deliver(self, group: int, index: int, response: Awaitable[m.Response]) -> None:
        self._link.send(m.Generated(group, index, await response))
        del self._drafts[group, index]

    async def _report_tokens(self) -> None:
        while True:
            await asyncio.sleep(
                min(m.PULSE_SECONDS, self._context.job.timeouts.silence_seconds / 4)
            )
            drafts = self._drafts.items()
            self._link.send(m.Pulse([(*key, new) for key, d in drafts if (new := d.news())]))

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

"""The reward server: it grades each response as soon as it ends."""

import asyncio

from areal_hex.rewards.server import Server
from areal_hex.spec.run import read_record, write_record
from areal_hex.wire.messages import REWARD, Grade, Hello, Pulse
from areal_hex.wire.process import Context, run_role


async def serve(context: Context) -> None:
    workers = context.plan.cluster.services.reward_workers
    # A restart must not pick up what the user has since edited for the next experiment.
    kept = context.attempt.path / "reward-sources.json"
    sources = read_record(kept, dict[str, bytes])
    server = Server(context.job, context.run, workers, lambda message: link.send(message), sources)
    await server.ready()
    write_record(kept, server.sources, mode=0o600, replace=False)
    link = context.link(REWARD)
    link.send(Hello())
    async with asyncio.TaskGroup() as tasks:
        while True:
            if isinstance(message := await link.receive(), Grade):
                tasks.create_task(server.answer(message))
            else:
                link.send(Pulse())


if __name__ == "__main__":
    run_role(serve)

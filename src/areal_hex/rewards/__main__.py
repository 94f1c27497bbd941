"""The reward server: it grades each response as soon as it ends."""

import asyncio
import logging

import numpy as np
from tokenizers import Tokenizer

from areal_hex.rewards.pool import GraderPool, GradingError
from areal_hex.spec.prompts import Prompts
from areal_hex.wire.messages import REWARD, Grade, Graded, GradingFailed, Hello
from areal_hex.wire.process import Context, run_role


async def serve(context: Context) -> None:
    job, prompts = context.job, Prompts(context.run.data)
    tokenizer = Tokenizer.from_file(str(context.run.model / "tokenizer.json"))
    workers = context.plan.cluster.services.reward_workers
    pool = GraderPool(str(job.reward), workers, job.timeouts.reward_seconds)
    link = context.link(REWARD)

    async def grade(request: Grade) -> None:
        text = tokenizer.decode(np.frombuffer(request.tokens, np.int32).tolist())
        try:
            reward = await pool.grade(prompts.row(request.row), text)
        except GradingError as error:
            logging.warning("row %d: %s", request.row, error)
            link.send(GradingFailed(request.group, request.index, str(error)))
        else:
            link.send(Graded(request.group, request.index, reward))

    link.send(Hello())
    async with asyncio.TaskGroup() as tasks:
        while True:
            if isinstance(message := await link.receive(), Grade):
                tasks.create_task(grade(message))


if __name__ == "__main__":
    run_role(serve)

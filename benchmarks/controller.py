"""How many tokens a second one controller can pass on, and whether its memory stays flat.

The controller is the real process on its real, encrypted sockets. Generators, reward server and
trainer are scripts in this process that answer at once, so they compete with it for the cores.
"""

import argparse
import asyncio
import os
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import psutil
from tokenizers import Tokenizer, models, pre_tokenizers

from areal_hex.costs.lengths import lengths_of
from areal_hex.planner.making import make_plan
from areal_hex.spec.cluster import Cluster
from areal_hex.spec.job import load_job
from areal_hex.spec.model import load_shape
from areal_hex.spec.prompts import Rendered, Row, write_prompts
from areal_hex.spec.run import RunFolder
from areal_hex.spec.shipped import EXAMPLES
from areal_hex.wire import messages as m
from areal_hex.wire.addresses import INTERFACE_VARIABLE
from areal_hex.wire.sockets import Keys, Link

SECONDS = 600


def make_run(folder, generators):
    job = load_job(
        EXAMPLES / "r1-distill-7b.yaml", ["max_staleness=4", "checkpoint.every_steps=1000000"]
    )
    pool = {"gpu": "h100", "gpus_per_node": 8, "nodes": generators // 8 + 8}
    plan = make_plan(job, Cluster(pools={"a": pool | {"nodes": 8}}), load_shape(job.model))
    replicas = [
        plan.generators[0].model_copy(update={"tp": 1, "devices": (f"a/{8 + n // 8}/{n % 8}",)})
        for n in range(generators)
    ]
    plan = plan.model_copy(
        update={"cluster": Cluster(pools={"a": pool}), "generators": tuple(replicas)}
    )
    run = RunFolder(folder)
    run.plan_file.write_text(plan.to_json())
    words = Tokenizer(models.WordLevel({"a": 0}))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    write_prompts(run.data, [(Row("", "", {}), Rendered("a " * 150, False, 150))] * 10_000, words)
    Keys.create(attempt := run.new_attempt(1))
    return plan, attempt


async def generate(link, lengths, blank):
    version = 0
    while True:
        match await link.receive():
            case m.Sync(version):
                link.send(m.Synced(version))
            case m.Generate(group):
                for index, length in enumerate(lengths().tolist()):
                    values = blank[: 4 * length]
                    response = m.Response(values, values, [(version, length)], False)
                    link.send(m.Generated(group, index, response))


async def grade(link):
    while True:
        if isinstance(request := await link.receive(), m.Grade):
            link.send(m.Graded(request.group, request.index, 1))


async def train(link, controller, steps):
    """For each step: the time, the tokens so far, and the controller's CPU time and size."""
    tokens = 0
    while steps:
        match await link.receive():
            case m.Group(_, responses):
                tokens += sum(response.length for response in responses)
            case m.Prepare():
                link.send(m.Prepared())
            case m.Train():
                link.send(m.Trained(0, 0, 0, None, 0))
                steps -= 1
                busy, size = sum(controller.cpu_times()[:2]), controller.memory_info().rss
                yield time.monotonic(), tokens, busy, size


async def measure(plan, attempt, controller, steps):
    def link(role):
        planned = plan.generators[0].model_dump_json() * role.startswith("generator")
        (made := Link(attempt, role, SECONDS, SECONDS)).send(m.Hello(planned))
        return made

    job, random = plan.job, np.random.default_rng(0)
    blank, sample = (
        memoryview(bytes(4 * job.generation.max_new_tokens)),
        lengths_of(job, plan.shape).sample,
    )
    roles = [grade(link(m.REWARD))] + [
        generate(
            link(m.generator_name(n)),
            lambda: sample(random, 1, job.batch.responses_per_prompt)[0],
            blank,
        )
        for n in range(len(plan.generators))
    ]
    tasks = asyncio.gather(*roles)
    rows = [row async for row in train(link(m.TRAINER), controller, steps)]
    tasks.cancel()
    await asyncio.gather(tasks, return_exceptions=True)
    return np.array(rows)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--generators", type=int, default=512)
    parser.add_argument("--steps", type=int, default=50)
    options = parser.parse_args()
    os.environ[INTERFACE_VARIABLE] = "lo"
    resource.setrlimit(resource.RLIMIT_NOFILE, [resource.getrlimit(resource.RLIMIT_NOFILE)[1]] * 2)
    with tempfile.TemporaryDirectory() as folder:
        plan, attempt = make_run(Path(folder), options.generators)
        command = [sys.executable, "-m", "areal_hex.controller", attempt.path, "1", "0", ""]
        with psutil.Popen(
            command, stdin=subprocess.PIPE, stderr=subprocess.DEVNULL, start_new_session=True
        ) as controller:
            rows = asyncio.run(measure(plan, attempt, controller, options.steps))
    seconds, tokens, busy, _ = rows[-1] - rows[plan.job.max_staleness]  # once the pipeline is full
    print(
        f"{options.generators} generators, {plan.job.batch.responses} responses a step, "
        f"{rows[-1, 1] / options.steps / plan.job.batch.responses:.0f} tokens each\n"
        f"{tokens / seconds / 1e6:.1f} million tokens a second; "
        f"{tokens / busy / 1e6:.1f} million a second of the controller's own CPU time\n"
        "Most memory in each fifth of the run, GB:",
        *(f"{part.max() / 1e9:.2f}" for part in np.array_split(rows[:, 3], 5)),
    )


if __name__ == "__main__":
    main()

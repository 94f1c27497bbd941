"""Each plan's predicted speed against its simulation, and the time that a large one takes."""

import argparse
import random
import statistics
import time

from areal_hex.planner.making import make_plan
from areal_hex.simulator.steady import simulate
from areal_hex.spec.algorithm import Algorithm
from areal_hex.spec.cluster import Cluster, load_cluster
from areal_hex.spec.errors import InputError
from areal_hex.spec.gpus import CATALOGUE
from areal_hex.spec.job import Job, load_job
from areal_hex.spec.model import KNOWN_SHAPES, load_shape
from areal_hex.spec.shipped import EXAMPLES, PROFILES

SIZES = ("1.5b", "7b", "14b")
TARGET = 0.05
FEWEST_STEPS = 12
FEWEST_RESPONSES = 20_000  # a small batch needs more steps to average out its longest responses


def recipe(size, *settings):
    return load_job(EXAMPLES / f"r1-distill-{size}.yaml", settings)


def profile(name, **nodes):
    values = load_cluster(PROFILES / f"{name}.yaml").model_dump()
    if nodes:
        values["pools"] = {pool: values["pools"][pool] | {"nodes": n} for pool, n in nodes.items()}
    return Cluster(**values)


def paper():
    for size in SIZES:
        yield f"{size}, H800 + H20", recipe(size), profile("paper")
        yield f"{size}, 32 H800", recipe(size), profile("paper", h800=4)
        yield f"{size}, 88 H20", recipe(size), profile("paper", h20=11)


def profiles():
    for name in ("cloud", "university"):
        for size in SIZES:
            yield f"{size}, {name}", recipe(size), profile(name)


def staleness():
    for name in ("paper", "cloud"):
        for bound in (0, 1, 2, 4):
            yield f"7b, {name}", recipe("7b", f"max_staleness={bound}"), profile(name)


def one_device():
    settings = ("batch.prompts=32", "generation.max_new_tokens=4096", "lengths.response_mean=1000")
    for bound in (0, 1, 4):
        job = recipe("1.5b", *settings, f"max_staleness={bound}")
        yield "1.5b, one H100", job, Cluster(pools={"box": {"gpu": "h100", "gpus_per_node": 1}})


def large():
    for bound in (1, 8):
        job = recipe("7b", f"max_staleness={bound}")
        yield "7b, 512 GPUs", job, profile("paper", h800=16, h20=48)


def drawn(count=18, first=100):  # the planner's allowances were set on earlier seeds
    gpus = sorted(name for name, sheet in CATALOGUE.items() if sheet.get("bf16", True))
    for seed in range(first, first + count):
        choose = random.Random(seed).choice
        pools = {
            f"pool{number}": {
                "gpu": choose(gpus),
                "nodes": choose((1, 1, 2, 4, 8)),
                "gpus_per_node": choose((2, 4, 8)),
                "network_gb_per_s": choose((3, 12.5, 50)),
            }
            for number in range(choose((1, 2, 3)))
        }
        longest = choose((1024, 4096, 16384))
        mean = longest * choose((0.1, 0.25, 0.5))
        job = Job(
            model=choose(list(KNOWN_SHAPES)),
            batch={
                "prompts": choose((32, 128, 256)),
                "responses_per_prompt": choose((4, 8, 16)),
                "minibatches": choose((1, 4)),
            },
            max_staleness=choose((0, 1, 2, 4, 8)),
            generation={"max_new_tokens": longest},
            lengths={
                "prompt_mean": choose((100, 500)),
                "response_mean": mean,
                "response_std": mean * choose((0.3, 0.5, 0.7)),
            },
        )
        cluster = Cluster(pools=pools, between_pools_gb_per_s=choose((1.5, 10)))
        algorithm = Algorithm(advantages=choose(("batch", "group")))
        yield f"seed {seed}", job.model_copy(update={"algorithm": algorithm}), cluster


SUITES = {suite.__name__: suite for suite in (paper, profiles, staleness, one_device, large, drawn)}


def compare(name, job, cluster):
    try:
        plan = make_plan(job, cluster, load_shape(job.model))
    except InputError:
        print(f"| {name} | {job.max_staleness} | no plan fits | | | | | |")
        return None
    steps, began = max(FEWEST_STEPS, FEWEST_RESPONSES // job.batch.responses), time.process_time()
    result = simulate(plan, steps)
    gap = plan.predicted.tokens_per_s / result.tokens_per_s - 1
    print(
        f"| {name} | {job.max_staleness} | {plan.predicted.bottleneck} "
        f"| {plan.predicted.tokens_per_s:,.0f} | {result.tokens_per_s:,.0f} | {gap:+.1%} "
        f"| {steps} | {time.process_time() - began:.1f} |",
        flush=True,
    )
    return abs(gap)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--suite", action="append", choices=SUITES, help="default: all")
    for suite in parser.parse_args().suite or SUITES:
        print(f"| {suite} | Staleness | Limit | Plan | Simulated | Plan is off | Steps | CPU s |")
        print("|---" * 8 + "|")
        gaps = [gap for case in SUITES[suite]() if (gap := compare(*case)) is not None]
        print(
            f"\n{sum(gap <= TARGET for gap in gaps)} of {len(gaps)} within {TARGET:.0%}; "
            f"median {statistics.median(gaps):.1%}, worst {max(gaps):.1%}\n"
        )


if __name__ == "__main__":
    main()

"""Every plan of a small cluster, with any GPU in any role, and seeded random problems."""

import itertools
import math
import random
from collections import Counter

import numpy as np

from areal_hex.costs.preemption import mean_step, trainer_risk
from areal_hex.costs.steps import block_gpus, links_of
from areal_hex.planner.generation import Generators, Held
from areal_hex.planner.layouts import PACK_TOKENS
from areal_hex.planner.memory import Frame
from areal_hex.planner.replicas import Kind
from areal_hex.planner.training import split_layers
from areal_hex.planner.workload import SIZES, describe
from areal_hex.spec.algorithm import Algorithm
from areal_hex.spec.cluster import Cluster
from areal_hex.spec.job import Job
from areal_hex.spec.model import KNOWN_SHAPES, load_shape

GPUS = ["a10", "a100-40", "a100-80", "b200", "h100", "h20", "h200", "h800", "l40s", "mi300x"]


def random_problem(seed, fewest_gpus, most_gpus, **algorithm):
    rng, small = random.Random(seed), most_gpus < 12
    pools = {}
    while (
        not fewest_gpus <= sum(p["nodes"] * p["gpus_per_node"] for p in pools.values()) <= most_gpus
    ):
        pools = {
            gpu: {
                "gpu": gpu,
                "nodes": rng.randint(1, max(most_gpus // 12, 2)),
                "gpus_per_node": rng.choice([1, 2, 3, 4] if small else [2, 3, 4, 4, 8, 8, 8]),
                "usd_per_gpu_hour": round(rng.uniform(0.5, 6), 2),
                "network_gb_per_s": rng.choice([3, 5, 25, 50]),
            }
            for gpu in rng.sample(GPUS, rng.randint(1, 3 if small else 4))
        }
    longest = rng.choice([1024, 4096, 16_384, 27_648])
    job = Job(
        model=rng.choice(list(KNOWN_SHAPES)[: 2 if small else 3]),
        batch={
            "prompts": rng.choice([32, 128, 512]),
            "responses_per_prompt": rng.choice([8, 16]),
            "minibatches": rng.choice([1, 4]),
        },
        max_staleness=rng.choice([0, 1, 2, 4, 8]),
        generation={"max_new_tokens": longest},
        lengths={"prompt_mean": 150, "response_mean": longest // rng.choice([2, 4, 8])},
    )
    cluster = Cluster(
        pools=pools,
        between_pools_gb_per_s=rng.choice([1.5, 3, 10]),
        services={"reward_workers": 64},
    )
    algorithm = Algorithm(**{"advantages": rng.choice(["batch", "group"])} | algorithm)
    return job.model_copy(update={"algorithm": algorithm}), cluster, load_shape(job.model)


def _take(free, pool, size, count):
    """Each way to find `count` blocks of `size` GPUs: their devices, and what is then free."""
    nodes = [node for node in free if node.startswith(f"{pool}/")]
    for chosen in itertools.combinations_with_replacement(nodes, count):
        left = free | {node: free[node] - size * n for node, n in Counter(chosen).items()}
        if min(left.values()) >= 0:
            yield [f"{node}/0" for node in chosen], left


def _trainers(work, frame, free, stages=()):
    if stages:
        yield stages, free
    for (name, pool), tp in itertools.product(work.pools.items(), SIZES):
        vendors = {work.pools[kind.pool].gpu.vendor for kind, _ in stages} | {pool.gpu.vendor}
        if len(vendors) == 1 and not work.shape.layout_problem([tp], frame.cp, frame.ep, frame.dp):
            block = block_gpus(pool, tp, frame.cp, frame.ep)
            for devices, left in _take(free, name, block, tp * frame.cp * frame.dp // block):
                yield from _trainers(work, frame, left, (*stages, (Kind(name, tp), devices)))


def _fleets(kinds, free):
    if not kinds:
        yield (), []
        return
    for count in range(sum(free.values()) // kinds[0].tp + 1):
        for devices, left in _take(free, *kinds[0], count):
            for counts, others in _fleets(kinds[1:], left):
                yield (count, *counts), devices + others


def every_plan(job, cluster, shape, preempted=False):
    """Tokens a second and dollars an hour, of each set of GPUs at its best.

    These are the plans whose trainer is never preempted, or else the others.
    """
    work = describe(job, cluster, shape)
    generators, fastest = Generators(work, job.max_staleness), {}
    whole = {f"{n}/{i}": p.gpus_per_node for n, p in work.pools.items() for i in range(p.nodes)}
    experts = SIZES if shape.num_experts else [1]
    for dp, cp, ep in itertools.product(range(1, cluster.gpus), SIZES, experts):
        packs = {max(work.context, cp * tokens) for tokens in PACK_TOKENS["cuda"]}
        for stages, free in _trainers(work, Frame(dp, cp, ep, 0, 0), whole):
            kinds, devices = zip(*stages, strict=True)
            risk = trainer_risk(work.pools[kind.pool] for kind in kinds)
            if bool(risk) != preempted:
                continue
            links = links_of(cluster, devices, [])
            frames = (Frame(dp, cp, ep, *rest) for rest in itertools.product(packs, (0, 1)))
            if not any(free.values()) or not (
                splits := [split for f in frames if (split := split_layers(work, f, kinds, links))]
            ):
                continue
            for counts, others in _fleets(generators.kinds, free):
                link = links_of(cluster, devices, [others]).to_generators
                update = work.update(kinds[-1].pool, link)
                sizes = [(kind, cp * dp) for kind in kinds] + [
                    *zip(generators.kinds, counts, strict=True)
                ]
                usd = round(
                    sum(work.pools[k.pool].usd_per_gpu_hour * k.tp * n for k, n in sizes), 6
                )
                if any(counts):
                    held, key = (
                        min(s.seconds for s in splits) + update.hold,
                        (counts, usd, update, risk),
                    )
                    fastest[key] = min(held, fastest.get(key, math.inf))
    for (counts, usd, update, risk), held in fastest.items():
        least = work.shortest_step(held)
        step = generators.fewest_seconds(np.array(counts).dot, Held(held, *update), least)
        yield work.step_tokens / mean_step(job, risk, step), usd

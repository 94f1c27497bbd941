"""Whole simulated runs in which responses grow fourfold: re-planning against fixed plans.

The hardware is slower than the cluster file says, and the decision sees only the run's records.
"""

import argparse
import sys
from pathlib import Path

import msgspec
import numpy as np

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from exhaustive import random_problem

from areal_hex.calibration.correcting import TERMS
from areal_hex.costs.lengths import lengths_of
from areal_hex.planner.making import make_plan
from areal_hex.planner.prediction import predict_again
from areal_hex.planner.workload import describe
from areal_hex.replanning.decision import Measured, decide
from areal_hex.simulator.steady import simulate
from areal_hex.simulator.world import World
from areal_hex.spec.cluster import Calibration, Correction, load_cluster
from areal_hex.spec.job import Batch, Lengths, Replanning, load_job
from areal_hex.spec.model import load_shape
from areal_hex.spec.records import StartTiming, StepRecord, TrainerTiming
from areal_hex.spec.shipped import EXAMPLES, PROFILES
from areal_hex.wire.messages import TRAINER, generator_name

GROWTH, MOMENTS = 4, np.linspace(0, 1, 5)
BATCH = Batch(prompts=64, responses_per_prompt=8, minibatches=4)
START_SECONDS, QUEUE_SECONDS = 120, 60
CASES = ["7b/paper", "1.5b/university", "14b/cloud", *map(str, range(100, 103))]


def problem(case, steps):
    if case.isdigit():
        job, cluster, _ = random_problem(int(case), 16, 64)
    else:
        size, profile = case.split("/")
        job = load_job(EXAMPLES / f"r1-distill-{size}.yaml", ["max_staleness=4"])
        cluster = load_cluster(PROFILES / f"{profile}.yaml")
    generation = job.generation.model_copy(update={"max_new_tokens": 27_648})
    lengths = Lengths(prompt_mean=150, response_mean=2500)
    changes = {"steps": steps, "batch": BATCH, "generation": generation, "lengths": lengths}
    changes["replanning"] = Replanning(every_minutes=20)
    pools = {n: p.model_copy(update={"preemptible": False}) for n, p in cluster.pools.items()}
    return job.model_copy(update=changes), cluster.changed(pools=pools), load_shape(job.model)


def slower(cluster):
    """Each pool's generation and training take up to 40% longer than its data sheet says."""
    rng, pools = np.random.default_rng(0), {}
    for name, pool in cluster.pools.items():
        generation, training = (
            Correction(**dict.fromkeys(TERMS, f)) for f in rng.uniform(1, 1.4, 2)
        )
        calibration = Calibration(generation=generation, training=training)
        pools[name] = pool.model_copy(update={"calibration": calibration})
    return cluster.changed(pools=pools)


def at(job, progress):
    mean = job.lengths.response_mean * (1 + (GROWTH - 1) * progress)
    return job.model_copy(update={"lengths": Lengths(prompt_mean=150, response_mean=mean)})


def play(job, first, truth, replanning):
    """Tokens a second over the run, and each change. Its first steps are left out."""
    plans, steps, timings, changes = [first], [], [], []
    since = asked = began = 0
    while len(steps) < job.steps:
        world = World(plans[-1].model_copy(update={"cluster": truth}), len(plans), replanning)
        timings += [StartTiming(role, START_SECONDS) for role in (generator_name(0), TRAINER)]
        done = len(steps)
        while len(steps) < job.steps:
            world.lengths = lengths_of(at(job, len(steps) / job.steps), first.shape)
            world.train_step()
            for record in world.records:
                if isinstance(record, StepRecord):
                    moved = {"step": done + record.step, "time": began + record.time}
                    steps.append(msgspec.structs.replace(record, **moved, grad_norm=1))
                elif isinstance(record, TrainerTiming):
                    timings.append(msgspec.structs.replace(record, step=done + record.step))
                else:
                    timings.append(msgspec.structs.replace(record, version=done + record.version))
            world.records.clear()
            if (
                not replanning
                or (now := steps[-1].time) < asked + 60 * job.replanning.every_minutes
            ):
                continue
            asked = now
            if not (change := decide(Measured(plans, since, steps, timings, QUEUE_SECONDS))):
                continue
            old, new, since = plans[-1], change.plan, now
            plans.append(new)
            changes.append((len(steps), new.trainer != old.trainer, change.reason))
            if new.trainer != old.trainer:
                asked = began = now + old.saving_seconds + QUEUE_SECONDS + START_SECONDS
                break
            change_generators(world, old, new)
    filled, *others = steps[job.max_staleness + 5 :]  # the earliest that a plan can change
    return sum(s.response_tokens for s in others) / (steps[-1].time - filled.time), changes


def change_generators(world, old, new):
    """As under SLURM, a node on which anything changes goes back through the queue."""

    def on_node(plan, generator):
        node = generator.devices[0].rpartition("/")[0] + "/"
        return {n for n, other in plan.numbered.items() if other.devices[0].startswith(node)}

    for number, generator in old.numbered.items():
        if on_node(old, generator) != on_node(new, generator):
            world.kill(generator_name(number))
    for number, generator in new.numbered.items():
        if on_node(old, generator) != on_node(new, generator):
            world.start_generator(number, generator, QUEUE_SECONDS + START_SECONDS)


def over_run(job, rates):
    """From the tokens a second at each of the moments, by Simpson's rule."""
    tokens = np.array([at(job, moment).lengths.response_mean for moment in MOMENTS])
    weighted = tokens * [1, 4, 2, 4, 1]
    return weighted.sum() / (weighted / rates).sum()


def compare(case, steps):
    job, cluster, shape = problem(case, steps)
    truth = slower(cluster)
    bests = [make_plan(at(job, moment), truth, shape) for moment in MOMENTS]
    ideal = over_run(job, [simulate(plan, 25).tokens_per_s for plan in bests])

    def throughout(plan):
        works = (describe(at(job, moment), truth, shape) for moment in MOMENTS)
        return over_run(job, [predict_again(w, plan, True).predicted.tokens_per_s for w in works])

    first = make_plan(job, cluster, shape)
    fixed, single = (
        play(job, plan, truth, False)[0] for plan in (first, max(bests, key=throughout))
    )
    rate, changes = play(job, first, truth, True)
    for step, _, reason in changes:
        print(f"  step {step}: {reason}", file=sys.stderr)
    hours = steps * BATCH.responses * at(job, 0.5).lengths.response_mean / rate / 3600
    moves = sum(moved for _, moved, _ in changes)
    print(
        f"| {case} | {shape.parameters / 1e9:.0f}B, {cluster.gpus} GPUs, {job.max_staleness} "
        f"| {hours:.1f} | {len(changes) - moves}, {moves} "
        + "".join(f"| {rate / other - 1:+.1%} " for other in (ideal, fixed, single))
        + "|",
        flush=True,
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", default=CASES, help="SIZE/PROFILE, or a random seed")
    parser.add_argument("--steps", type=int, default=200)
    options = parser.parse_args()
    print("| Case | Model, cluster, staleness | Hours | Changes of generators, of trainer ", end="")
    print("| Against the best at each moment | The first plan | The best single plan |")
    for case in options.cases:
        compare(case, options.steps)

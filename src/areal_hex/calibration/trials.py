"""Trials: a few steps of the job, cut down, on few of a pool's GPUs."""

import contextlib
import time
from collections.abc import Iterator

from areal_hex.launcher import runs
from areal_hex.launcher.liveness import LIVENESS_SECONDS, record_deaths
from areal_hex.planner.making import make_plan
from areal_hex.spec.algorithm import Algorithm
from areal_hex.spec.errors import InputError, RunError
from areal_hex.spec.job import Job, Lengths, Placement, Replanning
from areal_hex.spec.plan import Plan, node_of
from areal_hex.spec.reward import Reward
from areal_hex.spec.run import RunFolder

MOST_RESPONSES = 256
MOST_TOKENS = 2048
STEP_SECONDS = 30
FEWEST_TOKENS = 64
STAGE_COUNTS = (1, 2, 4, 8)
ANY_SPEED = 1e-6
# Factors on the prompts and the length. Beside the usual size, they tell fixed costs from those of
# a token, and those from attention's.
SMALL, LONG = (1 / 8, 1 / 2), (1 / 4, 4)
POLL_SECONDS = 0.25
# Responses that are cut short may all be wrong, and the trainer skips those that get equal rewards.
NOISE = "noise.py"
NOISE_CODE = "import random\n\n\ndef score(response):\n    return random.random()\n"


def _resized(job: Job, prompts: float, length: float, longest: int) -> Job:
    batch, had = job.batch, job.generation.max_new_tokens
    count = max(round(batch.prompts * prompts), 2 if batch.responses_per_prompt == 1 else 1)
    tokens = max(min(round(had * length), longest), 1)
    minibatches = min(batch.minibatches, count * batch.responses_per_prompt)
    mean = min(job.lengths.response_mean or tokens, tokens)
    return job.model_copy(
        update={
            "batch": batch.model_copy(update={"prompts": count, "minibatches": minibatches}),
            "generation": job.generation.model_copy(update={"max_new_tokens": tokens}),
            "algorithm": job.algorithm.model_copy(update={"dynamic_sampling": False}),
            "lengths": Lengths(prompt_mean=job.lengths.prompt_mean, response_mean=mean),
        }
    )


def _smallest(whole: Plan, job: Job, trainer: str | None, generator: str | None) -> Plan | None:
    """The plan with the fewest GPUs that has the roles in these pools, if there is one."""
    pools = {
        n: p.model_copy(update={"usd_per_gpu_hour": 1}) for n, p in whole.cluster.pools.items()
    }
    priced = whole.cluster.model_copy(update={"pools": pools})
    for stages in [(trainer,) * count for count in STAGE_COUNTS] if trainer else [None]:
        pins = Placement(stages=stages, generator_pools=(generator,) if generator else None)
        with contextlib.suppress(InputError):
            pinned = job.model_copy(update={"placement": pins})
            plan = make_plan(pinned, priced, whole.shape, target=ANY_SPEED)
            return plan.model_copy(update={"cluster": whole.cluster})
    return None


def _across_nodes(plan: Plan) -> Plan:
    """Generators that fill a node cannot be given the trainer's, so weights cross the network."""
    replica = plan.generators[0]
    pool, nodes = plan.cluster.pools[replica.pool], set(map(node_of, plan.trainer.devices))
    free = min(set(range(len(nodes) + 1)) - {n.number for n in nodes if n.pool == replica.pool})
    if free >= pool.nodes:
        return plan
    devices = [f"{replica.pool}/{free}/{gpu}" for gpu in range(pool.gpus_per_node)]
    replicas = (
        replica.model_copy(update={"devices": tuple(devices[first : first + replica.tp])})
        for first in range(0, len(devices) - replica.tp + 1, replica.tp)
    )
    return plan.model_copy(update={"generators": tuple(replicas)})


def _short(whole: Plan, job: Job, trainer: str | None, generator: str | None) -> Plan | None:
    """The smallest plan, for a job cut down to a short step: its length first, then its batch."""
    if not (plan := _smallest(whole, job, trainer, generator)):
        return None
    working = plan.predicted.generation_seconds + plan.predicted.training_seconds
    if (scale := STEP_SECONDS / working) >= 1:
        return plan
    tokens = job.generation.max_new_tokens
    length = min(max(scale, FEWEST_TOKENS / tokens), 1)
    return _smallest(whole, _resized(job, scale / length, length, tokens), trainer, generator)


def _trials(whole: Plan, job: Job, trainer: str | None, generator: str | None) -> Iterator[Plan]:
    own = job.generation.max_new_tokens
    longest = max(whole.shape.max_position_embeddings // 2 - job.data.max_prompt_tokens, own)
    job = _resized(job, min(MOST_RESPONSES / job.batch.responses, 1), 1, MOST_TOKENS)
    if not (usual := _short(whole, job, trainer, generator)):
        return
    names = list(whole.cluster.pools)
    neighbour = names[names.index(trainer) - 1] if trainer and generator else generator
    noisy = usual.job.model_copy(update={"reward": Reward.of(NOISE)})
    across = neighbour != generator and _short(whole, noisy, trainer, neighbour)
    yield across or usual.model_copy(update={"job": noisy})
    if small := _smallest(whole, _resized(noisy, *SMALL, own), trainer, generator):
        yield _across_nodes(small)
    if long := _smallest(whole, _resized(usual.job, *LONG, longest), trainer, generator):
        yield long


def trial_plans(whole: Plan, steps: int) -> list[Plan]:
    """Three for each pool, of which one crosses its network and one the link to another pool."""
    job = whole.job.model_copy(
        update={
            "steps": 1000 * steps,  # never reached, so nothing is saved
            "checkpoint": whole.job.checkpoint.model_copy(update={"every_steps": 1000 * steps}),
            "algorithm": Algorithm(),  # one model, and no response skipped or filtered
            "data": whole.job.data.model_copy(update={"eval": ()}),
            "precision": whole.precision,
            "replanning": Replanning(enabled=False),
            "max_restarts": 0,
            # On a shared device the roles' overlap is part of what is measured.
            "max_staleness": min(whole.job.max_staleness, int(whole.shares_device)),
        }
    )
    plans: list[Plan] = []
    for name in whole.cluster.pools:
        plans += _trials(whole, job, name, name)
    for name in whole.cluster.pools:  # a pool that cannot hold both roles borrows from another
        if all(plan.trainer.stages[0].pool != name for plan in plans):
            plans += _trials(whole, job, name, None)
        if all(plan.generators[0].pool != name for plan in plans):
            plans += _trials(whole, job, None, name)
    return plans


def run_trial(plan: Plan, run: RunFolder, steps: int, probe: bool) -> None:
    """Returns once `steps` steps have followed a first, which warms up, and nothing is held."""
    if plan.job.reward == Reward.of(NOISE):
        run.path.parent.mkdir(parents=True, exist_ok=True)
        (file := run.path.absolute().with_name(NOISE)).write_text(NOISE_CODE)
        train = tuple(source.model_copy(update={"reward": None}) for source in plan.job.data.train)
        data = plan.job.data.model_copy(update={"train": train})
        job = plan.job.model_copy(update={"reward": Reward.of(f"{file}:score"), "data": data})
        plan = plan.model_copy(update={"job": job})
    attempt = runs.launch(plan, run, attached=True, probe=probe, tell=lambda note: None)
    timeouts = plan.job.timeouts
    allowed, began = timeouts.start_seconds + steps * timeouts.stall_seconds, time.monotonic()
    checked = began
    try:
        while not attempt.outcome() and len(run.steps()) <= steps + 1:
            time.sleep(POLL_SECONDS)
            if (now := time.monotonic()) - began > allowed:
                attempt.end("failed", f"its jobs had not done their steps after {allowed:g} s")
            if now - checked > LIVENESS_SECONDS[plan.cluster.launcher]:
                record_deaths(attempt)
                checked = now
    finally:
        attempt.end("stopped")
        runs.release(attempt)
    if (outcome := attempt.outcome()) and outcome.state == "failed":
        raise RunError(f"the trial in {run.path} failed: {outcome.cause}")

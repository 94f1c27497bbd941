"""Keep the plan, change its generators, or move the trainer. No clock and no I/O."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from areal_hex.calibration.evidence import Evidence
from areal_hex.planner.prediction import predict_again
from areal_hex.planner.workload import Workload
from areal_hex.replanning.options import best_plan, following, with_same_trainer
from areal_hex.replanning.outlook import coming_work, measured_cluster
from areal_hex.spec.plan import Plan, Predicted, node_of
from areal_hex.spec.records import StartTiming, StepRecord, Timing
from areal_hex.wire.messages import REWARD, TRAINER

SETTLING_STEPS = 5  # after those that refill the pipeline
LEAST_GAIN = 0.03
RETURNING = 3  # times the gain, for each time that the run has had such a plan
PAYBACK = 1.5
AS_FAST = 0.999
SLIGHT_DELAY = 0.005  # the most time that a run without a target gives up for a lower price


class Measured(NamedTuple):
    """`plans` end with the one in force, which began at the time `since`."""

    plans: Sequence[Plan]
    since: float
    steps: Sequence[StepRecord]
    timings: Sequence[Timing]
    queue_seconds: float
    hosts: Mapping[str, str] = {}


class Change(NamedTuple):
    plan: Plan
    reason: str


class _Option(NamedTuple):
    """The run loses `lost` seconds to it, and gains nothing for the first `wait`."""

    plan: Plan
    lost: float = 0
    wait: float = 0


def _outline(plan: Plan) -> object:
    stages = [(stage.pool, stage.tp, stage.dp) for stage in plan.trainer.stages]
    return stages, plan.trainer.cp, Counter((g.pool, g.tp) for g in plan.generators)


def _gain(old: Predicted, new: Predicted, target: float, delay: float = 0) -> float:
    """In speed while the run is too slow, or in the price of an hour.

    `delay` is the share of the remaining time that the change costs.
    """
    if new.tokens_per_s < AS_FAST * min(old.tokens_per_s, target):
        return 0
    faster = new.tokens_per_s / old.tokens_per_s - 1 if old.tokens_per_s < target else 0
    if not new.usd_per_hour or (target == math.inf and delay > faster + SLIGHT_DELAY):
        return faster
    return max(faster, old.usd_per_hour / new.usd_per_hour - 1)


def _priced(work: Workload, run: Measured, now: Plan, new: Plan) -> _Option:
    old, starts = run.plans[-1], [t for t in run.timings if isinstance(t, StartTiming)]
    generator = min((t.seconds for t in starts if t.role not in (TRAINER, REWARD)), default=0)
    if new.trainer == old.trainer:
        # Under SLURM a node's generators are one job, which starts anew if any of them changes.
        changed = old.numbered.keys() ^ new.numbered.keys()
        nodes = {node_of((old.numbered | new.numbered)[n].devices[0]) for n in changed}
        nodes &= {node_of(g.devices[0]) for g in new.generators}
        away = sum(g.tokens_per_s for g in now.generators if node_of(g.devices[0]) in nodes)
        away *= old.cluster.launcher == "slurm"
        wait = generator + run.queue_seconds
        return _Option(new, wait * away / sum(g.tokens_per_s for g in now.generators), wait)
    trainer = [0, *(t.seconds for t in starts if t.role == TRAINER)][-1]
    lost = max(trainer, generator) + old.saving_seconds
    lost += run.queue_seconds * (set(new.trainer.devices) != set(old.trainer.devices))
    # The tokens under way are the next batch's, and those of the responses that are running.
    age = work.lengths.mean_position - work.lengths.prompt
    batches = 1 + sum(g.max_running for g in now.generators) * age / work.step_tokens
    return _Option(new, lost + min(batches, old.job.max_staleness) * now.predicted.step_seconds)


def _describe(plan: Plan) -> str:
    training = Counter(node_of(device).pool for device in plan.trainer.devices)
    generating = Counter(f"{g.pool} at tp {g.tp}" for g in plan.generators for _ in g.devices)
    sides = (" + ".join(f"{n} {what}" for what, n in s.items()) for s in (training, generating))
    return "{} training and {} generating".format(*sides)


def _reason(old: Plan, now: Predicted, option: _Option, left: int) -> str:
    new = option.plan
    what = "the generators change"
    if new.trainer != old.trainer:
        stages = new.trainer.stages
        what = f"the trainer restarts with pp {len(stages)}, tp {stages[0].tp}, dp {stages[0].dp}"
    return (
        f"{what}, from {_describe(old)} to {_describe(new)}. With responses of "
        f"{new.job.lengths.response_mean:,.0f} tokens and the measured rates, that predicts "
        f"{new.predicted.tokens_per_s:,.0f} tokens/s at ${new.predicted.usd_per_hour:,.2f} an "
        f"hour, against {now.tokens_per_s:,.0f} at ${now.usd_per_hour:,.2f}, for the {left} steps "
        f"that remain; the change costs about {option.lost:,.0f} s"
    )


def decide(run: Measured) -> Change | None:
    plan = run.plans[-1]
    settled = plan.job.max_staleness + 1 + SETTLING_STEPS
    if (
        not plan.job.replanning.enabled
        or plan.shares_device
        or plan.goal.method == "paper"
        or sum(step.time > run.since for step in run.steps) < settled
        or (left := plan.job.steps - run.steps[-1].step) < settled
    ):
        return None
    evidence = Evidence(plan, run.steps, run.timings, run.hosts)
    if evidence.steps_done < settled or not evidence.suffices:
        return None
    cluster = measured_cluster(plan, evidence)
    work = coming_work(plan, cluster, run.steps, evidence)
    if not (now := predict_again(work, plan, as_running=True)):
        return None
    # It leaves out generators that are of no use any more, but those are still paid for.
    usd = sum(cluster.pools[part.pool].usd_per_gpu_hour * len(part.devices) for part in plan.parts)
    before = now.predicted.model_copy(update={"usd_per_hour": usd + cluster.services.usd_per_hour})
    target, best = (
        plan.goal.target or math.inf,
        _Option(now.model_copy(update={"predicted": before})),
    )
    aim = (plan.goal.target or 0) * (1 + LEAST_GAIN)  # so that it is not missed again at once
    fastest, chosen = best_plan(work, plan, aim), None
    if not fastest or _gain(before, fastest.predicted, target) < LEAST_GAIN:
        return None
    for found in (with_same_trainer(work, plan, aim), fastest):
        if not found or not (new := following(work, run.plans, found)):
            continue
        option = _priced(work, run, now, new)
        remaining = left * new.predicted.step_seconds
        gain = _gain(best.plan.predicted, new.predicted, target, option.lost / remaining)
        returns = sum(_outline(earlier) == _outline(new) for earlier in run.plans[:-1])
        saved = gain * (remaining - option.wait)
        if gain >= LEAST_GAIN * RETURNING**returns and saved > PAYBACK * (option.lost - best.lost):
            best = chosen = option
    if not chosen:
        return None
    bound = max(fastest.predicted.upper_bound_tokens_per_s, chosen.plan.predicted.tokens_per_s)
    predicted = chosen.plan.predicted.model_copy(update={"upper_bound_tokens_per_s": bound})
    new = chosen.plan.model_copy(update={"cluster": cluster, "predicted": predicted})
    return Change(new, _reason(plan, before, chosen, left))

"""The plans that a run could change to."""

import itertools
import math
from collections.abc import Iterable, Sequence
from dataclasses import replace

from areal_hex.planner.making import fastest_plan
from areal_hex.planner.prediction import predict_again
from areal_hex.planner.workload import Workload
from areal_hex.spec.plan import Generator, Plan

ENOUGH_SLOTS = 0.75  # of those that suit the new lengths. With fewer, a generator starts anew


def best_plan(work: Workload, plan: Plan, target: float) -> Plan | None:
    budget = (plan.goal.budget or math.inf) - work.cluster.services.usd_per_hour
    return fastest_plan(work, budget, target)


def with_same_trainer(work: Workload, plan: Plan, target: float) -> Plan | None:
    trainer, stages = plan.trainer, plan.trainer.stages
    layout = {"stages": tuple(s.pool for s in stages), "tp": tuple(s.tp for s in stages)}
    sizes = {"dp": stages[0].dp, "cp": trainer.cp, "ep": trainer.ep}
    pins = work.job.placement.model_copy(update=layout | sizes)
    pinned = replace(work, job=work.job.model_copy(update={"placement": pins}))
    if not (found := best_plan(pinned, plan, target)):
        return None
    taken = set(trainer.devices)
    generators = tuple(g for g in found.generators if taken.isdisjoint(g.devices))
    beside = plan.model_copy(update={"generators": generators})
    again = predict_again(work, beside) if generators else None
    return again and again.model_copy(update={"trainer": trainer})


def _numbered(wanted: Iterable[Generator], plans: Sequence[Plan]) -> tuple[Generator, ...]:
    running = {g.devices: (number, g) for number, g in plans[-1].numbered.items()}
    fresh, found = itertools.count(max(n for plan in plans for n in plan.numbered) + 1), {}
    for new in wanted:
        number, old = running.get(new.devices, (0, None))
        if old and old.max_running >= ENOUGH_SLOTS * new.max_running:
            found[number] = old
        else:
            found[next(fresh)] = new
    return tuple(g.model_copy(update={"number": n}) for n, g in sorted(found.items()))


def following(work: Workload, plans: Sequence[Plan], option: Plan) -> Plan | None:
    """`option`, with the generators of the plan in force wherever they will do."""
    generators = _numbered(option.generators, plans)
    option = option.model_copy(update={"generators": generators})
    if not (again := predict_again(work, option, as_running=True)):
        return None
    if len(again.generators) < len(generators):  # one of those kept would be of no use
        return None
    return option.model_copy(update={"predicted": again.predicted, "goal": plans[-1].goal})

"""From what the user named on the command line to a plan."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from areal_hex.spec.cluster import Cluster, load_cluster
from areal_hex.spec.data import Data
from areal_hex.spec.documents import read_bytes
from areal_hex.spec.job import Job, load_job, make_job
from areal_hex.spec.machine import this_machine
from areal_hex.spec.model import MAX_JSON_BYTES, ModelShape, load_shape
from areal_hex.spec.plan import Plan, load_plan
from areal_hex.spec.shipped import EXAMPLES, PROFILES, locate

# The placement does not depend on these, so setting one keeps a stored plan as it is.
KEEP_PLACEMENT = {
    "data": set(Data.model_fields) - {"max_prompt_tokens"},
    "algorithm": {"clip", "clip_high", "importance_cap", "gamma", "gae_lambda", "value_clip"},
    "generation": {"temperature"},
    **dict.fromkeys(("reward", "environment", "evaluation", "steps", "seed"), True),
    **dict.fromkeys(("optimizer", "checkpoint", "replanning", "timeouts"), True),
    **dict.fromkeys(("max_restarts", "max_usd"), True),
}


def _cluster(name: str | None) -> Cluster:
    return load_cluster(locate(name, PROFILES)) if name else this_machine()


def _search(job: Job, cluster: Cluster, shape: ModelShape, **goal: Any) -> Plan:
    from areal_hex.planner.making import make_plan  # loads the solvers

    return make_plan(job, cluster, shape, **goal)


def _is_plan(path: Path) -> bool:
    try:
        stored = json.loads(read_bytes(path, MAX_JSON_BYTES))
    except (ValueError, RecursionError):
        return False
    return isinstance(stored, dict) and "format" in stored


def revise(
    plan: Plan, source: Path, cluster: str | None, settings: Sequence[str], **goal: Any
) -> Plan:
    written = plan.job.model_dump(mode="json") | {"algorithm": plan.job.algorithm.as_written()}
    job = make_job(written, source, settings)
    old, new = (j.model_dump(exclude=KEEP_PLACEMENT) for j in (plan.job, job))  # type: ignore[arg-type]
    goal = {key: value for key, value in goal.items() if value is not None}
    if old == new and not cluster and not goal:
        more = job.steps / plan.job.steps
        whole = {key: getattr(plan.predicted, key) * more for key in ("run_hours", "run_usd")}
        return plan.model_copy(
            update={"job": job, "predicted": plan.predicted.model_copy(update=whole)}
        )
    if "paper" not in (goal.get("method"), plan.goal.method) or not goal:
        goal = plan.goal.model_dump() | goal
    shape = plan.shape if job.model == plan.job.model else load_shape(job.model)
    return _search(job, _cluster(cluster) if cluster else plan.cluster, shape, **goal)


def resolve(name: str, cluster: str | None, settings: Sequence[str], **goal: Any) -> Plan:
    """`name` is a plan file, a job file or a shipped example."""
    path = locate(name, EXAMPLES)
    if _is_plan(path):
        return revise(load_plan(path), path, cluster, settings, **goal)
    job = load_job(path, settings)
    return _search(job, _cluster(cluster), load_shape(job.model), **goal)

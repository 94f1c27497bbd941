"""What jobs have cost: SLURM's accounting at the launch's prices, or our own clock without it."""

import math
import time
from collections import defaultdict

from msgspec import Struct

from areal_hex.launcher import slurm
from areal_hex.launcher.liveness import HEARTBEAT_SECONDS
from areal_hex.spec.records import Allocation, NodeRecord
from areal_hex.spec.run import Attempt, RunFolder


class JobCost(Struct):
    attempt: int
    name: str
    job_id: str | None
    pool: str | None
    gpus: int
    starts: int
    seconds: float
    gpu_hours: float
    usd: float
    source: str


def span(nodes: list[NodeRecord], since: float = 0, until: float = math.inf) -> float:
    """From the first agent's start to the last one's end."""
    if not nodes:
        return 0
    now = time.time()
    end = max(now if not n.ended and now - n.seen < HEARTBEAT_SECONDS else n.seen for n in nodes)
    return max(min(end, until) - max(min(node.started for node in nodes), since), 0)


def _own_clock(job: Allocation, nodes: list[NodeRecord]) -> list[float]:
    starts = defaultdict(list)
    for node in nodes:
        if node.job_id == job.job_id or (not node.job_id and node.allocation == job.name):
            starts[node.restarts].append(node)
    return [span(life, job.submitted, job.released or math.inf) for life in starts.values()]


def job_costs(attempt: Attempt) -> list[JobCost]:
    """Every job, also those that were replaced or released, over all its starts."""
    launch, nodes, costs = attempt.launch(), attempt.nodes(), []
    jobs = [*launch.retired, *launch.allocations] if launch else []
    try:
        accounted = slurm.accounts(jobs)
    except slurm.SlurmError:  # many sites keep no accounting
        accounted = {}
    for job in jobs:
        rows = accounted.get(job.job_id or "")
        starts = [row.seconds for row in rows] if rows else _own_clock(job, nodes)
        seconds, gpus = sum(starts), job.gpus_per_node * len(job.nodes)
        costs.append(
            JobCost(
                attempt=int(attempt.path.name),
                name=job.name,
                job_id=job.job_id,
                pool=job.pool,
                gpus=gpus,
                starts=sum(map(bool, starts)),
                seconds=seconds,
                gpu_hours=gpus * seconds / 3600,
                usd=job.usd_per_hour * seconds / 3600,
                source="sacct" if rows else "own clock",
            )
        )
    return costs


def spent_usd(run: RunFolder) -> float:
    return sum(job.usd for attempt in run.attempts() for job in job_costs(attempt))

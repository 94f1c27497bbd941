"""Calibrating from some runs: the corrected cluster and job as new files, and what changed."""

from collections.abc import Sequence
from itertools import compress
from pathlib import Path

from msgspec import Struct

from areal_hex.calibration.correcting import (
    corrected_cluster,
    measured_lengths,
    median_speeds,
    with_grading,
)
from areal_hex.calibration.evidence import Evidence, Speed
from areal_hex.costs.basis import SIDES, Side, basis
from areal_hex.spec.documents import Section, to_yaml
from areal_hex.spec.errors import InputError
from areal_hex.spec.plan import Plan
from areal_hex.spec.run import RunFolder


class SideResult(Struct):
    """`measured_over_predicted` compares seconds, as predicted before this calibration."""

    pool: str
    side: Side
    measured_over_predicted: float | None
    basis: str
    likely_error: float


class Result(Struct):
    cluster: str
    job: str
    sides: list[SideResult]
    speeds: list[Speed]
    grading_seconds: float
    lengths: dict[str, float]


def _write(path: Path, section: Section) -> str:
    path.write_text(to_yaml(section.model_dump(mode="json", exclude_defaults=True)))
    return str(path)


def calibrate_from(plan: Plan, runs: Sequence[RunFolder], folder: Path) -> Result:
    before = plan.cluster
    clusters = [earlier.cluster for earlier in runs[0].plans()]  # re-planning corrects them
    for run in runs:
        if not any(earlier.cluster in clusters for earlier in run.plans()):
            raise InputError(f"{run.path} ran on another cluster file than {runs[0].path}")
    evidence = [Evidence.of(run) for run in runs]
    times = [found for run in evidence for found in run.times()]
    speeds = median_speeds(found for run in evidence for found in run.speeds())
    cluster = corrected_cluster(before, times, speeds)
    graded = [run.plan.job.rewards == plan.job.rewards for run in runs]
    cluster = with_grading(cluster, [s for run in compress(evidence, graded) for s in run.steps])
    measured = measured_lengths(plan.job, [(run.plan.job, run.steps()) for run in runs])
    lengths = measured.model_dump(exclude_none=True)
    job = plan.job.model_copy(update={"lengths": plan.job.lengths.model_copy(update=lengths)})

    sides = []
    for name, pool in cluster.pools.items():
        for side in SIDES:
            own = [found for found in times if found.side == side and name in found.pools]
            predicted = sum(float(found.predict(before).sum()) for found in own)
            ratio = sum(float(found.seconds.sum()) for found in own) / predicted if own else None
            sides.append(SideResult(name, side, ratio, *basis(pool, side)))
    folder.mkdir(parents=True, exist_ok=True)
    files = _write(folder / "cluster.yaml", cluster), _write(folder / "job.yaml", job)
    return Result(*files, sides, speeds, cluster.services.grading_seconds, lengths)

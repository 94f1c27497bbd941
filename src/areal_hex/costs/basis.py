"""What a prediction rests on, and how far off it is likely to be."""

from typing import Literal, NamedTuple

from areal_hex.spec.cluster import Pool

Side = Literal["generation", "training"]
SIDES: tuple[Side, ...] = ("generation", "training")
Source = Literal["rough figures", "data sheet", "published results", "this cluster"]

# From `benchmarks/fit_constants.py`: the GPUs in the fit, and its median errors on rows left out,
# and on whole GPU types left out.
MEASURED = {
    "generation": {"a100-80", "b200", "h100", "h20", "h200", "l40s"},
    "training": {"a100-40", "a100-80", "a800", "b200", "h100", "h800"},
}
PUBLISHED_ERROR = {"generation": 0.06, "training": 0.08}
DATA_SHEET_ERROR = {"generation": 0.09, "training": 0.12}
ROUGH_ERROR = 0.5  # a judgement: nothing published covers CPUs or the embedded engine


class Basis(NamedTuple):
    """Half of such predictions are off by less than `likely_error`, as a share of the truth."""

    source: Source
    likely_error: float


ROUGH = Basis("rough figures", ROUGH_ERROR)


def basis(pool: Pool, side: Side) -> Basis:
    if correction := getattr(pool.calibration, side):
        return Basis("this cluster", correction.likely_error)
    if pool.device == "cpu" or (side, pool.engine) == ("generation", "embedded"):
        return ROUGH
    if pool.gpu.name in MEASURED[side]:
        return Basis("published results", PUBLISHED_ERROR[side])
    return Basis("data sheet", DATA_SHEET_ERROR[side])

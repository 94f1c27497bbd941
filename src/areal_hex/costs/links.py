"""Moving weights and activations between devices."""

import math
from typing import NamedTuple

import numpy as np

from areal_hex.costs import constants
from areal_hex.costs.hardware import GB
from areal_hex.spec.architecture import Architecture
from areal_hex.spec.cluster import Pool
from areal_hex.spec.job import BYTES_PER_VALUE, Job, Precision

IN_NODE = math.inf  # in place of a network's speed: there is no network in between


def transfer_seconds(size_bytes: float, gb_per_s: float) -> float:
    return size_bytes / (gb_per_s * GB * constants.NETWORK_EFFICIENCY)


def changed_share(job: Job, precision: Precision) -> float:
    """The bytes of a step's changes, over those of a whole copy."""
    if not job.optimizer.lr:
        return 0
    if precision == "fp32":
        return 1
    rates, shares = np.log(list(constants.CHANGED_SHARE.items())).T
    return math.exp(np.interp(math.log(job.optimizer.lr), rates, shares))


class Update(NamedTuple):
    """New weights `hold` the trainer for a snapshot, and are staged `lag` seconds after that."""

    hold: float
    lag: float


def weight_update(
    job: Job, shape: Architecture, precision: Precision, source: Pool, network: float
) -> Update:
    """Weights go in pieces, so only the slowest step counts, and the slowest `network`."""
    size = shape.parameters * BYTES_PER_VALUE[precision]
    on_host = size / ((source.calibration.send_gb_per_s or constants.HOST_GB_PER_S) * GB)
    on_wire = transfer_seconds(size * changed_share(job, precision), network)
    return Update(on_host, max(constants.STAGING_SLOWDOWN * on_host, on_wire) - on_host)


def swap_seconds(pool: Pool, size_bytes: float) -> float:
    """A generator loads staged weights and verifies them."""
    return size_bytes / ((pool.calibration.swap_gb_per_s or constants.HOST_GB_PER_S) * GB)

"""Moving weights and activations between devices."""

import math
from typing import NamedTuple

import numpy as np

from areal_hex.costs import constants
from areal_hex.costs.hardware import GB
from areal_hex.spec.architecture import Architecture
from areal_hex.spec.cluster import Pool
from areal_hex.spec.job import BYTES_PER_VALUE, Job, Precision
from areal_hex.spec.plan import CHANGES_PER_S, FASTEST_TCP_GB_PER_S

IN_NODE = math.inf  # in place of a network's speed: there is no network in between


def transfer_seconds(size_bytes: float, gb_per_s: float) -> float:
    return size_bytes / (gb_per_s * GB * constants.NETWORK_EFFICIENCY)


def carrying_seconds(job: Job, shape: Architecture, precision: Precision, network: float) -> float:
    """A step's changes cross `network` and are applied, or the whole copy if that is quicker.

    Both go in pieces that are relayed as they come, so only the slowest part of the way counts.
    """
    speed = min(network, FASTEST_TCP_GB_PER_S)
    whole = transfer_seconds(shape.parameters * BYTES_PER_VALUE[precision], speed)
    if precision == "fp32":
        return whole
    measured = constants.CHANGES[precision]
    rates, shares = np.log(list(measured)), np.log(list(measured.values()))
    rate = math.log(job.optimizer.lr * job.batch.minibatches or 1e-12)
    changed, sent = (math.exp(np.interp(rate, rates, column)) for column in shares.T)
    return min(whole, max(sent * whole, changed * shape.parameters / CHANGES_PER_S))


class Update(NamedTuple):
    """New weights `hold` the trainer for a snapshot, and are staged `lag` seconds after that."""

    hold: float
    lag: float


def weight_update(
    job: Job, shape: Architecture, precision: Precision, source: Pool, network: float
) -> Update:
    """Carrying begins with the snapshot. Checking what came takes as long as the snapshot did."""
    size = shape.parameters * BYTES_PER_VALUE[precision]
    on_host = size / ((source.calibration.send_gb_per_s or constants.HOST_GB_PER_S) * GB)
    return Update(on_host, max(on_host, carrying_seconds(job, shape, precision, network)))


def swap_seconds(pool: Pool, size_bytes: float) -> float:
    """A generator loads staged weights and verifies them."""
    return size_bytes / ((pool.calibration.swap_gb_per_s or constants.HOST_GB_PER_S) * GB)

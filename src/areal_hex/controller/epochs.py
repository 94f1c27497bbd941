"""The endless order of prompts: every row once an epoch, shuffled by the job's seed."""

import functools
import math
from collections.abc import Callable, Sequence
from fractions import Fraction

import numpy as np

from areal_hex.spec.job import Job
from areal_hex.spec.prompts import Prompts

Order = Callable[[int], tuple[int, int]]  # from a group's number to its row and epoch


def shuffled(rows: Sequence[int] | np.ndarray, seed: int, *stream: int) -> Order:
    @functools.lru_cache(maxsize=2)
    def places(epoch: int) -> np.ndarray:
        # NumPy freezes RandomState's stream, so a resumed run keeps its order after an upgrade.
        return np.random.RandomState([seed, epoch, *stream]).permutation(len(rows))

    def order(number: int) -> tuple[int, int]:
        epoch, place = divmod(number, len(rows))
        return int(rows[places(epoch)[place]]), epoch

    return order


def mixed(orders: Sequence[Order], weights: Sequence[Fraction]) -> Order:
    """Deals groups between two halves as evenly as whole numbers allow, and so on within each."""
    if not (half := len(orders) // 2):
        return orders[0]
    first, second = mixed(orders[:half], weights[:half]), mixed(orders[half:], weights[half:])
    share = Fraction(sum(weights[:half]), sum(weights))

    def order(number: int) -> tuple[int, int]:
        had = math.floor(number * share)
        return first(had) if (number + 1) * share >= had + 1 else second(number - had)

    return order


def row_order(prompts: Prompts, job: Job) -> Order:
    weights = [Fraction(str(source.weight)) for source in job.data.train if source.weight]
    if len(weights) < 2:
        return shuffled(prompts.usable, job.seed)
    return mixed(
        [shuffled(prompts.of_source(n), job.seed, n) for n in range(len(weights))], weights
    )

"""The lengths to expect: responses are log-normal, and cut off at `max_new_tokens`."""

import functools
import math
from collections.abc import Callable

import numpy as np

from areal_hex.spec.architecture import Architecture
from areal_hex.spec.job import Job

USUAL_SPREAD = 0.7  # the standard deviation over the mean, where the job gives none
USUALLY_FILTERED = 0.3  # of groups, by dynamic sampling. A guess
_NORMAL = np.linspace(-5.5, 5.5, 441)
_WEIGHTS = np.exp(-(_NORMAL**2) / 2) / np.exp(-(_NORMAL**2) / 2).sum()


def _solve(rising: Callable[[float], float], low: float, high: float) -> float:
    for _ in range(24):
        middle = (low + high) / 2
        low, high = (middle, high) if rising(middle) < 0 else (low, middle)
    return high


class Lengths:
    """`response` and `std` hold after the cut. `values` are quantiles, each with its weight."""

    weights = _WEIGHTS

    def __init__(self, prompt: float, response: float, std: float, longest: int) -> None:
        self.prompt, self.response, self._longest = prompt, response, longest

        def centre(sigma: float) -> float:
            def excess(mu: float) -> float:
                return self.mean(self._cut(mu + sigma * _NORMAL)) - response

            return _solve(excess, -sigma * 6, math.log(longest) + sigma * 6)

        def too_wide(sigma: float) -> float:
            return self.mean((self._cut(centre(sigma) + sigma * _NORMAL) - response) ** 2) - std**2

        self._sigma = _solve(too_wide, 0, 2)
        self._mu = centre(self._sigma)
        self.values = self._cut(self._mu + self._sigma * _NORMAL)
        # A token is more likely part of a long response than of a short one.
        self.mean_position = prompt + self.mean(self.values**2) / (2 * response)
        # The same, of the tokens that running responses have in the cache.
        self.cached_position = prompt + self.mean(self.values**3) / (3 * self.mean(self.values**2))

    def _cut(self, logarithms: np.ndarray) -> np.ndarray:
        return np.exp(logarithms).clip(1, self._longest)

    def mean(self, of_values: np.ndarray) -> float:
        return float(self.weights @ of_values)

    def longest_of(self, count: int) -> float:
        """The expected length of the longest among `count` responses."""
        return float(np.diff(self.weights.cumsum() ** count, prepend=0) @ self.values)

    def sample(
        self, rng: np.random.Generator, prompts: int, responses_per_prompt: int
    ) -> np.ndarray:
        drawn = rng.normal(self._mu, self._sigma, (prompts, responses_per_prompt))
        return self._cut(drawn).round().astype(np.int64)


_fitted = functools.lru_cache(maxsize=16)(Lengths)


def filtered_share(job: Job) -> float:
    given = job.lengths.filtered_share
    return job.algorithm.dynamic_sampling * (USUALLY_FILTERED if given is None else given)


def lengths_of(job: Job, shape: Architecture, progress: float = 0.5) -> Lengths:
    """At `progress` through the run, over which responses may grow. A plan is for the middle."""
    given, longest = job.lengths, job.generation.max_new_tokens
    room = min(job.data.max_prompt_tokens, shape.max_position_embeddings - longest)
    first = given.response_mean or max(longest / 2, 1)
    response = first + ((given.final_response_mean or first) - first) * progress
    spread = USUAL_SPREAD if given.response_std is None else given.response_std / first
    return _fitted(given.prompt_mean or max(room / 4, 1), response, spread * response, longest)

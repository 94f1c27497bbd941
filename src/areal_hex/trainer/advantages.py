"""How much better than expected a response, or each of its tokens, turned out."""

import numpy as np

from areal_hex.spec.algorithm import Advantages


def standardised(
    values: np.ndarray, axis: int | None = None, weights: np.ndarray | None = None
) -> np.ndarray:
    centred = values - np.average(values, axis, weights, keepdims=True)
    spread = np.sqrt(np.average(centred**2, axis, weights, keepdims=True))
    differ = np.ptp(values, axis, keepdims=True) > 0  # rounding alone is no signal
    return np.divide(centred, spread, out=np.zeros_like(centred), where=differ & (spread > 0))


def advantages(rewards: np.ndarray, lengths: np.ndarray, kind: Advantages) -> np.ndarray:
    """Without a critic. All arrays are [groups, responses]."""
    if kind == "batch":
        return standardised(rewards, weights=lengths)
    if kind == "group":
        return standardised(rewards, axis=1)
    centred = (rewards - rewards.mean(1, keepdims=True)) * (np.ptp(rewards, 1, keepdims=True) > 0)
    size = rewards.shape[1]
    return np.multiply(centred, size / (size - 1) if kind == "leave_one_out" else 1)


def gae(reward: float, values: np.ndarray, gamma: float, gae_lambda: float) -> np.ndarray:
    """Generalised advantage estimation, for a response whose reward comes with its last token."""
    found = np.append(gamma * values[1:].astype(float), reward) - values
    reach, decay = 1, gamma * gae_lambda
    while reach < len(found):  # each round doubles how far the discounted sums reach
        found[:-reach] += decay * found[reach:]
        reach, decay = 2 * reach, decay**2
    return found

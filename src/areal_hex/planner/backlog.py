"""Work that waits for responses as they end, and so is not all done when the last one has.

The graders take single responses, and the trainer's early work takes whole groups.
"""

import numpy as np

from areal_hex.costs.lengths import Lengths

ENDED = np.array([0, 0.02, 0.15, 0.4, 0.65, 0.85, 0.95, 0.999])  # where the queue is looked at


class Backlog:
    """Arrays run over those moments, then kinds, loads and gates. `size` responses end as one."""

    def __init__(
        self, lengths: Lengths, size: int, longest: float, passes: np.ndarray, draining: np.ndarray
    ) -> None:
        """`draining` has the seconds for each number of `passes` after the gate has closed."""
        values, ended = np.minimum(lengths.values, longest), lengths.weights.cumsum() ** size
        weights, moments = np.diff(ended, prepend=0), np.interp(ENDED, ended, values) * (ENDED > 0)
        beyond = values - moments[:, None]
        self._unready, self._passes_to_go = (
            (x @ weights)[:, None, None, None] for x in (beyond > -1e-6, beyond.clip(0))
        )
        between = np.array(
            [np.interp([*moments, longest], passes, row) for row in np.eye(len(passes))]
        )
        seconds = np.moveaxis(draining @ between, -1, 0)
        self._first = moments[1]
        self._until_last = seconds[-1] - seconds[:-1]

    def seconds(
        self, work: float, full: np.ndarray, each_pass: np.ndarray, slot_tokens: np.ndarray
    ) -> np.ndarray:
        """What is left of a batch's `work`, if replicas are `full` so long before they drain."""
        unready = np.minimum(self._passes_to_go / slot_tokens, 1)
        unready[..., 0] = self._unready[..., 0]  # at the first gate, all began together
        # The first end after the shortest length, and a steady flow lags by the mean one.
        since_first = full - each_pass * (full / each_pass).clip(self._first, self._passes_to_go[0])
        never_idle = work - since_first - self._until_last[0]
        return np.maximum((work * unready - self._until_last).max(0), never_idle).clip(0)

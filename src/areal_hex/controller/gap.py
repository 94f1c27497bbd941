"""FP8 generation must stay close to the trainer."""

from areal_hex.spec.errors import RunError
from areal_hex.wire.messages import Trained

MOST_GAP = 0.3  # three times what FP8 costs a 135M model
FEWEST_TOKENS = 256  # single tokens stray much further, and a step may have only one to compare


class GapWatch:
    def __init__(self) -> None:
        self._sum, self._tokens = 0.0, 0

    def note(self, trained: Trained, step: int) -> None:
        self._sum += (trained.logprob_gap or 0) * trained.gap_tokens
        self._tokens += trained.gap_tokens
        if self._tokens < FEWEST_TOKENS:
            return
        if (gap := self._sum / self._tokens) > MOST_GAP:
            raise RunError(
                f"logprob_gap reached {gap:.2f} by step {step}, above {MOST_GAP}: FP8 is too "
                "coarse for this model; `resume` with --set generation.fp8=false"
            )
        self._sum, self._tokens = 0.0, 0

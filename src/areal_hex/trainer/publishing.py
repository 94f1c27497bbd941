"""A trainer rank's part in a weight update."""

import torch.distributed as dist

from areal_hex.trainer.learner import Learner
from areal_hex.weights.transfer import StageChannel
from areal_hex.wire.process import Context


class Publisher:
    def __init__(self, context: Context, learner: Learner, store: dist.Store) -> None:
        self._context, self._learner, self._store = context, learner, store
        self._channel: StageChannel | None = None

    def publish(self, version: int) -> None:
        learner, context = self._learner, self._context
        if learner.leads_stage:
            self._channel = self._channel or StageChannel(
                context.plan, learner.stage, self._store, 0, context.stall_seconds
            )
            self._channel.send(learner.stage_tensors())
        elif learner.gathers:
            for _ in learner.stage_tensors():  # lends its shards to the sender
                pass

"""A trainer rank's part in a weight update."""

import logging
import time

from areal_hex.trainer.learner import Learner
from areal_hex.weights.flat import DTYPES
from areal_hex.weights.serving import Server, stage_name
from areal_hex.weights.snapshots import Snapshots
from areal_hex.wire.process import Context


class Publisher:
    def __init__(self, context: Context, learner: Learner) -> None:
        self._learner, plan, stage = learner, context.plan, learner.stage
        if learner.leads_stage:
            dtype, most_changed = DTYPES[plan.precision], plan.most_changed
            self._snapshots = Snapshots(stage, learner.shapes, dtype, most_changed)
            holding = self._snapshots.holding
            Server(context.attempt, stage_name(stage), holding, context.stall_seconds)

    def publish(self, version: int) -> None:
        """Returns once the weights are in host memory, where generators come for them."""
        learner, began = self._learner, time.monotonic()
        if learner.leads_stage:
            self._snapshots.take(version, learner.stage_tensors())
            logging.info("weights version %d copied in %.3f s", version, time.monotonic() - began)
        elif learner.gathers:
            for _ in learner.stage_tensors():  # lends its shards to the stage's first rank
                pass

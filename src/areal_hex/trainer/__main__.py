"""One trainer rank. It does what the controller says, in order."""

import asyncio
import logging
from concurrent.futures import Future
from pathlib import Path

import torch.distributed as dist

from areal_hex.spec.drafts import Drafts
from areal_hex.spec.errors import RunError
from areal_hex.spec.fingerprints import require_same_weights
from areal_hex.trainer.learner import Learner
from areal_hex.trainer.publishing import Publisher
from areal_hex.trainer.ranks import SharedLink, join_ranks
from areal_hex.trainer.storage import Checkpoints, export_model, load_checkpoint, require_whole
from areal_hex.weights.device import claim_device
from areal_hex.wire import addresses
from areal_hex.wire import messages as m
from areal_hex.wire.process import Context, run_role

LOOK_SECONDS = 0.05


class Reporter:
    """Tells the controller of progress, and of a checkpoint once written, even during a step."""

    def __init__(self, link: SharedLink, checkpoints: Checkpoints) -> None:
        self._link, self._checkpoints, self._files_written = link, checkpoints, 0
        self._writing: Future[None] | None = None

    def progress(self) -> None:
        self._link.send(m.Alive())
        self._look()

    async def receive(self) -> m.Message:
        receiving = asyncio.ensure_future(self._link.receive())
        while self._writing and not receiving.done():
            await asyncio.wait([receiving], timeout=LOOK_SECONDS)
            self._look()
        return await receiving

    def save(self, folder: Path) -> None:
        self._writing = self._checkpoints.save(folder)

    def _look(self) -> None:
        if (written := self._checkpoints.files_written) > self._files_written:
            self._files_written = written
            self._link.send(m.Alive())
        if self._writing and self._writing.done():
            failure, self._writing = self._writing.exception(), None
            if failure and not isinstance(failure, RunError):
                raise failure
            self._link.send(m.Saved(str(failure) if failure else None))


async def serve(context: Context) -> None:
    run, plan, seconds = context.run, context.plan, context.stall_seconds
    device = claim_device(context, plan.trainer.devices[context.index].partition("/")[0])
    join_ranks(context, device)
    # Once the controller is up, no older one can add or remove a checkpoint.
    addresses.find(context.attempt, m.CONTROLLER, context.start_seconds)
    drafts, saved = Drafts(context.attempt), run.saved_checkpoints()
    start = Path(run.info.model_folder)
    if not context.index and (not saved or plan.job.algorithm.needs_reference):
        require_same_weights(start, run.info.weight_files)
    learner = Learner(plan, run.config, start, device, seconds, bool(saved))
    if saved:
        require_whole(learner, saved[-1], drafts)
        load_checkpoint(learner, saved[-1] / "trainer")
    checkpoints = Checkpoints(learner, seconds)
    dist.barrier(learner.everyone)

    link = SharedLink(context, learner.everyone)
    reporter = Reporter(link, checkpoints)
    learner.on_progress = reporter.progress
    link.send(m.Hello())
    groups: list[m.Group] = []
    publisher = Publisher(context, learner)
    while True:
        match message := await reporter.receive():
            case m.Alive():
                link.send(m.Pulse())
            case m.Group():
                groups.append(message)
            case m.Train(version):
                link.send(trained := learner.step(groups, version))
                logging.info("step %d: %s", version + 1, trained)
                groups = []
            case m.Prepare(version):
                learner.prepare(groups, version)
                link.send(m.Prepared())
            case m.Sync(version):
                publisher.publish(version)
            case m.Save(version):
                reporter.save(drafts.checkpoint(version) / "trainer")
            case m.Export():
                export_model(learner, run, drafts)
                link.send(m.Exported())


if __name__ == "__main__":
    run_role(serve)

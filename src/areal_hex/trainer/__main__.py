"""One trainer rank. It does what the controller says, in order."""

import logging
from pathlib import Path

import torch.distributed as dist

from areal_hex.trainer.learner import Learner
from areal_hex.trainer.publishing import Publisher
from areal_hex.trainer.ranks import SharedLink, join_ranks
from areal_hex.trainer.storage import export_model, load_checkpoint, save_checkpoint
from areal_hex.weights.rendezvous import claim_device
from areal_hex.wire import messages as m
from areal_hex.wire.process import Context, run_role


async def serve(context: Context) -> None:
    run, plan, seconds = context.run, context.plan, context.stall_seconds
    device = claim_device(context, plan.trainer.devices[context.index].partition("/")[0])
    store = join_ranks(context, device)
    saved = run.saved_checkpoints()
    learner = Learner(
        plan, run.config, None if saved else Path(run.info.model_folder), device, seconds
    )
    if saved:
        load_checkpoint(learner, saved[-1] / "trainer")
    dist.barrier(learner.everyone)

    link = SharedLink(context, learner.everyone)
    learner.on_progress = lambda: link.send(m.Alive())
    link.send(m.Hello())
    groups: list[m.Group] = []
    publisher = Publisher(context, learner, store)
    while True:
        match message := await link.receive():
            case m.Group():
                groups.append(message)
            case m.Train(version):
                link.send(trained := learner.step(groups, version))
                logging.info("step %d: %s", version + 1, trained)
                groups = []
            case m.Prepare():
                link.send(m.Prepared(0))
            case m.Sync(version):
                publisher.publish(version)
            case m.Save(version):
                save_checkpoint(learner, run.unfinished_checkpoint(version) / "trainer")
                link.send(m.Saved())
            case m.Export():
                export_model(learner, run)
                link.send(m.Exported())


if __name__ == "__main__":
    run_role(serve)

"""The loop that drives the state machine: messages in, effects out."""

import logging
import time

from areal_hex.controller.epochs import row_order
from areal_hex.controller.evaluation import HeldOut
from areal_hex.controller.history import History
from areal_hex.controller.machine import (
    BeginCheckpoint,
    CommitCheckpoint,
    End,
    Evaluated,
    NextPrompt,
    Send,
    controller_for,
)
from areal_hex.controller.stopwatch import Stopwatch
from areal_hex.controller.watchdog import Watchdog
from areal_hex.spec.prompts import Prompts
from areal_hex.spec.run import RunFolder
from areal_hex.wire.messages import Alive, Hello
from areal_hex.wire.process import Context, run_role
from areal_hex.wire.sockets import Hub

TICK_SECONDS = 0.5
PING_SECONDS = 5


def _prompts(run: RunFolder) -> NextPrompt:
    prompts = Prompts(run.data)
    order = row_order(prompts, run.plan.job)

    def prompt(number: int) -> tuple[int, int, bytes]:
        row, epoch = order(number)
        return row, epoch, prompts.tokens(row)

    return prompt


def _held_out(run: RunFolder) -> HeldOut | None:
    if not run.plan.job.data.eval:
        return None
    prompts, last = Prompts(run.eval_data), max((e.step for e in run.evaluations()), default=None)
    names = run.plan.job.data.eval_names
    return HeldOut(
        prompts.usable.tolist(), prompts.tokens, lambda r: names[prompts.source(r)], last
    )


async def serve(context: Context) -> None:
    run, plan, job = context.run, context.plan, context.job
    history, hub = History(context.attempt), Hub(context.attempt)
    stopwatch = Stopwatch(plan, history.append)
    controller = controller_for(plan, _prompts(run), run.last_checkpoint().ledger, _held_out(run))
    roles = set(controller.missing)
    ticked = pinged = time.monotonic()
    watchdog = Watchdog(job.timeouts, ticked)

    while True:
        if received := await hub.receive(TICK_SECONDS):
            role, message = received
            if isinstance(message, Hello):
                logging.info("%s is ready", role)
            watchdog.heard(role)
            stopwatch.note(role, message, time.monotonic())
            controller.handle(role, message, time.time())

        now = time.monotonic()
        if now - ticked >= TICK_SECONDS:
            controller.tick(time.time(), now - ticked)
            watchdog.check(controller.missing, controller.waiting_for(), now)
            if context.attempt.stop_request() is not None:
                controller.stop()
            ticked = now
        if now - pinged >= PING_SECONDS:
            controller.effects += [Send(role, Alive()) for role in roles - controller.missing]
            pinged = now

        for effect in controller.effects:
            match effect:
                case Send(role, message):
                    hub.send(role, message)
                    stopwatch.note(role, message, now)
                case Evaluated(records):
                    history.add_evaluation(records)
                case BeginCheckpoint(ledger):
                    history.begin_checkpoint(ledger)
                case CommitCheckpoint(version):
                    history.commit_checkpoint(version)
                    logging.info("saved step %d", version)
                case End(state, cause):
                    context.attempt.end(state, cause)
                    return
                case _:
                    history.append(effect)
        controller.effects.clear()


if __name__ == "__main__":
    run_role(serve)

"""The loop that drives the state machine: messages in, effects out."""

import contextlib
import logging
import time

from areal_hex.controller.epochs import row_order
from areal_hex.controller.evaluation import HeldOut
from areal_hex.controller.history import History
from areal_hex.controller.machine import (
    BeginCheckpoint,
    CommitCheckpoint,
    Dismiss,
    End,
    Evaluated,
    NextPrompt,
    Send,
    controller_for,
)
from areal_hex.controller.router import replica_for
from areal_hex.controller.stopwatch import Stopwatch
from areal_hex.controller.watchdog import Watchdog
from areal_hex.spec.plan import Generator
from areal_hex.spec.prompts import Prompts
from areal_hex.spec.records import Dismissal, StartTiming
from areal_hex.spec.run import RunFolder
from areal_hex.wire.messages import Alive, Hello, Message
from areal_hex.wire.process import Context, run_role
from areal_hex.wire.sockets import Hub

TICK_SECONDS = 0.5
PING_SECONDS = 2
LONGEST_TICK_SECONDS = 1  # for any longer we were not listening, which is no fault of the others
CAUSE_SECONDS = 1  # for the agent of a trainer that has died, which knows why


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


class Loop:
    def __init__(self, context: Context, history: History) -> None:
        self._attempt, self._plan, run = context.attempt, context.plan, context.run
        self._history, self._hub = history, Hub(context.attempt)
        self._stopwatch = Stopwatch(self._plan, self._history.append)
        self._watchdog, self._awake = Watchdog(context.job.timeouts), 0.0
        start = self._history.start.ledger
        self._controller = controller_for(self._plan, _prompts(run), start, _held_out(run))
        self._began = time.monotonic()

    async def run(self) -> None:
        ticked = pinged = time.monotonic()
        timeouts = self._plan.job.timeouts
        ping_seconds = min(PING_SECONDS, timeouts.silence_seconds / 4, timeouts.stall_seconds / 4)
        while True:
            if received := await self._hub.receive(TICK_SECONDS):
                self._hear(*received)
            if (now := time.monotonic()) - ticked >= TICK_SECONDS:
                self._tick(now - ticked)
                ticked = now
            if self._carry_out():
                return
            if now - pinged >= ping_seconds:
                with contextlib.suppress(OSError):  # a shared disk's errors often pass
                    self._history.check()
                for role in self._hub.roles:
                    self._hub.send(role, Alive())
                pinged = now

    def _hear(self, role: str, message: Message) -> None:
        self._watchdog.heard(role, message)
        if isinstance(message, Hello):
            logging.info("%s is ready", role)
            with contextlib.suppress(OSError):  # a full disk is no reason to refuse it
                self._attempt.mark(f"{role}.ready")
            self._history.append(StartTiming(role, time.monotonic() - self._began))
        if isinstance(message, Hello) and message.generator:
            planned = Generator.model_validate_json(message.generator)
            self._stopwatch.join(role, planned)
            self._controller.join(role, replica_for(self._plan, planned), time.time())
        else:
            self._stopwatch.note(role, message, time.monotonic())
            self._controller.handle(role, message, time.time())

    def _tick(self, seconds: float) -> None:
        controller, attempt = self._controller, self._attempt
        controller.tick(time.time(), seconds)
        self._awake += min(seconds, LONGEST_TICK_SECONDS)
        waits = controller.missing, self._hub.roles, controller.waiting_for()
        for role, cause in self._watchdog.overdue(*waits, self._awake).items():
            controller.give_up_on(role, cause)
        with contextlib.suppress(OSError):  # we look again at the next tick
            if (reason := attempt.stop_request()) is not None:
                controller.stop(End("stopped", reason or None))
            elif reason := attempt.pause_request():
                controller.stop(End("stopped", reason, final=False))

    def _carry_out(self) -> bool:
        """Returns whether that was the end."""
        attempt, history = self._attempt, self._history
        effects, self._controller.effects = self._controller.effects, []
        for effect in effects:
            match effect:
                case Send(role, message):
                    self._hub.send(role, message)
                    self._stopwatch.note(role, message, time.monotonic())
                case Dismiss(role, cause, for_good):
                    logging.warning("%s is out: %s", role, cause)
                    attempt.dismiss(role, Dismissal(self._hub.drop(role), cause, for_good))
                case Evaluated(records):
                    history.add_evaluation(records)
                case BeginCheckpoint(ledger):
                    history.begin_checkpoint(ledger)
                case CommitCheckpoint(version, failure):
                    history.commit_checkpoint(version, failure)
                case End(state, cause, final):
                    if final:
                        history.end(state, cause)
                    else:
                        time.sleep(CAUSE_SECONDS * (state == "failed"))
                        history.end_round(state, cause or "")
                    return True
                case _:
                    history.append(effect)
        return False


async def serve(context: Context) -> None:
    with (history := History(context.attempt)).ending_if_disk_is_full():
        await Loop(context, history).run()


if __name__ == "__main__":
    run_role(serve)

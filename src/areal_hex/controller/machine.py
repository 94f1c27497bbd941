"""Every decision of a run, as a state machine with no I/O and no clock."""

import math
from collections.abc import Callable
from typing import NamedTuple

from areal_hex.controller.epochs import row_and_epoch
from areal_hex.controller.gap import GapWatch
from areal_hex.controller.groups import Group, step_records
from areal_hex.controller.ledger import Ledger
from areal_hex.controller.pacer import pacer_for
from areal_hex.controller.router import Router, router_for
from areal_hex.controller.stragglers import Stragglers
from areal_hex.spec.errors import RunError
from areal_hex.spec.job import Job
from areal_hex.spec.plan import Plan
from areal_hex.spec.records import Ending, GroupRecord, LedgerState, StepRecord
from areal_hex.wire import messages as m
from areal_hex.wire.messages import REWARD, TRAINER

FEWEST_FAILURES_TO_GIVE_UP = 16


class Send(NamedTuple):
    role: str
    message: m.Message


class BeginCheckpoint(NamedTuple):
    ledger: LedgerState


class CommitCheckpoint(NamedTuple):
    version: int


class End(NamedTuple):
    state: Ending


Effect = Send | StepRecord | GroupRecord | BeginCheckpoint | CommitCheckpoint | End


class Controller:
    """Feed it messages; it leaves what is to be done in `effects`, in order.

    The trainer starts on a batch that is not full once it has `early_tokens` to work on.
    """

    def __init__(
        self,
        job: Job,
        router: Router,
        rows: int,
        prompt: Callable[[int], bytes],
        start: LedgerState,
        early_tokens: float,
    ) -> None:
        self.effects: list[Effect] = []
        self.missing = {TRAINER, REWARD, *router.replicas}
        self.version = self._saved_version = start.version
        self._job, self._router, self._rows, self._prompt = job, router, rows, prompt
        self._ledger = Ledger(job.batch.prompts, job.max_staleness, job.steps, start)
        self._pacer = pacer_for(router.replicas.values(), job.max_staleness)
        self._stragglers = Stragglers(router, job.generation.max_new_tokens)
        self._gap_watch = GapWatch()
        self._groups: dict[int, Group] = {}
        self._batch: list[Group] = []
        self._untold: set[str] = set()  # generators that have not heard of the newest weights
        self._trainer_task: str | None = None
        self._early_tokens, self._unprepared, self._now = early_tokens, 0, 0.0
        self._grading = self._failed = self._failed_in_a_row = 0
        self._saving = self._stopping = self._ended = False

    def handle(self, role: str, message: m.Message, now: float) -> None:
        self._now = now
        match message:
            case m.Hello() if role in self.missing:
                self.missing.remove(role)
                if not self.missing:
                    self._sync_weights()
            case m.Synced(version):
                self._router.replicas[role].version = version
            case m.Generated(number, index, response):
                self._generated(role, number, index, response)
                return self._admit()
            case m.Graded(number, index, reward):
                self._groups[number].rewards[index] = reward
                return self._graded(number)
            case m.GradingFailed(number, _, reason):
                self._groups[number].failures.append(reason)
                return self._graded(number)
            case m.Prepared():
                self._trainer_task = None
            case m.Trained():
                self._trained(message)
            case m.Saved():
                self._saving = False
                self.effects.append(CommitCheckpoint(self._saved_version))
            case m.Exported():
                self._end("finished")
        return self._advance()

    def tick(self, now: float, seconds: float) -> None:
        """`seconds` have passed since the tick before."""
        self._now = now
        self._router.pass_time(seconds)
        self._stragglers.pass_time(seconds)
        if self._job.generation.interruptible:
            soon = self.version + math.ceil(self._job.max_staleness / 2)
            due = {n: g for n, g in self._groups.items() if g.open and g.deadline <= soon}
            for number in self._stragglers.move(due) if due else ():
                self._send(due[number].replica, m.Recall(number))
        self._advance()

    def stop(self) -> None:
        """End once the step under way is done and saved."""
        self._stopping = True
        if self.missing:
            self._end("stopped")
        self._advance()

    def waiting_for(self) -> dict[str, str]:
        """Each role that owes us something, and what."""
        if self.missing:
            return {}
        owed = {TRAINER: f"the checkpoint of step {self._saved_version}"} if self._saving else {}
        if self._trainer_task:
            owed[TRAINER] = self._trainer_task
        if self._grading:
            owed[REWARD] = f"the rewards of {self._grading} responses"
        for name, replica in self._router.replicas.items():
            if replica.running:
                owed[name] = f"{replica.running} responses"
            elif replica.version != self.version and not self._ending:
                owed[name] = f"the arrival of weights version {self.version}"
        return owed

    @property
    def _ending(self) -> bool:
        return self.version >= self._job.steps or self._stopping

    def _advance(self) -> None:
        if self._ended:
            return
        if not self.missing:
            self._feed_trainer()
            if not self._trainer_task:
                self._give_trainer_work()
        self._admit()

    def _admit(self) -> None:
        waits = not self._batch and self._ledger.awaits_late_group()
        holds = self._pacer and self._pacer.holds(self._now, waits)

        def room(version: int) -> int:
            if version == self.version:
                return max(self._ledger.room(version) - self._job.batch.prompts * bool(holds), 0)
            return self._ledger.room(version) * self._job.generation.interruptible

        while not self._stopping and (name := self._router.assign(self.version, room)):
            version = self._router.replicas[name].version
            assert version is not None
            number = self._ledger.admit(version)
            row, epoch = row_and_epoch(number, self._rows, self._job.seed)
            deadline = self._ledger.deadline(number)
            self._groups[number] = Group(row, epoch, self._prompt(row), version, deadline)
            self._start(number, name, {})

    def _start(self, number: int, name: str, begun: dict[int, m.Response]) -> None:
        group = self._groups[number]
        group.start(name, begun, self._job.batch.responses_per_prompt)
        self._stragglers.started(group)
        self._send(name, m.Generate(number, group.prompt, group.deadline, begun))

    def _generated(self, name: str, number: int, index: int, response: m.Response) -> None:
        group = self._groups[number]
        made = group.hand_in(index, response)
        self._router.delivered(name, made)
        if not response.unfinished:
            self._stragglers.ended(group, made)
            self._grading += 1
            self._send(REWARD, m.Grade(number, index, group.row, response.tokens))
        if group.recalled and not group.open:
            assert group.destination
            self._start(number, group.destination, group.recalled)
        self._tell(name)

    def _graded(self, number: int) -> None:
        self._grading -= 1
        group = self._groups[number]
        if len(group.rewards) + len(group.failures) < self._job.batch.responses_per_prompt:
            return
        if group.failures:
            self._fail(number)
        else:
            self._failed_in_a_row = 0
            self._ledger.mark_ready(number)
        self._advance()

    def _fail(self, number: int) -> None:
        group = self._groups.pop(number)
        self._ledger.give_back(number)
        self.effects.append(GroupRecord(group.row, group.epoch, "failed", reason=group.failures[0]))
        self._failed += 1
        self._failed_in_a_row += 1
        if self._failed_in_a_row >= max(self._job.batch.prompts, FEWEST_FAILURES_TO_GIVE_UP):
            raise RunError(
                f"grading failed for {self._failed_in_a_row} groups in a row, "
                f"the last time with {group.failures[0]}"
            )

    def _feed_trainer(self) -> None:
        """Groups go ahead as they are placed, so that a full batch has nothing left to send."""
        for number in self._ledger.place():
            group = self._groups[number]
            self._send(TRAINER, group.for_trainer())
            if (age := group.deadline - group.oldest_version) > self._job.max_staleness:
                raise RunError(f"{group.replica} returned tokens that could be {age} versions old")
            self._unprepared += sum(group.lengths)

    def _give_trainer_work(self) -> None:
        due = self._ending or self.version % self._job.checkpoint.every_steps == 0
        if due and self._saved_version < self.version:
            if self._saving:  # one at a time
                return
            self._saved_version, self._saving = self.version, True
            self.effects.append(BeginCheckpoint(self._ledger.state()))
            self._send(TRAINER, m.Save(self.version))
        if self._ending and self._saving:
            return
        if self.version >= self._job.steps:
            self._order(m.Export(), "the final model")
        elif self._stopping:
            self._end("stopped")
        elif batch := self._ledger.close_batch():
            self._batch = [self._groups.pop(number) for number in batch]
            self._order(m.Train(self.version), f"step {self.version + 1}")
            self._feed_trainer()
        elif self._unprepared >= self._early_tokens:
            self._order(m.Prepare(self.version), f"the start of step {self.version + 1}")

    def _order(self, message: m.Message, task: str) -> None:
        self._trainer_task, self._unprepared = task, 0
        self._send(TRAINER, message)

    def _trained(self, trained: m.Trained) -> None:
        if self._job.generation.fp8:
            self._gap_watch.note(trained, self.version + 1)
        self.effects += step_records(self._batch, self.version, trained, self._failed, self._now)
        self.version, self._batch, self._trainer_task, self._failed = self.version + 1, [], None, 0
        if self._pacer:
            self._pacer.stepped(self._now)
        self._sync_weights()

    def _sync_weights(self) -> None:
        self._untold = set() if self._ending else set(self._router.replicas)
        if not self._ending:
            self._send(TRAINER, m.Sync(self.version))
        for name in self._router.replicas:
            self._tell(name)

    def _tell(self, name: str) -> None:
        replica, interruptible = self._router.replicas[name], self._job.generation.interruptible
        # One that read version 0 by itself only has to check it.
        busy = replica.running and replica.version != self.version and not interruptible
        if name in self._untold and not busy:
            self._untold.remove(name)
            self._send(name, m.Sync(self.version))

    def _send(self, role: str, message: m.Message) -> None:
        self.effects.append(Send(role, message))

    def _end(self, state: Ending) -> None:
        if not self._ended:
            self._ended = True
            self.effects.append(End(state))


def controller_for(
    plan: Plan, rows: int, prompt: Callable[[int], bytes], start: LedgerState
) -> Controller:
    """Early work gains nothing on a shared device, or with less than a pack for every stage."""
    packs = math.inf if plan.shares_device else sum(stage.dp for stage in plan.trainer.stages)
    early_tokens = packs * plan.trainer.pack_tokens
    return Controller(plan.job, router_for(plan), rows, prompt, start, early_tokens)

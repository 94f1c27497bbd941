"""Every decision of a run, as a state machine with no I/O and no clock."""

import math
from collections.abc import Callable
from typing import NamedTuple

from areal_hex.controller.evaluation import Evaluation, HeldOut
from areal_hex.controller.gap import GapWatch, limit_of
from areal_hex.controller.groups import Group
from areal_hex.controller.ledger import Ledger
from areal_hex.controller.pacer import Pacer, needs_pacing
from areal_hex.controller.rollouts import Rollouts
from areal_hex.controller.router import Replica, Router, horizon_of
from areal_hex.controller.screening import Screen, for_trainer
from areal_hex.controller.tally import Tally
from areal_hex.spec.errors import RunError
from areal_hex.spec.job import Job
from areal_hex.spec.plan import Plan
from areal_hex.spec.records import Ending, EvaluationRecord, GroupRecord, LedgerState, StepRecord
from areal_hex.wire import messages as m
from areal_hex.wire.messages import REWARD, TRAINER

ANY_GENERATOR = "a generator"

NextPrompt = Callable[[int], tuple[int, int, bytes]]
"""From a group's number to its row, its epoch and its tokens."""


class Send(NamedTuple):
    role: str
    message: m.Message


class Evaluated(NamedTuple):
    records: list[EvaluationRecord]


class BeginCheckpoint(NamedTuple):
    ledger: LedgerState


class CommitCheckpoint(NamedTuple):
    version: int
    failure: str | None = None


class Dismiss(NamedTuple):
    """Nothing more is wanted from this life of a generator or the reward server."""

    role: str
    cause: str
    for_good: bool = False


class End(NamedTuple):
    """Unless it is `final`, only the round ends, and another may follow."""

    state: Ending
    cause: str | None = None
    final: bool = True


Effect = (
    Send | StepRecord | GroupRecord | Evaluated | BeginCheckpoint | CommitCheckpoint | Dismiss | End
)


class Controller:
    """Feed it messages; it leaves what is to be done in `effects`, in order.

    The trainer starts on a batch that is not full once it has `early_tokens` to work on.
    """

    def __init__(
        self,
        job: Job,
        router: Router,
        prompt: NextPrompt,
        start: LedgerState,
        early_tokens: float,
        held_out: HeldOut | None = None,
        most_gap: float = math.inf,
    ) -> None:
        self.effects: list[Effect] = []
        self.missing = {TRAINER, REWARD, ANY_GENERATOR}
        self.version = self._saved_version = start.version
        self._job, self._router, self._prompt = job, router, prompt
        self._ledger = Ledger(job.batch.prompts, job.max_staleness, job.steps, start)
        self._pacer = Pacer(job.max_staleness)
        self._rollouts = Rollouts(router, job.generation.max_new_tokens, self._send)
        self._evaluation = held_out and Evaluation(job, router, held_out)
        self._screen, self._gap_watch = Screen(job), GapWatch(most_gap, job.generation.fp8)
        self._ready: dict[int, Group] = {}
        self._next = Tally(start.version)
        self._in_training: Tally | None = None
        self._untold: set[str] = set()  # generators that have not heard of the newest weights
        self._trainer_task: str | None = None
        self._early_tokens, self._unprepared, self._now = early_tokens, 0, 0.0
        self._saved_at = 0.0
        self._saving = self._may_retry = self._exported = self._ended = self._paced = False
        self._stop: End | None = None

    def join(self, name: str, replica: Replica, now: float) -> None:
        """A generator has said Hello, perhaps in place of an earlier one of its name."""
        self._now = now
        if name in self._router.replicas:
            self._forget(name, trusted=True)
        self._rollouts.join(name, replica)
        self.missing.discard(ANY_GENERATOR)
        self._paced = needs_pacing(self._router.replicas.values())
        if self._publishes:
            self._untold.add(name)
            self._choose_evaluators()
        self._advance()

    def handle(self, role: str, message: m.Message, now: float) -> None:
        self._now = now
        match message:
            case m.Hello() if role == TRAINER:
                self.missing.discard(TRAINER)
                self._saved_at = now
                self._sync_weights()
            case m.Hello():
                self.missing.discard(REWARD)
                self._rollouts.grade_again()
            case m.Gone():
                return self.give_up_on(role, "its connection has closed")
            case m.Pulse(parts):
                return self._rollouts.reported(parts)
            case m.Synced(verified=False) if not self._job.generation.interruptible:
                pass  # checking those weights may bring newer ones, under running responses
            case m.Synced(version):
                self._router.replicas[role].version = version
                if self._evaluation and message.verified:
                    self._evaluation.synced(role, version)
            case m.Generated(number, index, response):
                self._rollouts.generated(number, index, response)
                self._tell(role)
                return self._admit()
            case m.Observed() | m.Graded() | m.GradingFailed():
                if not (group := self._rollouts.answered(message)):
                    return self._rollouts.rehouse(self._fit_for)
                self._settle(message.group, group)
            case m.Prepared():
                self._trainer_task = None
            case m.Trained():
                self._trained(message)
            case m.Saved():
                self._saving, self._may_retry = False, self._may_retry and bool(message.failure)
                self.effects.append(CommitCheckpoint(self._saved_version, message.failure))
            case m.Exported():
                self._trainer_task, self._exported = None, True
        return self._advance()

    def tick(self, now: float, seconds: float) -> None:
        """`seconds` have passed since the tick before."""
        self._now = now
        self._rollouts.pass_time(seconds)
        if self._job.generation.interruptible:
            self._rollouts.move_stragglers(self.version + math.ceil(self._job.max_staleness / 2))
        self._advance()

    def stop(self, end: End) -> None:
        """End once the step under way is done and saved."""
        if not self._stop or (end.final and not self._stop.final):
            self._stop = end
        if TRAINER in self.missing:
            self._end(self._stop)
        self._advance()

    def give_up_on(self, role: str, cause: str) -> None:
        """On a role that has died or hangs, or that has been missing for too long."""
        if role == TRAINER:
            self._end(End("failed", f"{role}: {cause}", final=False))
        elif role in self.missing:
            self.stop(End("failed", f"{role} {cause}"))
        else:
            self._dismiss(role, cause)
            self._advance()

    def waiting_for(self) -> dict[str, str]:
        """Each role that owes us something, and what."""
        owed = {TRAINER: f"the checkpoint of step {self._saved_version}"} if self._saving else {}
        if self._trainer_task:
            owed[TRAINER] = self._trainer_task
        if REWARD not in self.missing and (grading := self._rollouts.overdue):
            owed[REWARD] = f"the rewards of {grading} responses"
        running = self._rollouts.running()
        for name, replica in self._router.replicas.items():
            if running[name]:
                owed[name] = f"{running[name]} responses"
            elif name in self._untold and not replica.pinned:
                continue
            elif self._evaluation and replica.pinned:
                if self._evaluation.awaits(name):
                    owed[name] = "the arrival of the weights to evaluate"
            elif replica.version != self.version and self._publishes:
                owed[name] = f"the arrival of weights version {self.version}"
        return owed

    @property
    def _ending(self) -> bool:
        return self.version >= self._job.steps or bool(self._stop)

    @property
    def _publishes(self) -> bool:
        """Whether generators can get the present version. The last is only for evaluating."""
        wanted = self._evaluation or self.version < self._job.steps
        return bool(wanted) and TRAINER not in self.missing and not self._stop

    def _dismiss(self, role: str, cause: str, for_good: bool = False) -> None:
        if role == REWARD:
            self.missing.add(REWARD)
        elif left := self._forget(role, trusted=not for_good):
            tokens = sum(response.length for response in left)
            cause += f"; {len(left)} responses carry on elsewhere, from their {tokens} tokens"
        self.effects.append(Dismiss(role, cause, for_good))

    def _forget(self, name: str, trusted: bool) -> list[m.Response]:
        left = self._rollouts.leave(name, trusted)
        self._untold.discard(name)
        self._gap_watch.forget(name)
        if self._evaluation:
            self._evaluation.leave(name)
            self._choose_evaluators()
        if not self._router.replicas:
            self.missing.add(ANY_GENERATOR)
        return left

    def _fit_for(self, group: Group) -> list[str]:
        """Weights older than a group's own could take it past its deadline."""
        if self._evaluation and group.held_out and self._evaluation.ready:
            return self._evaluation.ready
        replicas = self._router.replicas.items()
        return [n for n, r in replicas if r.version is not None and r.version >= group.birth]

    def _advance(self) -> None:
        if self._ended:
            return
        if TRAINER not in self.missing:
            self._feed_trainer()
            if not self._trainer_task:
                self._give_trainer_work()
            for name in sorted(self._untold):
                self._tell(name)
        self._admit()

    def _admit(self) -> None:
        if self._stop:
            return
        self._rollouts.rehouse(self._fit_for)
        for number, group, name in self._evaluation.next_groups() if self._evaluation else ():
            self._rollouts.start(number, group, name)
        waits = not self._in_training and self._ledger.awaits_late_group()
        holds = self._paced and self._pacer.holds(self._now, waits)

        def room(version: int) -> int:
            if version == self.version:
                return max(self._ledger.room(version) - self._job.batch.prompts * bool(holds), 0)
            return self._ledger.room(version) * self._job.generation.interruptible

        while assigned := self._router.assign(self.version, room):
            version, size = self._router.replicas[assigned].version, self._router.group_size
            assert version is not None
            number = self._ledger.admit(version)
            group = Group(*self._prompt(number), size, version, self._ledger.deadline(number))
            self._rollouts.start(number, group, assigned)

    def _settle(self, number: int, group: Group) -> None:
        if self._evaluation and group.held_out:
            if records := self._evaluation.settle(group, self._now):
                self.effects.append(Evaluated(records))
            self._choose_evaluators()
        elif self._screen.admits(group):
            self._ready[number] = group
            self._ledger.mark_ready(number)
        else:
            self._ledger.give_back(number)
            tally = self._next.failed if group.failures else self._next.filtered
            self.effects.append(tally(group))
            if not self._stop and (cause := self._screen.reason_to_give_up(group)):
                self._stop = End("failed", cause)

    def _feed_trainer(self) -> None:
        """Groups go ahead as they are placed, so that a full batch has nothing left to send."""
        for number in self._ledger.place():
            group = self._ready.pop(number)
            if (age := group.deadline - group.oldest_version) > self._job.max_staleness:
                raise RunError(f"{group.replica} returned tokens that could be {age} versions old")
            self._send(TRAINER, for_trainer(group, self._job))
            maker = self._router.replicas.get(group.replica)
            self._next.placed(group, maker.gpu if maker else "")
            self._unprepared += sum(response.length for response in group.responses.values())

    def _give_trainer_work(self) -> None:
        every = self._job.checkpoint
        due = self._ending or self.version % every.every_steps == 0
        due |= not self._saving and self._now - self._saved_at >= 60 * every.every_minutes
        retries = self._ending and self._may_retry and not self._saving
        if retries or (due and self._saved_version < self.version):
            if self._saving:  # one at a time
                return
            self._saved_version, self._saved_at, self._saving = self.version, self._now, True
            self._may_retry = not self._ending  # if this one fails, once more before the end
            self.effects.append(BeginCheckpoint(self._ledger.state()))
            self._send(TRAINER, m.Save(self.version))
        if self._ending and self._saving:
            return
        if self._exported:
            if not (self._evaluation and self._evaluation.lacks(self.version)):
                self._end(End("finished"))
            elif self._stop:
                self._end(self._stop)
        elif self.version >= self._job.steps:
            self._order(m.Export(), "the final model")
        elif self._stop:
            self._end(self._stop)
        elif self._ledger.close_batch():
            self._in_training, self._next = self._next, Tally(self.version + 1)
            self._order(m.Train(self.version), f"step {self.version + 1}")
            self._feed_trainer()
        elif self._unprepared >= self._early_tokens:
            self._order(m.Prepare(self.version), f"the start of step {self.version + 1}")

    def _order(self, message: m.Message, task: str) -> None:
        self._trainer_task, self._unprepared = task, 0
        self._send(TRAINER, message)

    def _trained(self, trained: m.Trained) -> None:
        assert self._in_training
        makers, pool = self._in_training.makers, self._router.replicas
        try:
            wrong = self._gap_watch.note(trained.gaps, makers, pool, self.version + 1)
        except RunError as error:
            return self._end(End("failed", str(error)))
        self.effects += self._in_training.records(trained, self._now)
        self.version, self._in_training, self._trainer_task = self.version + 1, None, None
        self._pacer.stepped(self._now)
        self._sync_weights()
        for name, cause in wrong.items():
            self._dismiss(name, cause, for_good=True)
        return None

    def _sync_weights(self) -> None:
        self._untold.clear()
        if self._publishes:
            self._send(TRAINER, m.Sync(self.version))
            self._untold = set(self._router.replicas)
            self._choose_evaluators()

    def _choose_evaluators(self) -> None:
        if self._evaluation and self._publishes:
            self._untold.update(self._evaluation.choose(self.version))

    def _tell(self, name: str) -> None:
        replica = self._router.replicas[name]
        if name not in self._untold or replica.pinned:
            return
        busy = replica.running or (self._job.environment and self._rollouts.grades_for(name))
        # One that has this version already, and is to evaluate it, swaps nothing.
        if self._job.generation.interruptible or not busy or replica.version == self.version:
            self._untold.remove(name)
            self._send(name, m.Sync(self.version))
            if self._evaluation:
                self._evaluation.told(name, self.version)

    def _send(self, role: str, message: m.Message) -> None:
        if role not in self.missing:
            self.effects.append(Send(role, message))

    def _end(self, end: End) -> None:
        if not self._ended:
            self._ended = True
            self.effects.append(end)


def controller_for(
    plan: Plan, prompt: NextPrompt, start: LedgerState, held_out: HeldOut | None = None
) -> Controller:
    """Early work gains nothing on a shared device, or with less than a pack for every stage."""
    packs = math.inf if plan.shares_device else sum(stage.dp for stage in plan.trainer.stages)
    early_tokens = packs * plan.trainer.pack_tokens
    router = Router({}, plan.job.batch.responses_per_prompt, horizon_of(plan))
    return Controller(plan.job, router, prompt, start, early_tokens, held_out, limit_of(plan))

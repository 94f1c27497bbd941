"""The controller's real loop, with its watchdog, among modelled roles in virtual time.

The sockets, the files, the node agents and the verdict on log-probabilities are stand-ins. The
checks see nothing of the controller but what passes through those.
"""

import contextlib
import types
from collections import Counter, deque
from types import SimpleNamespace
from typing import NamedTuple
from unittest import mock

from areal_hex.controller import __main__ as loop
from areal_hex.controller.epochs import shuffled
from areal_hex.controller.gap import GapWatch
from areal_hex.controller.router import Replica
from areal_hex.simulator.clock import Clock
from areal_hex.spec.records import GroupRecord, LedgerState, StepRecord
from areal_hex.wire import messages as m
from chaos.roles import Generator, RewardServer, Trainer, ids_of, response_of, reward_of

LONGEST_SECONDS = 2000


class Saved(NamedTuple):
    ledger: LedgerState
    history: list
    weights: list


class Round:
    """To the loop, this is its hub, its history and its attempt."""

    def __init__(self, world):
        self.world, self.job, self.clock = world, world.job, world.clock
        self.start, self.history = world.saved, list(world.saved.history)
        world.evaluations = [e for e in world.evaluations if e.step <= self.start.ledger.version]
        self.everyone, self.lives, self.present = [], {}, {}
        self.tokens, self.published, self.written, self.failed_rows = [], -1, None, set()
        self.pause = self.outcome = self.frozen_until = None
        self._inbox, self._dropped, self._relieved, self._alarm = deque(), set(), set(), 0
        self._known, self._begun, self._working, self._judged = {}, {}, {}, {}
        self._absent_since = dict.fromkeys((m.TRAINER, m.REWARD, "generator"), self.clock.now)
        plan = SimpleNamespace(
            job=self.job,
            shares_device=False,
            precision="fp32",
            shape=SimpleNamespace(num_experts=0),
            trainer=SimpleNamespace(stages=[SimpleNamespace(dp=1)], pack_tokens=4),
            predicted=SimpleNamespace(step_seconds=1),
        )
        run = SimpleNamespace(last_checkpoint=lambda: self.start)
        self._loop = loop.serve(SimpleNamespace(attempt=self, plan=plan, job=self.job, run=run))
        self._resume(0)
        for name in (m.TRAINER, m.REWARD, *world.generators):
            self.spawn(name)

    # The node agents

    def spawn(self, name):
        world = self.world
        if self.outcome or name in self.lives:
            return
        kind = {m.TRAINER: Trainer, m.REWARD: RewardServer}.get(name, Generator)
        away = max(world.away_until.get(name, 0) - self.clock.now, 0)
        self.lives[name] = life = kind(self, name, away + 10 ** world.draw.uniform(-2, 0.3))
        self.everyone.append(life)

    def kill(self, life, again=True):
        life.alive, life.frozen = False, None
        if self.lives.get(life.name) is not life:
            return
        del self.lives[life.name]
        seconds = self.world.draw.uniform(0, 1.5)
        if life.name == m.TRAINER:
            self.clock.at(self.clock.now + seconds, self.close, "crash")
        elif again:
            self.clock.at(self.clock.now + seconds, self.spawn, life.name)

    def close(self, outcome):
        if not self.outcome:
            self.outcome = outcome
            for life in self.everyone:
                life.alive, life.frozen = False, None

    def publish(self, version):
        self.published = version
        for life in self.lives.values():
            if isinstance(life, Generator):
                life.act(life.pull)

    # The hub

    @property
    def roles(self):
        return list(self.present)

    @types.coroutine
    def receive(self, seconds):
        assert self._relieved - {None} <= self._dropped, "a response runs in two places"
        if not self._inbox:
            self._alarm += 1
            self.clock.at(self.clock.now + seconds, self._resume, self._alarm)
            yield
        while self._inbox:
            life, message = self._inbox.popleft()
            if isinstance(message, m.Hello) and life not in self._dropped:
                self.drop(life.name)
                self.present[life.name] = life
            if self.present.get(life.name) is life:
                self._note(life, message)
                return life.name, message
        return None

    def arrive(self, life, message):
        self._inbox.append((life, message))
        self._resume(self._alarm)

    def _resume(self, alarm):
        if self.outcome or alarm != self._alarm:
            return
        if self.frozen_until and self.clock.now < self.frozen_until:
            self.clock.at(self.frozen_until, self._resume, alarm)
            return
        try:
            self._loop.send(None)
        except StopIteration:
            assert self.outcome, "the controller left without a word"

    def send(self, role, message):
        if not (life := self.present.get(role)):
            return
        self._note(life, message)
        if life.alive:
            life.down.carry(message, life.act, life.receive, message)
        else:
            self._inbox.append((life, m.Gone()))

    def drop(self, role):
        if not (life := self.present.pop(role, None)):
            return ""
        self._dropped.add(life)
        self._working = {key: on for key, on in self._working.items() if on is not life}
        self._absent_since[role.partition("-")[0]] = self.clock.now
        return life.id

    def _note(self, life, message):
        """Rule 3: a response is in one place, and carries on with all that was heard of it."""
        match message:
            case m.Alive():
                return
            case m.Pulse(parts):
                for group, index, part in parts:
                    self._known[group, index] += part.tokens
                return
            case m.Generate(group, _, _, begun):
                for index, response in begun.items():
                    self._relieved.add(self._working.get((group, index)))
                    self._working[group, index] = life
                    had = self._known.get((group, index), b"")
                    anew = group < 0 and (group, index) in self._judged and not response.tokens
                    assert anew or response.tokens == had, "a response lost tokens"
                    self._known[group, index] = self._begun[group, index] = response.tokens
            case m.Generated(group, index, response):
                del self._working[group, index]
                self.world.progressed = self.clock.now
                self._known[group, index] = response.tokens
            case m.Observed(group, index, tokens):
                self._known[group, index] += tokens
            case m.Graded(group, index) | m.GradingFailed(group, index):
                self._judged[group, index] = ids_of(self._known[group, index])
        self.world.saw(life.name, message)

    # The attempt

    def stop_request(self):
        return self.world.stop

    def pause_request(self):
        return self.pause

    def mark(self, _):
        pass

    def dismiss(self, name, dismissal):
        life = self.everyone[int(dismissal.life)]
        assert life.name == name and dismissal.for_good == dismissal.cause.startswith("wrong")
        if dismissal.for_good:
            self.world.counts["found wrong"] += 1
        else:
            self._require_guilt(life, dismissal.cause)
        seconds = self.world.draw.uniform(0, 2)
        self.clock.at(self.clock.now + seconds, self.kill, life, not dismissal.for_good)

    def find_wrong(self, gaps, makers, pool, step):
        """In place of `GapWatch.note`. What a wrong generator has added must not be carried on."""
        wrong = [self.present[name] for name in pool if self.present[name].wrong]
        self._known |= {key: self._begun[key] for key, on in self._working.items() if on in wrong}
        return {life.name: "wrong" for life in wrong}

    def _require_guilt(self, life, cause):
        """Or the watchdog could hide a controller that waits for something it never asked for."""
        hung = life.stuck or self.clock.now < self.world.excused.get(life, 0)
        assert hung or not life.alive or self.clock.now < self.world.excused.get("all", 0), (
            f"{life.name} was healthy, and was given up: {cause}"
        )
        assert "timeouts." in cause or not life.alive, cause
        self.world.counts["deadline" if "timeouts." in cause else "closed"] += 1

    def end_round(self, state, cause, process=None):
        if state == "stopped":
            assert cause == self.pause
            self._require_saved()
        else:
            assert m.TRAINER in cause
            self._require_guilt(next(e for e in self.everyone if e.name == m.TRAINER), cause)
        self.close(state)

    def end(self, state, cause=None):
        self._require_saved()
        if state == "failed":
            role = m.REWARD if m.REWARD in cause else "generator"
            absent = self.clock.now - self._absent_since[role]
            assert "start_seconds" in cause and absent >= self.job.timeouts.start_seconds, cause
            self.world.counts["gave up"] += 1
        elif state == "stopped":
            assert self.world.stop
        self.world.stop = None
        self.close(state)

    def _require_saved(self):
        done = getattr(self.everyone[0], "weights", self.start.weights)
        assert self.world.saved.weights == done, "an orderly end lost a step"

    # The history

    def ending_if_disk_is_full(self):
        return contextlib.nullcontext()

    def check(self):
        pass

    def append(self, record):
        if isinstance(record, GroupRecord | StepRecord):
            self.history.append(record)
            self.world.progressed = self.clock.now
        if isinstance(record, GroupRecord) and record.outcome == "failed":
            assert record.row in self.failed_rows, "a group was dropped"

    def add_evaluation(self, records):
        assert [record.data for record in records] == list(map(str, range(self.world.held_out)))
        for record in records:
            answers = [ids for (g, _), ids in self._judged.items() if g == -1 - int(record.data)]
            versions = {self.tokens[id_].version for ids in answers for id_ in ids}
            assert versions - {m.OBSERVED} == {record.step}, "an evaluation is of one version"
            rewards = [reward_of(ids[-1]) for ids in answers]
            assert record.failed_rows or record.reward_mean == sum(rewards) / len(rewards)
        self.world.evaluations.append(records[0])

    def begin_checkpoint(self, ledger):
        self._unfinished, self.written = (ledger, list(self.history)), None

    def commit_checkpoint(self, version, failure=None):
        assert self.written is not None, "a checkpoint was committed before it was written"
        assert len(self.written) == self._unfinished[0].version == version
        self.world.saved = Saved(*self._unfinished, self.written)

    def check_batch(self, batch, version):
        """Rules 1 and 3, from what is true of each token. Returns the rows."""
        job, tokens = self.job, self.tokens
        assert len(batch) == job.batch.prompts
        for group in batch:
            assert len(set(group.rewards)) > 1 or not job.algorithm.dynamic_sampling
            assert len(group.responses) == job.batch.responses_per_prompt
            for index, response in enumerate(group.responses):
                ids = ids_of(response.tokens)
                assert response == response_of(tokens, ids, unfinished=False)
                assert [tokens[id_].before for id_ in ids] == [None, *ids[:-1]], "not its tokens"
                assert tokens[ids[-1]].ends and group.rewards[index] == reward_of(ids[-1])
                assert tokens[ids[0]].response[1] == index and tokens[ids[0]].response[0] >= 0
                made = {(t.life, t.version) for id_ in ids if (t := tokens[id_]).version >= 0}
                assert all(0 <= version - born <= job.max_staleness for _, born in made), "stale"
                if not job.generation.interruptible and not self._dropped:
                    assert len({born for _, born in made}) == 1, "it was interrupted"
        return sorted(int.from_bytes(group.prompt, "little") for group in batch)


class World:
    """A whole run. After any end but the last, a new round starts, as `resume` would start one."""

    def __init__(self, job, draw, generators, rows, held_out, failure_rate, grades_whole_groups):
        self.job, self.draw, self.rows, self.held_out = job, draw, rows, held_out
        self.failure_rate, self.grades_whole_groups = failure_rate, grades_whole_groups
        self.generators = [m.generator_name(index) for index in range(generators)]
        self.clock, self.counts, self.evaluations = Clock(), Counter(), []
        self.saved = Saved(LedgerState(), [], [])
        self.stop = self.final = self.round = None
        self.away_until, self.excused, self.progressed = {}, {}, 0
        self.saw = lambda role, message: None

    def play(self):
        clock, order, timeouts = self.clock, shuffled(range(self.rows), 0), self.job.timeouts
        patience = timeouts.start_seconds + 4 * timeouts.stall_seconds

        def held_out(_):
            last = max((record.step for record in self.evaluations), default=None)
            return self.held_out and loop.HeldOut(range(self.held_out), bytes, str, last)

        def prompt(number):
            row, epoch = order(number)
            return row, epoch, row.to_bytes(4, "little")

        def now():
            return clock.now

        judged = mock.patch.object(
            GapWatch, "note", lambda _, *facts: self.round.find_wrong(*facts)
        )
        with (
            judged,
            mock.patch.multiple(
                loop,
                Hub=lambda attempt, *_: attempt,
                History=lambda attempt: attempt,
                _prompts=lambda run: prompt,
                _held_out=held_out,
                replica_for=lambda _, planned: Replica(1, planned.max_running, lambda n: n / 100),
                time=SimpleNamespace(time=now, monotonic=now, sleep=lambda seconds: None),
                logging=SimpleNamespace(info=lambda *_: None, warning=lambda *_: None),
            ),
        ):
            while not self.round or self.round.outcome != "finished":
                self.round = Round(self)
                while not self.round.outcome:
                    clock.step()
                    assert clock.now - self.progressed < patience, "stalled"
                    assert clock.now < LONGEST_SECONDS, "it goes round in circles"
                self.counts["rounds"] += 1
        self._check_history(order)

    def _check_history(self, order):
        """Rule 2, from the histories and from what the final weights were really trained on."""
        steps, history = range(1, self.job.steps + 1), self.round.history
        assert [record.step for record in history if isinstance(record, StepRecord)] == [*steps]
        groups = [record for record in history if isinstance(record, GroupRecord)]
        assert self.final == [sorted(g.row for g in groups if g.step == step) for step in steps]
        settled = sorted((group.row, group.epoch) for group in groups)
        assert settled == sorted(map(order, range(len(groups)))), "a prompt skipped, or used twice"
        evaluated = [record.step for record in self.evaluations]
        assert evaluated == sorted(set(evaluated))
        assert evaluated[-1:] == [self.job.steps] * bool(self.held_out)

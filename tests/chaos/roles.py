"""Roles that follow the protocol at random speeds, in virtual time. Each object is one life."""

import itertools
from array import array
from collections import defaultdict, deque
from typing import NamedTuple

from areal_hex.spec.plan import Generator as Planned
from areal_hex.wire import messages as m


class Token(NamedTuple):
    """What is true of a token. Its id is its place in the round's list."""

    before: int | None
    version: int
    life: object
    response: tuple[int, int]
    ends: bool


def response_of(tokens, ids, unfinished):
    runs = itertools.groupby(tokens[id_].version for id_ in ids)
    spans = [(version, len(list(run))) for version, run in runs]
    logprobs = array("f", (0 if tokens[i].version == m.OBSERVED else -1 - i for i in ids))
    return m.Response(array("i", ids).tobytes(), logprobs.tobytes(), spans, False, unfinished)


def ids_of(tokens):
    return array("i", tokens).tolist()


class Lanes:
    """One direction of a link. A control message may overtake tokens, but not the reverse."""

    def __init__(self, world):
        self._world, self._control, self.last = world, 0, 0
        self._seconds = 10 ** world.draw.uniform(-3, -0.7)

    def carry(self, message, arrive, *arguments):
        world = self._world
        time = world.clock.now + self._seconds * world.draw.random()
        if isinstance(message, m.BulkMessage):
            time = self.last = max(time + self._seconds * world.draw.random(), self.last)
        else:
            time = self._control = max(time, self._control)
            self.last = max(time, self.last)
        world.clock.at(time, arrive, *arguments)


class Life:
    """`frozen` holds what fell due since it was stopped. One that is `stuck` still answers."""

    wrong = False

    def __init__(self, round_, name, start_seconds):
        self.round, self.name, self.world = round_, name, round_.world
        self.draw, self.job, self.id = self.world.draw, self.world.job, str(len(round_.everyone))
        self.down, self._up = Lanes(self.world), Lanes(self.world)
        self.alive, self.frozen, self.stuck, self.slowness = True, None, None, 1
        self._seconds = 10 ** self.draw.uniform(-1.7, -0.6)
        self.after(start_seconds, self.start)

    def start(self):
        self.say(m.Hello())

    def after(self, seconds, action, *arguments):
        self.world.clock.at(self.world.clock.now + seconds, self.act, action, *arguments)

    def work(self, action, *arguments):
        self.after(self._seconds * self.slowness * self.draw.uniform(0.1, 1.9), action, *arguments)

    def act(self, action, *arguments):
        if self.frozen is not None:
            self.frozen.append((action, *arguments))
        elif self.alive:
            action(*arguments)

    def thaw(self):
        due, self.frozen = self.frozen or (), None
        for action in due:
            self.act(*action)

    def say(self, message):
        self._up.carry(message, self.round.arrive, self, message)


class Generator(Life):
    _updating = True

    def start(self):
        self._most = self.draw.randint(1, 12)
        planned = dict.fromkeys(("tp", "kv_tokens", "tokens_per_s", "memory_gb"), 1)
        planned |= {"pool": "box", "engine": "embedded", "devices": ["box/0/0"]}
        self.say(m.Hello(Planned(**planned, max_running=self._most).model_dump_json()))
        self._open, self._reported, self._busy = {}, {}, False
        self._version, self._verified, self._wanted = None, -1, -1
        self.work(self._load)
        self.after(1, self._pulse)

    def receive(self, message):
        match message:
            case m.Generate(group, _, deadline, begun):
                assert self._version is not None, f"{self.name} got work before any weights"
                for index, response in begun.items():
                    assert (group, index) not in self._open
                    ending = self.draw.choice([0.5, 0.5, 0.5, 0.1])
                    self._open[group, index] = deadline, ids_of(response.tokens), ending
                    self._reported[group, index] = response.length
                self._decode_soon()
            case m.Recall(group) if self.stuck != "engine":
                for key in [key for key in self._open if key[0] == group]:
                    self._hand_in(key, unfinished=True)
            case m.Sync(version):
                self._wanted = version
                self.pull()

    def _load(self):
        self._updating = False
        if not self.world.saved.ledger.version:
            self._version = 0
            self.say(m.Synced(0, verified=False))
        self.pull()

    def pull(self):
        """It gets the newest weights that there are, which may be newer than it asked for."""
        if not self._updating and self._verified < self._wanted <= self.round.published:
            self._updating = True
            self.work(self._swap, self.round.published)

    def _swap(self, version):
        if self.stuck not in ("weights", "engine"):
            self._version = self._verified = version
            self._updating = False
            self.say(m.Synced(version))
            self.pull()

    def _decode_soon(self):
        if self._open and not self._busy:
            self._busy = True
            self.work(self._decode)

    def _decode(self):
        if self.stuck == "engine":
            return
        tokens, queue = self.round.tokens, sorted(self._open, key=lambda key: self._open[key][0])
        if self.stuck == "response" and queue:
            self.stuck = queue[0]
        for key in [key for key in queue if key != self.stuck][: self._most]:
            _, ids, ending = self._open[key]
            ends = self.draw.random() < ending or len(ids) > 12
            tokens.append(Token(ids[-1] if ids else None, self._version, self, key, ends))
            ids.append(len(tokens) - 1)
            if ends:
                self._hand_in(key, unfinished=False)
        self._busy = False
        if set(self._open) - {self.stuck}:
            self._decode_soon()

    def _hand_in(self, key, unfinished):
        _, ids, _ = self._open.pop(key)
        self.say(m.Generated(*key, response_of(self.round.tokens, ids, unfinished)))

    def _pulse(self):
        parts = []
        for key, (_, ids, _) in self._open.items():
            if new := ids[self._reported[key] :]:
                parts.append((*key, response_of(self.round.tokens, new, unfinished=True)))
                self._reported[key] = len(ids)
        self.say(m.Pulse(parts))
        self.after(1, self._pulse)


class RewardServer(Life):
    """A reward follows from a response's last token. Some rewards need the whole group."""

    def start(self):
        self._held = defaultdict(list)
        super().start()

    def receive(self, message):
        if isinstance(message, m.Grade):
            self.work(self._grade, message)
        else:
            self.say(m.Pulse())

    def _grade(self, request):
        if self.stuck:
            return
        key, last, tokens = (
            (request.group, request.index),
            ids_of(request.tokens)[-1],
            self.round.tokens,
        )
        answer = m.Graded(*key, reward_of(last))
        if self.draw.random() < self.world.failure_rate:
            answer = m.GradingFailed(*key, "why")
            self.round.failed_rows.add(request.row)
        elif self.job.environment and last % 5 < 2:
            tokens.append(Token(last, m.OBSERVED, self, key, False))
            self.say(m.Observed(*key, array("i", [len(tokens) - 1]).tobytes()))
            return
        (held := self._held[request.group]).append(answer)
        size = (self.job.evaluation if request.held_out else self.job.batch).responses_per_prompt
        if not self.world.grades_whole_groups or len(held) == size:
            for answer in self._held.pop(request.group):
                self.say(answer)


def reward_of(last_token):
    return last_token * 7919 // 13 % 3


class Trainer(Life):
    """Its `weights` are the rows of each batch that went into them."""

    def start(self):
        self.weights, self._batch = list(self.world.saved.weights), []
        self._inbox, self._busy, self._saving = deque(), False, False
        super().start()

    def receive(self, message):
        self._inbox.append(message)
        self._next()

    def _next(self):
        while self._inbox and not self._busy:
            match message := self._inbox.popleft():
                case m.Alive():
                    self.say(m.Pulse())
                case m.Group():
                    self._batch.append(message)
                case _:
                    self._busy = True
                    self.work(self._do, message)

    def _do(self, order):
        version = len(self.weights)
        assert getattr(order, "version", version) == version, f"{order} at version {version}"
        match order:
            case m.Sync():
                self.round.publish(version)
            case m.Prepare():
                self.say(m.Prepared())
            case m.Train():
                self.weights.append(self.round.check_batch(self._batch, version))
                self._batch = []
                self.say(m.Trained(0, 0, 0, None, 0))
            case m.Save():
                assert not self._saving, "two checkpoints at once"
                self._saving = True
                self.after(10 ** self.draw.uniform(-2, 0.3), self._saved, list(self.weights))
            case m.Export():
                assert not self._saving, "the final model before its checkpoint"
                self.world.final = list(self.weights)
                self.say(m.Exported())
        self._busy = False
        self._next()

    def _saved(self, weights):
        if not self.stuck:
            self._saving, self.round.written = False, weights
            self.say(m.Saved())

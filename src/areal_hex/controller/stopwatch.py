"""How long each role took for what work, read from the messages that pass. `calibrate` uses it."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

from areal_hex.spec.plan import Generator, Plan
from areal_hex.spec.records import GeneratorTiming, Timing, TrainerTiming
from areal_hex.wire import messages as m


class _Request(NamedTuple):
    """`had` are the tokens that it came with, and `sharing` how many came with its prompt."""

    prompt_tokens: int
    birth: int
    had: int
    sharing: int


@dataclass
class _Replica:
    index: int
    max_running: int
    version: int = -1
    since: float = 0
    open_by_birth: Counter[int] = field(default_factory=Counter)
    timings: dict[int, GeneratorTiming] = field(default_factory=dict)
    updates_begun: dict[int, float] = field(default_factory=dict)

    def work(self, seconds: float) -> None:
        if running := min(self.open_by_birth.total(), self.max_running):
            self.timings[self.version].seconds += seconds
            self.timings[self.version].response_seconds += seconds * running


class Stopwatch:
    """On a shared device a second counts once: for a weight update, or else for those at work."""

    def __init__(self, plan: Plan, write: Callable[[Timing], None]) -> None:
        self._write, self._shared = write, plan.shares_device
        self._replicas: dict[str, _Replica] = {}
        self._requests: dict[tuple[int, int], _Request] = {}
        self._step, self._training = TrainerTiming(0, 0), False

    def join(self, name: str, generator: Generator) -> None:
        self._replicas[name] = _Replica(int(name.rpartition("-")[2]), generator.max_running)

    def note(self, role: str, message: m.Message, now: float) -> None:
        """Of a message to or from `role`."""
        if replica := self._replicas.get(m.generator_name(0) if self._shared else role):
            self._pass_time(replica, now)
        match message:
            case m.Graded():
                self._step.graded += 1
                self._step.grading_seconds += message.busy_seconds
            case m.Train(version):
                self._step.step, self._training = version + 1, True
            case m.Trained():
                self._step.seconds = self._step.seconds or message.seconds
                self._write(self._step)
                self._step, self._training = TrainerTiming(0, 0), False
            case _ if replica and role in self._replicas:
                self._note_replica(replica, message, now)

    def _pass_time(self, replica: _Replica, now: float) -> None:
        seconds, replica.since = now - replica.since, now
        if self._shared and replica.updates_begun:
            return
        if self._shared and self._training:
            seconds /= 2 if replica.open_by_birth else 1
            self._step.seconds += seconds
        replica.work(seconds)

    def _note_replica(self, replica: _Replica, message: m.Message, now: float) -> None:
        match message:
            case m.Sync(version) if version > replica.version:
                replica.updates_begun[version] = now
            case m.Synced(version, swap, link):
                if not self._shared:
                    replica.work(-swap)
                # A generator may skip versions, and loads the first before it is told to.
                begun = replica.updates_begun
                update, replica.version = now - begun.get(version, now), version
                replica.updates_begun = {v: at for v, at in begun.items() if v > version}
                timing = GeneratorTiming(replica.index, version, update, swap, link)
                replica.timings.setdefault(version, timing)
                self._write_complete(replica)
            case m.Generate(number, prompt, _, carried):
                for index, response in carried.items():
                    self._requests[number, index] = _Request(
                        len(prompt) // 4, replica.version, response.length, len(carried)
                    )
                replica.open_by_birth[replica.version] += len(carried)
            case m.Generated(number, index, response):
                request = self._requests.pop((number, index))
                self._count(replica, request, response)
                replica.open_by_birth -= Counter([request.birth])
                self._write_complete(replica)

    def _count(self, replica: _Replica, request: _Request, response: m.Response) -> None:
        """Each span begins with a prefill of all before it. A group shares its prompt's."""
        prompt, made, end = request.prompt_tokens, request.had, 0
        shared = prompt / request.sharing
        for version, length in response.spans:
            end += length
            if (count := end - made) <= 0:
                continue
            # A response can overtake the news of the swap that it ended after.
            timing = replica.timings.get(version) or replica.timings[replica.version]
            timing.tokens += count
            timing.most_tokens = max(timing.most_tokens, count)
            timing.cached_tokens += count * (prompt + made + count / 2)
            timing.prefill_tokens += shared + made
            timing.prefill_positions += shared * prompt / 2 + made * (prompt + made / 2)
            made += count

    def _write_complete(self, replica: _Replica) -> None:
        oldest = min(replica.open_by_birth, default=replica.version)
        for version in [version for version in replica.timings if version < oldest]:
            self._write(replica.timings.pop(version))

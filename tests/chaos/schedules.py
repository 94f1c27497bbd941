"""Seeded fault schedules. A seed fixes the job, the faults, and every role's speed.

`python -m chaos.schedules FIRST [COUNT]`, in tests/, plays some. A single one prints its messages.
"""

import math
import random
import sys
import traceback
from collections import Counter, defaultdict
from concurrent.futures import ProcessPoolExecutor

from areal_hex.spec.job import Job
from areal_hex.wire import messages as m
from chaos.world import World

SILENCE, STALL, START = 4, 9, 16
SLACK_SECONDS = 2  # deadlines are looked at once a tick, and messages take time

# A fault falls just after one of the first so many messages of a kind.
MOMENTS = {
    "any": 150,
    "start": 4,
    "checkpoint": 4,
    "update": 12,
    "step": 5,
    "evaluation": 6,
    "move": 2,
    "export": 1,
}
MOMENT_OF = {
    m.Hello: "start",
    m.Save: "checkpoint",
    m.Saved: "checkpoint",
    m.Sync: "update",
    m.Synced: "update",
    m.Train: "step",
    m.Recall: "move",
    m.Export: "export",
}


class Faults:
    """Each public method is one, and is named by what it does."""

    def __init__(self, world):
        self._world, self._draw, self._clock = world, world.draw, world.clock

    def _life(self, name=None):
        return self._world.round.lives.get(name or self._draw.choice(self._world.generators))

    def _later(self, seconds, action, *arguments):
        self._clock.at(self._clock.now + seconds, action, *arguments)

    def _kill(self, name, away=0):
        world = self._world
        world.away_until[name] = max(self._clock.now + away, world.away_until.get(name, 0))
        if life := self._life(name):
            world.round.kill(life)
        return life

    def _freeze(self, name, deadline):
        """Rule 7: if it was in use and does not wake in time, it must have been given up."""
        if not (life := self._life(name)) or life.frozen is not None:
            return None
        world, round_, life.frozen = self._world, self._world.round, []
        seconds = self._draw.choice([math.inf, self._draw.uniform(0, 1.5 * deadline)])
        world.excused[life] = self._clock.now + seconds + SLACK_SECONDS
        if name == m.TRAINER:
            self._excuse_all(min(seconds, deadline + SLACK_SECONDS))

        def check(blind_until):
            unheard = round_.present.get(life.name) is life and not round_.outcome
            assert not unheard or round_.frozen_until != blind_until, f"{life.name} hangs unseen"

        if seconds < math.inf:
            self._later(seconds, life.thaw)
        if seconds > deadline + SLACK_SECONDS and (round_.frozen_until or 0) < self._clock.now:
            self._later(deadline + SLACK_SECONDS, check, round_.frozen_until)
        return life

    def _excuse_all(self, seconds):
        """While the trainer stands still, generators wait for its weights."""
        excused = self._world.excused
        excused["all"] = max(excused.get("all", 0), self._clock.now + seconds + SLACK_SECONDS)

    def _stick(self, name, part):
        if life := self._life(name):
            life.stuck = part
        return life

    def generator_dies(self):
        away = self._draw.choice([0, 0, self._draw.uniform(0, STALL)])
        return self._kill(self._draw.choice(self._world.generators), away)

    def generator_freezes(self):
        return self._freeze(None, SILENCE)

    def generator_sticks(self):
        return self._stick(None, self._draw.choice(["engine", "weights", "response"]))

    def generator_slows(self):
        if life := self._life():
            life.slowness = self._draw.uniform(2, 8)
        return life

    def generator_goes_wrong(self):
        if life := self._life():
            life.wrong = True
        return life

    def generator_is_added(self):
        self._world.generators.append(name := m.generator_name(len(self._world.generators) + 50))
        self._world.round.spawn(name)
        return name

    def all_generators_go(self):
        away = self._draw.uniform(0, 1.3 * START)
        return any([self._kill(name, away) for name in self._world.generators])  # noqa: C419

    def reward_dies(self):
        return self._kill(m.REWARD, self._draw.choice([0, 0, self._draw.uniform(0, 1.3 * START)]))

    def reward_freezes(self):
        return self._freeze(m.REWARD, SILENCE)

    def reward_sticks(self):
        return self._stick(m.REWARD, "workers")

    def trainer_dies(self):
        return self._kill(m.TRAINER)

    def trainer_freezes(self):
        if m.TRAINER in self._world.round.present:
            return self._freeze(m.TRAINER, STALL)
        return None

    def trainer_sticks(self):
        return self._stick(m.TRAINER, "saving")

    def controller_dies(self):
        self._world.round.close("crash")
        return True

    def controller_freezes(self):
        """It wakes to old news, so a role that hung just before may still be given up."""
        world, now, seconds = self._world, self._clock.now, self._draw.uniform(0, STALL)
        world.round.frozen_until = max(world.round.frozen_until or 0, now + seconds)
        world.excused |= {who: end + seconds for who, end in world.excused.items() if end > now}
        return True

    def pause(self):
        self._world.round.pause = "a time limit"
        return True

    def stop(self):
        self._world.stop = "the user"
        return True


FAULTS = [name for name in vars(Faults) if not name.startswith("_")]
WEIGHTS = [4 if name == "generator_dies" else 1 for name in FAULTS]


def draw_world(draw):
    job = Job(
        model="a/b",
        steps=draw.randint(1, 7),
        batch={"prompts": draw.randint(1, 3), "responses_per_prompt": 2},
        max_staleness=draw.randint(0, 4),
        generation={"interruptible": draw.random() < 0.7, "max_new_tokens": 16},
        checkpoint={"every_steps": draw.randint(1, 3), "every_minutes": draw.choice([0.05, 30])},
        environment=draw.choice([None, "tools.Tool"]),
        algorithm={"dynamic_sampling": draw.random() < 0.4},
        evaluation={"every_steps": draw.randint(1, 4), "responses_per_prompt": 2},
        timeouts={"silence_seconds": SILENCE, "stall_seconds": STALL, "start_seconds": START},
    )
    world = World(
        job,
        draw,
        generators=draw.randint(1, 4),
        rows=draw.randint(1, 9),
        held_out=draw.choice([0, 1, 3]),
        failure_rate=draw.choice([0, 0.08]),
        grades_whole_groups=draw.random() < 0.3,
    )
    for name in world.generators:
        world.away_until[name] = draw.choice([0, 0, 0, draw.uniform(0, STALL)])
    return world


def play(seed, trace=lambda *what: None):
    """Raises if a rule is broken. Returns how often each thing happened."""
    world = draw_world(draw := random.Random(seed))
    clock, faults, seen, armed = world.clock, Faults(world), Counter(), defaultdict(list)

    def strike(name, moment):
        if not world.round.outcome and getattr(faults, name)():
            trace(clock.now, "FAULT", name)
            world.progressed = clock.now
            world.counts.update([name, f"at {moment}", "faults"])

    def saw(role, message):
        trace(clock.now, role, message)
        held_out = getattr(message, "group", 0) < 0
        for moment in ("any", "evaluation" if held_out else MOMENT_OF.get(type(message))):
            seen[moment] += 1
            for name, seconds in armed.pop((moment, seen[moment]), ()):
                clock.at(clock.now + seconds, strike, name, moment)

    for moment in draw.choices([*MOMENTS], k=draw.randint(2, 5)):
        burst = armed[moment, draw.randint(1, MOMENTS[moment])]
        for name in draw.choices(FAULTS, WEIGHTS, k=draw.choice([1, 1, 2])):
            burst.append((name, draw.choice([0, 10 ** draw.uniform(-2.5, 0)])))
    world.saw = saw
    trace(0, world.job.model_dump(exclude_defaults=True), world.generators)
    world.play()
    return world.counts


def outcome(seed):
    try:
        return play(seed)
    except Exception as error:
        place = traceback.extract_tb(error.__traceback__)[-1]
        return f"{place.name}:{place.lineno} {error!r}"


def play_all(seeds):
    """What happened in all, and the failures by their seed."""
    with ProcessPoolExecutor() as pool:
        outcomes = dict(zip(seeds, pool.map(outcome, seeds, chunksize=50), strict=True))
    failures = {seed: said for seed, said in outcomes.items() if isinstance(said, str)}
    return sum((outcomes[seed] for seed in seeds if seed not in failures), Counter()), failures


if __name__ == "__main__":
    first, count = map(int, [*sys.argv[1:], 1][:2])
    if count == 1:
        play(first, lambda now, *what: print(f"{now:8.3f}", *what))
    else:
        counts, failures = play_all(range(first, first + count))
        print(
            dict(sorted(counts.items())), *(f"seed {s}: {e}" for s, e in failures.items()), sep="\n"
        )
        sys.exit(bool(failures))

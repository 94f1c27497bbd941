"""SIGKILL and SIGSTOP of each role in real runs. A seed fixes the job and the faults' order."""

import contextlib
import random
import time
from collections import Counter, defaultdict
from signal import SIGCONT, SIGKILL, SIGSTOP
from statistics import median
from typing import NamedTuple

import psutil
from support import LOW_TOKENS

from areal_hex.spec.run import Attempt
from chaos.runs import Run

ROLES = {"generator": 8, "reward": 4, "trainer": 4, "controller": 4}
LAYOUTS = [None, {"dp": 2}, None, {"tp": 2}, None, {"stages": ["box", "box"]}, None]
MOMENTS = ("any", "checkpoint", "update")
TIMEOUTS = {"start_seconds": 150, "silence_seconds": 6, "stall_seconds": 10}
PASS_SECONDS = 0.03
REWARD = (
    LOW_TOKENS.replace("score", "share")
    + """
import time

def score(response):
    time.sleep(0.005)
    return share(response)

class Tool:
    def step(self, response):
        return "w7 w8" if len(response) % 2 else None
"""
)


class Fault(NamedTuple):
    """`wakes` is when a stopped process is continued: `soon`, or once `given up`, as a zombie."""

    role: str
    signal: object
    moment: str
    wakes: str = "never"


class Result(NamedTuple):
    """`moment` is what was under way when the signal had been sent, whatever the aim was."""

    fault: Fault
    moment: str
    woken: bool
    seconds: float | None


def draw_fault(draw):
    (role,), sign = draw.choices([*ROLES], ROLES.values()), draw.choice([SIGKILL, SIGSTOP])
    wakes = draw.choice(["never", "never", "soon", "given up"]) if sign == SIGSTOP else "never"
    return Fault(role, sign, draw.choice(MOMENTS), wakes)


def draw_run(folder, model, draw, steps, **changes):
    job = {
        "generators": draw.choice([2, 2, 3]),
        "max_staleness": draw.choice([0, 1, 2, 4]),
        "generation": {"max_new_tokens": 48, "interruptible": draw.random() < 0.8},
        "checkpoint": {"every_steps": 2},
        "optimizer": {"lr": 0.002},
        "max_restarts": 10,  # faults come faster than checkpoints here
    }
    if draw.random() < 0.35:
        job["environment"] = "reward.py:Tool"
    if draw.random() < 0.35:
        job["data"] = {"train": "train.jsonl", "eval": "train.jsonl", "max_prompt_tokens": 16}
        job["evaluation"] = {"every_steps": 8, "responses_per_prompt": 1}
    return Run(
        folder, model, **{"reward": REWARD, "timeouts": TIMEOUTS} | job | changes, steps=steps
    )


def _saving(run):
    return set(run.folder.path.glob("drafts/*/step-*"))


def _updating(run, by):
    """Whether, at that time, no generator had the newest step's weights yet."""
    (last,) = [step for step in run.folder.steps() if step.time < by][-1:]
    swaps = [swap for name in run.generators for swap in run.said(name, "swapped")]
    return not any(last.time < s["time"] < by and s["version"] == last.step for s in swaps)


def _aim(run, moment, draw):
    """Returns false if the run ended first."""
    time.sleep(draw.uniform(0, 1.5))
    metrics = run.folder.metrics_file
    before, size = _saving(run), metrics.stat().st_size
    begun = {
        "any": lambda: True,
        "checkpoint": lambda: _saving(run) - before,
        "update": lambda: metrics.stat().st_size > size,
    }
    reached = run.wait(begun[moment], moment, every=0.002)
    time.sleep(draw.uniform(0, 0.01))
    return reached


def strike(run, fault, draw):
    """Sends one signal, and waits until the run has got over it. None if it had ended before."""
    names = {"generator": run.generators, "trainer": [f"trainer-{n}" for n in range(run.ranks)]}
    name, abandoned = draw.choice(names.get(fault.role, [fault.role])), _saving(run)
    victim = run.wait(lambda: run.process(name), name)
    if not (victim and _aim(run, fault.moment, draw)) or run.attempt.outcome():
        return None
    victim.send_signal(fault.signal)
    struck, saving = time.time(), _saving(run) - abandoned
    moment = "checkpoint" if saving else "any"
    if _updating(run, struck) and not (saving and fault.moment == "checkpoint"):
        moment = "update"

    def replaced():
        kind = "swapped" if fault.role == "generator" else "ready"
        lives = run.said("trainer-0" if fault.role in ("controller", "trainer") else name, kind)
        return next((s["time"] for s in lives if s["pid"] not in old and s["time"] > struck), None)

    old = {
        s["pid"] for n in (name, "trainer-0") for s in run.said(n, "started") if s["time"] < struck
    }
    this_round = Attempt(run.attempt.path, run.said(name, "started")[-1]["round"])
    dismissed = this_round.dismissal(name)
    if fault.wakes == "soon":
        time.sleep(draw.uniform(0.2, TIMEOUTS["silence_seconds"] / 3))
    elif fault.wakes == "given up":
        run.wait(
            lambda: this_round.round_outcome() or this_round.dismissal(name) != dismissed,
            f"verdict on {name}",
            every=0.002,
        )
    woken = False
    with contextlib.suppress(psutil.NoSuchProcess):
        if fault.wakes != "never" and victim.status() == psutil.STATUS_STOPPED:
            victim.send_signal(SIGCONT)
            woken = True
    back = time.time() if fault.wakes == "soon" else run.wait(replaced, f"new {name}")
    recovered = back and run.wait_for_step(since=back)
    return Result(fault, moment, woken, time.time() - struck if recovered else None)


def torment(run, faults, draw):
    """The faults that fell before the run's end, and what `Run.finish` checked."""
    results = []
    run.pace(PASS_SECONDS)
    with run:
        run.wait_for_generators()
        run.wait_for_step()
        for fault in faults:
            if len(run.folder.steps()) > run.job.steps - 4 or not (got := strike(run, fault, draw)):
                break
            results.append(got)
            print(f"  {fault.signal.name} {fault.role}, wakes {fault.wakes}:", *got[1:], flush=True)
        checked = run.finish()
    print(*(f"  {event.text}" for event in run.folder.events()), sep="\n", flush=True)
    return results, checked


def campaign(folder, model, seed, faults, steps):
    draw = random.Random(seed)
    run = draw_run(folder / str(seed), model, draw, steps, layout=LAYOUTS[seed % len(LAYOUTS)])
    print(f"seed {seed}: {run.folder.path}")
    return torment(run, [draw_fault(draw) for _ in range(faults)], draw)


def table(runs):
    """Of what `torment` returned for each."""
    rows = defaultdict(list)
    for result in (result for results, _ in runs for result in results):
        rows[result.fault.role, result.fault.signal.name].append(result)
    lines = [
        "role        signal   faults  "
        + "  ".join(MOMENTS)
        + "  woken soon  zombies  median s  most s"
    ]
    for (role, sign), some in sorted(rows.items()):
        moments = Counter(result.moment for result in some)
        counts = "  ".join(f"{moments[moment]:{len(moment)}}" for moment in MOMENTS)
        woken = Counter(result.fault.wakes for result in some if result.woken)
        seconds = [r.seconds for r in some if r.seconds and r.fault.wakes != "soon"] or [0]
        lines.append(
            f"{role:11} {sign:8} {len(some):6}  {counts}  {woken['soon']:10}  "
            f"{woken['given up']:7}  {median(seconds):8.1f}  {max(seconds):6.1f}"
        )
    tokens, updates = map(sum, zip(*(checked for _, checked in runs), strict=True))
    return "\n".join(
        [*lines, f"{len(runs)} runs, {tokens:,} tokens and {updates:,} updates checked"]
    )

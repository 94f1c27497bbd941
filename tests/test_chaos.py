"""Faults on purpose. Those marked `chaos` are the long ones; docs/chaos.md has their figures."""

import os
import subprocess
import sys

import pytest
from chaos import schedules
from support import ROOT

from areal_hex.controller import machine
from areal_hex.controller.evaluation import Evaluation
from areal_hex.controller.ledger import Ledger
from areal_hex.controller.rollouts import Rollouts
from areal_hex.controller.watchdog import Watchdog
from areal_hex.spec.records import LedgerState

slow, long = pytest.mark.slow, pytest.mark.chaos


def test_the_schedules_that_once_broke_a_rule():
    for seed in (52, 287, 427, 439, 573, 2262):
        schedules.play(seed)


@slow
@pytest.mark.parametrize("count", [400, pytest.param(10_000, marks=long)])
def test_no_schedule_of_faults_breaks_a_rule(count):
    counts, failures = schedules.play_all(range(count))
    print(dict(sorted(counts.items())))
    assert not failures, "to replay one: cd tests; python -m chaos.schedules SEED"
    assert all(counts[name] for name in schedules.FAULTS)


@slow
def test_a_schedule_replays_from_its_seed():
    def trace(hashes):
        script = "from chaos.schedules import play\nfor seed in range(20): play(seed, print)"
        environment = os.environ | {"PYTHONHASHSEED": hashes}
        return subprocess.check_output(
            [sys.executable, "-c", script], cwd=ROOT / "tests", env=environment
        )

    assert trace("1") == trace("2")


def looser(job, *rest, real=machine.Controller):
    return real(job.model_copy(update={"max_staleness": job.max_staleness + 1}), *rest)


def forgetful(ledger, real=Ledger.state):
    return LedgerState(real(ledger).version, real(ledger).issued)


@slow
@pytest.mark.parametrize(
    ("owner", "name", "fault", "complaint"),
    [
        (machine, "Controller", looser, "stale"),
        (Ledger, "state", forgetful, "a prompt skipped"),
        (Rollouts, "reported", lambda *_: None, "a response lost tokens"),
        (Rollouts, "grade_again", lambda *_: None, "reward was healthy"),
        (Rollouts, "rehouse", lambda *_: None, "stalled"),
        (Evaluation, "_release", lambda *_: None, "was healthy"),
        (Watchdog, "overdue", lambda *_: {}, "hangs unseen"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_the_checks_catch_a_fault_planted_in_the_controller(
    monkeypatch, owner, name, fault, complaint
):
    monkeypatch.setattr(owner, name, fault)
    assert any(complaint in str(schedules.outcome(seed)) for seed in range(100))

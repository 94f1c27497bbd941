"""Faults on purpose. Those marked `chaos` are the long ones; docs/chaos.md has their figures."""

import os
import random
import subprocess
import sys
import time
from signal import SIGKILL, SIGSTOP

import pytest
from chaos import halving, schedules, signals
from chaos.network import Network
from chaos.runs import Run
from support import ROOT, cli

from areal_hex.controller import machine
from areal_hex.controller.evaluation import Evaluation
from areal_hex.controller.ledger import Ledger
from areal_hex.controller.rollouts import Rollouts
from areal_hex.controller.watchdog import Watchdog
from areal_hex.spec.job import Timeouts
from areal_hex.spec.plan import load_plan
from areal_hex.spec.records import LedgerState
from areal_hex.wire.messages import Hello

slow, long = pytest.mark.slow, pytest.mark.chaos


def test_the_schedules_that_once_broke_a_rule():
    for seed in (2, 427, 439, 700, 4730):
        schedules.play(seed)


def test_a_life_between_two_ticks_restarts_the_wait_for_a_generator():
    watchdog, missing = Watchdog(Timeouts(start_seconds=10)), {machine.ANY_GENERATOR}
    watchdog.overdue(missing, (), {}, now=0)
    watchdog.heard("generator-0", Hello("{}"))
    assert not watchdog.overdue(missing, (), {}, now=11)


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


@slow
def test_a_run_finishes_although_its_roles_are_killed_and_stopped(tmp_path, tiny_model):
    draw = random.Random(0)
    run = signals.draw_run(tmp_path, tiny_model(), draw, 40, generators=2, max_staleness=1)
    faults = [
        signals.Fault("controller", SIGKILL, "checkpoint"),
        signals.Fault("reward", SIGSTOP, "any", "soon"),
        signals.Fault("generator", SIGKILL, "update"),
    ]
    results, (tokens, updates) = signals.torment(run, faults, draw)
    assert len(results) == len(faults) and tokens and updates


@slow
@long
def test_a_hundred_signals(tmp_path, tiny_model):
    runs = []
    while left := 100 - sum(len(results) for results, _ in runs):
        runs.append(signals.campaign(tmp_path, tiny_model(), len(runs), min(left, 15), steps=100))
        assert runs[-1][0], "the run ended before its first fault"
    print(signals.table(runs))


@slow
@long
def test_signals_with_sglang(tmp_path, tiny_model, sglang_python):
    draw, timeouts = random.Random(0), {"silence_seconds": 15, "stall_seconds": 60}
    changes = {"generators": 1, "sglang": sglang_python, "timeouts": timeouts}
    run = signals.draw_run(tmp_path, tiny_model(), draw, 40, **changes)
    faults = [
        signals.Fault("generator", SIGKILL, "update"),
        signals.Fault("generator", SIGSTOP, "any"),
        signals.Fault("trainer", SIGKILL, "checkpoint"),
    ]
    results, checked = signals.torment(run, faults, draw)
    print(signals.table([(results, checked)]))
    assert len(results) == len(faults)


@pytest.fixture
def network():
    if os.geteuid():
        pytest.skip("network namespaces need root")
    with Network(generators=2) as made:
        yield made


def networked(folder, model, network, steps, **changes):
    job = {"timeouts": signals.TIMEOUTS, "checkpoint": {"every_steps": 2}} | changes
    run = Run(folder, model, 2, prefix=network.prefix, steps=steps, optimizer={"lr": 0.002}, **job)
    run.pace(0.15)
    return run


def lives(run, name):
    return len(run.said(name, "started"))


@slow
@long
@pytest.mark.parametrize("host", ["generator-0", "trainer-0"])
def test_partitions_and_a_slow_link_are_recovered_from(tmp_path, tiny_model, network, host):
    def rejoined(after):
        assert run.wait(lambda: run.said("generator-0", "swapped")[-1]["time"] > after, "weights")
        assert run.wait_for_step(since=after)
        return f"{time.time() - after:.1f} s"

    with networked(tmp_path, tiny_model(), network, steps=90) as run:
        run.wait_for_generators()
        run.wait_for_step()
        with network.partition(host):
            time.sleep(2)
        print(f"\n{host}, cut off for 2 s: back after", rejoined(time.time()))
        with network.slow(host, kbit_per_s=500):
            began = time.time()
            time.sleep(20)
            print("on a slow link for 20 s: weights and a step after", rejoined(time.time()))
            print("steps meanwhile:", sum(step.time > began for step in run.folder.steps()))
        assert lives(run, host) == 1 and not run.folder.events()

        with network.partition(host):
            began = time.time()
            (event, *_) = run.wait(run.folder.events, "verdict")
            print(f"cut off for 30 s: after {event.time - began:.1f} s,", event.text)
            time.sleep(max(began + 30 - time.time(), 0))
            went_on = run.folder.steps()[-1].time > event.time
        print("back after", rejoined(time.time()))
        assert host.removesuffix("-0") in event.text and "timeouts." in event.text
        assert lives(run, host) > 1
        assert host == "trainer-0" or (went_on and lives(run, "trainer-0") == 1)
        run.finish()


@slow
@long
@pytest.mark.parametrize("hosts", [["generator-0", "generator-1"], ["trainer-0"]], ids=" ".join)
def test_a_partition_that_never_heals_ends_the_run_with_its_cause(
    tmp_path, tiny_model, network, hosts
):
    timeouts = signals.TIMEOUTS | {"start_seconds": 60}
    with networked(
        tmp_path, tiny_model(), network, 10_000, timeouts=timeouts, max_restarts=1
    ) as run:
        run.wait(lambda: len(run.folder.steps()) > 2, "steps")
        began = time.time()
        for host in hosts:
            network.cut(host)
        status = run.end()
    print(f"\nended after {run.attempt.outcome().time - began:.0f} s:", status["cause"])
    assert status["state"] == "failed" and status["checkpoint"] >= 2
    assert hosts[0].removesuffix("-0") in status["cause"] and "timeouts." in status["cause"]
    assert hosts == ["trainer-0"] or status["checkpoint"] == status["step"]


@slow
@long
def test_losing_half_the_generators_costs_their_last_tokens(tmp_path):
    from tiny import save_model

    # Among so many words, most responses never draw the one that ends them.
    shape = {"vocab_size": 8192, "num_hidden_layers": 1, "max_position_embeddings": 2048}
    model = save_model("qwen2", tmp_path / "model", "cpu", **shape)
    job = {
        "batch": {"prompts": 4, "responses_per_prompt": 2},
        "generation": {"max_new_tokens": 1200},
        "max_staleness": 0,
    }
    run = Run(tmp_path, model, generators=4, steps=3, **job)
    loss = halving.real(run, seconds=120 + random.random())
    print(f"\n{loss}: {loss.share:.2%}")
    assert lives(run, "trainer-0") == lives(run, "controller") == 1
    assert loss.generated_again >= 0 and loss.share < 0.01


@slow
@long
def test_losing_half_the_generators_of_the_7b_recipe_in_the_simulator(tmp_path):
    cli("plan", "r1-distill-7b", "--cluster", "paper", "-o", tmp_path / "plan.json")
    loss = halving.simulated(load_plan(tmp_path / "plan.json"), seed=0, steps=6)
    print(f"\n{loss}: {loss.share:.2%}")
    assert 0 < loss.share < 0.01

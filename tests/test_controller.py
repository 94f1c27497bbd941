"""The controller's decisions, one by one. test_chaos.py plays whole runs against it."""

import itertools
import math

import pytest

from areal_hex.controller.epochs import shuffled
from areal_hex.controller.evaluation import HeldOut, pass_at_k
from areal_hex.controller.ledger import Ledger
from areal_hex.controller.machine import (
    Controller,
    End,
    Evaluated,
    Send,
)
from areal_hex.controller.router import Replica, Router
from areal_hex.controller.watchdog import Watchdog
from areal_hex.spec.job import Job, Timeouts
from areal_hex.spec.records import GroupRecord, LedgerState, StepRecord
from areal_hex.wire import messages as m


def test_each_epoch_has_every_row_once_in_its_own_order():
    first, second = (
        [shuffled(range(50), 7)(n)[0] for n in range(start, start + 50)] for start in (0, 50)
    )
    assert sorted(first) == sorted(second) == list(range(50)) and first != second


def admit_all(ledger, version):
    admitted = []
    while ledger.room(version):
        admitted.append(ledger.admit(version))
    return admitted


def take_batch(ledger):
    ledger.place()
    return ledger.close_batch()


def test_the_gate_opens_as_far_as_the_bound_allows_and_no_further():
    ledger = Ledger(batch=4, max_staleness=2, steps=100, state=LedgerState())
    groups = admit_all(ledger, 0)
    assert len(groups) == 12
    ledger.give_back(groups[0])
    assert len(admit_all(ledger, 0)) == 1
    for group in groups[1:5]:
        ledger.mark_ready(group)
    assert take_batch(ledger) == groups[1:5]
    assert not ledger.room(0) and len(admit_all(ledger, 1)) == 4


def test_a_batch_waits_for_a_slow_group_at_its_deadline():
    ledger = Ledger(batch=2, max_staleness=1, steps=100, state=LedgerState())
    slow, *others = admit_all(ledger, 0)
    for group in others:
        ledger.mark_ready(group)
    assert take_batch(ledger) == others[:2], "it may be overtaken while there is time"
    for group in admit_all(ledger, 1):
        ledger.mark_ready(group)
    assert ledger.place() == [others[2]], "it goes ahead, and younger ones stay out"
    assert take_batch(ledger) is None
    ledger.mark_ready(slow)
    assert sorted(take_batch(ledger)) == [slow, others[2]]


def test_work_follows_what_generators_deliver_and_not_the_plan():
    true_rates = {"slow": 10, "fast": 30}
    replicas = {"slow": Replica(30, 1000, version=0), "fast": Replica(10, 1000, version=0)}
    router = Router(replicas, group_size=1, horizon=30)
    for _ in range(300):
        while sum(replica.running for replica in replicas.values()) < 200:
            router.assign(0, lambda version: 1)
        held = replicas["fast"].running
        router.pass_time(1)
        for name, tokens in true_rates.items():
            for _ in range(tokens // 10):
                router.delivered(name, 10)
    assert held == pytest.approx(150, abs=3)


def test_the_first_generator_with_new_weights_leaves_the_others_their_share():
    replicas = {"early": Replica(10, 1000, version=1), "late": Replica(30, 1000, version=0)}
    router = Router(replicas, group_size=2, horizon=30)
    ledger = Ledger(batch=40, max_staleness=0, steps=100, state=LedgerState(version=1))

    def loads():
        while router.assign(1, ledger.room):
            ledger.admit(1)
        return [replica.running for replica in replicas.values()]

    assert loads() == [20, 0]
    replicas["late"].version = 1
    assert loads() == [20, 60]


@pytest.mark.parametrize("ended_by", ["the time", "the late group"])
def test_new_groups_wait_an_average_step_while_the_trainer_waits_for_a_late_one(ended_by):
    job = Job(model="a/b", batch={"prompts": 1, "responses_per_prompt": 2}, max_staleness=1)
    name = m.generator_name(0)
    router = Router({}, group_size=2, horizon=30)
    controller = Controller(job, router, lambda number: (0, 0, b""), LedgerState(), math.inf)

    def finish(group, now):
        for index in range(2):
            response = m.Response(b"", b"", [(controller.version, 1)], False)
            controller.handle(name, m.Generated(group, index, response), now)
            controller.handle(m.REWARD, m.Graded(group, index, 0), now)

    def started():
        return sum(isinstance(getattr(e, "message", 0), m.Generate) for e in controller.effects)

    controller.join(name, Replica(1, 100, lambda running: running), 0)
    for role in (m.REWARD, m.TRAINER):
        controller.handle(role, m.Hello(), 0)
    controller.handle(name, m.Synced(0), 0)
    for group, now in enumerate((100, 200, 220)):
        finish(group, now)
        controller.handle(m.TRAINER, m.Trained(0, 0, 0, None, 0), now)
        controller.handle(name, m.Synced(controller.version), now)
    controller.tick(259, 39)
    assert started() == 4, "the last two steps took 60 s on average"
    if ended_by == "the time":
        controller.tick(260, 1)
    else:
        finish(3, 259)
    assert started() == 5


def sent(controller, kind):
    found = [e for e in controller.effects if isinstance(getattr(e, "message", None), kind)]
    controller.effects.clear()
    return found


def started(job, speeds, early_tokens=math.inf, held_out=None):
    replicas = {
        m.generator_name(index): Replica(1, 100, lambda running, speed=speed: 1 / speed)
        for index, speed in enumerate(speeds)
    }
    router = Router({}, job.batch.responses_per_prompt, horizon=30)
    controller = Controller(
        job, router, lambda n: (n, 0, b""), LedgerState(), early_tokens, held_out
    )
    for name, replica in replicas.items():
        controller.join(name, replica, 0)
    for role in (m.REWARD, m.TRAINER):
        controller.handle(role, m.Hello(), 0)
    for name in replicas:
        controller.handle(name, m.Synced(0), 0)
    return controller


def tokens(count, **more):
    return m.Response(bytes(4 * count), bytes(4 * count), [(0, count)], False, **more)


@pytest.mark.parametrize(("speeds", "after"), [((1, 2), 1), ((1, 1), 160)], ids=["card", "fault"])
def test_a_straggler_moves_with_its_tokens_to_a_faster_generator(speeds, after):
    batch, generation = {"prompts": 2, "responses_per_prompt": 2}, {"max_new_tokens": 100}
    job = Job(model="a/b", batch=batch, max_staleness=0, generation=generation)
    controller, (slow, fast) = started(job, speeds), map(m.generator_name, (0, 1))
    for index in range(2):
        controller.handle(fast, m.Generated(1, index, tokens(1)), 0)
    controller.tick(0, 0.9 * (after - 1))
    if after > 1:
        assert not sent(controller, m.Recall), "as far as anyone can tell, it is just a long one"
        controller.tick(0, 0.1 * after)
    assert sent(controller, m.Recall) == [Send(slow, m.Recall(0))]
    controller.handle(slow, m.Generated(0, 0, tokens(5)), 0)
    controller.handle(slow, m.Generated(0, 1, begun := tokens(7, unfinished=True)), 0)
    assert controller.waiting_for()[fast] == "1 responses"
    assert sent(controller, m.Generate) == [Send(fast, m.Generate(0, b"", 0, {1: begun}))]


def test_the_trainer_starts_early_once_it_has_enough_to_work_on():
    job = Job(model="a/b", batch={"prompts": 3, "responses_per_prompt": 1}, max_staleness=0)
    controller, orders = started(job, [1], early_tokens=10), []
    for group in range(3):
        controller.handle(m.generator_name(0), m.Generated(group, 0, tokens(6)), 0)
        controller.handle(m.REWARD, m.Graded(group, 0, 0), 0)
        orders.append([type(e.message) for e in sent(controller, m.Group | m.Prepare | m.Train)])
    assert orders == [[m.Group], [m.Group, m.Prepare], [m.Group]]
    controller.handle(m.TRAINER, m.Prepared(), 0)
    assert sent(controller, m.Train)


def answer(controller, group, rewards, lengths=None, on="generator-0", version=0):
    for index, reward in enumerate(rewards):
        count = lengths[index] if lengths else 1
        response = m.Response(bytes(4 * count), bytes(4 * count), [(version, count)], False)
        controller.handle(on, m.Generated(group, index, response), 0)
        grade = m.GradingFailed(group, index, "slow", "timeout")
        if reward is not None:
            grade = m.Graded(group, index, reward, {"half": reward / 2})
        controller.handle(m.REWARD, grade, 0)


def effects_of(controller, kind):
    return [effect for effect in controller.effects if isinstance(effect, kind)]


def test_a_step_reports_the_graders_scores_and_trains_on_penalised_ones():
    algorithm = {"dynamic_sampling": True, "overlong_penalty": 0.5, "overlong_share": 0.2}
    batch, generation = {"prompts": 1, "responses_per_prompt": 3}, {"max_new_tokens": 100}
    controller = started(
        Job(model="a/b", batch=batch, algorithm=algorithm, generation=generation), [1]
    )
    answer(controller, 0, [1, 1, 1], [10, 90, 100])
    answer(controller, 1, [1, None, None])
    answer(controller, 2, [1, 1, 0], [80, 90, 100])
    controller.handle(m.TRAINER, m.Trained(0, 0, 0, None, 0), 0)
    outcomes = [group.outcome for group in effects_of(controller, GroupRecord)]
    assert outcomes == ["filtered", "failed", "trained"]
    (step,) = effects_of(controller, StepRecord)
    assert (step.reward_mean, step.reward_parts) == (5 / 6, {"half": 5 / 12})
    assert (step.response_tokens, step.filtered_groups, step.failed_groups) == (270, 1, 1)
    assert step.grading_failures == {"timeout": 2}
    assert sent(controller, m.Group)[0].message.rewards == [1, 0.75, -0.5]


def test_a_run_that_filters_everything_saves_and_ends_with_the_reason():
    batch = {"prompts": 1, "responses_per_prompt": 2}
    controller = started(Job(model="a/b", batch=batch, algorithm={"dynamic_sampling": True}), [1])
    answer(controller, 0, [0, 1])
    controller.handle(m.TRAINER, m.Trained(0, 0, 0, None, 0), 0)
    for group in range(1, 257):
        assert not sent(controller, m.Save)
        answer(controller, group, [1, 1])
    assert not effects_of(controller, End) and sent(controller, m.Save)
    controller.handle(m.TRAINER, m.Saved(), 0)
    ((state, cause, _),) = effects_of(controller, End)
    assert state == "failed" and "filtered 256 groups in a row" in cause


def test_no_reward_is_overdue_while_a_response_of_its_group_still_runs():
    job = Job(model="a/b", batch={"prompts": 1, "responses_per_prompt": 2}, max_staleness=0)
    controller = started(job, [1])
    for index, owing in enumerate(("generator-0", m.REWARD)):
        controller.handle("generator-0", m.Generated(0, index, tokens(1)), 0)
        assert list(controller.waiting_for()) == [owing]


def test_the_trainer_steps_on_while_one_generator_keeps_the_evaluated_weights():
    job = Job(model="a/b", batch={"prompts": 1, "responses_per_prompt": 2}, max_staleness=0)
    controller = started(job, [1, 1], held_out=HeldOut(range(3), lambda row: b"", lambda row: "x"))
    assert [e.role for e in sent(controller, m.Generate)] == ["generator-0", *["generator-1"] * 3]
    for version in range(5):
        answer(controller, version, [0, 1], version=version)
        controller.handle(m.TRAINER, m.Trained(0, 0, 0, None, 0), 0)
        assert [e.role for e in sent(controller, m.Sync)] == [m.TRAINER, "generator-0"]
        controller.handle("generator-0", m.Synced(version + 1), 0)
    for row, rewards in enumerate(([1, 1, 0, 0.5], [0, 0, 0, 0], [1, 1, 1, None])):
        answer(controller, -1 - row, rewards, on="generator-1")
    ((record,),) = (effect.records for effect in effects_of(controller, Evaluated))
    assert (record.step, record.rows, record.failed_rows, record.accuracy) == (0, 3, 1, 0.25)
    assert record.pass_at == pytest.approx({1: 1 / 4, 2: 5 / 12, 4: 1 / 2})
    assert sent(controller, m.Sync) == [Send("generator-1", m.Sync(5))]


@pytest.mark.parametrize(("passed", "k"), [(0, 3), (2, 1), (2, 3), (5, 2), (1, 6)])
def test_pass_at_k_is_the_share_of_all_draws_that_hold_a_pass(passed, k):
    draws = [min(draw) < passed for draw in itertools.combinations(range(6), k)]
    assert pass_at_k(6, passed, k) == pytest.approx(sum(draws) / len(draws))


def test_stragglers_do_not_pile_up_on_a_generator_that_is_full():
    job = Job(model="a/b", batch={"prompts": 100, "responses_per_prompt": 4}, max_staleness=0)
    controller = started(job, [3, 1, 1, 1])
    controller.tick(0, 0)
    assert 0 < len(sent(controller, m.Recall)) <= 25, "at twice its limit it is no faster"


def test_nobody_idles_for_a_generator_that_is_slow_to_get_weights():
    router = Router({"a": Replica(1, 9, version=1), "b": Replica(1, 9, version=0)}, 2, horizon=30)
    assert router.assign(1, lambda version: version) == "a"


def test_a_lost_generators_responses_carry_on_from_the_tokens_that_it_reported():
    job = Job(model="a/b", batch={"prompts": 1, "responses_per_prompt": 2}, max_staleness=0)
    controller, name = started(job, [1]), m.generator_name(0)
    for part in (tokens(3), tokens(2)):
        controller.handle(name, m.Pulse([(0, 1, part)]), 0)
    controller.handle(name, m.Gone(), 0)
    assert controller.missing == {"a generator"} and not effects_of(controller, End)
    controller.effects.clear()
    controller.join("generator-7", Replica(1, 100), 0)
    assert not sent(controller, m.Generate), "it has no weights yet"
    controller.handle("generator-7", m.Synced(0), 0)
    begun = {0: m.NOT_BEGUN, 1: tokens(5, unfinished=True)}
    assert sent(controller, m.Generate) == [Send("generator-7", m.Generate(0, b"", 0, begun))]


def test_a_checkpoint_falls_due_by_the_clock():
    batch = {"prompts": 1, "responses_per_prompt": 2}
    controller = started(Job(model="a/b", batch=batch, checkpoint={"every_minutes": 2}), [1])
    answer(controller, 0, [0, 1])
    controller.handle(m.TRAINER, m.Trained(0, 0, 0, None, 0), 119)
    assert not sent(controller, m.Save)
    controller.tick(120, 1)
    assert sent(controller, m.Save) == [Send(m.TRAINER, m.Save(1))]


def test_a_failed_save_is_tried_once_more_at_a_stop():
    batch = {"prompts": 1, "responses_per_prompt": 2}
    controller = started(Job(model="a/b", batch=batch, checkpoint={"every_steps": 1}), [1])
    answer(controller, 0, [0, 1])
    controller.handle(m.TRAINER, m.Trained(0, 0, 0, None, 0), 0)
    assert sent(controller, m.Save)
    controller.handle(m.TRAINER, m.Saved("no room"), 0)
    assert not sent(controller, m.Save)
    controller.stop(End("stopped"))
    assert not effects_of(controller, End) and sent(controller, m.Save)
    controller.handle(m.TRAINER, m.Saved("no room"), 0)
    assert effects_of(controller, End) and not sent(controller, m.Save)


def test_a_deadline_names_the_role_and_what_it_owes():
    watchdog = Watchdog(Timeouts(start_seconds=50, stall_seconds=10, silence_seconds=6))
    for now, late in ((100, set()), (149, set()), (151, {"a generator"})):
        assert set(watchdog.overdue({"a generator"}, (), {}, now)) == late

    owed = {"trainer": "step 3", "generator-0": "8 responses", "generator-1": "2 responses"}
    for now in range(200, 300, 5):  # slow, but moving
        for role in owed:
            watchdog.heard(role, m.Alive())
        assert not watchdog.overdue((), owed, owed, now)
    watchdog.heard("trainer", m.Alive())
    watchdog.heard("generator-0", m.Pulse())
    assert watchdog.overdue((), owed, owed, 302) == {
        "generator-1": "silent for 6 s (timeouts.silence_seconds)"
    }
    assert "no progress on 8 responses" in watchdog.overdue((), owed, owed, 306)["generator-0"]
    assert list(watchdog.overdue((), owed, owed, 400)) == ["trainer"]

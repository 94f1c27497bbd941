"""The controller's files, against older controllers, damage and a full disk."""

import contextlib
import itertools
import os
import shutil
import threading
from pathlib import Path

import pytest
from support import plan_for, read_lines

from areal_hex.controller.history import MOST_FAILED_SAVES, History
from areal_hex.spec.drafts import INDEX, Drafts
from areal_hex.spec.errors import RunError
from areal_hex.spec.records import EvaluationRecord, GroupRecord, LedgerState, StepRecord
from areal_hex.spec.run import Attempt, RunFolder


@pytest.fixture(scope="module")
def plan(tiny_model):
    data = {"train": "/t.jsonl", "eval": "/e.jsonl", "max_prompt_tokens": 16}
    return plan_for(tiny_model(), "cpu", gpus=1, data=data, generation={"max_new_tokens": 8})


def new_run(folder, plan):
    run = RunFolder(folder)
    run.plan_file.write_text(plan.to_json())
    return run, run.new_attempt(1)


def later(attempt):
    return Attempt(attempt.path, attempt.round + 1)


def step(history, number):
    history.append(GroupRecord(number, 0, "trained", number, 0))
    history.append(StepRecord(number, *[0] * 15))
    history.add_evaluation([EvaluationRecord(number, 0, "e", 1, 0)])


def save(history, number, failure=None):
    step(history, number)
    history.begin_checkpoint(LedgerState(number, number))
    history.commit_checkpoint(number, failure)


def recorded(run):
    """The steps in the histories, which must agree, and those that have a checkpoint."""
    files = (run.metrics_file, run.groups_file, run.evaluations_file)
    (steps,) = {tuple(line["step"] for line in read_lines(file)) for file in files}
    return list(steps), [int(path.name[5:]) for path in run.saved_checkpoints()]


@pytest.mark.parametrize("successor", [later, lambda attempt: attempt.run.new_attempt(10)])
def test_a_controller_that_wakes_up_changes_nothing(successor, tmp_path, plan):
    run, first = new_run(tmp_path, plan)
    old = History(first)
    save(old, 1)
    step(old, 2)
    old.begin_checkpoint(LedgerState(2))
    new = History(second := successor(first))
    assert new.start.ledger == LedgerState(1, 1) and recorded(run) == ([1], [1])
    save(new, 2)
    save(new, 3)

    step(old, 3)
    for act in (
        lambda: old.commit_checkpoint(2),
        lambda: save(old, 4),
        lambda: old.end("finished"),
        lambda: History(first),
        lambda: History(second),
    ):
        with pytest.raises(RunError, match=r"controller has (taken over|claimed)"):
            act()
    for change in (Drafts(first).discard, lambda saved: Drafts(first).set_aside(saved, "")):
        with pytest.raises(FileNotFoundError):
            change(run.checkpoint(3))
    assert recorded(run) == ([1, 2, 3], [2, 3])
    assert not (first.outcome() or second.outcome() or run.events())
    new.end("finished")
    assert second.outcome().state == "finished"
    assert [path.name for path in tmp_path.glob("drafts/*/*")] == ["outcome.json"]


class Woken(Exception):
    pass


def before_call(monkeypatch, number, act):
    """Runs `act` just before this thread's nth change to the file system, or look at it."""
    calls, thread = itertools.count(), threading.current_thread()

    def wrapped(real):
        def call(*arguments, **options):
            if threading.current_thread() is thread and next(calls) == number:
                act()
            return real(*arguments, **options)

        return call

    for name in ("mkdir", "rmdir", "rename", "replace", "link", "listdir", "pwrite", "fsync"):
        monkeypatch.setattr(os, name, wrapped(getattr(os, name)))
    return calls


@pytest.mark.slow
def test_a_controller_may_be_overtaken_between_any_two_system_calls(tmp_path, plan, monkeypatch):
    monkeypatch.setattr(os, "fsync", lambda _: None)  # for speed
    for moment in itertools.count():
        (folder := tmp_path / str(moment)).mkdir()
        run, first = new_run(folder, plan)
        save(History(first), 1)
        wanted = []

        def overtake(run=run, first=first, wanted=wanted):
            new = History(later(later(first)))
            save(new, (saved := new.start.ledger.version) + 1)
            wanted += [list(range(1, saved + 2)), [saved, saved + 1], first.outcome()]

        with pytest.MonkeyPatch.context() as patch, contextlib.suppress(RunError, OSError):
            before_call(patch, moment, overtake)
            old = History(later(first))
            save(old, 2)
            save(old, 3)
            old.end("finished")
        if not wanted:
            break
        assert [*recorded(run), first.outcome()] == wanted, moment
    assert moment > 40


def test_a_controller_whose_round_has_ended_cannot_end_the_run(tmp_path, plan):
    history = History(attempt := new_run(tmp_path, plan)[1])
    attempt.end_round("failed", "the controller is silent")
    with pytest.raises(RunError, match="round has ended"):
        history.end("failed", "everybody else is silent")
    assert not attempt.outcome()


def test_pruning_waits_for_a_safe_checkpoint_and_holds_nothing_up(tmp_path, plan, monkeypatch):
    run, attempt = new_run(tmp_path, plan)
    history, synced, free, fsync = History(attempt), [], threading.Event(), os.fsync
    save(history, 1)
    save(history, 2)

    def note(descriptor):
        synced.append((Path(f"/proc/self/fd/{descriptor}").resolve().name, recorded(run)[1]))
        fsync(descriptor)

    monkeypatch.setattr(shutil, "rmtree", lambda *_, **__: free.wait(60))
    monkeypatch.setattr(os, "fsync", note)
    save(history, 3)
    assert list(tmp_path.glob("drafts/*/discarded-*/ledger.json")) and not free.set()
    before = {name for name, saved in synced if saved == [1, 2]}
    assert before >= {"metrics.jsonl", "groups.jsonl", "ledger.json", "trainer", "step-00000003"}
    assert synced[-1] == ("checkpoints", [1, 2, 3]) and recorded(run)[1] == [2, 3]


def test_a_crash_at_any_moment_leaves_a_whole_final_model(tmp_path, plan):
    def write(folder, files):
        folder.mkdir()
        for name in files:
            (folder / name).touch()
        (folder / INDEX).write_text(" ".join(files))

    def crash():
        raise Woken

    old, new = ["model-1.safetensors", "model-2.safetensors"], ["model-b-1.safetensors"]
    for moment in itertools.count():
        (folder := tmp_path / str(moment)).mkdir()
        run, attempt = new_run(folder, plan)
        (drafts := Drafts(attempt)).claim()
        write(run.final, old)
        write(drafts.path / "final", new)
        with pytest.MonkeyPatch.context() as patch, contextlib.suppress(Woken):
            before_call(patch, moment, crash)
            drafts.replace_model(drafts.path / "final", run.final)
            break
        assert all((run.final / name).exists() for name in (run.final / INDEX).read_text().split())
    assert moment > 4 and sorted(os.listdir(run.final)) == [*new, INDEX]


def test_a_damaged_ledger_is_named_and_the_run_goes_back(tmp_path, plan):
    run, attempt = new_run(tmp_path, plan)
    history = History(attempt)
    save(history, 1)
    save(history, 2)
    (run.checkpoint(2) / "ledger.json").write_bytes(b'{"form')
    with run.metrics_file.open("ab") as file:
        file.write(b'{"step": 3, "ti')
    assert run.last_checkpoint() == History(later(attempt)).start
    assert recorded(run) == ([1], [1]) and "step-00000002 is damaged" in run.events()[0].text

    (run.checkpoint(1) / "ledger.json").unlink()
    with pytest.raises(RunError, match="none before it"):
        History(later(later(attempt)))
    assert recorded(run) == ([1], [1]) and "step-00000001 is damaged" in attempt.outcome().cause


def test_training_outlasts_failed_saves_within_a_bound(tmp_path, plan):
    run, attempt = new_run(tmp_path, plan)
    history, steps = History(attempt), itertools.count(1)
    for failure in ["quota"] * (MOST_FAILED_SAVES - 1) + [None] + ["quota"] * 2:
        save(history, next(steps), failure)
    assert not attempt.outcome() and len(run.events()) == 4
    with pytest.raises(RunError, match=r"3 saves in a row failed; step 6 .* quota"):
        save(history, next(steps), "quota")
    assert attempt.outcome().state == "failed" and recorded(run)[1] == [3]

    history = History(attempt := run.new_attempt(2))
    save(history, 4, "quota")
    history.end_round("stopped", "the time limit")
    assert attempt.outcome().state == "failed" and "step 4 could not" in attempt.outcome().cause


def test_lines_that_the_file_system_drops_are_back_in_the_next_checkpoint(tmp_path, plan):
    run, attempt = new_run(tmp_path, plan)
    save(history := History(attempt), 1)
    saved = run.metrics_file.stat().st_size
    step(history, 2)
    os.truncate(run.metrics_file, saved)
    step(history, 3)
    assert b"\0" in run.metrics_file.read_bytes() and run.steps_if_readable() == []
    save(history, 4)
    assert recorded(run) == ([1, 2, 3, 4], [1, 4])


def fill(disk):
    with contextlib.suppress(OSError), (disk / "filler").open("ab") as file:
        file.write(bytes(shutil.disk_usage(disk).total))
    return disk / "filler"


def test_a_full_disk_loses_nothing_tears_no_line_and_is_the_cause(small_disk, plan):
    run, attempt = new_run(small_disk, plan)
    history = History(attempt)
    save(history, 1)
    filler = fill(small_disk)
    for number in range(2, 200):
        step(history, number)
    assert 1 < len(read_lines(run.metrics_file)) < 199
    filler.unlink()
    save(history, 200)
    assert recorded(run) == (list(range(1, 201)), [1, 200])

    fill(small_disk)
    with pytest.raises(RunError):
        for number in range(201, 204):
            save(history, number)
    assert "the disk is full" in attempt.outcome().cause
    with pytest.raises(RunError, match="No space left"):
        History(run.new_attempt(2))
    filler.unlink()
    history = History(attempt := run.new_attempt(3))
    fill(small_disk)
    with pytest.raises(RunError), history.ending_if_disk_is_full():
        history.end_round("failed", "the trainer died")
    assert "is full" in attempt.outcome().cause
    assert recorded(run) == (list(range(1, 201)), [1, 200])

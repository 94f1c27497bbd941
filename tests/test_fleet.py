"""Days of queueing and outages, in virtual time. test_slurm_faults.py has the real SLURM."""

import errno
import itertools
import math
import os
import time

import pytest
from support import events_of

from areal_hex.launcher import rounds, sbatch, slurm
from areal_hex.launcher.fleet import Fleet
from areal_hex.launcher.liveness import Pulse, unreported_death
from areal_hex.spec.job import Job
from areal_hex.spec.records import Allocation, Launch, NodeRecord, Process, ProcessId
from areal_hex.spec.run import Attempt, RunFolder, write_record

HOUR = 3600
LIMIT = 4 * HOUR


class Site:
    """A trainer's job and a generator's, each of which always queues for the same time."""

    def __init__(self, folder, patch, hours):
        self.now, self.waits, self.refuses = 0.0, dict(zip("TG", hours, strict=True)), False
        self.jobs, self.behind, self.ids = {}, {}, itertools.count(1)
        self.held = dict.fromkeys(("T", "G", "both"), 0.0)
        self.attempt, self.stalled = RunFolder(folder).new_attempt(1), 0
        patch.setattr(time, "time", lambda: self.now)
        patch.setattr(os, "fsync", lambda _: None)
        patch.setattr(sbatch, "submit", self.submit)
        patch.setattr(slurm, "states", lambda jobs: {k: s for k, (_, s) in self.jobs.items()})
        patch.setattr(slurm, "cancel", lambda jobs: [self.jobs.pop(j.job_id, 0) for j in jobs])
        patch.setattr(slurm, "ask", lambda *command: self.requeue(command[-1]))
        patch.setattr(Attempt, "latest_nodes", lambda _, jobs: self.agents(jobs))
        sizes = {"cpus_per_node": 1, "memory_gb_per_node": 1}
        jobs = [
            Allocation(name=name, pool=name, nodes=[[Process(role, role, 0, [])]], **sizes)
            for name, role in (("T", "trainer"), ("G", "generator"))
        ]
        self.launch = Launch("slurm", 0, jobs, ProcessId("", 0, 0))
        for job in jobs:
            self.submit(self.attempt, job)
        write_record(self.attempt.launch_file, self.launch)
        self.pulse = Pulse(math.inf)
        self.fleet = Fleet(self.attempt, Job(model="m"), "own", self)

    @property
    def steady(self):
        return self.pulse.steady

    def submit(self, attempt, job, dependency=""):
        if self.refuses:
            raise slurm.SlurmError("Socket timed out")
        job.job_id = str(next(self.ids))
        self.behind[job.job_id] = dependency.removeprefix("after:")
        self.jobs[job.job_id] = job.name, slurm.JobState("PENDING")

    def change(self, job_id, **changes):
        name, state = self.jobs[job_id]
        self.jobs[job_id] = name, state._replace(**changes)

    def requeue(self, job_id):
        restarts = self.jobs[job_id][1].restarts + 1
        self.change(job_id, state="PENDING", eligible=self.now, restarts=restarts)

    def agents(self, jobs):
        for job in jobs:
            if job.job_id in self.jobs and (state := self.jobs[job.job_id][1]).running:
                yield NodeRecord(
                    *(job.name, "", state.start, self.now - self.stalled, {}, job.job_id),
                    restarts=state.restarts,
                    deadline=state.end,
                )

    def schedule(self):
        for job_id, (name, state) in list(self.jobs.items()):
            first = self.jobs.get(self.behind[job_id])
            if state.eligible == math.inf and (not first or first[1].running):
                self.change(job_id, eligible=self.now)
            elif state.state == "PENDING" and not state.stuck:
                if self.now - state.eligible >= self.waits[name] * HOUR:
                    self.change(job_id, state="RUNNING", start=self.now, end=self.now + LIMIT)
            elif state.running and self.now > state.end:
                self.requeue(job_id)

    def play(self, hours, tick=300):
        for _ in range(round(hours * HOUR / tick)):
            self.now += tick
            self.schedule()
            up = [name for name, state in self.jobs.values() if state.running]
            for name in (*up, *["both"] * (len(up) == 2)):
                self.held[name] += tick / HOUR
            if up:
                self.supervise(self.attempt)

    def supervise(self, attempt):
        begun = attempt.marked(rounds.BEGUN)
        if not self.fleet.survey(attempt, self.launch, None, stopping_seconds=300):
            return
        if begun and (reason := attempt.pause_request()):
            attempt.end_round("stopped", reason)
        if attempt.round_outcome():
            self.attempt = Attempt(attempt.path, attempt.round + 1)
            self.attempt.round_folder.mkdir()
            return
        self.fleet.reconcile(attempt, self.launch, begun)
        if not begun and not self.fleet.missing(self.launch):
            attempt.mark(rounds.BEGUN)


@pytest.fixture
def site(tmp_path, monkeypatch):
    return lambda *hours: Site(tmp_path, monkeypatch, hours)


@pytest.mark.parametrize("hours", [(1, 0.5), (3, 2.5), (4.5, 4), (10, 0), (0, 3)], ids=str)
def test_jobs_meet_however_long_they_queue_and_do_not_idle_long(site, hours):
    (site := site(*hours)).play(36)
    print(hours, site.held)
    cycle = 4 + max(hours)
    assert site.held["both"] > 0.7 * 4 * (36 // cycle) and not site.attempt.outcome()
    assert site.held["G"] < 1.5 * site.held["both"]


def test_a_job_held_after_a_failed_start_is_replaced_once_sbatch_answers_again(site):
    (site := site(0, 0)).play(0.5)
    site.change("2", state="PENDING", reason="launch failed requeued held")
    site.refuses = True
    site.play(1)
    site.refuses, before = False, site.held["both"]
    site.play(1)
    assert site.held["both"] > before and not site.attempt.given_up()


def test_a_job_that_sbatch_refuses_for_hours_ends_the_run(site):
    (site := site(0, 0)).play(0.5)
    site.change("1", state="PREEMPTED")
    site.refuses = True
    site.play(2.5)
    assert site.attempt.outcome().cause == "T could not be submitted: Socket timed out"


def test_a_limit_is_seen_though_slurm_never_answers(site, monkeypatch):
    def silent(*_):
        raise slurm.SlurmError("no answer")

    site = site(0, 0)
    first = site.attempt
    monkeypatch.setattr(slurm, "states", silent)
    site.play(4.1)
    assert "near its time limit" in first.pause_request()
    assert len(events_of(first.run.path, "slurm")) == 1


def test_a_stall_of_the_file_system_is_no_lost_node(site):
    (site := site(0, 0)).play(0.5)
    site.pulse, site.stalled = Pulse(120), 130
    site.now += 130
    for _ in range(3):  # our own heartbeats get through first
        site.play(10 / HOUR, tick=10)
        site.pulse.beat()
    assert site.attempt.round == 1
    site.play(10 / HOUR, tick=10)
    assert site.attempt.round == 2


def test_the_queue_has_a_deadline_with_no_agent_alive(site, monkeypatch):
    site = site(1000, 1000)
    monkeypatch.setattr(RunFolder, "plan", type("Plan", (), {"job": Job(model="m")}))
    (site.attempt.nodes_folder / "1.0.0.json").touch()  # as after a power cut
    assert not unreported_death(site.attempt, site.launch, slurm.states([]))
    site.now += 8 * 24 * HOUR
    assert "queue_seconds" in unreported_death(site.attempt, site.launch, slurm.states([])).cause


def test_an_error_of_the_file_system_is_not_taken_for_absence(tmp_path, monkeypatch):
    def broken(*_, **__):
        raise OSError(errno.EIO, "Input/output error")

    attempt = (run := RunFolder(tmp_path)).new_attempt(1)
    readers = attempt.launch, attempt.latest, attempt.given_up, run.last_checkpoint, run.steps
    with monkeypatch.context() as patch:
        for name in ("stat", "listdir", "scandir"):
            patch.setattr(os, name, broken)
        for read in readers:
            with pytest.raises(OSError, match="Input/output"):
                read()

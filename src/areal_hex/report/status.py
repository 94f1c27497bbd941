"""Where a run stands, from its folder and from SLURM."""

import contextlib
import time
from collections import Counter
from pathlib import Path
from typing import get_args

from msgspec import Struct

from areal_hex.launcher.liveness import is_live, job_states, unreported_death
from areal_hex.launcher.slurm import JobState
from areal_hex.report.terminal import print_table, rate, say
from areal_hex.spec.cluster import Role
from areal_hex.spec.records import EvaluationRecord, Event, Launch, Outcome, StepRecord
from areal_hex.spec.run import Attempt, RunFolder, last_lines

LOG_LINES = 20
RECENT_STEPS = 10
RECENT_EVENTS = 10


class RoleStatus(Struct):
    role: Role
    name: str
    state: str
    host: str | None
    pid: int | None
    job_id: str | None
    reason: str | None
    restarts: int


class Status(Struct):
    run: str
    state: str
    step: int
    steps: int
    tokens_per_s: float | None
    last_step: StepRecord | None
    evaluation: list[EvaluationRecord]
    failed_groups: int
    checkpoint: int | None
    final: str | None
    cause: str | None
    log: str | None
    roles: list[RoleStatus]
    round: int
    restarts: int
    events: list[Event]


def steady_rate(steps: list[StepRecord], since: float) -> float | None:
    """From the end of the first step after `since`, which leaves start-up out."""
    steps = [step for step in steps if step.time >= since]
    if len(steps) < 2:
        return None
    return sum(step.response_tokens for step in steps[1:]) / (steps[-1].time - steps[0].time)


def _roles(
    attempt: Attempt, launch: Launch, outcome: Outcome | None, states: dict[str, JobState]
) -> list[RoleStatus]:
    lives, lost, roles = attempt.nodes(), attempt.given_up(), {}
    silence = attempt.run.plan.job.timeouts.silence_seconds
    latest = {(node.job_id, node.node): node for node in lives}
    restarted = sum((Counter(node.restarted) for node in lives), Counter[str]())
    for job in (*launch.retired, *launch.allocations):
        queued = states.get(job.job_id or "")
        for number, process in ((n, p) for n, node in enumerate(job.nodes) for p in node):
            name, node = process.name, latest.get((job.job_id, number))
            held = node and (outcome or (is_live(node, silence) and (not queued or queued.running)))
            host, pid = (node.host, node.pids.get(name)) if node and held else (None, None)
            reason = queued.reason if queued and queued.state == "PENDING" else None
            if name in lost:
                state, reason, pid = str(lost[name].state), lost[name].cause, None
            elif job.released:
                continue
            elif outcome:
                bystander = outcome.state == "failed" and outcome.process not in (
                    name,
                    job.log_name,
                )
                state = "stopped" if bystander else outcome.state
            elif node and pid and node.round:
                state = "running"
            else:
                state = (
                    "restarting" if node and held and node.round and restarted[name] else "pending"
                )
                pid = None
            roles[name] = RoleStatus(
                process.role, name, state, host, pid, job.job_id, reason, restarted[name]
            )
    return list(roles.values())


def _under_way(roles: list[RoleStatus], trained: bool) -> bool:
    """Generators may still queue. Once it has trained, a run is pending only in the queue."""
    core = [role for role in roles if role.role in ("controller", "trainer")]
    if trained:
        return all(role.host for role in core)
    running = {role.role for role in roles if role.state == "running"}
    return running == set(get_args(Role)) and all(role.pid for role in core)


def read_status(run: RunFolder) -> Status:
    attempt = run.attempts()[-1].latest()
    launch, outcome, roles = attempt.launch(), attempt.outcome(), []
    if launch:
        states = {} if outcome else job_states(launch)
        death = None if outcome else unreported_death(attempt, launch, states)
        if death and {state.state for state in states.values()} == {"CANCELLED"}:
            with contextlib.suppress(OSError):  # no agent was there to remove it
                attempt.environment_file.unlink()
        outcome = attempt.outcome() or death  # it may have ended in good order meanwhile
        roles = _roles(attempt, launch, outcome, states)
    steps, evaluations, events = run.steps(), run.evaluations(), run.events()
    started = launch and _under_way(roles, trained=bool(steps) and steps[-1].time > launch.time)
    finished = outcome and outcome.state == "finished"
    return Status(
        run=str(run.path),
        state=outcome.state if outcome else "running" if started else "pending",
        step=steps[-1].step if steps else 0,
        steps=run.plan.job.steps,
        tokens_per_s=steady_rate(steps[-RECENT_STEPS - 1 :], launch.time if launch else 0),
        last_step=steps[-1] if steps else None,
        evaluation=[e for e in evaluations if e.step == evaluations[-1].step],
        failed_groups=sum(step.failed_groups for step in steps),
        checkpoint=run.last_checkpoint().ledger.version or None,
        final=str(run.final) if finished else None,
        cause=outcome.cause if outcome else None,
        log=str(run.log(outcome.process)) if outcome and outcome.process else None,
        roles=roles,
        round=attempt.round,
        restarts=sum(event.kind in ("restart", "round") for event in events),
        events=events[-RECENT_EVENTS:],
    )


def describe_step(step: StepRecord) -> str:
    parts = ", ".join(f"{name} {mean:.3g}" for name, mean in step.reward_parts.items())
    unusual = {
        "turns": step.observed_tokens and f"{step.turns_mean:.1f}",
        "filtered groups": step.filtered_groups,
        "failed groups": step.failed_groups,
    }
    return (
        f"reward {step.reward_mean:.3f}{parts and f' ({parts})'}  "
        f"length {step.response_tokens / step.responses:.0f}  "
        f"staleness {step.max_staleness}  interruptions {step.interruptions}"
    ) + "".join(f"  {label} {value}" for label, value in unusual.items() if value)


def describe_evaluation(record: EvaluationRecord) -> str:
    words = [f"{record.data} at step {record.step}:"]
    if record.accuracy is not None:
        words.append(f"accuracy {record.accuracy:.3f}")
        words += [f"pass@{k} {share:.3f}" for k, share in record.pass_at.items() if k > 1][-1:]
        words.append(f"reward {record.reward_mean:.3f}")
    if record.failed_rows:
        words.append(f"{record.failed_rows} of {record.rows} rows not graded")
    return "  ".join(words)


def print_summary(status: Status) -> None:
    say(f"{status.run}: {status.state}, step {status.step} of {status.steps}", style="bold")
    facts = {
        "Last step": status.last_step and describe_step(status.last_step),
        "Held out": f"\n{'':<11}".join(map(describe_evaluation, status.evaluation)),
        "Speed": status.tokens_per_s and f"{rate(status.tokens_per_s)} over the latest steps",
        "Not graded": status.failed_groups
        and f"{status.failed_groups} groups; groups.jsonl says why",
        "Checkpoint": status.checkpoint and f"step {status.checkpoint}",
        "Restarts": status.restarts,
        "Model": status.final,
        "Cause": status.cause,
        "Log": status.log,
    }
    for label, text in facts.items():
        if text:
            say(f"{label:<11}{text}")
    for line in last_lines(Path(status.log), LOG_LINES) if status.log else ():
        say(f"  | {line}")


def describe_event(event: Event) -> str:
    return f"{time.strftime('%b %d %T', time.localtime(event.time))}  {event.kind}: {event.text}"


def print_status(status: Status) -> None:
    print_summary(status)
    say()
    rows = (
        [value or "" for value in (r.name, r.state, r.host, r.pid, r.job_id, r.restarts, r.reason)]
        for r in status.roles
    )
    print_table(("process", "state", "host", "pid", "job", "restarts", "why"), rows)
    if status.events:
        say("\n".join(["", *map(describe_event, status.events)]))

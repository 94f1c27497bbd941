"""Where a run stands, from its folder and from SLURM."""

from pathlib import Path

import msgspec
from msgspec import Struct

from areal_hex.launcher.liveness import job_states, unreported_death
from areal_hex.report.terminal import print_table, rate, say
from areal_hex.spec.cluster import Role
from areal_hex.spec.records import EvaluationRecord, Outcome, StepRecord
from areal_hex.spec.run import RunFolder, last_lines

LOG_LINES = 20
RECENT_STEPS = 10


class RoleStatus(Struct):
    role: Role
    name: str
    state: str
    host: str | None
    pid: int | None
    job_id: str | None
    reason: str | None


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


def steady_rate(steps: list[StepRecord], since: float) -> float | None:
    """From the end of the first step after `since`, which leaves start-up out."""
    steps = [step for step in steps if step.time >= since]
    if len(steps) < 2:
        return None
    return sum(step.response_tokens for step in steps[1:]) / (steps[-1].time - steps[0].time)


def _role_state(outcome: Outcome | None, names: tuple[str, str], started: bool) -> str:
    if not outcome:
        return "running" if started else "pending"
    if outcome.state == "failed":
        return "failed" if outcome.process in names else "stopped"
    return outcome.state


def read_status(run: RunFolder) -> Status:
    attempt = run.attempts()[-1]
    launch, outcome, roles = attempt.launch(), attempt.outcome(), []
    if launch:
        states = {} if outcome else job_states(launch)
        death = None if outcome else unreported_death(attempt, launch, states)
        outcome = attempt.outcome() or death  # it may have ended in good order meanwhile
        places = {
            name: (node.host, pid) for node in attempt.nodes() for name, pid in node.pids.items()
        }
        for job in launch.allocations:
            queued = states.get(job.job_id or "")
            reason = queued.reason if queued and queued.state == "PENDING" else None
            for process in (process for node in job.nodes for process in node):
                state = _role_state(outcome, (process.name, job.log_name), process.name in places)
                host, pid = places.get(process.name, (None, None))
                roles.append(
                    RoleStatus(process.role, process.name, state, host, pid, job.job_id, reason)
                )
    started = roles and all(role.state == "running" for role in roles)
    steps, evaluations = run.steps(), run.evaluations()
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
        "Model": status.final,
        "Cause": status.cause,
        "Log": status.log,
    }
    for label, text in facts.items():
        if text:
            say(f"{label:<11}{text}")
    for line in last_lines(Path(status.log), LOG_LINES) if status.log else ():
        say(f"  | {line}")


def print_status(status: Status) -> None:
    print_summary(status)
    say()
    rows = (
        [role.name, role.state, *(value or "" for value in msgspec.structs.astuple(role)[3:])]
        for role in status.roles
    )
    print_table(("process", "state", "host", "pid", "job", "queued for"), rows)

"""A plan, for people."""

import itertools
from collections import Counter
from collections.abc import Iterable

from areal_hex.costs.lengths import filtered_share
from areal_hex.costs.passes import other_models
from areal_hex.report.terminal import duration, print_table, rate, say
from areal_hex.spec.cluster import Pool
from areal_hex.spec.plan import Alternative, Plan, node_of

REMEDIES = {
    "staleness": ": steps wait for the longest responses; raise max_staleness",
    "reward": ": raise services.reward_workers",
}
AS_IF_INTERRUPTIBLE = ", as if generation.interruptible were true: `simulate` shows the difference"
GUESSED_LENGTHS = ", if responses are half of max_new_tokens: set lengths.response_mean"


def _ranges(numbers: Iterable[int]) -> str:
    runs = itertools.groupby(enumerate(sorted(numbers)), lambda pair: pair[1] - pair[0])
    spans = [[number for _, number in run] for _, run in runs]
    return ",".join(f"{span[0]}-{span[-1]}" if len(span) > 1 else str(span[0]) for span in spans)


def _devices(devices: Iterable[str]) -> str:
    """`h20/0-2/0-7` is GPUs 0 to 7 on nodes 0 to 2."""
    gpus: dict[tuple[str, int], list[int]] = {}
    for device in devices:
        gpus.setdefault(node_of(device), []).append(int(device.rpartition("/")[2]))
    nodes: dict[tuple[str, str], list[int]] = {}
    for (pool, node), numbers in gpus.items():
        nodes.setdefault((pool, _ranges(numbers)), []).append(node)
    return " ".join(
        f"{pool}/{_ranges(numbers)}/{on_each}" for (pool, on_each), numbers in nodes.items()
    )


def _rows(plan: Plan) -> Iterable[tuple[str, ...]]:
    def memory(pool: str, used: float) -> str:
        return f"{used:.3g} of {plan.cluster.pools[pool].gpu.memory_gb:.3g}"

    for number, stage in enumerate(plan.trainer.stages):
        layout = f"{stage.layers} layer{'s' * (stage.layers > 1)}, tp {stage.tp}"
        yield (
            f"stage {number}",
            _devices(stage.devices),
            layout,
            memory(stage.pool, stage.memory_gb),
        )
    for _, alike in itertools.groupby(plan.generators, lambda g: (g.pool, g.tp, g.max_running)):
        first, *others = replicas = list(alike)
        yield (
            f"{len(replicas)} generator{'s' if others else ''}",
            _devices(device for replica in replicas for device in replica.devices),
            f"{first.engine}, tp {first.tp}, {first.max_running} at once",
            memory(first.pool, first.memory_gb),
        )


def _remark(plan: Plan, pool: Pool) -> str:
    if pool.device == "cpu":
        return " (on the CPU)"
    if pool.gpu.bf16 or plan.precision == "fp16":
        return ""
    return " (no bf16: see `precision: fp16`)"


def _preemption(plan: Plan) -> str:
    used = {part.pool: plan.cluster.pools[part.pool] for part in plan.parts}
    expected = ", ".join(
        f"{name} every {duration(3600 * pool.preemption.every_hours)} "
        f"for {duration(60 * pool.preemption.back_minutes)}"
        for name, pool in used.items()
        if pool.preemptible
    )
    trains = any(used[stage.pool].preemptible for stage in plan.trainer.stages)
    return expected and (
        f"{expected}; the figures count a loss of {plan.predicted.preemption_loss:.1%} to that"
        + (". The trainer is at risk too, and then goes back to a checkpoint" if trains else "")
    )


def print_plan(plan: Plan) -> None:
    predicted, job, pools, trainer = plan.predicted, plan.job, plan.cluster.pools, plan.trainer
    size = f"{plan.shape.parameters / 1e9:.3g}B parameters in {plan.precision}"
    say(f"{job.model}: {size}{', generating in FP8' * job.generation.fp8}", style="bold")
    print_table(("role", "pool/node/gpu", "layout", "GB a GPU"), _rows(plan))
    devices = {device for part in plan.parts for device in part.devices}
    used, step = Counter(node_of(device).pool for device in devices), predicted.step_seconds
    gap = predicted.upper_bound_tokens_per_s / predicted.tokens_per_s - 1
    busy = {
        "generators": predicted.generation_seconds,
        "trainer": predicted.training_seconds,
        "snapshots": predicted.weight_seconds,
        "rewards": predicted.reward_seconds,
    }
    beside, filtered = other_models(job.algorithm), filtered_share(job)
    facts = {
        "Devices": ", ".join(
            f"{used[n]} of {p.gpus} {n}{_remark(plan, p)}" for n, p in pools.items()
        )
        + (", shared by all roles" if plan.shares_device else ""),
        "Trainer": f"dp {trainer.stages[0].dp}, "
        + "".join(f"{key} {n}, " for key, n in (("cp", trainer.cp), ("ep", trainer.ep)) if n > 1)
        + f"packs of {trainer.pack_tokens:,} tokens"
        + (", recomputing activations" if trainer.recompute else "")
        + (f", with {beside} on the same GPUs" if beside else ""),
        "Speed": f"{rate(predicted.tokens_per_s)}, {duration(step)} a step; no plan"
        + (" at this price" if plan.goal.target else " in the budget" if plan.goal.budget else "")
        + f" is over {max(gap, 0.001):.1%} faster",
        "Busy": ", ".join(f"{name} {seconds / step:.0%}" for name, seconds in busy.items()),
        "Weights": f"hold the trainer for {duration(predicted.weight_seconds)}, and reach the last "
        f"generator {duration(predicted.weight_lag_seconds)} later",
        "Bottleneck": predicted.bottleneck + REMEDIES.get(predicted.bottleneck, ""),
        "Price": f"${predicted.usd_per_hour:,.2f} an hour, "
        f"${predicted.usd_per_million_tokens:,.2f} a million tokens",
        "Whole run": f"{job.steps} steps, {duration(predicted.run_hours * 3600)}, "
        f"${predicted.run_usd:,.2f}",
        "Basis": f"predicted from {predicted.basis.replace('data sheet', 'data sheets')}; "
        f"likely error ±{predicted.likely_error:.0%}"
        + (AS_IF_INTERRUPTIBLE if job.max_staleness and not job.generation.interruptible else "")
        + ("" if job.lengths.response_mean else GUESSED_LENGTHS),
    }
    if preemption := _preemption(plan):
        facts["Preemption"] = preemption
    if filtered:
        guess = ", a guess: set lengths.filtered_share" * (job.lengths.filtered_share is None)
        facts["Filtered"] = f"{filtered:.0%} of the groups are generated and not trained{guess}"
    say()
    for label, text in facts.items():
        say(f"{label:<11}{text}")


def print_alternatives(plan: Plan, alternatives: Iterable[Alternative]) -> None:
    def row(other: Alternative) -> tuple[str, ...]:
        if not other.tokens_per_s:
            return other.name, "does not fit"
        return (
            other.name,
            rate(other.tokens_per_s),
            f"{round(other.tokens_per_s / plan.predicted.tokens_per_s - 1, 2) + 0:+.0%}",
            f"${other.usd_per_hour:,.2f}",
            f"${other.usd_per_million_tokens:,.2f}",
        )

    say()
    print_table(("instead", "speed", "change", "an hour", "a million"), map(row, alternatives))

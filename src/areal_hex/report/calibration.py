"""What `calibrate` does and finds, for people."""

import shlex

from areal_hex.calibration.result import Result
from areal_hex.report.terminal import print_table, say
from areal_hex.spec.plan import Plan

SPEEDS = {
    "send": "copying weights",
    "swap": "swapping weights",
    "in_node": "link within a node",
    "network": "network",
}


def describe_trial(plan: Plan) -> str:
    return (
        f"{plan.job.batch.responses} responses of up to {plan.job.generation.max_new_tokens} "
        f"tokens, made on {plan.generators[0].pool} and trained on {plan.trainer.stages[0].pool}"
    )


def print_calibration(result: Result) -> None:
    rows = []
    for side in result.sides:
        ratio = side.measured_over_predicted
        took = f"{ratio:.2f} × the prediction" if ratio else "not measured"
        rows.append((side.pool, side.side, took, side.basis, f"{side.likely_error:.0%}"))
    print_table(("Pool", "Work", "Took", "Now rests on", "Likely error"), rows)
    say()
    for speed in result.speeds:
        say(f"{' to '.join(speed.pools)}: {SPEEDS[speed.what]} at {speed.gb_per_s:g} GB/s")
    say(f"Grading: {result.grading_seconds:g} s a response")
    say("Lengths: " + ", ".join(f"{key} {value:g}" for key, value in result.lengths.items()))
    if "response_mean" not in result.lengths:
        say("Responses were cut short to save time; `calibrate --from RUN` learns their lengths.")
    say(f"Next: areal-hex plan {shlex.quote(result.job)} --cluster {shlex.quote(result.cluster)}")

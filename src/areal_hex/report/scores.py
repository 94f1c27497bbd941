"""What `score` found."""

from collections import Counter, defaultdict
from statistics import fmean
from typing import Any

from areal_hex.report.terminal import print_table, say
from areal_hex.rewards.calls import Failure, Score

REASONS_SHOWN = ROWS_SHOWN = 5


def as_record(outcome: Score | Failure) -> dict[str, Any]:
    if isinstance(outcome, Failure):
        return {"reward": None, "kind": outcome.kind, "reason": outcome.reason}
    return {"reward": outcome.value} | ({"parts": outcome.parts} if outcome.parts else {})


def print_scores(outcomes: list[Score | Failure]) -> None:
    values: defaultdict[str, list[float]] = defaultdict(list)
    failed: defaultdict[str, list[int]] = defaultdict(list)
    for row, outcome in enumerate(outcomes):
        if isinstance(outcome, Failure):
            failed[outcome.reason].append(row)
        else:
            parts = [(f"  {name}", value) for name, value in outcome.parts.items()]
            for name, value in [("reward", outcome.value or 0.0), *parts]:
                values[name].append(value)
    kinds = Counter(outcome.kind for outcome in outcomes if isinstance(outcome, Failure))
    counts = ", ".join(f"{count:,} {kind}" for kind, count in kinds.most_common())
    graded = f"Graded {len(outcomes) - kinds.total():,} of {len(outcomes):,} responses."
    say(f"{graded} Failed: {counts}." if kinds else graded)
    if values:
        print_table(
            ("", "Mean", "Least", "Most", "Responses"),
            (
                (name, *(f"{of(found):.4g}" for of in (fmean, min, max)), f"{len(found):,}")
                for name, found in values.items()
            ),
        )
    for reason, rows in sorted(failed.items(), key=lambda item: -len(item[1]))[:REASONS_SHOWN]:
        more = f" and {len(rows) - ROWS_SHOWN:,} more" * (len(rows) > ROWS_SHOWN)
        say(f"Row {', '.join(map(str, rows[:ROWS_SHOWN]))}{more}: {reason}")
    say("`--json` lists each response's reward" + ". Rows count from 0." * bool(failed))

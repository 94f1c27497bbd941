"""An interpreter for roles that only pretend, so that a test of the launcher takes seconds.

A role exits with an error while the run folder has a file `break-NAME`, such as `break-trainer-0`.
"""

import sys
import time
from pathlib import Path

import msgspec

from areal_hex.spec.records import CheckpointInfo, LedgerState, StepRecord
from areal_hex.spec.run import Attempt, write_record


def control(attempt):
    run = attempt.run
    (attempt.round_folder / "controller.address").write_text('{"host":"","ip":"","port":0}')
    step, stop, pause = run.last_checkpoint().ledger.version, None, None
    while stop is None and not pause:
        time.sleep(0.3)
        step, stop, pause = step + 1, attempt.stop_request(), attempt.pause_request()
        with run.metrics_file.open("ab") as file:
            file.write(msgspec.json.encode(StepRecord(step, time.time(), *[1] * 14)) + b"\n")
    run.checkpoint(step).mkdir(parents=True)
    write_record(run.checkpoint(step) / "ledger.json", CheckpointInfo(ledger=LedgerState(step)))
    if stop is None:
        attempt.end_round("stopped", pause)
    else:
        attempt.end("stopped", stop)


if __name__ == "__main__":
    module, path, round_number, index, life = sys.argv[3:]
    attempt, role = Attempt(Path(path), int(round_number)), module.removeprefix("areal_hex.")
    if role == "controller":
        sys.exit(control(attempt))
    name = "reward" if role == "rewards" else f"{role}-{index}"
    broken = attempt.run.path / f"break-{name}"
    print("life", life, flush=True)
    if not broken.exists():
        attempt.mark(f"{name}.ready")
    while not broken.exists():
        time.sleep(0.1)
    with broken.open("a") as count:
        count.write(".")
    sys.exit(f"error: fault {broken.stat().st_size}")

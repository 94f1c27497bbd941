"""The controller's files: the histories, the checkpoints that they belong to, and the timings."""

import os
import shutil

import msgspec

from areal_hex.spec.records import (
    CheckpointInfo,
    EvaluationRecord,
    GroupRecord,
    LedgerState,
    StepRecord,
    Timing,
)
from areal_hex.spec.run import Attempt, write_record, write_whole


class History:
    def __init__(self, attempt: Attempt) -> None:
        self._run = run = attempt.run
        self._timings = attempt.timings_file.open("ab", buffering=0)
        self._metrics = run.metrics_file.open("ab", buffering=0)
        self._groups = run.groups_file.open("ab", buffering=0)
        # An evaluation may end after its step's checkpoint, so it is kept by its step.
        saved = run.last_checkpoint().ledger.version
        self._evaluations = [record for record in run.evaluations() if record.step <= saved]
        if run.evaluations_file.exists():
            self._write_evaluations()

    def append(self, record: StepRecord | GroupRecord | Timing) -> None:
        file = {StepRecord: self._metrics, GroupRecord: self._groups}.get(
            type(record), self._timings
        )
        file.write(msgspec.json.encode(record) + b"\n")

    def add_evaluation(self, records: list[EvaluationRecord]) -> None:
        self._evaluations += records
        self._write_evaluations()

    def _write_evaluations(self) -> None:
        lines = msgspec.json.Encoder().encode_lines(self._evaluations)
        write_whole(self._run.evaluations_file, lines)

    def begin_checkpoint(self, ledger: LedgerState) -> None:
        """The trainer then adds its part to the same folder."""
        for abandoned in self._run.checkpoints.glob("unfinished-*"):
            shutil.rmtree(abandoned, ignore_errors=True)
        folder = self._run.unfinished_checkpoint(ledger.version)
        (folder / "trainer").mkdir(parents=True, exist_ok=True)
        for file in (self._metrics, self._groups):
            os.fsync(file.fileno())
        info = CheckpointInfo(
            ledger=ledger, metrics_bytes=self._metrics.tell(), groups_bytes=self._groups.tell()
        )
        write_record(folder / "ledger.json", info)

    def commit_checkpoint(self, version: int) -> None:
        run = self._run
        run.unfinished_checkpoint(version).rename(run.checkpoint(version))
        for old in run.saved_checkpoints()[: -run.plan.job.checkpoint.keep]:
            # Never half of one under its name.
            shutil.rmtree(old.rename(old.with_name(f"unfinished-{old.name}")), ignore_errors=True)

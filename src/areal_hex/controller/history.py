"""The controller's files: the histories, the checkpoints that they belong to, and the outcome."""

import contextlib
import errno
import logging
import os
import shutil
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait
from pathlib import Path
from typing import NoReturn

import msgspec

from areal_hex.spec.drafts import SUPERSEDED, Drafts, sync
from areal_hex.spec.errors import InputError, RunError
from areal_hex.spec.records import (
    CheckpointInfo,
    Ending,
    EvaluationRecord,
    GroupRecord,
    LedgerState,
    StepRecord,
    Timing,
)
from areal_hex.spec.run import Attempt, listed, read_ledger, write_record

MOST_FAILED_SAVES = 3  # in a row
DELETING_SECONDS = 30
LASTING_ERRORS = (errno.ENOSPC, errno.EDQUOT, errno.EROFS, errno.EACCES)

_encode_lines = msgspec.json.Encoder().encode_lines


def _whole_lines(path: Path, most_bytes: int | None = None) -> bytes:
    written = path.read_bytes()[:most_bytes] if listed(path.parent, path.name) else b""
    return written[: written.rfind(b"\n") + 1]


class _Lines:
    """A new file in place of the old, so that whoever has that one open adds to nothing."""

    def __init__(self, path: Path, kept: bytes, drafts: Drafts) -> None:
        self._file = (drafts.path / path.name).open("wb", buffering=0)
        self.length, self._synced, self._unsynced = 0, 0, bytearray(kept)
        self.sync()
        (drafts.path / path.name).replace(path)

    def add(self, lines: bytes) -> None:
        """What the disk has no room for waits here, and goes with the next."""
        self._unsynced += lines
        with contextlib.suppress(OSError):
            self._write(self.length)

    def _write(self, at: int) -> None:
        try:
            while at < self._synced + len(self._unsynced):
                at += os.pwrite(self._file.fileno(), self._unsynced[at - self._synced :], at)
        except OSError:
            self._file.truncate(self.length)
            raise
        self.length = at

    def sync(self) -> None:
        """All since the last is written again: a network file system may have dropped some."""
        self._write(self._synced)
        os.fsync(self._file.fileno())
        self._synced = self.length
        self._unsynced.clear()


class History:
    """Making one claims the round, and cuts the histories back to `start`, the last checkpoint."""

    def __init__(self, attempt: Attempt) -> None:
        self._attempt, self._run, self._drafts = attempt, attempt.run, Drafts(attempt)
        self._thread = ThreadPoolExecutor(1)
        self._deleting: Future[None] | None = None
        self._failed_saves, self._save_failure, self._not_begun = 0, "", ""
        try:
            self._drafts.claim()
            self._cut_back()
        except OSError as error:
            if error.errno not in LASTING_ERRORS:
                raise
            self._give_up(f"could not write to {self._run.path}: {error.strerror}")

    def _cut_back(self) -> None:
        run, drafts = self._run, self._drafts
        run.checkpoints.mkdir(exist_ok=True)
        for abandoned in run.checkpoints.glob("unfinished-*"):
            drafts.discard(abandoned)
        self._delete_discarded()
        self.start = start = self._last_whole_checkpoint()
        # An evaluation may end after its step's checkpoint, so it is kept by its step.
        evaluations = [e for e in run.evaluations() if e.step <= start.ledger.version]
        kept = {
            run.metrics_file: _whole_lines(run.metrics_file, start.metrics_bytes),
            run.groups_file: _whole_lines(run.groups_file, start.groups_bytes),
            self._attempt.timings_file: _whole_lines(self._attempt.timings_file),
        } | ({run.evaluations_file: _encode_lines(evaluations)} if run.plan.job.data.eval else {})
        self._files = {path: _Lines(path, lines, drafts) for path, lines in kept.items()}
        sync(run.path)

    def _last_whole_checkpoint(self) -> CheckpointInfo:
        """The trainer checks its own part."""
        for checkpoint in reversed(self._run.saved_checkpoints()):
            try:
                return read_ledger(checkpoint)
            except InputError:
                logging.warning(self._drafts.set_aside(checkpoint, "ledger.json cannot be read"))
        return CheckpointInfo(ledger=LedgerState())

    def check(self) -> None:
        """So that a controller which was fenced out exits. The fence does not depend on it."""
        if not self._drafts.held:
            raise RunError(SUPERSEDED)

    def append(self, record: StepRecord | GroupRecord | Timing) -> None:
        homes = {StepRecord: self._run.metrics_file, GroupRecord: self._run.groups_file}
        path = homes.get(type(record), self._attempt.timings_file)
        self._files[path].add(_encode_lines([record]))

    def add_evaluation(self, records: list[EvaluationRecord]) -> None:
        self._files[self._run.evaluations_file].add(_encode_lines(records))

    def _add_event(self, kind: str, text: str) -> None:
        """Only logged, where the disk has no room for it."""
        self.check()
        logging.warning("%s", text)
        with contextlib.suppress(OSError):
            self._run.add_event(kind, text)

    def begin_checkpoint(self, ledger: LedgerState) -> None:
        """The trainer then adds its part. Without the folder for that, it fails at once."""
        run, folder = self._run, self._drafts.checkpoint(ledger.version)
        try:
            self._not_begun = self._lack_of_room()
            if self._not_begun:
                return
            self._sync_histories()
            info = CheckpointInfo(
                ledger=ledger,
                metrics_bytes=self._files[run.metrics_file].length,
                groups_bytes=self._files[run.groups_file].length,
            )
            folder.mkdir()
            write_record(folder / "ledger.json", info)
            (folder / "trainer").mkdir()
        except OSError as error:
            self._not_begun = str(error.strerror)

    def _lack_of_room(self) -> str:
        """Filling the disk would break the logs and the node agents' records, and others' work."""
        plan, making_room = self._run.plan, self._deleting and not self._deleting.done()
        needed = plan.checkpoint_gb * 1e9
        if making_room or (free := shutil.disk_usage(self._run.path).free) >= needed:
            return ""
        return f"the disk is full: it takes {needed / 1e6:,.1f} MB, and {free / 1e6:,.1f} are free"

    def _sync_histories(self) -> None:
        for file in self._files.values():
            file.sync()

    def commit_checkpoint(self, version: int, failure: str | None = None) -> None:
        """After a `failure` training goes on, since the next save may find room."""
        run, drafts, folder = self._run, self._drafts, self._drafts.checkpoint(version)
        if not (failure := self._not_begun or failure):
            try:
                for path in (folder / "ledger.json", folder / "trainer", folder):
                    sync(path)
                folder.rename(run.checkpoint(version))
                sync(run.checkpoints)
            except OSError as error:
                failure = error.strerror
        with contextlib.suppress(OSError):
            kept = run.plan.job.checkpoint.keep
            for unwanted in [folder] if failure else run.saved_checkpoints()[:-kept]:
                drafts.discard(unwanted)
        self._delete_discarded()
        if not failure:
            logging.info("saved step %d", version)
            self._failed_saves = 0
            return
        self._failed_saves += 1
        self._save_failure = f"step {version} could not be saved in {run.checkpoints}: {failure}"
        self._add_event("checkpoint", self._save_failure)
        if self._failed_saves >= MOST_FAILED_SAVES:
            self._give_up(f"{MOST_FAILED_SAVES} saves in a row failed; {self._save_failure}")

    def _delete_discarded(self) -> None:
        def delete() -> None:
            for path in self._drafts.discarded():
                shutil.rmtree(path, ignore_errors=True)
                with contextlib.suppress(OSError):
                    path.unlink()

        self._deleting = self._thread.submit(delete)

    def end_round(self, state: Ending, cause: str) -> None:
        """A pause that saved nothing ends the run: each round could repeat the one before."""
        if state == "stopped" and self._failed_saves:
            return self.end(state, cause)
        return self._attempt.end_round(state, cause)

    def end(self, state: Ending, cause: str | None = None) -> None:
        self._delete_discarded()
        wait(filter(None, [self._deleting]), DELETING_SECONDS)
        try:
            self._sync_histories()
        except OSError as error:
            if state == "finished":
                cause = f"final/ is whole, but the histories lack their end: {error.strerror}"
        if state == "stopped" and self._failed_saves:
            state, cause = "failed", self._save_failure
        self.check()
        self._drafts.end(state, cause)

    @contextlib.contextmanager
    def ending_if_disk_is_full(self) -> Iterator[None]:
        """No other process has room to write why the run ends, nor to begin another round."""
        try:
            yield
        except OSError as error:
            if error.errno in (errno.ENOSPC, errno.EDQUOT):
                self._give_up(f"the disk that holds {self._run.path} is full: {error.strerror}")
            raise

    def _give_up(self, cause: str) -> NoReturn:
        with contextlib.suppress(OSError):
            wait(filter(None, [self._deleting]), DELETING_SECONDS)
            self.check()
            self._drafts.end("failed", cause)
        raise RunError(cause)

"""A round's own folder, through which its controller and trainer make every lasting change.

Whatever they add to the run is renamed out of it, and whatever they remove is renamed into it. The
next round takes the folder away, so a process that wakes up later can do neither, with no lock.
"""

import contextlib
import os
import time
import uuid
from pathlib import Path

import msgspec

from areal_hex.spec.errors import RunError
from areal_hex.spec.records import Ending, Outcome
from areal_hex.spec.run import Attempt

SUPERSEDED = "a later controller has taken over this run"
MOST_SWEEPS = 100
OUTCOME_BYTES = 8192
INDEX = "model.safetensors.index.json"


def sync(path: Path) -> None:
    """A file's content, or a folder's names, then outlasts a power cut."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def _age(drafts: Path) -> list[int]:
    return [int(number) for number in drafts.name.split("-")]


class Drafts:
    def __init__(self, attempt: Attempt) -> None:
        self._attempt, self._run = attempt, attempt.run
        self.path = self._run.path / "drafts" / f"{attempt.path.name}-{attempt.round}"
        self._outcome = self.path / "outcome.json"

    def claim(self) -> None:
        """Each makes its folder before it looks for others', so of any two, one sees the other."""
        try:
            (self._attempt.round_folder / "claimed").mkdir(parents=True)
        except FileExistsError:
            raise RunError("another controller has claimed this round") from None
        self.path.mkdir(parents=True)
        others = [other for other in self.path.parent.glob("[0-9]*-[0-9]*") if other != self.path]
        if any(_age(other) > _age(self.path) for other in others):
            with contextlib.suppress(OSError):
                self.path.rmdir()
            raise RunError(SUPERSEDED)
        for older in others:
            self._take_away(older)
        self._outcome.write_bytes(bytes(OUTCOME_BYTES))

    def _take_away(self, older: Path) -> None:
        """Not by renaming it: an NFS client would still reach it by the handle that it holds."""
        for _ in range(MOST_SWEEPS):
            try:
                for name in os.listdir(older):
                    self.discard(older / name)
                return older.rmdir()
            except OSError as error:  # its owner may be awake, and adding or deleting
                failure = error
            if older.name not in os.listdir(older.parent):
                return None
        raise failure

    @property
    def held(self) -> bool:
        return self.path.name in os.listdir(self.path.parent)

    def checkpoint(self, version: int) -> Path:
        return self.path / self._run.checkpoint(version).name

    def discard(self, path: Path) -> Path:
        """The controller deletes it later."""
        return path.rename(self.path / f"discarded-{uuid.uuid4().hex}")

    def discarded(self) -> list[Path]:
        return list(self.path.glob("discarded-*"))

    def replace_model(self, draft: Path, final: Path) -> None:
        """NFS cannot swap two folders. So new weight files join the old, under other names, and
        the index turns from the one set to the other."""
        if not final.exists():
            draft.rename(final)
            return sync(final.parent)
        old = set(final.glob("model*.safetensors"))
        for last in (False, True):
            for file in [file for file in draft.glob("*.*") if (file.name == INDEX) == last]:
                file.replace(final / file.name)
            sync(final)
        for file in old:
            self.discard(file)
        return None

    def set_aside(self, checkpoint: Path, damage: str) -> str:
        """Puts a damaged checkpoint out of use, and says so. The only one is left where it is."""
        text = f"{checkpoint} is damaged: {damage}"
        if not (
            earlier := [saved for saved in self._run.saved_checkpoints() if saved < checkpoint]
        ):
            text += "; there is none before it, so restore it, or remove it to start from step 0"
            self.end("failed", text)
            raise RunError(text)
        aside = checkpoint.with_name(f"damaged-{checkpoint.name}-{self.path.name}")
        checkpoint.rename(self.path / aside.name).rename(aside)
        text += f"; it is now {aside.name}, and the run goes back to {earlier[-1].name}"
        self._run.add_event("checkpoint", text)
        return text

    def end(self, state: Ending, cause: str | None = None) -> None:
        """`Attempt.end`, for as long as this round lasts. It needs no new room on the disk."""
        if self._attempt.round_outcome():
            raise RunError("this round has ended already")
        if self._attempt.outcome():  # it may be our own draft, under its other name
            return
        with self._outcome.open("r+b") as file:
            file.write(msgspec.json.encode(Outcome(state, time.time(), cause)) + b"\n")
            file.truncate()
            os.fsync(file.fileno())
        with contextlib.suppress(FileExistsError):
            os.link(self._outcome, self._attempt.path / "outcome.json")

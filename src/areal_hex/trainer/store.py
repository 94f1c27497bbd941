"""Where the trainer's ranks tell each other their addresses."""

import hashlib
import os
import time
from datetime import timedelta
from pathlib import Path

import torch.distributed as dist

from areal_hex.spec.errors import RunError
from areal_hex.spec.run import write_whole


class FolderStore(dist.Store):
    """A file for each key. torch's TCP store lets anyone in, and its file store needs locks."""

    def __init__(self, folder: Path, seconds: float) -> None:
        super().__init__()
        folder.mkdir(0o700, parents=True, exist_ok=True)
        self._folder, self._seconds = folder, seconds

    def _file(self, key: str) -> Path:
        return self._folder / hashlib.sha256(key.encode()).hexdigest()

    def set(self, key: str, value: str | bytes) -> None:
        write_whole(self._file(key), value.encode() if isinstance(value, str) else value)

    def check(self, keys: list[str]) -> bool:
        # Listing the folder makes an NFS client forget that it once found a file missing.
        return {self._file(key).name for key in keys} <= {*os.listdir(self._folder)}

    def wait(self, keys: list[str], timeout: timedelta | None = None) -> None:
        seconds = timeout.total_seconds() if timeout else self._seconds
        deadline = time.monotonic() + seconds
        while not self.check(keys):
            if time.monotonic() > deadline:
                raise RunError(f"no trainer rank wrote {', '.join(keys)} within {seconds:g} s")
            time.sleep(0.01)

    def get(self, key: str) -> bytes:
        self.wait([key])
        return self._file(key).read_bytes()

    def clone(self) -> "FolderStore":
        return self

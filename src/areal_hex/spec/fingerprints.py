"""Cheap ways to tell later that a run's model or data files are no longer what it began with."""

import hashlib
import os
from pathlib import Path

from areal_hex.spec.data import DATA_FILE, Source
from areal_hex.spec.errors import InputError
from areal_hex.spec.weight_files import weight_files

WHOLE_BYTES = 2**28  # of a data file
SAMPLES, SAMPLE_BYTES = 256, 4096


def _sampled(path: Path) -> str:
    digest, size = hashlib.sha256(), path.stat().st_size
    with path.open("rb", buffering=0) as file:
        for start in range(0, size, max(size // SAMPLES, SAMPLE_BYTES)):
            digest.update(os.pread(file.fileno(), SAMPLE_BYTES, start))
    return f"{size}:{digest.hexdigest()}"


def of_weights(folder: Path) -> dict[str, str]:
    """Samples will do: training changes a model throughout."""
    return {file.name: _sampled(file) for file in weight_files(folder)}


def require_same_weights(folder: Path, recorded: dict[str, str]) -> None:
    if recorded and (found := of_weights(folder)) != recorded:
        other = min(name for name in found | recorded if found.get(name) != recorded.get(name))
        raise InputError(
            f"model: {folder / other} is not what this run began with, and the run has to read "
            "it. Put the first model back, or name a copy of it with `resume --set model=FOLDER`"
        )


def _of_data_file(path: Path) -> str:
    if (status := path.stat()).st_size > WHOLE_BYTES:  # an edit may fall between the samples
        return f"{_sampled(path)}:{int(status.st_mtime)}"
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def of_source(source: Source, run: Path) -> dict[str, str]:
    """By each file's place within the source. Empty for one that is on the hub, or has gone."""
    if not (root := Path(source.path)).is_absolute():
        return {}
    files = [root] + [
        file
        for file in root.rglob("[!.]*")
        if DATA_FILE.search(file.name) or file.match("data-*.arrow")
        if not file.is_relative_to(run)
    ]
    return {str(file.relative_to(root)): _of_data_file(file) for file in files if file.is_file()}

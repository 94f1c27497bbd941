"""A source's records: from a file, or from a folder or hub id, whose parts `datasets` finds."""

import itertools
import os
import tempfile
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

from areal_hex.data.formats import ROWS_AT_ONCE, read_file
from areal_hex.data.problems import Record
from areal_hex.spec.data import DATA_FILE, Source
from areal_hex.spec.errors import InputError, suggestion

# By whether the rows are held out, or None if it does not matter.
SPLITS = {False: ["train"], True: ["test", "validation"], None: ["test", "validation", "train"]}


def _arrow(dataset: Any) -> Iterator[Record]:
    for batch in dataset.iter(ROWS_AT_ONCE):
        for values in zip(*batch.values(), strict=True):
            yield None, dict(zip(batch, values, strict=True))


def _downloaded(file: str) -> Path:
    from huggingface_hub import HfFileSystem, hf_hub_download

    if not file.startswith("hf://"):
        return Path(file)
    at: Any = HfFileSystem().resolve_path(file)
    return Path(
        hf_hub_download(at.repo_id, at.path_in_repo, repo_type="dataset", revision=at.revision)
    )


def _some(files: Collection[str]) -> str:
    names = sorted(map(os.path.basename, files))
    return ", ".join(names[:3]) + f" and {len(names) - 3:,} more" * (len(names) > 3)


def _require_all_taken(folder: str, splits: dict[str, list[str]]) -> None:
    """`datasets` passes over files of a rarer format, and those not named for a split as others."""
    from datasets.data_files import resolve_pattern

    if (card := Path(folder, "README.md")).is_file() and b"data_files:" in card.read_bytes():
        return
    taken = {os.path.realpath(file) for files in splits.values() for file in files}
    data = [f for f in resolve_pattern("**", folder) if DATA_FILE.search(f) and f[-4:] != ".txt"]
    if left := [file for file in data if os.path.realpath(file) not in taken]:
        raise InputError(
            f"{folder}: {_some(left)} would be left out, as a folder's files must have one format, "
            "and all or none be named for a split. List the files that you want in its place"
        )


class Records:
    """`name` gains the split that is read, once reading has begun."""

    def __init__(self, source: Source, held_out: bool | None, known: Collection[str]) -> None:
        self._source, self._known, self.name = source, known, source.path
        self._wanted = [source.split] if source.split else SPLITS[held_out]

    def _split(self, splits: Collection[Any]) -> str:
        names, wanted = [str(split) for split in splits], self._wanted
        if found := next((name for name in wanted if name in names), None):
            self.name += f", split {found}"
            return found
        raise InputError(
            f"{self.name} has no split '{wanted[0]}'; set `split`: {suggestion(wanted[0], names)}"
        )

    def _collection(self) -> Iterator[Record]:
        import datasets

        path, subset = self._source.path, self._source.subset
        datasets.disable_progress_bars()
        # Each would wait on a host other than the hub, for nothing that we use.
        datasets.config.USE_PARQUET_EXPORT = datasets.config.HF_UPDATE_DOWNLOAD_COUNTS = False
        if any(Path(path, name).is_file() for name in ("state.json", "dataset_dict.json")):
            saved = datasets.load_from_disk(path)
            splits = saved if isinstance(saved, dict) else {str(saved.split or "train"): saved}
            if subset:
                raise InputError(f"{path}: a saved data set has no `subset`")
            yield from _arrow(splits[self._split(splits)])
            return
        with tempfile.TemporaryDirectory() as cache:
            builder = datasets.load_dataset_builder(path, subset, cache_dir=cache)
            splits = builder.config.data_files
            if os.path.isabs(path):
                _require_all_taken(path, splits)
            files = splits[split := self._split(splits)]
            self.name += f" ({_some(files)})"
            nested = getattr(builder.config, "field", None)
            if nested or builder.name not in ("json", "csv", "parquet"):
                yield from _arrow(builder.as_streaming_dataset(split))
                return
        # Not by `datasets`, which would infer types and turn an answer of 007 into 7.
        shared = os.path.commonpath(files)
        for file in files:
            name = os.path.relpath(file, shared)
            for line, record in read_file(_downloaded(file), self._known):
                yield line if len(files) == 1 else f"{name}:{line}" if line else name, record

    def _guarded(self) -> Iterator[Record]:
        try:
            yield from self._collection()
        except InputError:
            raise
        except Exception as error:  # `datasets` raises those of several libraries
            reason = " ".join(str(error).split("Example of usage")[0].split())[:400]
            reason += "; name one in `subset`" * ("Config" in reason)
            if not os.path.isabs(self._source.path):
                absent = "no such file or folder, and the Hugging Face hub does not give it"
                reason = f"{absent}: {reason}"
            raise InputError(f"{self.name}: {reason}") from None

    def __iter__(self) -> Iterator[Record]:
        self.name = path = self._source.path
        if not os.path.isabs(path) or os.path.isdir(path):
            found = self._guarded()
        elif self._source.split or self._source.subset:
            raise InputError(f"{path}: only a folder or a hub id has a `split` or `subset`")
        else:
            found = read_file(Path(path), self._known)
        if not (first := next(found, None)):
            raise InputError(f"{self.name}: the data set is empty; it needs at least one row")
        return itertools.chain([first], found)

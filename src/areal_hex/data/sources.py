"""A source's records: from a file, or from a folder or hub id, whose parts `datasets` finds."""

import itertools
import os
import tempfile
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

from areal_hex.data.formats import ROWS_AT_ONCE, Record, read_file
from areal_hex.spec.data import Source
from areal_hex.spec.errors import InputError, suggestion


def _split(source: Source, splits: Collection[Any], held_out: bool) -> str:
    names = [str(split) for split in splits]
    usual = ["test", "validation"] if held_out else ["train"]
    wanted = [source.split] if source.split else usual + names * (len(names) == 1)
    if found := next((name for name in wanted if name in names), None):
        return found
    raise InputError(
        f"{source.path} has no split '{wanted[0]}'; set `split`: {suggestion(wanted[0], names)}"
    )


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


def _collection(source: Source, held_out: bool, known: Collection[str]) -> Iterator[Record]:
    import datasets

    datasets.disable_progress_bars()
    # Each would wait on a host other than the hub, for nothing that we use.
    datasets.config.USE_PARQUET_EXPORT = datasets.config.HF_UPDATE_DOWNLOAD_COUNTS = False
    if any(Path(source.path, name).is_file() for name in ("state.json", "dataset_dict.json")):
        saved = datasets.load_from_disk(source.path)
        splits = saved if isinstance(saved, dict) else {str(saved.split or "train"): saved}
        if source.subset:
            raise InputError(f"{source.path}: a saved data set has no `subset`")
        yield from _arrow(splits[_split(source, splits, held_out)])
        return
    with tempfile.TemporaryDirectory() as cache:
        builder = datasets.load_dataset_builder(source.path, source.subset, cache_dir=cache)
        files = builder.config.data_files
        split = _split(source, files, held_out)
        if builder.name not in ("json", "csv", "parquet") or getattr(builder.config, "field", None):
            yield from _arrow(builder.as_streaming_dataset(split))
            return
    # We read these ourselves, since `datasets` would infer types and turn an answer of 007 into 7.
    for file in files[split]:
        for line, record in read_file(_downloaded(file), known):
            yield line if len(files[split]) == 1 else None, record


def _guarded(source: Source, held_out: bool, known: Collection[str]) -> Iterator[Record]:
    try:
        yield from _collection(source, held_out, known)
    except InputError:
        raise
    except Exception as error:  # `datasets` raises those of several libraries
        reason = " ".join(str(error).split("Example of usage")[0].split())[:400]
        reason += "; name one in `subset`" * ("Config" in reason)
        if not os.path.isabs(source.path):
            reason = f"no such file or folder, and the Hugging Face hub does not give it: {reason}"
        raise InputError(f"{source.path}: {reason}") from None


def records(source: Source, held_out: bool, known: Collection[str]) -> Iterator[Record]:
    if not os.path.isabs(source.path) or os.path.isdir(source.path):
        found = _guarded(source, held_out, known)
    elif source.split or source.subset:
        raise InputError(f"{source.path}: only a folder or a hub id has a `split` or `subset`")
    else:
        found = read_file(Path(source.path), known)
    if not (first := next(found, None)):
        raise InputError(f"{source.path}: the data set is empty; it needs at least one row")
    return itertools.chain([first], found)

"""A model's safetensors files, and where they keep each tensor that its config names."""

import json
import mmap
import re
from pathlib import Path
from typing import NamedTuple

from safetensors import SafetensorError, safe_open

from areal_hex.spec.architecture import EMBEDDING, HEAD, Architecture, Shapes
from areal_hex.spec.errors import InputError
from areal_hex.spec.model import read_json

FLOATS = ("BF16", "F16", "F32")
COMPARED_BYTES = 2**24  # at a time


class Place(NamedTuple):
    """`part` indexes the stored tensor, and gives one of `shape`."""

    stored: str
    part: tuple[int | slice, ...]
    shape: tuple[int, ...]


def weight_files(folder: Path) -> list[Path]:
    index = folder / "model.safetensors.index.json"
    if (folder / "model.safetensors").exists() or not index.exists():
        return [folder / "model.safetensors"]
    try:
        return [folder / name for name in sorted(set(read_json(index)["weight_map"].values()))]
    except (KeyError, TypeError, AttributeError):
        raise InputError(f"model: {index} has no weight_map from tensors to files") from None


def places(shapes: Shapes) -> dict[str, Place]:
    """From the stored tensors. Experts may be stacked, and a tied table may have either name."""
    found = {name: Place(name, (), shape) for name, shape in shapes.items()}
    for name, shape in shapes.items():
        if (stack := re.fullmatch(r"(.*\.experts)\.(gate_up|down)_proj", name)) and len(shape) == 3:
            kinds = stack[2].split("_")
            rows = shape[1] // len(kinds)
            found |= {
                f"{stack[1]}.{expert}.{kind}_proj.weight": Place(
                    name, (expert, slice(n * rows, (n + 1) * rows)), (rows, shape[2])
                )
                for expert in range(shape[0])
                for n, kind in enumerate(kinds)
            }
    return {EMBEDDING: found[HEAD]} | found if HEAD in found else found


def _raw(path: Path, name: str) -> memoryview:
    """Without torch, safetensors reads no bf16."""
    with path.open("rb") as file:
        header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
        data = memoryview(mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ))[file.tell() :]
    return data[slice(*header[name]["data_offsets"])]


def _are_equal(one: memoryview, other: memoryview) -> bool:
    parts = (slice(at, at + COMPARED_BYTES) for at in range(0, len(one), COMPARED_BYTES))
    return all(one[part].tobytes() == other[part].tobytes() for part in parts)


def check_weights(folder: Path, config: Architecture) -> None:
    shapes: Shapes = {}
    types, paths = {}, {}
    for path in weight_files(folder):
        try:
            with safe_open(path, "numpy") as file:
                for name in file.keys():  # noqa: SIM118
                    tensor, paths[name] = file.get_slice(name), path
                    shapes[name], types[name] = tuple(tensor.get_shape()), tensor.get_dtype()
        except FileNotFoundError:
            raise InputError(f"model: {path} is missing; the weights must be safetensors") from None
        except SafetensorError as error:
            raise InputError(f"model: {path} is damaged: {error}") from None
    found, has_both = places(shapes), EMBEDDING in shapes and HEAD in shapes
    if not (config.tie_word_embeddings or EMBEDDING in shapes):
        found.pop(EMBEDDING, None)
    for name, shape in config.tensors().items():
        if not (place := found.get(name)) or place.shape != shape:
            raise InputError(
                f"model: by its config, {folder} should hold {name} of shape {shape}, "
                f"but it holds {place.shape if place else 'none'}"
            )
        if types[place.stored] not in FLOATS:
            raise InputError(
                f"model: {folder} holds {name} as {types[place.stored]}, which is quantised"
            )
    tables = (_raw(paths[name], name) for name in (EMBEDDING, HEAD))
    if config.tie_word_embeddings and has_both and not _are_equal(*tables):
        raise InputError(
            f"model: {folder} holds a {HEAD} that differs from {EMBEDDING}, but its config.json "
            "ties them; set tie_word_embeddings to false there"
        )

"""Importing the user's code, with stand-ins for the two things that it often takes from a peer."""

import enum
import functools
import importlib.util
import logging
import sys
from importlib.util import find_spec
from pathlib import Path
from types import ModuleType, SimpleNamespace
from typing import Any

from areal_hex.rewards.calls import Code
from areal_hex.rewards.texts import NoTokens
from areal_hex.spec.errors import InputError, suggestion


class Sample(SimpleNamespace):
    """For `slime.utils.types.Sample`."""

    loss_mask = None

    def __getattr__(self, name: str) -> Any:
        raise NoTokens if name == "response_length" else AttributeError(f"sample.{name} is not set")

    class Status(enum.Enum):
        PENDING, COMPLETED, TRUNCATED = "pending", "completed", "truncated"
        ABORTED, FAILED = "aborted", "failed"


USERS = "areal_hex_user_"
PEERS = ("areal", "realhf", "slime", "trl", "verl")
STAND_INS: dict[str, Any] = {
    "slime.utils.types": SimpleNamespace(Sample=Sample),
    "areal.utils.logging": logging,
}


def _package(name: str, folders: list[str], **members: Any) -> ModuleType:
    package = sys.modules[name] = ModuleType(name)
    vars(package).update(members, __path__=folders)
    return package


def _stand_in(dotted: str, module: Any) -> None:
    top, middle, last = dotted.split(".")
    if top in sys.modules or str(getattr(find_spec(top), "origin", "")).endswith("__init__.py"):
        return
    sys.modules[dotted] = module
    _package(top, [], **{middle: _package(f"{top}.{middle}", [], **{last: module})})


@functools.cache
def _run_file(file: str) -> ModuleType:
    package = _package(f"{USERS}{len(sys.modules)}", [str(Path(file).parent)])  # for `from .x`
    spec = importlib.util.spec_from_file_location(f"{package.__name__}.main", file)
    assert spec and spec.loader
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def import_module(place: str) -> ModuleType:
    if place.startswith("/") and not Path(place).is_file():
        raise InputError(f"{place}: no such file")
    try:
        return _run_file(place) if place.startswith("/") else importlib.import_module(place)
    except (Exception, SystemExit) as error:
        problem = f"{place} cannot be imported: {type(error).__name__}: {error}"
        if isinstance(error, ImportError) and error.name:
            ours = place.startswith("areal_hex.")
            wanted = '".[train]"' if ours else error.name.partition(".")[0]
            problem += f"; install {wanted} for {sys.executable}"
            problem += ", or drop the import if it only names a type" * (wanted in PEERS)
        raise InputError(" ".join(problem.split())) from None


def load(code: Code) -> Any:
    is_file = code.use.startswith("/")
    place, _, name = code.use.rpartition(":" if is_file else ".")
    # A file may import its neighbours, but one called trl.py or code.py must hide nothing.
    sys.path[:] = [*filter(None, [code.folder]), *sys.path, *[str(Path(place).parent)] * is_file]
    for dotted, stand_in in STAND_INS.items():
        if dotted.partition(".")[0] != place:
            _stand_in(dotted, stand_in)
    module = import_module(place)
    if not callable(found := getattr(module, name, None)):
        known = [key for key, value in vars(module).items() if callable(value)]
        kind = "class" if code.is_environment else "function"
        hint = suggestion(name, known) if known else "it defines none"
        raise InputError(f"{place} has no {kind} '{name}'; {hint}")
    return found

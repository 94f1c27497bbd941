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
from areal_hex.rewards.sources import SOURCES, USERS, Loader, keep_modules_of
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
    name = f"{package.__name__}.main"
    spec = importlib.util.spec_from_file_location(name, file, loader=Loader(name, file))
    assert spec and spec.loader
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def import_module(place: str) -> ModuleType:
    if place.startswith("/") and place not in SOURCES and not Path(place).is_file():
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


def _refuse_namesakes(home: Path) -> None:
    """Python holds one module of each name, so this folder's would be passed over in silence."""
    for name, module in list(sys.modules.items()):
        if "." not in name and (file := getattr(module, "__dict__", {}).get("__file__")) in SOURCES:
            for other in (home / f"{name}.py", home / name / "__init__.py"):
                if other.exists() and not other.samefile(file):
                    raise InputError(
                        f"{other} has the name of {file}, which another part imports; rename one, "
                        f"or have that part write `from . import {name}`"
                    )


def load(code: Code) -> Any:
    is_file = code.use.startswith("/")
    place, _, name = code.use.rpartition(":" if is_file else ".")
    if home := str(Path(place).parent) if is_file else code.folder:
        _refuse_namesakes(Path(home))
        keep_modules_of(home)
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

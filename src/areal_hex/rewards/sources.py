"""Every worker runs the user's files as the first one read them, however they are edited later."""

import sys
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from types import CodeType
from typing import Any

USERS = "areal_hex_user_"  # a package of this name stands for the folder of each file
SOURCES: dict[str, bytes] = {}
_homes: set[str] = set()


class Loader(SourceFileLoader):
    def get_code(self, fullname: str) -> CodeType:
        if self.path not in SOURCES:
            SOURCES[self.path] = self.get_data(self.path)
        return self.source_to_code(SOURCES[self.path], self.path)


class _Finder:
    @staticmethod
    def find_spec(name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        spec = PathFinder.find_spec(name, path, target)
        top = name.partition(".")[0]
        if spec and spec.origin and isinstance(spec.loader, SourceFileLoader):
            # Not all that lies under a home, which may hold a whole Python environment.
            starts = tuple(f"{home}/{top}{after}" for home in _homes for after in (".py", "/"))
            if spec.origin.startswith(starts) or top.startswith(USERS):
                spec.loader = Loader(name, spec.origin)
        return spec


def keep_modules_of(home: str) -> None:
    if not _homes:
        sys.meta_path.insert(sys.meta_path.index(PathFinder), _Finder)
    _homes.add(home)

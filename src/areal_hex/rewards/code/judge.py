"""A test in a confined process of its own, which sees only plain data from the program."""

import builtins
import functools
import importlib
import os
import sys
from types import CodeType
from typing import Any, NoReturn

from areal_hex.rewards.code.channel import Channel
from areal_hex.rewards.code.matching import same_value

# Exit statuses. A pass is not 0, which a test that merely exits would give.
FAILED, PASSED, UNUSABLE = 1, 64, 65


def _unusable(reason: str) -> NoReturn:
    os.write(2, reason.encode())
    os._exit(UNUSABLE)


class Remote:
    """An object that stays in the program's process. It equals only itself, and has no order."""

    def __init__(self, link: "Link", number: int) -> None:
        vars(self).update(_link=link, _number=number)

    def __call__(self, /, *arguments: Any, **options: Any) -> Any:
        return self._link.ask("call", self, *arguments, **options)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") and name != "__name__":
            raise AttributeError(name)
        return self._link.ask("getattr", self, name)

    def __setattr__(self, name: str, value: Any) -> None:
        self._link.ask("setattr", self, name, value)

    def __getitem__(self, key: Any) -> Any:
        return self._link.ask("getitem", self, key)

    def __bool__(self) -> Any:
        return self._link.ask("bool", self)

    def __len__(self) -> Any:
        return self._link.ask("len", self)

    def __iter__(self) -> Any:
        return self._link.ask("iter", self)

    def __next__(self) -> Any:
        return self._link.ask("next", self)


class Link:
    def __init__(self, descriptor: int) -> None:
        remote = functools.cache(functools.partial(Remote, self))
        self._channel = Channel(descriptor, self._number_of, remote)
        self.module, self.called = remote(0), False

    @staticmethod
    def _number_of(value: Any) -> int:
        if not isinstance(value, Remote):
            _unusable(f"a test passes the program a {type(value).__name__}, not plain data")
        return int(value._number)

    def ask(self, operation: str, /, *arguments: Any, **options: Any) -> Any:
        try:
            self._channel.send(operation, list(arguments), options)
            error, result, after = self._channel.receive()
        except Exception:  # no test may catch the program's death and go on
            os._exit(FAILED)
        self.called |= operation == "call" or isinstance(result, type)  # as in `f = tuple`
        if error is not None:
            kind = getattr(builtins, error)
            ends_a_loop = kind is StopIteration and operation != "next"
            if ends_a_loop or kind is ModuleNotFoundError or not issubclass(kind, Exception):
                os._exit(FAILED)
            raise kind(result)
        # Only a function that returns nothing may change its arguments. Otherwise emptying `x`
        # would pass `assert f(x) == sorted(x)`.
        for mine, changed in zip(arguments, after if result is None else [], strict=False):
            if isinstance(mine, list):
                mine[:] = changed
            elif isinstance(mine, dict | set):
                mine.clear()
                mine.update(changed)
        return result


class Names(dict[str, Any]):
    """What a test does not define: Python's own names, then its modules, then the program's."""

    def __init__(self, link: Link, code: str) -> None:
        super().__init__(vars(builtins))
        self._link, self._code = link, code

    def __missing__(self, name: str) -> Any:
        module = "numpy" if name in ("np", "numpy") else name
        if (module == "numpy" or name in sys.stdlib_module_names) and f"{name}." in self._code:
            return importlib.import_module(module)
        return getattr(self._link.module, name)


def _function(link: Link, name: str) -> Any:
    try:
        return getattr(link.module, name)
    except AttributeError:
        return getattr(link.module.Solution(), name)


def _assertions(link: Link, given: CodeType, function: str, code: str, compiled: CodeType) -> None:
    names: dict[str, Any] = {"__builtins__": Names(link, code), "__name__": "test"}
    exec(given, names)  # the row's own helpers, so that the program's cannot stand in for them
    if function:
        names[function] = _function(link, function)
    sys.modules["solution"] = link.module  # type: ignore[assignment]
    exec(compiled, names)
    for name, test in list(names.items()):
        if name.startswith("test_") and callable(test) and code.count(f"{name}(") == 1:
            test()  # defined for pytest, and never called


def run(descriptor: int, given: CodeType, function: str, test: tuple[Any, ...]) -> int:
    link = Link(descriptor)
    match test:
        case (str(code), compiled):
            try:
                _assertions(link, given, function, code, compiled)
            except ModuleNotFoundError as error:
                _unusable(f"a test needs the module {error.name}, which is not installed")
        case (arguments, accepted):
            result = _function(link, function)(*arguments)
            if not any(same_value(result, wanted) for wanted in accepted):
                return FAILED
    return PASSED if link.called else _unusable("a test never calls the program")

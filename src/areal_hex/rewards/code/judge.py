"""A test in a confined process of its own, which sees only plain data from the program."""

import builtins
import contextlib
import functools
import importlib
import os
import sys
from types import CodeType, ModuleType
from typing import Any, NoReturn

from areal_hex.rewards.code.channel import Channel, error_class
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

    def __str__(self) -> Any:
        return self._link.ask("str", self)

    def __repr__(self) -> Any:
        return self._link.ask("repr", self)

    def __instancecheck__(self, value: Any) -> Any:
        return isinstance(value, Remote) and self._link.ask("isinstance", value, self)

    def __iter__(self) -> Any:
        return self._link.ask("iter", self)

    def __next__(self) -> Any:
        return self._link.ask("next", self)


class Link:
    def __init__(self, descriptor: int) -> None:
        remote = functools.cache(functools.partial(Remote, self))
        self._channel = Channel(descriptor, self._number_of, remote)
        self.called = False

    @staticmethod
    def _number_of(value: Any) -> int:
        if not isinstance(value, Remote):
            _unusable(f"a test passes the program a {type(value).__name__}, not plain data")
        return int(value._number)

    def ask(self, operation: str, /, *arguments: Any, **options: Any) -> Any:
        try:
            self._channel.send(operation, list(arguments), options)
            error, result, after = self._channel.receive()
            kind = error_class(*error) if error else None
        except Exception:  # no test may catch the program's death and go on
            os._exit(FAILED)
        self.called |= operation == "call" or isinstance(result, type)  # as in `f = tuple`
        if kind:
            ends_a_loop = issubclass(kind, StopIteration) and operation != "next"
            if ends_a_loop or operation == "find" or issubclass(kind, ModuleNotFoundError):
                os._exit(FAILED)
            raise kind.__new__(kind, result)  # some constructors want more than a message
        # Only a function that returns nothing may change its arguments. Otherwise emptying `x`
        # would pass `assert f(x) == sorted(x)`.
        for mine, changed in zip(arguments, after if result is None else [], strict=False):
            if isinstance(mine, list):
                mine[:] = changed
            elif isinstance(mine, dict | set):
                mine.clear()
                mine.update(changed)
        return result

    def find(self, name: str, to_call: bool, or_method: bool = False) -> Any:
        """No test may catch the lack of a function and go on."""
        found = self.ask("find", name, or_method)
        return os._exit(FAILED) if to_call and not callable(found) else found


class Names(dict[str, Any]):
    """What a test does not define: Python's own names, then its modules, then the program's."""

    def __init__(self, link: Link, code: str) -> None:
        super().__init__(vars(builtins))
        self._link, self._code = link, code

    def __missing__(self, name: str) -> Any:
        module = "numpy" if name in ("np", "numpy") else name
        if (module == "numpy" or name in sys.stdlib_module_names) and f"{name}." in self._code:
            return importlib.import_module(module)
        return self.of_program(name)

    def of_program(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        before, called, _ = self._code.partition(f"{name}(")
        return self._link.find(name, bool(called) and not before[-1:].isidentifier())


def _run_defined(test: Any) -> None:
    """Runs a function or a class as pytest would."""
    unittest = sys.modules.get("unittest")
    if not isinstance(test, type):
        test()
    elif unittest and issubclass(test, unittest.TestCase):
        suite = unittest.defaultTestLoader.loadTestsFromTestCase(test)
        if not suite.run(unittest.TestResult()).wasSuccessful():
            os._exit(FAILED)
    else:
        for name in dir(test):
            if name.startswith("test") and callable(getattr(test, name)):
                getattr(test(), name)()


def _assertions(link: Link, given: CodeType, function: str, test: tuple[Any, ...]) -> None:
    code, compiled, uncalled = test
    outer = Names(link, code)
    names: dict[str, Any] = {"__builtins__": outer, "__name__": "prompt"}
    exec(given, names)  # the row's own helpers, so that the program's cannot stand in for them
    if function:
        names[function] = link.find(function, True, or_method=True)
    sys.modules["solution"] = ModuleType("solution")
    vars(sys.modules["solution"])["__getattr__"] = outer.of_program
    for runner in ("unittest", "pytest"):
        if runner in code and "main" in code:  # it would look for files, and exit
            with contextlib.suppress(ImportError):
                vars(importlib.import_module(runner))["main"] = lambda *_, **__: 0
    names["__name__"] = "__main__"
    try:
        exec(compiled, names)
    except SystemExit as stop:
        if stop.code:
            raise
    for name in uncalled:
        _run_defined(names[name])


def run(descriptor: int, given: CodeType, function: str, test: tuple[Any, ...]) -> int:
    link = Link(descriptor)
    match test:
        case (str(), _, _):
            try:
                _assertions(link, given, function, test)
            except ModuleNotFoundError as error:
                _unusable(f"a test needs the module {error.name}, which is not installed")
        case (arguments, accepted):
            result = link.find(function, True, or_method=True)(*arguments)
            if not any(same_value(result, wanted) for wanted in accepted):
                return FAILED
    return PASSED if link.called else _unusable("a test never calls the program")

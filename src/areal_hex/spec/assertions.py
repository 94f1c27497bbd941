"""Compiles the code of a row's tests, or refuses it where a part would not run."""

import ast
import contextlib
import functools
import re
import warnings
from collections.abc import Iterator
from types import CodeType

from areal_hex.spec.cases import Asserted, Cases

NEEDS_PYTEST = re.compile(
    r"^\s*(?:@(?:\w+\.)?(mark\.\w+|fixture)|def (setup_(?:method|function|class|module))\b)", re.M
)


@functools.lru_cache(maxsize=4)
def compiled(code: str) -> CodeType:
    """Compiling runs nothing, and costs a warm process far less than a new one."""
    with warnings.catch_warnings(action="ignore"):
        try:
            return compile(code, "<code>", "exec", optimize=0)
        except (SyntaxError, RecursionError, MemoryError) as error:
            raise ValueError(f"a test is not Python: {error}") from None


def _statements(body: list[ast.stmt]) -> Iterator[ast.stmt]:
    for node in body:
        is_main = isinstance(node, ast.If) and ast.unparse(node.test) == "__name__ == '__main__'"
        yield from getattr(node, "body", []) if is_main else [node]


def _uncalled(code: str) -> tuple[str, ...]:
    """The test functions and the classes that it leaves to a runner."""
    if found := NEEDS_PYTEST.search(code):
        raise ValueError(f"a test uses pytest's `{found[1] or found[2]}`; write it as plain calls")
    with warnings.catch_warnings(action="ignore"):
        tree = ast.parse(code)
    nodes, statements = list(ast.walk(tree)), list(_statements(tree.body))
    used = {getattr(node, "id", None) or getattr(node, "attr", None) for node in nodes}
    classes = [node for node in statements if isinstance(node, ast.ClassDef)]
    classes = [kind for kind in classes if "Test" in kind.name or kind.bases]
    methods = [node for kind in classes for node in kind.body]
    called = {ast.unparse(node) for node in statements if isinstance(node, ast.Expr)}
    names = [kind.name for kind in classes]
    for node in nodes:
        if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef) and node.name[:4] == "test":
            is_method = node in methods
            plain = (
                isinstance(node, ast.FunctionDef)
                and (is_method or node in statements)
                and len(node.args.args) - len(node.args.defaults) <= is_method
                and not any(isinstance(part, ast.Yield) for part in ast.walk(node))
            )
            if not plain and (is_method or node.name not in used):
                raise ValueError(
                    f"the test `{node.name}` cannot be run; make it a function at the top level "
                    "that has no arguments, `async` or `yield`"
                )
            if plain and not is_method and f"{node.name}()" not in called:
                names.append(node.name)
    return tuple(names)


@functools.lru_cache(maxsize=64)
def compiled_test(code: str) -> tuple[CodeType, tuple[str, ...]]:
    """With the names to run after it."""
    if "def check(candidate)" in code and code.count("check(") == 1:
        raise ValueError("a test never calls its `check`; name the function in `entry_point`")
    return compiled(code), _uncalled(code) if re.search("def (test|runTest)", code) else ()


@functools.lru_cache(maxsize=64)
def compiled_given(code: str) -> CodeType:
    """It may end in a function without a body, or be prose that only begins like one."""
    with contextlib.suppress(ValueError):
        return compiled(code)
    try:
        return compiled(code + "\n    pass")
    except ValueError as error:
        if code.count("def ") == 1:
            return compiled("")
        reason = str(error).partition(": ")[2]
        raise ValueError(f"the prompt's code or `test_imports` is not Python: {reason}") from None


def check_runnable(cases: Cases) -> None:
    """Raises ValueError with the cause, as grading would."""
    compiled_given(cases.given)
    for test in cases.tests:
        if isinstance(test, Asserted):
            compiled_test(test.code)

"""The one program in a response. It is chosen by its text alone, never by how it fares."""

import ast
import builtins
import contextlib
import re
import textwrap
import warnings
from collections.abc import Iterator

from areal_hex.spec.cases import Cases, Printed, tested_names

# After other words on its line, a fence that more than a label follows is only mentioned.
OPENING = re.compile(r"[ \t]*+`{3,}+ *+([^\s`]*+)[^`]*+|(?:(?!```).)*+`{3,}+ ?(\w*+)\s*")
# Within a line of code, a fence in a string or a comment closes nothing.
CLOSING = re.compile(
    r"""((?:[^'"#`]|'[^']*+'|"[^"]*+")*+(?=```)|(?:(?!```).)*+(?=`++\s*$))`+(.*)"""
)
PYTHON = ("py", "python", "python3")
READS, PRINTS = {"input", "stdin", "open", "read"}, {"print", "stdout", "write"}
DEFINITIONS = ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef


def _blocks(text: str) -> Iterator[tuple[bool, str]]:
    """Whether each is labelled as Python. The text before any fence may be code too."""
    found: list[tuple[str, list[str]]] = [("", [text.partition("```")[0]])]
    inside = False
    for line in text.split("\n") if "```" in text else []:
        if inside and (closing := CLOSING.match(line)):
            found[-1][1].append(closing[1])
            if inside := closing[2].strip().lower() in PYTHON:
                found.append(("python", []))
        elif inside:
            found[-1][1].append(line)
        elif opening := OPENING.fullmatch(line):
            found.append(((opening[1] or opening[2] or "").lower(), []))
            inside = True
    for label, lines in found:
        if label in ("", *PYTHON) and (code := "\n".join(lines)).strip():
            yield bool(label), code


def _dedented(code: str) -> str:
    return textwrap.dedent(code).lstrip() if code.lstrip("\n")[0] in " \t" else code


def _indented(body: str) -> str:
    first, *rest = [line for line in body.splitlines() if line.strip()]
    if first[0] in " \t":
        return body
    depth = " " * (8 if first.rstrip().endswith(":") else 4)
    stripped = rest and rest[0].startswith(depth) and all(line[0] == " " for line in rest)
    return "    " + body.lstrip() if stripped else textwrap.indent(body, "    ")


def _parsed(code: str) -> ast.Module:
    """Empty unless it is Python, as a module or as a function's body."""
    for source in (_dedented(code), f"if 1:\n{_indented(code)}"):
        with (
            contextlib.suppress(SyntaxError, ValueError, RecursionError, MemoryError),
            warnings.catch_warnings(action="ignore"),
        ):
            return ast.parse(source)
    return ast.Module([], [])


def _names(tree: ast.AST) -> tuple[set[str], set[str]]:
    """Those that it binds, and those that it uses."""
    bound, used = set(), set()
    for node in ast.walk(tree):
        match node:
            case ast.Name(name, ast.Load()):
                used.add(name)
            case ast.Name(name) | ast.arg(name) | ast.FunctionDef(name) | ast.ClassDef(name):
                bound.add(name)
            case ast.ExceptHandler(_, str(name)):
                bound.add(name)
            case ast.alias(name, other):
                bound.add(other or name.partition(".")[0])
    return bound, used


def _is_stub(node: ast.stmt) -> bool:
    return isinstance(node, ast.Pass) or (
        isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)
    )


def _likeness(tree: ast.Module, cases: Cases, wanted: set[str]) -> int:
    """From 0 to 2: how much it is a solution, and not an example of its use or of its output."""
    nodes = list(ast.walk(tree))
    if isinstance(cases.tests[0], Printed):
        words = {getattr(node, "id", None) or getattr(node, "attr", None) for node in nodes}
        sets = {n.attr for n in nodes if isinstance(n, ast.Attribute) and type(n.ctx) is ast.Store}
        feeds_itself = "StringIO" in words and ("stdin" in sets or "patch" in words)
        return 0 if feeds_itself else bool(words & READS) + bool(words & PRINTS)
    defined = {
        n.name for n in nodes if isinstance(n, DEFINITIONS) and not all(map(_is_stub, n.body))
    }
    defined.update(*(_names(node)[0] for node in tree.body if isinstance(node, ast.Assign)))
    loose = (n for node in tree.body if not isinstance(node, DEFINITIONS) for n in ast.walk(node))
    return 2 if defined & wanted else any(isinstance(node, ast.Return) for node in loose)


def _quotes(code: str, earlier: str) -> bool:
    """A block that begins and ends as the earlier one does is a new version of it."""
    ours, theirs = (
        [bare for line in text.split("\n") if (bare := line.partition("#")[0].strip())]
        for text in (code, earlier)
    )
    return set(ours) <= set(theirs) and ours[:1] + ours[-1:] != theirs[:1] + theirs[-1:]


def _borrowed(tree: ast.Module, wanted: set[str], earlier: list[tuple[str, ast.Module]]) -> str:
    """What earlier blocks import or define, and the program needs but lacks."""
    offered = {}
    for place, (code, other) in enumerate(earlier):
        lines = _dedented(code).split("\n")
        for node in other.body:
            if isinstance(node, DEFINITIONS | ast.Import | ast.ImportFrom | ast.Assign):
                bound, used = _names(node)
                start = min(n.lineno for n in (node, *getattr(node, "decorator_list", ())))
                text = "\n".join(lines[start - 1 : node.end_lineno]) + "\n"
                for name in [node.name] if isinstance(node, DEFINITIONS) else bound:
                    offered[name] = ((place, start), text, used - bound)
    bound, used = _names(tree)
    known, needed, taken = bound | set(vars(builtins)), used | wanted, {}
    while needed := needed - known:
        known.add(name := needed.pop())
        if offer := offered.get(name if name in offered or "*" in bound else "*"):
            taken[offer[0]] = offer[1]
            needed |= offer[2]
    return "".join(taken[place] for place in sorted(taken))


def _chosen(text: str, cases: Cases) -> tuple[str, str]:
    """What it borrows, and the last of the blocks that look most like a solution."""
    blocks = list(_blocks(text))
    if len(blocks) < 2:
        return "", blocks[0][1] if blocks else ""
    parsed, wanted = [(code, _parsed(code)) for _, code in blocks], tested_names(cases)
    ranks = [
        (bool(tree.body), _likeness(tree, cases, wanted), labelled)
        for (labelled, _), (_, tree) in zip(blocks, parsed, strict=True)
    ]
    best = ranks.index(max(ranks))
    for place in range(best + 1, len(blocks)):
        if ranks[place] == ranks[best] and not _quotes(parsed[place][0], parsed[best][0]):
            best = place
    return _borrowed(parsed[best][1], wanted, parsed[:best]), parsed[best][0]


def program_in(response: str, cases: Cases) -> str:
    """Empty if there is none, as when the response was cut off while it reasoned."""
    text = response.rpartition("</think>")[2].replace("\r\n", "\n")
    borrowed, code = _chosen(text, cases)
    if text.lstrip().startswith("<think>") or not code:
        return ""
    whole, name = _dedented(code), re.escape(cases.function)
    if f"def {cases.function}(" in cases.given and not re.search(
        rf"^{name} *= *lambda|^def {name}\b", whole, re.M
    ):
        whole = f"{cases.given}\n{_indented(code)}"
    return borrowed + whole

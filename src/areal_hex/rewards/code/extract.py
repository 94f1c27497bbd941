"""The program in a response, and the function that a row's tests are about."""

import builtins
import keyword
import re
import textwrap

from areal_hex.spec.cases import Asserted, Cases, Printed

FENCE = re.compile(
    r"^([^\n`]*+)`{3,}+([^\n`]*+)\n(.*?)(?:^[ \t]*+`{3,}+|(?<!`)`{3,}+[ \t]*+$|\Z)", re.M | re.S
)
PYTHON = ("", "py", "python", "python3")
READS_INPUT = r"\binput\b|stdin|open\(0|read\(0"


def _called(code: str) -> list[str]:
    return [name for name in re.findall(r"(?<![\w.])(\w+)\(", code) if not keyword.iskeyword(name)]


def function_of(cases: Cases) -> str:
    """A program replaces one of Python's own functions, such as `sum`, only if asked to."""
    first = cases.tests[0]
    if cases.function or not isinstance(first, Asserted):
        return cases.function
    direct = re.fullmatch(r"\s*assert (\w+)\([^(]*", first.code)
    return direct[1] if direct and hasattr(builtins, direct[1]) else ""


def _block(text: str, cases: Cases) -> str:
    """The last block that looks like a solution, and not like an example of its use or output."""
    first = cases.tests[0]
    if isinstance(first, Printed):
        sign = READS_INPUT
    else:
        names = [re.escape(cases.function)] if cases.function else _called(str(first[0]))
        sign = rf"\b(def|class) +({'|'.join(names)})\b"
    best, (chosen, _, rest) = (False, False), text.partition("```")
    if rest.startswith("\n") and "```" not in rest and not re.search(sign, rest):
        return chosen  # the prompt opened the block
    for before, label, code in FENCE.findall(text):
        language = label.strip().partition(" ")[0].lower()
        rank = (bool(re.search(sign, code)), bool(language))
        if language in PYTHON and code.strip() and rank >= best:
            best, chosen = rank, textwrap.dedent(code) if before.isspace() else code
    return chosen


def _indented(body: str) -> str:
    first, *rest = [line for line in body.splitlines() if line.strip()]
    if first[0] in " \t":
        return body
    depth = " " * (8 if first.rstrip().endswith(":") else 4)
    stripped = rest and rest[0].startswith(depth) and all(line[0] == " " for line in rest)
    return "    " + body.lstrip() if stripped else textwrap.indent(body, "    ")


def program_in(response: str, cases: Cases) -> str:
    """Empty if there is none, as when the response was cut off while it reasoned."""
    text = response.rpartition("</think>")[2].replace("\r\n", "\n")
    if text.lstrip().startswith("<think>") or not (code := _block(text, cases)).strip():
        return ""
    whole = textwrap.dedent(code).lstrip() if code.lstrip("\n")[0] in " \t" else code
    name = re.escape(cases.function)
    if f"def {cases.function}(" in cases.given and not re.search(rf"^def {name}\b", whole, re.M):
        return f"{cases.given}\n{_indented(code)}"
    return whole

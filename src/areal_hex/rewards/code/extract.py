"""The program in a response, and the function that a row's tests are about."""

import builtins
import keyword
import re
import textwrap

from areal_hex.spec.cases import Asserted, Cases, Printed

FENCE = re.compile(r"^([^\n`]*)```+[ \t]*([\w+#-]*)[ \t]*\n(.*?)(?:```+[ \t]*$|\Z)", re.M | re.S)
READS_INPUT = r"\binput\b|stdin|open\(0|read\(0"


def _called(code: str) -> list[str]:
    return [name for name in re.findall(r"(?<![\w.])(\w+)\(", code) if not keyword.iskeyword(name)]


def function_of(cases: Cases) -> str:
    """Tests that call only Python's own names, such as `sum`, mean the innermost to be replaced."""
    first = cases.tests[0]
    if cases.function or not isinstance(first, Asserted):
        return cases.function
    if not all(hasattr(builtins, name) for name in _called(first.code)):
        return ""
    direct = re.search(r"^assert (\w+)\([^(]*\) *==", first.code, re.M)
    return direct[1] if direct and "." not in first.code.partition(")")[0] else ""


def _sign(cases: Cases) -> str:
    """A pattern that tells the solution from an example of its use or of its output."""
    first = cases.tests[0]
    if isinstance(first, Printed):
        return READS_INPUT
    names = [re.escape(cases.function)] if cases.function else _called(str(first[0]))
    return rf"\b(def|class) +({'|'.join(names)})\b"


def program_in(response: str, cases: Cases) -> str:
    """Empty if there is none, as when the response was cut off while it reasoned."""
    text = response.rpartition("</think>")[2].replace("\r\n", "\n")
    if text.lstrip().startswith("<think>"):
        return ""
    blocks = [
        (bool(re.search(_sign(cases), code)), bool(language), textwrap.dedent(code))
        if before and before.isspace()
        else (bool(re.search(_sign(cases), code)), bool(language), code)
        for before, language, code in FENCE.findall(text)
        if language.lower() in ("", "py", "python", "python3") and code.strip()
    ]
    code = max(reversed(blocks), key=lambda b: b[:2])[2] if blocks else text.partition("```")[0]
    if not code.strip():
        return ""
    if f"def {cases.function}(" not in cases.given:
        return textwrap.dedent(code) if code.lstrip("\n")[0] == " " else code
    if re.search(
        rf"^ *def {re.escape(cases.function)}\b|^{re.escape(cases.function)} *=", code, re.M
    ):
        return code.lstrip(" ")
    indented = code.lstrip("\n")[0] in " \t"
    return f"{cases.given}\n{code if indented else textwrap.indent(code, '    ')}"

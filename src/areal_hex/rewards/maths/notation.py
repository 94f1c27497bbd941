"""One spelling for the many ways to write the same thing in LaTeX, Unicode and plain text."""

import re
import unicodedata
from collections.abc import Callable

FUNCTIONS = "sqrt|pi|(?:arc)?(?:sin|cos|tan|cot)|sinh|cosh|tanh|sec(?= ?[(x])|csc|ln|log|exp"
NUMBERS = "zero|one|two|three|four|five|six|seven|eight|nine|ten|eleven|twelve"
DOUBT = "maybe|perhaps|possibly|probably|alternatively|either|could|might"

_COMMANDS = {
    "≤": "le leq leqslant leqq",
    "≥": "ge geq geqslant geqq",
    "≠": "ne neq",
    "<": "lt",
    ">": "gt",
    "≈": "approx simeq",
    "±": "pm",
    "∓": "mp",
    "∈": "in",
    "∪": "cup bigcup",
    "∩": "cap",
    "∖": "setminus backslash",
    "∞": "infty",
    "∅": "emptyset varnothing",
    "…": "dots ldots cdots",
    "*": "cdot times ast",
    "/": "div",
    ":": "colon",
    "|": "mid vert lvert rvert",
    "(": "langle",
    ")": "rangle",
    "°": "degree",
    " or ": "lor vee",
    " and ": "land wedge",
    " for all ": "forall",
    r"\frac": "dfrac tfrac cfrac",
    r"\binom": "dbinom tbinom",
    r"\phi": "varphi",
    r"\log": "lg",
    " ": "quad qquad displaystyle textstyle rm bf",
    "": "left right big Big bigg Bigg bigl bigr Bigl Bigr",
}
_SPELLING = {name: sign for sign, names in _COMMANDS.items() for name in names.split()}
_CHARACTERS = str.maketrans(
    dict(zip("−–—×·⋅÷⁄⩽⩾≦≧⟨⟩、。′’", "---***//≤≥≤≥(),.''", strict=True))
    | {"√": r"\sqrt ", "∛": r"\sqrt[3]", "或": " or ", "和": " and ", "且": " and ", "~": " "}
    | {"⌊": r"\lfloor ", "⌋": r"\rfloor ", "⌈": r"\lceil ", "⌉": r"\rceil "}
    | {"ℝ": r"\mathbb{R}", "ℤ": r"\mathbb{Z}", "ℕ": r"\mathbb{N}", "º": "°"}
)
_TEXT = r"\\(?:text(?:bf|it|rm|normal)?|math(?:rm|bf|it)|mbox|operatorname|boldsymbol|boxed)"
_GROUP = r"\{((?:[^{}]|\{(?:[^{}]|\{[^{}]*\})*\})*)\}"
_ARGUMENT = r"\s*(\d|[a-zA-Z]|\\[a-z]+)"


def _repeating(match: re.Match[str]) -> str:
    whole, fixed, cycle = match[1] or "0", match[2], re.sub(r"\D", "", match[3])
    above = int(whole + fixed + cycle) - int(whole + fixed)
    return rf"\frac{{{above}}}{{{'9' * len(cycle)}{'0' * len(fixed)}}}"


def _mixed(match: re.Match[str]) -> str:
    whole, above, below = (int(group) for group in match.groups() if group)
    return rf"\frac{{{whole * below + above}}}{{{below}}}" if above < below else match[0]


def _sixtieths(match: re.Match[str]) -> str:
    return rf"\frac{{{int(match[1]) * 60 + int(match[3])}}}{{60}}{match[2]}"


def _greek(match: re.Match[str]) -> str:
    return f"\\{unicodedata.name(match[0]).split()[-1].lower().replace('lamda', 'lambda')} "


_RULES: list[tuple[str, str | Callable[[re.Match[str]], str]]] = [
    # A backslash that JSON took for an escape.
    (r"\t(?=ext|imes|heta)|\f(?=rac)|\x08(?=oxed|egin)",
     lambda m: "\\" + "tfb"["\t\f\b".index(m[0])]),
    # Marks in numbers, matrix rows, money, delimiters, spaces and synonyms.
    (r"(?<=\d)(?:\{,\}|,\\!|\\,) ?(?=\d{3}(?!\d))", ""),
    (r"(?<=\d)\{,\}", "."),
    (r"\\\\(?:\[\d+\w\w\])?", "¶"),
    (r"(?:\\\$|[€£¥₹]|\bRs\.?)\s*(-?[\d.,]*\d)(?![\d/])", r"\1 dollars"),
    (r"\\?\$|\\[()\[\]!]|^\W?\*\*|\*\*(?=\W*$|\s[a-z])|\\(?:left|right)\.", ""),
    (r"\\[,;: ]|\s+", " "),
    (r"\\([a-zA-Z]+)", lambda m: _SPELLING.get(m[1], m[0])),
    (r"\^ ?\{ ?(?:\\circ|°) ?\}|\^? ?\\circ", "°"),
    # Text loses its wrapping, but the m of 5\text{ m} stays a unit.
    (rf"(?:(?<=[\d}}])|(?<=\\pi)) *{_TEXT}\{{ *([mgshlLNJWVAKCF])(?= *[}}/])", r"\\text{unit\1"),
    *[(rf"{_TEXT} ?{_GROUP}", r" \1 ")] * 2,
    (r" +", " "),
    # Vectors, congruences, and \log_23, which is the logarithm of 3.
    (r"(?i)\bnegative (?=[\d\\])", "-"),
    (r"\\(?:vec|overrightarrow|hat) ?(?:\{ ?(\w+) ?\}|(\w))", r"v_{\1\2}"),
    (r"\(? ?\\?\b[pb]?mod\b ?\{?(\w+)\}? ?\)?", r"\\pmod{\1}"),
    (r"\\log_(\d)(\d+)(?! ?[\w({\\])", r"\\log_\1 \2"),
    # Remarks: 4 (cm), 3/4 (or 75%), y = x (x > 0), and the numbers of (1) 3; (2) 5.
    (r"(?<![a-z]) \( ?([a-zA-Z]{3}[a-zA-Z ]*|[ck]m|kg) ?\) ?$", r" \1"),
    (r" \( ?or ([^()]+)\) ?$", r" or \1"),
    (r"(?<=[^,=∈ ])(?<!or)(?: ?\(([^()]+[<>≤≥≠][^()]+)\)|,? (?:for|where|with) (?=\w ?[<>≤≥≠]))",
     r", \1"),
    (r"(?:^|(?<=[;,])) ?\((?:\d|i+)\) +(?=[\w\\-])", ""),
    # Plain text and Unicode.
    (r"(?<![\w\\])([fg](?:\(\w\))?) ?\\equiv", r"\1 ="),
    (r"(?i)^ ?(day|page|quadrant|(?:in|de)crease)(?:[sd]? by)? (\d[^a-z]*)$", r"\2 \1"),
    (r"\\%| ?\bper ?cent\b", "%"),
    (r"(?<=\d) ?(?:degrees?|deg)\b", "°"),
    (r"<=|>=|!=(?<= !=)|\+/-|\*\*",
     lambda m: {"<": "≤", ">": "≥", "!": "≠", "+": "±"}.get(m[0][0], "^")),
    (r"\.\.\.", "…"),
    (r"[α-ω]", _greek),
    (rf"(?<![\\a-zA-Z])({FUNCTIONS})(?![a-zA-Z])", r"\\\1"),
    (r"(?<![a-z])\\?(c?)tg\b", lambda m: r"\cot" if m[1] else r"\tan"),
    (r"(?i)\b(?:infinity|inf|oo)\b", "∞"),
    (rf"(?i)^ ?({NUMBERS})(?=[a-z .]*$)\b", lambda m: str(NUMBERS.split("|").index(m[1].lower()))),
    # LaTeX's other ways to write a function or its arguments.
    (r"\\(sin|cos|tan|cot) ?\^\{-1\}", r"\\arc\1"),
    (r"\{([^{}]+)\\(over|choose)\b([^{}]+)\}", r"{\\\2{\1}{\3}}"),
    (r"\\(over|choose)\{", lambda m: r"\frac{" if m[1] == "over" else r"\binom{"),
    (r"\bC_\{?(\w+)\}?\^(?:\{(\w+)\}|(\w))", r"\\binom{\1}{\2\3}"),
    (rf"(\\frac|\\binom){_ARGUMENT}", r"\1{\2}"),
    (rf"((?:\\frac|\\binom) ?{_GROUP}){_ARGUMENT}", r"\1{\3}"),
    (rf"\\sqrt ?(\\frac{_GROUP}{_GROUP})", r"\\sqrt{\1}"),
    (r"([_^]) ?\{ ?([a-zA-Z]) ?\}", r"\1\2 "),
    (r"_ ?\{ ?(\d+) ?\}", r"_\1 "),
    # Repeating decimals, mixed numbers, 22°30', times of day and ordinals.
    (r"(?<!\d)(\d*)\.(\d*) ?(\\(?:overline|bar) ?\{\d+\}|(?:\\dot\{\d\}\d*){1,2}|\(\d+\)$)",
     _repeating),
    (r"(?<![\d.^_/])(\d+)(?: ?\\frac ?\{(\d+)\} ?\{(\d+)\}| (\d+)/(\d+)(?![\d.]))", _mixed),
    (r"(?<![\d.])(\d+)(°) ?(\d+) ?'", _sixtieths),
    (r"(?<![\d.])(\d+)( hour)s?,? (?:and )?(\d+) minutes?", _sixtieths),
    (r"(?i)(?<![\d:.])(\d\d?)(?:(:\d\d) ?| )([ap])\.? ?m\b\.?",
     lambda m: f"{int(m[1])}{m[2] or ':00'} {m[3].lower()}m"),
    (r"(?<![.\d]\.)\.(?= ?[)\]])|(?<=\d)(?:st|nd|rd|th|\^\{ ?(?:st|nd|rd|th) ?\})(?![a-z])", ""),
    # No number, and every number.
    (r"(?i)^ ?(?:there (?:is|are) )?(?:no (?:real )?(?:solution|root)s?|none|(?:the )?empty set"
     r"|\\\{ ?\\\})[ .]*$", "∅"),
    (r"\\mathbb ?(?:\{R\}|R)|(?i:\b(?:all|any) real(?:s| numbers?)(?=[ .]*$))", "ℝ"),
]  # fmt: skip
_COMPILED = [(re.compile(pattern), replacement) for pattern, replacement in _RULES]


def _plain(text: str) -> str:
    """Unicode's compatibility forms, without losing what a raised or lowered digit means."""
    text = re.sub(r"[⁰¹²³⁴-⁹⁺⁻ⁿ]+", r"^{\g<0>}", text.translate(_CHARACTERS))
    text = re.sub(r"[₀-₉]+", r"_{\g<0>}", text)
    text = re.sub(r"[¼-¾⅐-⅞]", r" \g<0>", text)
    text = re.sub(r"[①-⑨](?=[①-⑨])", r"\g<0>,", text)
    return unicodedata.normalize("NFKC", text).translate(_CHARACTERS)


def normalised(text: str) -> str:
    if not text.isascii():
        text = _plain(text)
    for pattern, replacement in _COMPILED:
        text = pattern.sub(replacement, text)
    return text.strip().rstrip(".,; ")

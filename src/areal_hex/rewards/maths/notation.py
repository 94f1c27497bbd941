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
    "=": "equiv",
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
    r"\epsilon": "varepsilon",
    r"\log": "lg",
    " ": "quad qquad displaystyle textstyle rm bf therefore",
    "": "left right big Big bigg Bigg bigl bigr Bigl Bigr",
}
_SPELLING = {name: sign for sign, names in _COMMANDS.items() for name in names.split()}
_CHARACTERS = str.maketrans(
    dict(zip("−–—×·⋅÷⁄⩽⩾≦≧⟨⟩、。′’≡", "---***//≤≥≤≥(),.''=", strict=True))
    | {"√": r"\sqrt ", "∛": r"\sqrt[3]", "或": " or ", "和": " and ", "且": " and "}
    | {"⌊": r"\lfloor ", "⌋": r"\rfloor ", "⌈": r"\lceil ", "⌉": r"\rceil "}
    | {"ℝ": r"\mathbb{R}", "ℤ": r"\mathbb{Z}", "ℕ": r"\mathbb{N}", "º": "°", "∠": r"\angle "}
)
_TEXT = r"\\(?:text(?:bf|it|rm|normal)?|math(?:rm|bf|it|sf)|mbox|operatorname|boldsymbol|boxed)"
_CALLS = {"floor": r"\lfloor {}\rfloor ", "ceil": r"\lceil {}\rceil ", "abs": "|{}|"}
_RANKS = "first|second|third|fourth|i|ii|iii|iv"
_GROUP = r"\{((?:[^{}]|\{(?:[^{}]|\{[^{}]*\})*\})*)\}"
_ARGUMENT = r"\s*(\d|[a-zA-Z]|\\[a-z]+)"


def _repeating(match: re.Match[str]) -> str:
    whole, fixed, cycle = match[1] or "0", match[2], re.sub(r"\D", "", match[3])
    above = int(whole + fixed + cycle) - int(whole + fixed)
    return rf"\frac{{{above}}}{{{'9' * len(cycle)}{'0' * len(fixed)}}}"


def _mixed(match: re.Match[str]) -> str:
    whole, above, below = (int(group) for group in match.groups() if group)
    return rf"\frac{{{whole * below + above}}}{{{below}}}" if above < below else match[0]


def _compound(match: re.Match[str]) -> str:
    base = 12 if "f" in match[2] else 60
    return rf"\frac{{{int(match[1]) * base + int(match[3])}}}{{{base}}}{match[2]}"


def _residues(match: re.Match[str]) -> str:
    rests = (int(rest) % int(match[2]) for rest in re.findall(r"-?\d+", match[1]))
    return " or ".join(f"{match[2]}k+{rest}" for rest in rests)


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
    (r"\\[,;: ]|[\s~]+", " "),
    (r"(?<=\d) *\\q?quad *(?=\w+ ?=)", ", "),
    (r"\\([lr])brac([ek])", lambda m: {"le": r"\{", "re": r"\}", "lk": "["}.get(m[1] + m[2], "]")),
    (r"\^ ?\{ ?\\prime ?\}", "'"),
    (r"\\([a-zA-Z]+)", lambda m: _SPELLING.get(m[1], m[0])),
    (r"\^ ?\{ ?(?:\\circ|°) ?\}|\^? ?\\circ", "°"),
    # Text loses its wrapping, but the m of 5\text{ m} stays a unit.
    (rf"(?:(?<=[\d}}])|(?<=\\pi)) *{_TEXT}\{{ *([mgshlLNJWVAKFC]|k[A-Z]|Hz|Pa)"
     r"(?= *(?:/|\}(?! ?[-+_])))", r"\\text{unit\1"),
    *[(rf"{_TEXT} ?{_GROUP}", r" \1 ")] * 2,
    (r" +", " "),
    (r"(?<=[{^_]) | (?=[}^_])|(?<=\}) (?=\{)", ""),
    # Vectors, congruences, and \log_23, which is the logarithm of 3.
    (r"(?i)\bnegative (?=[\d\\])", "-"),
    (r"\\(?:vec|overrightarrow|hat) ?(?:\{ ?(\w+) ?\}|(\w))", r"v_{\1\2}"),
    (r"\(? ?\\?\b[pb]?mod\b ?\{?(\w+)\}? ?\)?", r"\\pmod{\1}"),
    (r"(?:^|(?<==)) ?(-?\d+(?:(?:, ?|,? or )-?\d+){0,5}) ?\\pmod\{([1-9]\d*)\}", _residues),
    (r"\\log_(\d)(\d+)(?! ?[\w({\\])", r"\\log_\1 \2"),
    # Remarks: 4 (cm), 3/4 (or 75%), 12 (B), y = x (x > 0), and a sequence's n ≥ 1.
    (r"(?<![a-z]) \( ?([a-zA-Z]{3}[a-zA-Z ]*|[ck]m|kg) ?\) ?$", r" \1"),
    (r" ?\( ?(?:(or )|≈|approx\S* |about )([^()]+)\) ?$", lambda m: f" {m[1] or '≈'}{m[2]}"),
    (r"^(.*[\d}]) \( ?([A-E]) ?\) ?$", r"(\2) \1"),
    (r"(?<=[^,=∈ ])(?<!or)(?: ?\(([^()]+[<>≤≥≠][^()]+)\)|,? (?:for|where|with) (?=\w ?[<>≤≥≠]))",
     r", \1"),
    (r"(_\{?n\}? ?=[^,]*),+ ?n ?≥ ?1[ .]*$", r"\1"),
    # Plain text and Unicode.
    (rf"(?i)^ ?(?:the )?(?:(quadrant) |(?!i *$))({_RANKS})( quadrant)?[ .]*$",
     lambda m: f"{_RANKS.split('|').index(m[2].lower()) % 4 + 1} {m[1] or m[3] or ''}"),
    (r"(?<=\d) ?x ?(?=10\^)", "*"),
    (r"(?<=\d)(or|and|(?!cos)[a-z]{2,}s\b|k?mph|min\b)", r" \1 "),
    (r"(?i)\b(m(?:ax|in)imum(?: value)?|cent(?:er|re)|radius) (?=[-\d(\\])", r"\1 = "),
    (r"\b(floor|ceil|abs) ?\(((?:[^()]|\([^()]*\))*)\)", lambda m: _CALLS[m[1]].format(m[2])),
    (r"\\%| ?\bper ?cent\b", "%"),
    (r"(?<=\d) ?(?:degrees?|deg)\b", "°"),
    (r"<=|>=|!=(?<= !=)|\+/-|\*\*",
     lambda m: {"<": "≤", ">": "≥", "!": "≠", "+": "±"}.get(m[0][0], "^")),
    (r"\.\.\.", "…"),
    (r"[α-ω]", _greek),
    (rf"(?<![\\a-zA-Z])({FUNCTIONS})(?![a-zA-Z])", r"\\\1"),
    (r"(?<![a-z])\\?(arc)?(c?)tg\b", lambda m: f"\\{m[1] or ''}{'cot' if m[2] else 'tan'}"),
    (r"(?i)\b(?:infinity|inf|oo)\b", "∞"),
    (rf"(?i)^ ?({NUMBERS})(?=[a-z .]*$)\b", lambda m: str(NUMBERS.split("|").index(m[1].lower()))),
    # LaTeX's other ways to write a function or its arguments.
    (r"\\(sin|cos|tan|cot) ?\^\{-1\}", r"\\arc\1"),
    (r"\{([^{}]+)\\(over|choose)\b([^{}]+)\}", r"{\\\2{\1}{\3}}"),
    (r"\\(over|choose)\{", lambda m: r"\frac{" if m[1] == "over" else r"\binom{"),
    (rf"(?<![A-Za-z])C_(?:{_GROUP}|(\d+|\w))\^(?:{_GROUP}|(\w))", r"\\binom{\1\2}{\3\4}"),
    (rf"(\\frac|\\binom){_ARGUMENT}", r"\1{\2}"),
    (rf"((?:\\frac|\\binom) ?{_GROUP}){_ARGUMENT}", r"\1{\3}"),
    (rf"\\sqrt ?(\\frac{_GROUP}{_GROUP})", r"\\sqrt{\1}"),
    (r"([_^]) ?\{ ?([a-zA-Z]) ?\}", r"\1\2 "),
    (r"_ ?\{ ?(\d+) ?\}", r"_\1 "),
    (rf"(?<!\\sqrt)\[(?=[^\]]*(?<![a-z\\])[kmnpN](?![a-z])) ?"
     rf"(\\frac{_GROUP}{_GROUP}|\\sqrt{_GROUP}|\w/\d) ?\](?!\^)", r"\\lfloor \1\\rfloor "),
    # Repeating decimals, mixed numbers, 22°30', times of day and ordinals.
    (r"(\.\d{0,6}?)(\d{1,6}?)\2{2,} ?…", r"\1\\overline{\2}"),
    (r"(?<!\d)(\d*)\.(\d*) ?(\\(?:overline|bar) ?\{\d+\}|(?:\\dot\{\d\}\d*){1,2}|\(\d+\)$)",
     _repeating),
    (r"(?<![\d.^_/])(\d+)(?: ?\\frac ?\{(\d+)\} ?\{(\d+)\}| (\d+)/(\d+)(?![\d.]))", _mixed),
    (r"(?<![\d.])(\d+)(°) ?(\d+) ?'", _compound),
    *[(rf"(?<![\d.])(\d+)( {large})s?,? (?:and )?(\d+) {small}s?\b", _compound)
      for large, small in (("h(?:ou)?r", "min(?:ute)?"), ("minute", "second"), ("feet", "inche"))],
    (r"(?i)(?<![\d:.])(\d\d?)(?:(:\d\d) ?| )([ap])\.? ?m\b\.?",
     lambda m: f"{int(m[1])}{m[2] or ':00'} {m[3].lower()}m"),
    (r"(?<![.\d]\.)\.(?= ?[)\]])|(?<=\d)(?:st|nd|rd|th|\^\{ ?(?:st|nd|rd|th) ?\})(?![a-z])", ""),
    # Sets: none, every number, multiples, ]0, 1[, |x| < 1, and tuples side by side.
    (r"(?i)^ ?(?:there (?:is|are) )?(?:no (?:(?:real |integer )?(?:solution|root)s?|such(?: \w+)+?)"
     r"(?: exists?)?|none|(?:the )?empty set|does not exist|dne|\\\{ ?\\\})[ .]*$", "∅"),
    (r"\\mathbb ?\{?([NZQ])\}?", r"\1"),
    (r"\\mathbb ?(?:\{R\}|R)|(?:^|(?<=∈)) ?R(?= *$| ?[-∖] ?\\\{)"
     r"|(?i:\b(?:all|any) real(?:s| numbers?)(?=[ .]*$| except))", "ℝ"),
    (r"^ ?(?:ℝ\^\{?\+\}?|(?i:(?:all |any )?positive real(?:s| numbers?)))[ .]*$", "(0,∞)"),
    (r"ℝ except (?:for )?(?:\w ?= ?)?(.*)", r"ℝ∖\\{\1\\}"),
    (r"(?i)^ ?(?:all )?(?:n (?:is )?)?(?:(?:a )?multiples? of|divisible by) (\d+)[ .]*$", r"\1k"),
    (r"(?:^|(?<=[∈∪])) ?([\[\]])([^\[\]()]+[,;][^\[\]()]+)([\[\]])",
     lambda m: m[1].replace("]", "(") + m[2] + m[3].replace("[", ")")),
    (r"^ ?\| ?([a-z]) ?\| ?([<≤>≥]) ?([^-+|,a-z]+|\\[^-+|, ]+)$",
     lambda m: f"-{m[3]}{m[2]}{m[1]}{'' if m[2] in '<≤' else ' or ' + m[1]}{m[2]}{m[3]}"),
    (r"(\([^(),]+,[^()]+\))(?: ?(?=\([^(),]+,)|\^\{?T\}?)", r"\1,"),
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
    return " ".join(text.split()).rstrip(".,; ")

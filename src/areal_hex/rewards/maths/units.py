"""The unit, or other words, after a number."""

import re
from fractions import Fraction

from areal_hex.rewards.maths.notation import DOUBT, NUMBERS

_TABLE = {
    "length": "1 m meter metre; 1/100 cm centimeter centimetre; 1/1000 mm millimeter millimetre;"
    "1/10 dm; 1000 km kilometer kilometre; 0.0254 in inch inche; 0.3048 ft foot feet;"
    "0.9144 yd yard; 1609.344 mi mile",
    "mass": "1 g gram; 1000 kg kilogram; 1/1000 mg milligram; 453.59237 lb pound",
    "time": "1 s sec second; 60 min minute; 3600 h hr hour; 86400 day; 604800 week",
    "volume": "1 l liter litre; 1/1000 ml milliliter millilitre",
    "money": "1 dollar usd euro yuan rupee; 1/100 cent",
}
_UNITS = {
    name: (dimension, Fraction(row.split()[0]))
    for dimension, rows in _TABLE.items()
    for row in rows.split(";")
    for name in row.split()[1:]
}
_SCALES = {"dozen": 12, "hundred": 100, "thousand": 10**3, "million": 10**6, "billion": 10**9}
_START = re.compile(
    r"(?<=[^\s,]) ?(?:[%°]|(?<=[\d} ])(?:cm|km|mm|kg|ml)\b|[\u4e00-\u9fff])"
    r"|(?<=[^\s,]) (?!abc|xyz|pqr)"
    r"(?:[a-zA-Z]{3}|(?:in|ft|mi|yd|lb|hr|mg|mL|dm|sq|cu|Rs|[ap]m|at|to|of|on)\b)"
    r"|^[\d.]+\b( [mgshL]\b)"
)
_TAIL = re.compile(r"(?:[a-zA-Z%°/*. '\u4e00-\u9fff-]|\^ ?\{?-?[123]\}?)*")
_CHANGES_THE_NUMBER = re.compile(
    rf"(?i)\b(?:{DOUBT}|{NUMBERS}|or|not|if|when|unless|except|wrong|incorrect|plus|minus"
    r"|factorial|root|half|halves|thirds?|trillion|twenty"
    r"|(?:four|fif|six|seven|eigh|nin|ten|hundred|thousand|\w+illion)ths?)\b|^(?:squared|cubed)"
)
_WORDS_FIRST = re.compile(
    rf"(?i)(?!.*\b(?:{DOUBT}|no|not|never|if)\b)(?:an? )?"
    r"(?:(profit|loss|gain|(?:in|de)crease)[sd]?(?: of| by)?|(day|page|quadrant)"
    r"|(?:[a-z]+ )+(?:has|have|had|needs?|takes?|took|costs?|gets?|pays?|paid)) (\d.*)"
)


def split_unit(text: str) -> tuple[str, str]:
    if base := re.fullmatch(r"\(?(\d[\dA-F.]*)\)?(?:_\{?\(?| \(?(?:in )?base )(\d+)\)?\}?", text):
        return base[1], f"base{base[2]}"
    if first := _WORDS_FIRST.fullmatch(text):
        text = f"{first[3]} {first[1] or first[2] or ''}".strip()
    if start := _START.search(text):
        place = start.start(1) if start[1] else start.start()
        number, unit = text[:place].strip(), text[place:].strip()
        angle = unit == "°" and re.search(r"\\(?:sin|cos|tan|cot|sec|csc)", number)
        words = angle or not re.search(r"[\d\\]", number) or _CHANGES_THE_NUMBER.search(unit)
        if not words and _TAIL.fullmatch(unit):
            return number, unit
    return text, ""


def meaning(unit: str) -> tuple[int, set[object], dict[str, int], Fraction]:
    """The factor of words like "million", the other words, and a measure's dimensions and size."""
    scale, size, power, below = 1, Fraction(1), 1, False
    words: set[object] = set()
    dimensions: dict[str, int] = {}
    unit = unit.lower().replace("mph", "mi/h").replace("squared", "^2").replace("cubed", "^3")
    for word, raised in re.findall(r"(\w+|[%°/])(?: ?\^ ?\{?(-?\d))?", unit):
        word = re.sub(r"^unit(?=.$)(?!s$)", "", word) if word != "units" else "unit"
        word = word if word in _UNITS else word.removesuffix("s")
        if word in _SCALES:
            scale *= _SCALES[word]
        elif word in ("/", "per"):
            below = True
        elif word in ("square", "sq", "cubic"):
            power = 3 if word == "cubic" else 2
        elif word in _UNITS:
            power = int(raised or power) * (-1 if below else 1)
            dimension, factor = _UNITS[word]
            dimensions[dimension] = dimensions.get(dimension, 0) + power
            words.add((dimension, factor, power))
            size, power = size * factor**power, 1
        else:
            words.add({"degree": "°"}.get(word, word))
    return scale, words, dimensions, size

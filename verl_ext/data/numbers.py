"""Numbers as people and models write them."""

import re
import unicodedata
from decimal import Decimal
from fractions import Fraction

_CURRENCY = "$€£¥₹₩"
_DIGITS = r"(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+)"
_DECIMAL = rf"(?:{_DIGITS}(?:\.\d+)?|(?<![\w.])\.\d+)(?:[eE][-+]?\d{{1,3}}(?!\d))?"
# A minus is a sign only where it cannot be a subtraction or a range.
_NUMBER = re.compile(
    rf"""(?P<minus>(?<![\w)%])-)?
    (?:(?P<whole>(?<![\d.])\d+)\ (?=\d{{1,2}}/\d))?
    (?P<value>{_DECIMAL}) (?:/(?P<divisor>{_DECIMAL}))?""",
    re.VERBOSE,
)
_FRACTION = re.compile(r"\\[dt]?frac\s*(?:\{\s*(-?[\d.,]+)\s*\}|(\d))\s*(?:\{\s*([\d.,]+)\s*\}|(\d))")
_VULGAR = re.compile("[¼-¾⅐-⅞]")
_THOUSANDS = re.compile("(?<=\\d)(?:\\{,\\}|,\\\\!|\\\\,|[\u00a0\u2009\u202f'’])(?=\\d{3}(?!\\d))")
_PLAIN = str.maketrans({"\u2212": "-", "\u2013": "-", "\u2044": "/"} | dict.fromkeys(_CURRENCY))
_UNIT = re.compile(
    r"\s?[%°]?(?: (?!(?:hundred|thousand|[mb]illion|trillion|dozen|[kπ]|pi)\b)[^\W\d]+){0,2}\.?"
)
# Exact arithmetic on longer ones takes quadratic time, and no answer is that long.
_LONGEST = 1000


def numbers_in(text: str) -> list[Fraction]:
    return [value for match in _NUMBER.finditer(_normal(text)) if (value := _value(match)) is not None]


def is_number(text: str) -> bool:
    """Whether the text is one number, at most with a currency or a unit."""
    if text.isdecimal():
        return len(text) <= _LONGEST
    normal = _normal(text).strip().removeprefix("+")
    match = _NUMBER.match(normal)
    return bool(match and _value(match) is not None and _UNIT.fullmatch(normal, match.end()))


def _normal(text: str) -> str:
    text = _VULGAR.sub(lambda match: " " + unicodedata.normalize("NFKC", match[0]), text)
    text = "-" + text[2:] if text.startswith("- ") and "\n" not in text else text
    text = _THOUSANDS.sub(",", text.replace("\\$", "").replace("\\%", "%").translate(_PLAIN))

    def slashed(match: re.Match[str]) -> str:
        mixed = text[max(match.start() - 1, 0) : match.start()].isdigit()
        return f"{' ' if mixed else ''}{match[1] or match[2]}/{match[3] or match[4]}"

    return _FRACTION.sub(slashed, text)


def _value(match: re.Match[str]) -> Fraction | None:
    if len(match[0]) > _LONGEST:
        return None
    whole, value, divisor = (
        Fraction(Decimal((match[name] or default).replace(",", "")))
        for name, default in (("whole", "0"), ("value", "0"), ("divisor", "1"))
    )
    return (whole + value / divisor) * (-1 if match["minus"] else 1) if divisor else None

"""Writes a number or a date as a spreadsheet's format code shows it: 0.15 under 0% is 15%."""

import re
from datetime import date, datetime, time, timedelta
from decimal import ROUND_HALF_UP, Context, Decimal
from functools import lru_cache

GENERAL = "General"
BUILT_IN = {
    0: GENERAL,
    1: "0",
    2: "0.00",
    3: "#,##0",
    4: "#,##0.00",
    9: "0%",
    10: "0.00%",
    14: "yyyy-mm-dd",  # This and 22 follow the region of whoever opens the file.
    15: "d-mmm-yy",
    16: "d-mmm",
    17: "mmm-yy",
    18: "h:mm AM/PM",
    19: "h:mm:ss AM/PM",
    20: "h:mm",
    21: "h:mm:ss",
    22: "yyyy-mm-dd h:mm",
    37: "#,##0;(#,##0)",
    38: "#,##0;(#,##0)",
    39: "#,##0.00;(#,##0.00)",
    40: "#,##0.00;(#,##0.00)",
    45: "mm:ss",
    46: "[h]:mm:ss",
    49: GENERAL,
}
"""The codes that a workbook gives by number alone."""

_TOKEN = re.compile(r'"[^"]*"|[\\_*].|\[[^\]]*\]|general|am/pm|y+|m+|d+|h+|s+|[#0][#0,]*(?:\.[#0]*)?|.', re.IGNORECASE)
_COLOUR = re.compile(r"\[(black|blue|cyan|green|magenta|red|white|yellow|color ?\d+)\]", re.IGNORECASE)
_CURRENCY = re.compile(r"\[\$([^\]-]*)(-[\w-]+)?\]")
_OTHER_LANGUAGE = re.compile(r"\[\$-(?!\w*09\]|en)", re.IGNORECASE)
_ROUNDING = Context(prec=400, rounding=ROUND_HALF_UP)
_DAY_ZERO = datetime(1899, 12, 30)


class UnknownFormatError(ValueError):
    """The code has a part that is not written here, such as a fraction, an exponent or a condition."""


def as_shown(value: object, code: str) -> str:
    """The text of a number, date, time or duration under a format code."""
    if isinstance(value, int | float):
        return _number(value, _sections(code))
    if isinstance(value, date | time | timedelta) and not (_OTHER_LANGUAGE.search(code) and "mmm" in code.lower()):
        return _moment(value, _sections(code)[0])
    raise UnknownFormatError(code)


def general(value: float) -> str:
    """A number with no format. Workbooks store whole numbers as floats, and keep 15 digits."""
    return str(int(value)) if value % 1 == 0 else f"{value:.15g}"


@lru_cache(maxsize=256)
def _sections(code: str) -> list[list[str]]:
    """The tokens for positive numbers, and those for negative ones and for zero if the code has them."""
    sections: list[list[str]] = [[]]
    for token in _TOKEN.findall(code):
        if token == ";":
            sections.append([])
        elif token != "@":
            sections[-1].append(token)
    return [section for section in sections if section] or [[GENERAL]]


def _literal(token: str) -> str:
    if token[0] in '"\\':
        return token[1:].removesuffix('"') if token[0] == '"' else token[1:]
    if token[0] in "_*?" or _COLOUR.fullmatch(token):  # Padding and colours are no text.
        return ""
    if currency := _CURRENCY.fullmatch(token):
        return currency[1]
    if len(token) > 1 or (token.isascii() and token.isalnum()):
        raise UnknownFormatError(token)
    return token


def _number(value: float, sections: list[list[str]]) -> str:
    own = 1 if value < 0 else 2 if value == 0 else 0
    tokens = sections[own] if own < len(sections) else sections[0]
    sign = "-" if value < 0 and len(sections) == 1 else ""
    groups = [token for token in tokens if token[0] in "#0"]
    if "/" in tokens or "." in tokens or any(group.endswith(",") for group in groups):
        raise UnknownFormatError(tokens)
    number = Decimal(f"{abs(value):.15g}") * 100 ** tokens.count("%")
    digits = _digits(number, "".join(groups))
    parts = []
    # As in 000-0000, each group takes its digits from the right, and the first takes the rest.
    for token in reversed(tokens):
        if token[0] in "#0":
            groups.pop()
            cut = max(len(digits) - len(token), 0) if groups else 0
            parts.append(digits[cut:])
            digits = digits[:cut]
        else:
            parts.append(general(abs(value)) if token.lower() == "general" else _literal(token))
    return sign + "".join(reversed(parts)).strip()


def _digits(number: Decimal, pattern: str) -> str:
    """A number under a pattern such as #,##0.0#, in which 0 is a digit that always shows."""
    whole_pattern, point, decimals_pattern = pattern.partition(".")
    rounded = _ROUNDING.quantize(number, Decimal(10) ** -len(decimals_pattern))
    whole, _, decimals = f"{rounded:f}".partition(".")
    whole = whole.lstrip("0").zfill(whole_pattern.count("0"))
    if "," in whole_pattern:
        whole = re.sub(r"(?<=\d)(?=(\d{3})+$)", ",", whole)
    return whole + point + decimals.rstrip("0").ljust(decimals_pattern.count("0"), "0")


def _moment(value: date | time | timedelta, tokens: list[str]) -> str:
    if isinstance(value, timedelta):
        moment = _DAY_ZERO + value
    elif isinstance(value, time):
        moment = datetime.combine(_DAY_ZERO, value)
    else:
        moment = value if isinstance(value, datetime) else datetime.combine(value, time())
    moment += timedelta(milliseconds=500)
    elapsed = int((moment - _DAY_ZERO).total_seconds())
    lowered = [token.lower() for token in tokens]
    if isinstance(value, timedelta) and elapsed < 0:
        raise UnknownFormatError(tokens)
    numbers = {"m": moment.month, "d": moment.day, "s": moment.second}
    numbers["h"] = (moment.hour % 12 or 12) if "am/pm" in lowered else moment.hour
    names = {"yy": "%y", "yyyy": "%Y", "mmm": "%b", "mmmm": "%B", "ddd": "%a", "dddd": "%A", "am/pm": "%p"}
    units = "".join(token.strip("[]")[0] if re.fullmatch(r"\[?[ymdhs]+\]?", token) else " " for token in lowered)
    parts = []
    for place, (token, unit) in enumerate(zip(lowered, units, strict=True)):
        if token in names:
            parts.append(moment.strftime(names[token]))
        elif token[0] == "[" and unit in "hms":
            parts.append(str(elapsed // {"h": 3600, "m": 60, "s": 1}[unit]).zfill(len(token) - 2))
        elif unit in numbers and len(token) <= 2:
            # An m means minutes after hours or before seconds, and else the month.
            is_minutes = unit == "m" and (units[:place].rstrip()[-1:] == "h" or units[place + 1 :].lstrip()[:1] == "s")
            parts.append(str(moment.minute if is_minutes else numbers[unit]).zfill(len(token)))
        else:
            parts.append(_literal(tokens[place]))
    return "".join(parts).strip()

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
_SECOND = timedelta(seconds=1)
_HALF_A_SECOND = _SECOND / 2
_DATE_NAMES = {
    "yy": "{0:%y}",
    "yyyy": "{0.year}",
    "mmm": "{0:%b}",
    "mmmm": "{0:%B}",
    "ddd": "{0:%a}",
    "dddd": "{0:%A}",
    "am/pm": "{0:%p}",
}


class UnknownFormatError(ValueError):
    """The code has a part that is not written here, such as a fraction, an exponent or a condition."""


@lru_cache(maxsize=4096)
def as_shown(value: float | date | time | timedelta, code: str) -> str:
    """The text of a number, date, time or duration under a format code."""
    if isinstance(value, int | float):
        return _number(value, _sections(code))
    return _moment(value, code)


def general(value: float) -> str:
    """A number with no format. Workbooks store whole numbers as floats, and keep 15 digits."""
    return str(int(value)) if value % 1 == 0 else f"{value:.15g}"


@lru_cache(maxsize=256)
def _sections(code: str) -> list[list[str]]:
    """The tokens for positive numbers, then for negative ones and for zero if it has them. Empty ones hide it."""
    sections: list[list[str]] = [[]]
    for token in _TOKEN.findall(code or GENERAL):
        if token == ";":
            sections.append([])
        else:
            sections[-1].append(token)
    return [section for section in sections if "@" not in section] or [[GENERAL]]  # That one is for text.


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


def _moment(value: date | time | timedelta, code: str) -> str:
    if isinstance(value, timedelta):
        moment = _DAY_ZERO + value
    elif isinstance(value, time):
        moment = datetime.combine(_DAY_ZERO, value)
    else:
        moment = value if isinstance(value, datetime) else datetime(value.year, value.month, value.day)
    if moment < _DAY_ZERO:
        raise UnknownFormatError(code)
    moment += _HALF_A_SECOND
    seconds = (moment - _DAY_ZERO) // _SECOND
    return _template(code).format(moment, moment.hour % 12 or 12, seconds // 3600, seconds // 60, seconds).strip()


@lru_cache(maxsize=256)
def _template(code: str) -> str:
    """A date's code as a format string over the moment, its hour up to 12, and the elapsed hours, minutes, seconds."""
    if _OTHER_LANGUAGE.search(code) and re.search("mmm|ddd", code, re.IGNORECASE):
        raise UnknownFormatError(code)
    tokens = _sections(code)[0]
    lowered = [token.lower() for token in tokens]
    fields = {"m": "0.month", "d": "0.day", "h": "1" if "am/pm" in lowered else "0.hour", "s": "0.second"}
    units = "".join(token.strip("[]")[0] if re.fullmatch(r"\[?[ymdhs]+\]?", token) else " " for token in lowered)
    parts = []
    for place, (token, unit) in enumerate(zip(lowered, units, strict=True)):
        if token in _DATE_NAMES:
            parts.append(_DATE_NAMES[token])
        elif token[0] == "[" and unit in "hms":
            parts.append(f"{{{2 + 'hms'.index(unit)}:0{len(token) - 2}}}")
        elif unit in fields and len(token) <= 2:
            # An m means minutes after hours or before seconds, and else the month.
            is_minutes = unit == "m" and (units[:place].rstrip()[-1:] == "h" or units[place + 1 :].lstrip()[:1] == "s")
            parts.append(f"{{{'0.minute' if is_minutes else fields[unit]}:0{len(token)}}}")
        else:  # The workbook's own text stays text.
            parts.append(_literal(tokens[place]).replace("{", "{{").replace("}", "}}"))
    return "".join(parts)

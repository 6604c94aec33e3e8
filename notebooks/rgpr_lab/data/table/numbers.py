"""Numbers as people write them: with either decimal mark, grouped thousands, or a unit."""

from __future__ import annotations

import math
import re
import unicodedata

# By decimal mark: a number, with or without separators between its thousands.
_PATTERNS = {
    mark: rf"(?:\d+|[1-9]\d?\d?(?:[{group} '’]\d\d\d)+|(?=[{mark}]\d))(?:[{mark}]\d*)?"
    r"(?:[eE][+-]?\d+)?"
    for mark, group in [(".", ","), (",", ".")]
}
_SIGNS = "$€£¥₹"
_AMOUNTS = {
    mark: re.compile(
        rf"(?P<open>\()?(?P<sign>[+-]?)(?P<before>[{_SIGNS}] ?|[A-Z]{{3}} )?(?P<late>-?)"
        rf"(?P<digits>{pattern})(?P<trailing>-?)(?P<after> ?[%{_SIGNS}]| [^\W\d_][\w/]{{0,3}})?"
        r"(?(open)\))"
    )
    for mark, pattern in _PATTERNS.items()
}
_PLAIN = {
    ".": str.maketrans("", "", ", '’"),
    ",": str.maketrans(",", ".", ". '’"),
}
_ODD = {0x200B: None, 0xFEFF: None} | {0xFEE0 + code: code for code in range(33, 127)}  # full width
GAPS = {"", "na", "n/a", "n.a.", "#n/a", "<na>", "nan", "nat", "null", "none", "\\n"}
GAPS |= {"-", "--", "–", "—", "?", "."}
MARKS = tuple(_PATTERNS)


def tidy(cell: str) -> str:
    """Without odd spaces or a typographic minus, and with each accent as one character."""
    if not cell.isascii():
        cell = re.sub(r"[−–](?=[\d.,])", "-", cell).translate(_ODD)
        cell = unicodedata.normalize("NFC", cell)
    return " ".join(cell.split())


def amount(cell: str, mark: str) -> tuple[float, str]:
    """The number in a tidy cell and its unit; NaN if there is none. (12) and 12- are negative."""
    found = _AMOUNTS[mark].fullmatch(cell)
    if not found:
        return math.nan, ""
    bracket, sign, before, late, digits, trailing, after = found.groups("")
    value = float(digits.translate(_PLAIN[mark]))
    if math.isinf(value) or sum(map(bool, (bracket, sign, late, trailing))) > 1:
        return math.nan, ""
    negative = bracket or late or trailing or sign == "-"
    return -value if negative else value, (before + after).strip()


def is_number(cell: str) -> bool:
    """Under either decimal mark."""
    return any(not math.isnan(amount(cell, mark)[0]) for mark in MARKS)


def is_price(cell: str) -> bool:
    """Whether a currency stands before the number, as it does in English."""
    found = _AMOUNTS["."].fullmatch(cell)
    return bool(found and found["before"])

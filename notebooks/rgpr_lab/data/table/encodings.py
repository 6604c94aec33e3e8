"""The encoding of a table's file."""

from __future__ import annotations

import itertools
import re
from pathlib import Path

import chardet

_UNICODE = ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"]
# Those of Windows, but for the Baltic and Vietnamese ones, which Western words are often taken for.
_CODE_PAGES = [f"cp{number}" for number in (874, 932, 949, *range(1250, 1257))] + ["gbk", "big5"]
_NO_LETTERS = re.compile(rb'[\d,;\t."\r\n-]+')
_FIRST_LINES, _LINES, _BYTES = 100, 2000, 2**20


def detected(path: Path, code_page: str = "") -> str:
    """Python's name for it. It is Unicode or else the `code_page`, if one is named."""
    with path.open("rb") as stream:
        telling = (line for n, line in enumerate(stream) if n < _FIRST_LINES or not line.isascii())
        sample = b"".join(itertools.islice(telling, _LINES))[:_BYTES]
    # Digits and repeated cells say nothing about the language, and would drown the few words.
    words = b" ".join(dict.fromkeys(_NO_LETTERS.split(sample)))
    found = chardet.detect(
        words,
        include_encodings=[*_UNICODE, *([code_page] if code_page else _CODE_PAGES)],
        no_match_encoding=code_page or "cp1252",
        compat_names=False,
    )
    return str(found["encoding"] or "utf-8")  # it names none for a file that is no text


def is_unicode(encoding: str) -> bool:
    """Or else it is a code page, which could only be guessed."""
    return encoding in _UNICODE


def title(encoding: str) -> str:
    """As people write it."""
    return re.sub(r"^CP(?=125)", "Windows-", encoding.removesuffix("-sig").upper())


def remark(encoding: str) -> str:
    """Sentences that say how a file was read, and how to have it read otherwise."""
    sentence = f"The file is read in the encoding {title(encoding)}."
    if is_unicode(encoding):
        return sentence
    return f"{sentence} If its letters look wrong, name another with the parameter encoding."

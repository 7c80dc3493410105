"""Decode the text files that users write: class lists, YAML configs and CSV files."""

import math
from pathlib import Path

from charset_normalizer import CharsetMatch, from_bytes

from tta_methods.errors import InputError

UNICODE_ENCODINGS = {"utf_8", "utf_16", "utf_32"}
# No statistic separates these on a short list: the byte 0xE8 is a plausible "è" and a plausible "č".
LATIN_CODE_PAGES = {"cp1250", "cp1252"}
OTHER_CODE_PAGES = {"cp1251", "cp1253", "cp1254", "cp1257", "cp932", "cp949", "cp950", "gbk"}


def list_decodings(content: bytes) -> list[CharsetMatch]:
    """Return the Unicode decoding of `content`, or else one per code page, the most plausible first.

    A caller that takes more than the first must verify the text against values that it knows.
    """
    encodings = sorted(UNICODE_ENCODINGS | LATIN_CODE_PAGES | OTHER_CODE_PAGES)
    matches = from_bytes(content, cp_isolation=encodings, threshold=math.inf, preemptive_behaviour=False)
    unicode_matches = [match for match in matches if UNICODE_ENCODINGS & {*match.could_be_from_charset}]
    return unicode_matches[:1] or sorted(matches, key=lambda match: (match.chaos, not _is_latin(match)))


def read_text(path: Path) -> str:
    """Return the text of `path`. Raise `InputError` if its encoding is ambiguous."""
    for match in list_decodings(path.read_bytes())[:1]:
        is_unambiguous = UNICODE_ENCODINGS & {*match.could_be_from_charset} or _is_latin(match)
        if is_unambiguous and "\0" not in str(match):
            return str(match).removeprefix("\ufeff")
    raise InputError(
        f"The text encoding of {path} is ambiguous: it is not UTF-8 and has no byte order mark, and code "
        "pages such as cp1250, cp1252 and Shift-JIS decode it differently. Save it as UTF-8."
    )


def _is_latin(match: CharsetMatch) -> bool:
    """Return whether all of `LATIN_CODE_PAGES` decode the content to the text of `match`."""
    return {*match.could_be_from_charset} >= LATIN_CODE_PAGES

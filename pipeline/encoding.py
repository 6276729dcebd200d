"""Finding the encoding of a text file that does not say."""

import codecs
import re
import unicodedata
from pathlib import Path

from tenfold.errors import UserError

_MARKS = (  # UTF-32's little-endian mark starts with UTF-16's
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF8, "utf-8-sig"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)
_WESTERN = ("cp1252", "mac_roman", "cp850")  # what spreadsheets call CSV, CSV (Macintosh) and CSV (MS-DOS)
_USUAL_IN_WESTERN_TEXT = set("àáâãäåæçèéêëìíîïñòóôõöøùúûüßœÀÁÄÅÇÉÍÑÓÖØÚÜ‘’“”–—…«»€£°½¿¡×²\xa0")
_CONTROL_BYTES = re.compile(rb"[\x00-\x08\x0e-\x1a]")
_GUESS_BYTES = 1 << 20


def detect_encoding(head: bytes, path: Path, asked: str | None = None) -> str:
    """A byte-order mark wins, then what the user asked for, then UTF-8 if it fits, then a guess."""
    for mark, name in _MARKS:
        if head.startswith(mark):
            return name
    if asked:
        try:
            b"a".decode(asked, "ignore")
        except LookupError:
            raise UserError(f"data.encoding={asked} is not known. Try utf-8, utf-16, cp1252 or cp1251.") from None
        return asked
    start = head[:4096]
    even, odd = start[0::2].count(0), start[1::2].count(0)
    if max(even, odd) > max(4, len(start) // 40) and min(even, odd) <= max(even, odd) // 10:
        return "utf-16-be" if even > odd else "utf-16-le"
    if even + odd > 4 and len(_CONTROL_BYTES.findall(start)) > len(start) // 20:  # a stray NUL or two is still text
        raise UserError(f"{path} is not a text file. Save it as UTF-8 text, or set data.encoding.")
    try:
        codecs.getincrementaldecoder("utf-8")().decode(head, final=len(head) < _GUESS_BYTES)
    except UnicodeDecodeError as error:
        return _guess_legacy(head, error.start, path)
    return "utf-8"


def is_guess(encoding: str, asked: str | None) -> bool:
    return not asked and not encoding.startswith("utf")


def _guess_legacy(data: bytes, first_bad: int, path: Path) -> str:
    start = data.rfind(b"\n", 0, max(0, first_bad - _GUESS_BYTES // 2)) + 1
    sample = data[start : start + _GUESS_BYTES]
    as_utf8 = sample.decode("utf-8", "replace")
    bad = as_utf8.count("\ufffd")
    if len(re.findall(r"[^\x00-\x7f]", as_utf8)) > 3 * bad:  # mostly valid UTF-8, which a legacy encoding would garble
        raise undecodable(path, "utf-8", f"on line {data.count(10, 0, first_bad) + 1}")
    runs = re.findall(rb"[\x80-\xff]+", sample)
    # Western text has its accents one or two at a time, where other scripts have whole words of them.
    if sum(map(len, runs)) < 1.5 * len(runs):
        return min(_WESTERN, key=lambda name: _oddness(sample.decode(name, "replace")))
    from charset_normalizer import from_bytes

    if (best := from_bytes(sample).best()) is None:
        raise UserError(f"The encoding of {path} cannot be told. Save it as UTF-8, or set data.encoding.")
    return best.encoding


def _oddness(text: str) -> int:
    """Counts rare characters, and capitals or punctuation in the middle of a word."""
    score = 0
    for match in re.finditer(r"[^\x00-\x7f]", text):
        character, before, after = (
            match[0],
            text[match.start() - 1 : match.start()],
            text[match.end() : match.end() + 1],
        )
        score += 2 * (character not in _USUAL_IN_WESTERN_TEXT)
        if before.islower():
            is_punctuation = unicodedata.category(character)[0] in "PS" and character not in "’–—"
            score += character.isupper() or (is_punctuation and after.islower())
    return score


def undecodable(path: Path, encoding: str, place: str) -> UserError:
    return UserError(
        f"{path} is not valid {encoding} {place}. Save it again as UTF-8, or name its encoding with data.encoding."
    )

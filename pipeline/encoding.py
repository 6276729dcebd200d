"""The encoding of a text file that does not say."""

from pathlib import Path

from tenfold.errors import UserError, require

# What editors and spreadsheets save as. On a few lines, a rarer one would win by chance.
_USUAL = (
    *("ascii", "utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "utf-32-le", "utf-32-be"),
    *("cp1250", "cp1251", "cp1252", "cp1253", "cp1254", "cp1255", "cp1256", "cp1257", "cp874", "cp850", "cp866"),
    *("mac-roman", "koi8-r", "iso-8859-2", "cp932", "euc-jp", "gb18030", "big5", "cp949"),
)


def detect_encoding(head: bytes, path: Path, asked: str | None = None) -> str:
    if asked:
        try:
            b"a".decode(asked, "ignore")
        except LookupError:
            raise UserError(f"data.encoding={asked} is not known. Try utf-8, utf-16, cp1252 or cp1251.") from None
        return asked
    import chardet

    found = chardet.detect(head, max_bytes=len(head) or 1, include_encodings=_USUAL, compat_names=False)["encoding"]
    require(found is not None, f"{path} is not a text file. Save it as UTF-8 text, or set data.encoding.")
    return "utf-8" if found == "ascii" else str(found)


def is_guess(encoding: str, asked: str | None) -> bool:
    return not asked and not encoding.startswith("utf")


def _guess_in_words(path: Path, encoding: str, text: str) -> str:
    """With a line that shows whether it is right."""
    line = next((line.strip() for line in text.splitlines() if not line.isascii()), "")
    start = max(0, next((index for index, letter in enumerate(line) if not letter.isascii()), 0) - 30)
    return (
        f"{path} is not UTF-8; as {encoding} it reads {line[start : start + 80]!r}. Set data.encoding if that is wrong."
    )


def undecodable(path: Path, encoding: str, place: str) -> UserError:
    return UserError(
        f"{path} is not valid {encoding} {place}. Save it again as UTF-8, or name its encoding with data.encoding."
    )

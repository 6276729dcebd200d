"""Which corpus some files are: known by their names, sizes and times, and by their bytes when those change."""

import hashlib
from contextlib import suppress
from pathlib import Path

from tenfold import storage
from tenfold.console import say
from tenfold.errors import UserError

_FORMAT_VERSION = 1
_WORTH_A_WORD = 10**9


def _stamp(files: list[Path]) -> str:
    return storage.digest([(path.name, path.stat().st_size, path.stat().st_mtime_ns) for path in files])


def _corpus_key(files: list[Path], known: Path) -> str:
    """The same for the same bytes, though they were touched or copied. `known` is the file that remembers them."""
    stamp = _stamp(files)
    contents = _known_contents(known)
    if stamp not in contents:
        if (size := sum(path.stat().st_size for path in files)) > _WORTH_A_WORD:
            say(f"Reading the corpus's {size / 1e9:.1f} GB once, to know it by its content.")
        contents[stamp] = storage.digest([(path.name, _sha256(path)) for path in files])
        with suppress(OSError), storage.locked(known.parent, busy_fix=None):  # read-only, it costs reading them again
            for draft in known.parent.glob(f".{known.name}.*"):  # which a kill has left
                draft.unlink()
            storage.write_versioned(known, "corpora", _FORMAT_VERSION, {"contents": _known_contents(known) | contents})
    return next(first for first, content in contents.items() if content == contents[stamp])


def _known_contents(known: Path) -> dict[str, str]:
    """By stamp, oldest first."""
    with suppress(UserError, OSError, KeyError, TypeError, ValueError):
        return dict(storage.read_versioned(known, "corpora", _FORMAT_VERSION, fix="")["contents"])
    return {}


def _sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()

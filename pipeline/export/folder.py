"""Replacing an export's folder, so that a failure or a kill leaves the old one or the new one, whole."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from tenfold import storage
from tenfold.errors import require
from tenfold.pipeline.interrupts import deferred_signals

SETTINGS_FILE = "export.json"


@contextmanager
def replacing(folder: Path, marker: str = SETTINGS_FILE) -> Iterator[Path]:
    """Yield an empty folder to fill. Files that the user added to the old one, such as a licence, move over.

    `marker` is the file by which an earlier export of the same kind is known.
    """
    require(
        folder.resolve() not in (Path.cwd(), *Path.cwd().parents),
        f"export.dir={folder} holds the current folder, and an export is replaced whole. Name a folder inside it.",
    )
    folder = folder.resolve()
    staging = folder.with_name(f".{folder.name}.staging")
    require(
        not folder.exists() or (folder.is_dir() and ((folder / marker).is_file() or not any(folder.iterdir()))),
        f"{folder} exists and is not an export of this kind. Set export.dir to a new or empty folder.",
    )
    draft, previous = staging / "draft", staging / "previous"
    with storage.locked(staging, busy_fix="Wait for it, or set another export.dir."):
        _settle(folder, draft, previous)
        draft.mkdir()
        try:
            yield draft
            with deferred_signals():
                for path in [*draft.iterdir(), draft]:
                    storage.sync(path)  # first, so that the folder is absent only between two renames
                if folder.exists():
                    folder.rename(previous)
                storage.publish(draft, folder)
        finally:
            _settle(folder, draft, previous)


def _settle(folder: Path, draft: Path, previous: Path) -> None:
    """Finish or undo a replacement, wherever it stopped."""
    if previous.exists() and not folder.exists():
        previous.rename(folder)
    elif previous.exists():
        for path in list(previous.iterdir()):
            if not (folder / path.name).exists():
                path.rename(folder / path.name)
        storage.remove_folder(previous)
    if draft.exists():
        storage.remove_folder(draft)
    storage.remove_unfinished(draft.parent)

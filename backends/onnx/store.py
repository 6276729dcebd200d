"""Graphs that the backend exported for itself, kept by their weights in the user's cache folder."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from tenfold import storage
from tenfold.backends.onnx.engine import EngineError, read_facts
from tenfold.backends.onnx.graph import graph_fingerprint, write_graph
from tenfold.console import say
from tenfold.model.own.config import AnyConfig
from tenfold.model.weights import Weights

KEPT = 6  # each is as large as its weights: three formats of a checkpoint, and the gate's for each


@contextmanager
def stored_graph(config: AnyConfig, weights: Weights, weight_format: str) -> Iterator[Path]:
    """The graph's folder, exported now if need be. No other process prunes it until the block ends."""
    root = storage.cache_folder() / "onnx"
    folder = root / graph_fingerprint(config, weights, weight_format)
    with storage.locked(root, busy_fix=None):
        storage.remove_unfinished(root)
        if not _is_whole(folder):
            if folder.exists():
                storage.remove_folder(folder)
            say(f"Exporting {config.name} ({config.layers} layers, {weight_format}) to ONNX, once for these weights.")
            with storage.atomic(folder) as draft:
                draft.mkdir()
                write_graph(config, weights, weight_format, draft)
        folder.touch()
        others = sorted(set(root.glob("*/")) - {folder}, key=lambda path: path.stat().st_mtime_ns, reverse=True)
        for unused in others[KEPT - 1 :]:
            storage.remove_folder(unused)
        yield folder


def _is_whole(folder: Path) -> bool:
    try:
        read_facts(folder)
    except EngineError:
        return False
    return True

"""Runs and their checkpoints inside a workdir."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from tenfold import storage
from tenfold.console import say
from tenfold.errors import UserError, require
from tenfold.model.huggingface.files import CONFIG
from tenfold.model.own.config import AnyConfig
from tenfold.pipeline import hub
from tenfold.pipeline.checkpoint import MODEL, STATE, Checkpoint, Lineage
from tenfold.pipeline.tokens.importing import tokenizer_file
from tenfold.pipeline.tokens.tokenizer import Tokenizer

DEFAULT_RUN = "default"
_STEP_FOLDER = re.compile(r"step-(\d+)")


@dataclass(frozen=True)
class RunFolder:
    path: Path

    def folder_for(self, step: int) -> Path:
        return self.path / f"step-{step:07d}"

    def checkpoint_folders(self) -> list[Path]:
        """Oldest first."""
        found = ((_STEP_FOLDER.fullmatch(path.name), path) for path in self.path.glob("step-*"))
        return [path for _, path in sorted((int(match[1]), path) for match, path in found if match)]

    def latest(self) -> Checkpoint | None:
        folders = self.checkpoint_folders()
        return Checkpoint.open(folders[-1]) if folders else None

    def best(self) -> Checkpoint | None:
        """The lowest validation loss among the checkpoints that can be read."""
        scored = []
        for folder in self.checkpoint_folders():
            try:
                checkpoint = Checkpoint.open(folder)
            except UserError as error:
                say(str(error))
                continue
            if checkpoint.progress.validation_loss is not None:
                scored.append((checkpoint.progress.validation_loss, checkpoint))
        return min(scored, key=lambda pair: pair[0])[1] if scored else None

    def prune(self, keep: int) -> None:
        """Keep the newest `keep`, and the best."""
        best = self.best()
        for folder in self.checkpoint_folders()[:-keep]:
            if best is None or folder != best.folder:
                storage.remove_folder(folder)

    def check_same(self, held: Lineage, asked: Lineage) -> None:
        differences = held.stored.model.differences(asked.stored.model)[:3]
        if held.seed != asked.seed:
            differences.append(f"seed is {held.seed}, not {asked.seed}")
        if held.matrices != asked.matrices:
            differences.append(f"optimizer.matrices is {held.matrices}, not {asked.matrices}")
        if held.data != asked.data:
            key = "data.corpus" if held.stage == "pretrain" else "data.qa"
            same_name = held.data_name == asked.data_name
            other = "as it is now (its content or settings differ)" if same_name else asked.data_name
            differences.insert(0, f"{key} is {held.data_name}, not {other}")
        if asked.base not in (None, held.base):
            differences.append("checkpoint is another one")
        require(
            not differences,
            f"{self.path} holds another run: its {'; its '.join(differences)}. "
            "Repeat its settings to resume it, or start a new one with run=NAME.",
        )


def run_folder(workdir: Path, stage: str, run: str | None) -> RunFolder:
    name = DEFAULT_RUN if run is None else run
    require(
        bool(name) and not name.startswith(".") and "/" not in name,
        f"run={name} cannot name a folder. Use a plain name such as run=second.",
    )
    return RunFolder(workdir / stage / name)


def find_checkpoint(
    workdir: Path, asked: str | None, stages: Sequence[str], run: str | None = None, imported_context: int | None = None
) -> Checkpoint:
    """`asked` is a path, a name on the hub, `best`, or `latest`: the most recently saved in any run of these stages."""
    if asked not in (None, "latest", "best"):
        path = hub.download(str(asked)) if hub.is_hub_name(str(asked)) else Path(str(asked)).expanduser()
        require(
            path.exists(),
            f"checkpoint={asked} does not exist. Give latest, best, a checkpoint's folder, or OWNER/NAME on the hub.",
        )
        require(
            path.is_dir()
            or any(path.with_name(name).exists() for name in (STATE, CONFIG, "export.json"))
            or _STEP_FOLDER.fullmatch(path.parent.name) is not None,
            f"{path} has no model beside it. If these are your own model's weights, set own.file to its code.",
        )
        path = path if path.is_dir() else path.parent
        return RunFolder(path).latest() or Checkpoint.open(path, imported_context)
    runs = [RunFolder(path) for stage in stages for path in sorted((workdir / stage).glob("*/"))]
    latest = _newest([folder for folder in runs if run in (None, folder.path.name)])
    if latest is None:
        named = f" in a run named {run}" if run else ""
        raise UserError(f"{workdir} has no checkpoint{named}. Run stage=pretrain first, or set workdir or checkpoint.")
    if asked != "best":
        return latest
    if (best := RunFolder(latest.folder.parent).best()) is None:
        raise UserError(f"No checkpoint in {latest.folder.parent} has a validation loss. Use checkpoint=latest.")
    return best


def _newest(runs: Sequence[RunFolder]) -> Checkpoint | None:
    """A damaged run is passed over, unless it was written last: another model must not answer in its place."""

    def written(folder: Path) -> float:
        return (folder / MODEL if (folder / MODEL).exists() else folder).stat().st_mtime

    whole, damaged = [], {}
    for folders in filter(None, (run.checkpoint_folders() for run in runs)):
        try:
            whole.append(Checkpoint.open(folders[-1]))
        except UserError as error:
            damaged[folders[-1]] = error
    latest = max(whole, key=lambda checkpoint: checkpoint.progress.saved_at, default=None)
    for folder, problem in damaged.items():
        if latest is None or written(folder) > written(latest.folder):
            raise UserError(f"{problem}{' Or name another run with run=NAME.' * bool(latest)}")
        say(f"Passing over {folder.parent}, an older run that cannot be opened.")
    return latest


def announce(checkpoint: Checkpoint, asked_model: AnyConfig | None, tokenizer: str | None) -> None:
    """Say which checkpoint was taken, once the keys that were set beside it are known to agree with it."""
    checkpoint.model.code_version()  # refuses a model whose code the user has not named
    if asked_model is not None:
        grown = replace(asked_model, vocab_size=max(asked_model.vocab_size, checkpoint.model.vocab_size))
        differences = checkpoint.model.differences(grown)
        require(
            not differences,
            f"{checkpoint.folder} holds another model: its {'; its '.join(differences[:3])}. "
            "Leave the model keys out, repeat the own keys that it was trained with, or choose another checkpoint.",
        )
    require(
        tokenizer is None
        or Tokenizer.load(tokenizer_file(tokenizer)).fingerprint == checkpoint.tokenizer().fingerprint,
        f"{checkpoint.folder} was trained with another tokenizer than {tokenizer}. Leave data.tokenizer out.",
    )
    say(f"Using checkpoint {checkpoint.folder} (model {checkpoint.model.name}).")

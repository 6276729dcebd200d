"""stage=verify: the gate, on all the work that a backend does."""

from tenfold.backends.interface import Shape
from tenfold.console import say
from tenfold.errors import UnsupportedError
from tenfold.experiments.running.cell import Cell
from tenfold.experiments.stages import Stage
from tenfold.model.own.config import AnyConfig
from tenfold.pipeline.pretrain import DEFAULT_SEQUENCES
from tenfold.pipeline.training.fitting import _likely_shapes


def _pretraining_shapes(cell: Cell, config: AnyConfig) -> list[Shape]:
    """The micro-batch that stage=pretrain would take with the same keys. An interpreter takes only a typed one."""
    train = cell.settings.train
    if getattr(cell.backend, "interpreted", False) and not train.micro_batch:
        return []
    rows = max(1, train.tokens_per_step // config.context) if train.tokens_per_step else DEFAULT_SEQUENCES
    return _likely_shapes(cell.backend, config, [Shape(rows, config.context)], train, cell.settings.optimizer)


def run_verify(cell: Cell) -> None:
    config = cell.chosen_model()
    cell.backend.device.reset_peak()
    try:
        cell.backend.check("train")
    except UnsupportedError:
        say(f"{cell.backend.name} does not train, so its evaluation and decoding are checked.")
        cell.gate(config, "evaluate")
    else:
        cell.gate(config, "train", _pretraining_shapes(cell, config))
    cell.gate(config, "decode")
    cell.note_peak()
    say(f"{cell.backend.name} passes the gate in {cell.backend.precision} on {cell.backend.device.name}.")


STAGE = Stage(run_verify, order=50)

"""stage=pretrain: next-token training, from a seed or from a checkpoint."""

from dataclasses import replace

from tenfold.console import say
from tenfold.experiments.running.cell import Cell
from tenfold.experiments.stages import Stage
from tenfold.model.own.config import AnyConfig
from tenfold.model.recognition import Recognition
from tenfold.pipeline import prepare
from tenfold.pipeline.checkpoint import Checkpoint
from tenfold.pipeline.pretrain import pretraining_job
from tenfold.pipeline.tokens.current import hold


def run_pretrain(cell: Cell) -> None:
    settings, data = cell.settings, cell.settings.data
    cell.backend.check("train")  # before hours of preparing
    start: AnyConfig | Recognition | Checkpoint = cell.recognition or settings.new_model
    if settings.checkpoint in ("latest", "best") and (own := cell.run.latest()):
        # The run resumes; what was latest when it began no longer is.
        start = own.recognized(cell.recognition).lineage.recognition or own.model
    elif settings.checkpoint:
        start = cell.checkpoint(("pretrain",))
        data = replace(data, tokenizer=data.tokenizer or str(start.tokenizer_source))
    with cell.ranks.one_at_a_time():
        tokens = prepare.find_tokens(data, cell.workdir)
    say(prepare.describe(tokens))
    job = pretraining_job(cell.run, start, tokens, settings.train, settings.optimizer, settings.seed)
    cell.train(job, hold_data=lambda: hold(tokens, cell.workdir))


STAGE = Stage(run_pretrain, order=70, under_torchrun=True, is_timed=True)

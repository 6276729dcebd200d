"""stage=precompile: a backend's compiled files, made ahead of time."""

import time

from tenfold.backends.interface import MuonPrecompiler, Precompiler
from tenfold.console import say
from tenfold.errors import UnsupportedError
from tenfold.experiments.running.cell import Cell
from tenfold.experiments.stages import Stage
from tenfold.experiments.stages.kernels import chosen_cases


def run_precompile(cell: Cell) -> None:
    config, backend = cell.chosen_model(), cell.backend
    if not isinstance(backend, Precompiler):
        raise UnsupportedError(f"backend={backend.name} cannot compile ahead of time. Use backend=max.")
    if cell.settings.kernels.precompile:
        on_gpu = backend.device.is_gpu or bool(cell.settings.backend_options.get("target"))
        for path in backend.precompile_kernels(chosen_cases(cell, config.sizes, on_gpu)):
            say(f"Ready for stage=kernels: {path}")
        cell.record.provider = "Kernels; compiled, not run"
        return
    for work in ("train", "decode"):
        started = time.perf_counter()
        say(f"Ready to {work}: {backend.precompile(config, work)}")
        cell.record.metrics[f"{work}_seconds"] = time.perf_counter() - started
    if cell.settings.optimizer.matrices == "muon" and isinstance(backend, MuonPrecompiler):
        say(f"Ready for Muon: {backend.precompile_muon()}")
    cell.record.provider = f"{backend.provider(config, 'train')}; compiled, not run"


STAGE = Stage(run_precompile, order=30)

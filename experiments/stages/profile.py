"""stage=profile: where a training step's time goes, with a trace for Perfetto."""

import math
import os
import re
import time
import warnings
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from torch.profiler import DeviceType, ProfilerActivity, profile

from tenfold import storage
from tenfold.backends.interface import TrainState
from tenfold.backends.pytorch.trainer import UPDATE_SCOPE, TorchTrainer
from tenfold.console import say
from tenfold.errors import UnsupportedError
from tenfold.experiments.running.cell import Cell
from tenfold.experiments.running.models import choose_model, note_model
from tenfold.experiments.running.opening import open_backend
from tenfold.experiments.running.training import gated_trainer
from tenfold.experiments.stages import Stage
from tenfold.model.weights import initial_weights
from tenfold.pipeline.prepare import find_tokens
from tenfold.pipeline.pretrain import TextWindows, fit_vocabulary
from tenfold.pipeline.training.fitting import require_room_for_state

PARTS = ("GEMM", "attention", "elementwise", "optimiser", "data", "idle")
_STEPS = 2
# These match an operation's name on a CPU, and a kernel's on a GPU. The first match counts.
_NAME_PATTERNS = {
    "attention": r"attention|attn|flash|fmha|sdpa|bwd_kernel_d|bwd_preprocess|dot_do_o|convert_dq"
    r"|^tenfold_(warpgroup)?(forward|querygradient|keygradients)",
    "optimiser": r"adam|muon|multi_tensor_apply|^tenfold_squares",
    "GEMM": r"^aten::(add|b|_scaled_)?mm$|gemm|gemv|nvjet|cutlass|xmma|cijk_|matmul|splitk"
    r"|^tenfold_(tensorcores|tiled)",
    "data": r"^memcpy htod",
}


def part_of(name: str) -> str:
    return next((part for part, pattern in _NAME_PATTERNS.items() if re.search(pattern, name.lower())), "elementwise")


def _host_part(event: Any) -> str:
    """Return the part of the step that a CPU event belongs to. A helper such as a copy counts with its caller."""
    while event is not None:
        part = "optimiser" if event.name == UPDATE_SCOPE else part_of(event.name)
        if part != "elementwise":
            return part
        event = event.cpu_parent
    return "elementwise"


@contextmanager
def profiled(on_gpu: bool) -> Iterator[Any]:
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # or the profiler logs each start and stop
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*Profiler clears events")
        activities = [ProfilerActivity.CPU, ProfilerActivity.CUDA] if on_gpu else [ProfilerActivity.CPU]
        with profile(activities=activities) as profiler:
            yield profiler


def busy_seconds(events: Iterable[Any], on_gpu: bool) -> "Counter[tuple[str, str]]":
    """Return the seconds spent in each operation or kernel, keyed by its part of the step and its name.

    Time in which kernels overlap counts once, for the one that starts first.
    """
    seconds: Any = Counter()
    if not on_gpu:
        for event in events:
            seconds[_host_part(event), event.name] += event.self_cpu_time_total / 1e6
        return seconds
    kernels = [event for event in events if event.device_type == DeviceType.CUDA and event.name != UPDATE_SCOPE]
    counted_until = -math.inf
    for kernel in sorted(kernels, key=lambda kernel: kernel.time_range.start):
        start, counted_until = max(kernel.time_range.start, counted_until), max(kernel.time_range.end, counted_until)
        seconds[part_of(kernel.name), kernel.name] += (counted_until - start) / 1e6
    return seconds


def run_profile(cell: Cell) -> None:
    settings, record, model = cell.settings, cell.record, choose_model(cell)
    backend = open_backend(cell, model.config)
    backend.check("train")
    tokens, on_gpu = find_tokens(settings.data, cell.workdir), backend.device.is_gpu
    note_model(cell, config := fit_vocabulary(model.as_written, tokens))
    if model.recognition:
        config = model.recognition.for_padding(tokens.tokenizer.padding_ids(config.vocab_size)).config
    data = TextWindows(tokens, config.context, settings.train.tokens_per_step, settings.seed, may_repeat=True)
    require_room_for_state(backend, config, settings.optimizer)
    fitted = gated_trainer(cell, backend, config, TrainState(initial_weights(config, settings.seed)), data.step_shapes)
    if not (on_gpu or isinstance(fitted.trainer, TorchTrainer)):
        raise UnsupportedError(f"On a CPU the profiler sees only PyTorch's work, and {backend.name} has its own.")

    def steps(count: int) -> tuple[float, float]:
        """Run steps, and return the mean seconds of a step and of loading its batches."""
        started, loading = time.perf_counter(), 0.0
        for step in range(count):
            loading -= time.perf_counter()
            batches = fitted.shapes.batches([data.step_rows(step * data.samples_per_step)])
            loading += time.perf_counter()
            fitted.trainer.step(batches, 1e-5)
        return (time.perf_counter() - started) / count, loading / count

    steps(1)
    plain = steps(_STEPS) if on_gpu else None  # The profiler slows the host, which would look like an idle GPU.
    with profiled(on_gpu) as profiler:
        watched = steps(_STEPS)
    (wall, loading), busy = plain or watched, busy_seconds(profiler.events() or (), on_gpu)
    if not busy:
        raise UnsupportedError(
            f"PyTorch's profiler saw no kernel on {backend.device.name}. Check its driver's tracing."
        )
    parts = {
        part: sum(taken for (kernel_part, _), taken in busy.items() if kernel_part == part) / _STEPS for part in PARTS
    }
    parts["data"] += loading
    parts["idle"] = max(0.0, wall - sum(parts.values()))
    trace = Path(settings.results_dir).expanduser() / "traces" / f"{record.id}.json"
    with storage.atomic(trace) as draft:
        profiler.export_chrome_trace(str(draft))
    total, record.tokens_per_step = sum(parts.values()), data.tokens_per_step
    record.metrics |= {"step_seconds": total, "trace": trace.name}
    if parts["attention"] and "unfused" not in record.provider:  # Unfused attention has no separate kernel to time.
        record.metrics["attention_bound"] = total / (total - parts["attention"])
    record.raw = {
        "parts": parts,
        "largest": [[part, name[:120], taken / _STEPS] for (part, name), taken in busy.most_common(25)],
    }
    shares = "".join(f"\n  {part:<12}{1e3 * taken:>10.1f} ms{taken / total:>7.1%}" for part, taken in parts.items())
    say(f"A step takes {1e3 * total:,.1f} ms:{shares}\nOpen {trace} in Perfetto.")


STAGE = Stage(run_profile, order=120)

"""The order of calls around a CUDA graph, on a CPU: whatever runs during a capture must have run before it.

A library sets itself up at its first call, and Triton compiles or times a kernel at its first launch. On ROCm, either
can end the process during a capture. Here a capture simply runs its program, and a replay does nothing.
"""

import gc
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from unittest.mock import Mock

import pytest
import torch
from quirky_models import VOCAB, Quirky
from torch.utils._python_dispatch import TorchDispatchMode

from support import GPT2_STYLE, LORA_STYLE, SHORTCUT_STYLE, needs_max, needs_triton, random_weights
from tenfold.backends import create_backend
from tenfold.backends.accelerate.engine import Inputs
from tenfold.backends.hardware import capture, probes
from tenfold.backends.hardware.device import Device, open_device
from tenfold.backends.interface import Batch, Shape, TrainerSpec, TrainState
from tenfold.backends.optim.update import OptimizerConfig
from tenfold.backends.pytorch.decoder import FixedShapeDecoder
from tenfold.backends.pytorch.trainer import StepStyle, TorchTrainer
from tenfold.errors import UnavailableError
from tenfold.model.user.live.examining import examine
from tenfold.model.user.live.watch import NamesRead
from tenfold.model.weights import build_model

SHAPES = Shape(2, 24), Shape(3, 8)
WEIGHTS = random_weights(GPT2_STYLE)


class Calls(TorchDispatchMode):
    """Notes each kind of call, and whether its first time came during a capture. As a mode, it notes torch's own."""

    def __init__(self):
        super().__init__()
        self.seen, self.captured, self.first_in_a_capture, self.is_capturing = set(), set(), set(), False

    def note(self, call):
        if self.is_capturing:
            assert not gc.isenabled(), "the collector could free an earlier graph"
            self.captured.add(call)
            if call not in self.seen:
                self.first_in_a_capture.add(call)
        self.seen.add(call)

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if not function.is_view:
            self.note((str(function), *((x.dtype, x.shape) for x in args if torch.is_tensor(x))))
        return function(*args, **(kwargs or {}))


@pytest.fixture
def calls(monkeypatch):
    calls = Calls()

    class Graph:
        def capture_begin(self, **_):
            calls.is_capturing = True

        def capture_end(self):
            calls.is_capturing = False

        def replay(self):
            pass

    @contextmanager
    def capturing(graph, **_):
        graph.capture_begin()
        yield
        graph.capture_end()

    cuda = {"CUDAGraph": Graph, "graph": capturing, "stream": lambda _: nullcontext(), "current_device": lambda: 0}
    for name, value in (cuda | dict.fromkeys(("Stream", "current_stream", "graph_pool_handle"), Mock())).items():
        monkeypatch.setattr(torch.cuda, name, value)
    for module in ("pytorch.decoder", "triton.prefill"):
        if module.startswith("pytorch") or not needs_triton.args[0]:
            monkeypatch.setattr(f"tenfold.backends.{module}.require_same_results", lambda *_: None)
    capture.capture_stream.cache_clear()
    yield calls
    capture.capture_stream.cache_clear()


@pytest.fixture
def triton_calls(calls, monkeypatch):
    """Kernels are noted by all that Triton compiles for, and are not run. The tiles are a Radeon's."""
    from tenfold.backends.triton.kernels import interpreter

    def specialised(value):
        if torch.is_tensor(value):
            return value.dtype, value.data_ptr() % 16 == 0
        return (value == 1, value % 16 == 0) if type(value) is int else type(value)

    def launch(kernel, grid, *arguments, **named):
        constants = (value if name.isupper() else specialised(value) for name, value in named.items())
        calls.note((kernel.fn.__name__, *map(specialised, arguments), *constants))

    monkeypatch.setattr(interpreter, "interpret", launch)
    for module in ("triton.trainer", "accelerate.passes"):
        monkeypatch.setattr(f"tenfold.backends.{module}.amd_card", lambda: "gfx1201")
    return calls


def assert_warmed_up(calls):
    assert calls.captured
    assert calls.first_in_a_capture == set()
    assert gc.isenabled()


def spec_for(matrices):
    return TrainerSpec(SHAPES, OptimizerConfig(matrices=matrices))


def test_the_check_fails_a_capture_with_no_warm_up(calls):
    with calls:
        capture.record(lambda: torch.ones(2, 2) @ torch.ones(2, 2), pool=None)
    assert "aten.mm.default" in {call[0] for call in calls.first_in_a_capture}


def test_the_probe_warms_up(calls, monkeypatch):
    monkeypatch.setattr(probes, "fastest_precision", lambda device: "fp32")
    with calls:
        probes.replays_correctly(open_device("cpu"))
    assert_warmed_up(calls)


@pytest.mark.parametrize("matrices", ["adamw", "muon"])
def test_pytorchs_trainer_warms_up(calls, matrices):
    model, style = build_model(GPT2_STYLE, WEIGHTS), StepStyle(captured=True)
    with calls:
        TorchTrainer(model, TrainState(WEIGHTS), spec_for(matrices), open_device("cpu"), "fp32", style)
    assert_warmed_up(calls)


def test_pytorchs_decoder_warms_up(calls):
    with calls:
        FixedShapeDecoder(build_model(GPT2_STYLE, WEIGHTS), 2, open_device("cpu"), "fp32", lambda model: model, True)
    assert_warmed_up(calls)


def test_a_decoder_that_reads_the_previous_token_passes_the_replay_check_after_it_has_been_timed(monkeypatch):
    monkeypatch.setattr("tenfold.backends.pytorch.decoder.capture", lambda programs: programs)
    model = build_model(SHORTCUT_STYLE, random_weights(SHORTCUT_STYLE))
    decoder = FixedShapeDecoder(model, 1, open_device("cpu"), "fp32", lambda model: model, True)
    decoder.positions.fill_(5)  # where timing a layout leaves it
    decoder._capture()
    prompt = torch.arange(6)[None]
    decoder.prefill(prompt[:, :5])
    expected = build_model(SHORTCUT_STYLE, random_weights(SHORTCUT_STYLE))(prompt)[:, -1]
    torch.testing.assert_close(decoder.decode(prompt[:, 5]), expected, atol=1e-4, rtol=1e-4)


@needs_triton
@pytest.mark.parametrize(("precision", "matrices"), [("fp32", "adamw"), ("fp8", "muon")])
def test_tritons_trainer_and_decoder_warm_up(triton_calls, monkeypatch, precision, matrices):
    monkeypatch.setattr("tenfold.backends.triton.decoder.TritonDecoder._check_sampling", lambda decoder: None)
    backend = create_backend("triton", open_device("cpu"), precision)
    backend.captured = True
    with triton_calls:
        backend.trainer(GPT2_STYLE, TrainState(WEIGHTS), spec_for(matrices))
        backend.decoder(GPT2_STYLE, WEIGHTS)
    assert_warmed_up(triton_calls)


@needs_triton
@pytest.mark.parametrize("config", [LORA_STYLE, SHORTCUT_STYLE], ids=lambda config: config.name)
def test_tritons_trainer_warms_up_adapters_and_shortcuts(triton_calls, config):
    backend = create_backend("triton", open_device("cpu"), "fp32", fused_mlp="always")
    backend.captured = True
    with triton_calls:
        backend.trainer(config, TrainState(random_weights(config)), spec_for("adamw"))
    assert_warmed_up(triton_calls)


@needs_triton
@pytest.mark.slow
@pytest.mark.parametrize(("quirk", "precision"), [("padding", "fp8"), ("frozen", "fp32")])
def test_accelerates_two_blocks_warm_up_a_deeper_model(triton_calls, quirk, precision):
    from tenfold.backends.accelerate.triton_engine import TritonEngine
    from tenfold.backends.triton.kernels.attention import flash_attention

    model, tokens = Quirky(quirk, drop=0.1, layers=4), torch.randint(1, VOCAB, (2, 32))
    match = examine(model, [(None, tokens)], 0, True, NamesRead()).match
    engine = TritonEngine(match, open_device("cpu"), precision, flash_attention, captured=True, typical_tokens=64)
    parameters = [model.get_parameter(name) for name in match.weight_map.shapes]
    with triton_calls:
        for rows in (tokens, tokens[:1]):
            engine.logits(parameters, Inputs(rows, None, torch.ones_like(rows, dtype=torch.int32)), torch.float32)
    assert_warmed_up(triton_calls)


@pytest.fixture
def captured_max(calls, monkeypatch):
    """The real backend on the CPU, made to capture. Its programs are noted by name."""
    from tenfold.backends.max.running.runtime import Runtime

    backend, call = create_backend("max", open_device("cpu"), "fp32"), Runtime.__call__
    monkeypatch.setattr("tenfold.backends.max.captures", lambda asked, device: True)

    def noted(runtime, name, *inputs):
        calls.note(name)
        return call(runtime, name, *inputs)

    monkeypatch.setattr(Runtime, "__call__", noted)
    return backend


@needs_max
@pytest.mark.slow
def test_max_runs_its_matmuls_before_it_captures_a_step(calls, captured_max):
    """The update is not warmed up, since Muon's would keep its scratch memory. It shares the passes' BLAS handle."""
    captured_max.trainer(GPT2_STYLE, TrainState(WEIGHTS), spec_for("adamw"))
    assert {"block", "head", "block_backward"} <= calls.captured
    assert calls.first_in_a_capture == {"add_squares", "update"}


@needs_max
@pytest.mark.slow
def test_maxs_warm_up_leaves_no_trace_in_the_first_step(captured_max, monkeypatch):
    monkeypatch.setattr("tenfold.backends.max.running.state.Replay", lambda run, program: lambda: run.joined(program))
    batch = Batch(*torch.randint(101, (2, *SHAPES[0]), generator=torch.Generator().manual_seed(0)))
    found, expected = (
        backend.trainer(GPT2_STYLE, TrainState(WEIGHTS), spec_for("adamw")).step([batch], 1e-3)
        for backend in (captured_max, create_backend("eager", open_device("cpu"), "fp32"))
    )
    assert tuple(found) == pytest.approx(tuple(expected), rel=1e-5)


@needs_max
@pytest.mark.slow
def test_maxs_decoder_warms_up(calls, captured_max):
    captured_max.decoder(GPT2_STYLE, WEIGHTS)
    assert_warmed_up(calls)


@pytest.mark.parametrize(
    ("asked", "passes", "expected"), [(None, True, True), (None, False, False), (True, False, True)]
)
def test_max_captures_only_where_the_probe_passes_or_it_is_asked_to(monkeypatch, asked, passes, expected):
    monkeypatch.setattr(probes, "replays_correctly", lambda device: passes)
    card = Device(torch.device("cuda", 0), f"A card for MAX, whose probe gives {passes}")
    backend = create_backend("max", card, "bf16", target="gfx1201", capture=asked)
    assert ("captured" in backend.provider(replace(GPT2_STYLE, heads=1), "train")) == expected


@needs_max
def test_a_gpu_that_max_cannot_see_is_an_error_that_names_the_doctor():
    from tenfold.backends.max.running.runtime import _session

    with pytest.raises(UnavailableError, match="stage=doctor"):
        _session(99)

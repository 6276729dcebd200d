"""What is particular to MAX. The shared contract covers its results; each new build here takes minutes."""

import functools
import importlib.util
import itertools
from dataclasses import replace

import pytest
import torch
from aborting_build import AbortingBuild
from extra_heads import ExtraHeadsBuild

from support import (
    GPT2_STYLE,
    HOME_STYLE,
    LLAMA_STYLE,
    OTHER_STYLE,
    PADDED_STYLE,
    SHORTCUT_STYLE,
    SILU_STYLE,
    STYLES,
    VASWANI_STYLE,
    assert_second_moment_is_exact,
    needs_max,
    random_weights,
)
from tenfold.backends import create_backend
from tenfold.backends.hardware.device import Device, open_device
from tenfold.backends.interface import Batch, Shape, TrainerSpec, TrainState
from tenfold.backends.max.compiler.builds import compiled_file
from tenfold.backends.max.compiler.model_builds import TrainingBuild
from tenfold.backends.max.targets import target_of
from tenfold.backends.max.traces.parts import last_queries
from tenfold.backends.max.traces.tracing import Input, Program, Sizes, trace
from tenfold.backends.optim.update import OptimizerConfig
from tenfold.errors import UnavailableError, UnsupportedError
from tenfold.experiments.benchmarks.contenders import Contender
from tenfold.experiments.benchmarks.fused_cases import fused_cases
from tenfold.experiments.benchmarks.kernel_cases import CausalAttention
from tenfold.experiments.benchmarks.max_contenders import KernelBuild, contender
from tenfold.experiments.benchmarks.max_entries import Entry
from tenfold.experiments.gate import run_gate
from tenfold.experiments.stages.kernels import race
from tenfold.model.masks import KeyMask
from tenfold.model.transformer import Transformer

slow = pytest.mark.slow
pytestmark = needs_max


def lower(programs, matmul):
    from max.graph import DeviceRef

    from tenfold.backends.max.compiler import lowering

    return lowering.lower(programs, DeviceRef.CPU(), matmul)


@slow
@pytest.mark.exhaustive
def test_the_signature_command_works_in_an_empty_folder_and_compiles_once(cli):
    first = cli("backend=max", "stage=pretrain", "device=cpu")
    assert (first.record.gate, first.err.count("Compiling MAX")) == ("pass", 1) and "MAX" in first.record.provider
    losses = first.record.raw["losses"]
    eager = cli("stage=pretrain", "device=cpu", "run=eager", "gate.enabled=false").record.raw["losses"]
    assert losses[:20] == pytest.approx(eager[:20], rel=1e-3) and losses[-1] < losses[0] - 2
    deeper = ["model.layers=3", "train.tokens_per_step=512", "train.steps=2", "optimizer.clip=0", "gate.enabled=false"]
    assert "Compiling" not in cli("backend=max", "stage=pretrain", "device=cpu", "run=deeper", *deeper).err


@slow
@pytest.mark.exhaustive
@pytest.mark.parametrize("config", [*STYLES[:2], pytest.param(SHORTCUT_STYLE, id="shortcut-style")])
def test_passes_the_gate_without_the_mojo_kernels(config):
    backend = create_backend("max", open_device("cpu"), attention="graph", matmul="graph")
    for work in ("train", "decode"):
        result = run_gate(backend, config, work)
        assert result.passed, result.table()


@slow
@pytest.mark.parametrize(
    ("config", "mojo"),
    [
        *((config, False) for config in (GPT2_STYLE, OTHER_STYLE, VASWANI_STYLE, HOME_STYLE, SILU_STYLE, PADDED_STYLE)),
        *((config, True) for config in (OTHER_STYLE, VASWANI_STYLE, HOME_STYLE)),
        (replace(PADDED_STYLE, mask_keeps_diagonal=False), True),
        *((SHORTCUT_STYLE, mojo) for mojo in (False, True)),
    ],
)
def test_every_switch_has_its_rules(config, mojo):
    kernels = "mojo" if mojo else "graph"
    backend = create_backend("max", open_device("cpu"), "bf16", attention=kernels, matmul=kernels)
    for build in {backend.build_for(config, work) for work in ("train", "decode")}:
        programs = build.programs()
        assert lower(programs, kernels).top_level_graph_names() == [program.name for program in programs]


def test_all_the_operations_without_a_rule_are_named():
    sizes = Sizes([4])
    (given,), (outputs,) = trace(lambda x: [[x[0].cumsum(0).atan() + 1]], [[Input(("rows", 4))]], sizes)
    with pytest.raises(UnsupportedError, match=r"no rule for: aten\.atan\.default, aten\.cumsum\.default\. "):
        lower([Program("odd", sizes, given, outputs)], "graph")


def test_an_argument_that_a_rule_does_not_know_is_refused_with_the_operations_name():
    sizes = Sizes([4])
    (inputs,), (outputs,) = trace(lambda x: [[x[0].sum(0, dtype=torch.bfloat16)]], [[Input(("rows", 4))]], sizes)
    with pytest.raises(UnsupportedError, match=r"no rule for aten\.sum\.dim_IntList with these arguments"):
        lower([Program("odd", sizes, inputs, outputs)], "graph")


@slow
@pytest.mark.exhaustive
def test_adamws_second_moment_is_exact_without_the_mojo_kernels():
    assert_second_moment_is_exact(create_backend("max", open_device("cpu"), "fp32", attention="graph", matmul="graph"))


def test_a_named_size_is_never_mistaken_for_a_fixed_one():
    sizes = Sizes([10_007, 2 * 10_009])
    rows, length = sizes.traced("rows"), sizes.traced("length")
    assert sizes.factors(10_007 * rows * length * length) == (10_007, ["rows", "length", "length"])
    assert sizes.factors(10_009) == (10_009, [])


def test_a_build_depends_on_the_block_and_not_on_the_depth():
    build = TrainingBuild("fp32", "gfx1201", "graph", GPT2_STYLE, mojo_attention=False)
    assert replace(build, config=replace(GPT2_STYLE, layers=20, name="deep")).file_name == build.file_name
    changes = [{"config": LLAMA_STYLE}, {"precision": "bf16"}, {"target": "gfx1100"}, {"matmul": "mojo"}]
    assert len({replace(build, **change).file_name for change in [{}, *changes]}) == 5


@pytest.mark.parametrize("keeps_diagonal", [False, True])
def test_the_traced_padding_mask_is_the_models_own(keeps_diagonal):
    config = replace(PADDED_STYLE, mask_keeps_diagonal=keeps_diagonal)
    tokens = torch.tensor(list(itertools.product([config.masked_token, 7], repeat=6)))
    expected = Transformer(config).mask_for(tokens, None)
    assert torch.equal(KeyMask(last_queries(config, tokens)).pairs(), expected.pairs())


@slow
@pytest.mark.exhaustive
@pytest.mark.parametrize(("kernels", "keeps_diagonal"), [("mojo", True), ("graph", False)])
def test_a_padded_batch_trains_and_decodes_as_on_eager(kernels, keeps_diagonal):
    """The gate's random tokens hold little padding."""
    config, device = replace(PADDED_STYLE, mask_keeps_diagonal=keeps_diagonal), open_device("cpu")
    weights, tokens = random_weights(config), torch.randint(101, (3, 24), generator=torch.Generator().manual_seed(0))
    tokens[0, 9:], tokens[1, :4], tokens[2, 1::3] = (config.masked_token,) * 3

    def results(backend):
        trainer = backend.trainer(config, TrainState(weights), TrainerSpec((Shape(3, 24),), OptimizerConfig(eps=1e-4)))
        steps = [torch.tensor(trainer.step([Batch(tokens, tokens.roll(1))], 1e-3)) for _ in range(2)]
        decoder = backend.decoder(config, weights, batch=3)
        logits = [decoder.prefill(tokens[:, :12]).clone(), decoder.decode(tokens[:, 12])]
        return steps, logits, dict(trainer.state().weights)

    found = results(create_backend("max", device, "fp32", attention=kernels, matmul=kernels))
    torch.testing.assert_close(found, results(create_backend("eager", device, "fp32")), atol=1e-4, rtol=1e-4)
    assert torch.equal(found[-1][config.frozen], weights[config.frozen])


@slow
@pytest.mark.exhaustive
def test_a_captured_decoder_reads_each_rows_previous_token(monkeypatch):
    """A CPU has no CUDA graphs, so each replay here runs the programs again on the same fixed buffers."""

    class Rerun:
        def __init__(self, run, program):
            self.run, self.program = run, program

        def __call__(self):
            self.run.joined(self.program)

    monkeypatch.setattr("tenfold.backends.max.captures", lambda asked, device: True)
    monkeypatch.setattr("tenfold.backends.max.running.decoder.Replay", Rerun)
    result = run_gate(create_backend("max", open_device("cpu"), "fp32"), SHORTCUT_STYLE, "decode")
    assert result.passed, result.table()


@slow
def test_training_compiles_for_a_radeon():
    backend = create_backend("max", open_device("cpu"), target="gfx1201")
    build = backend.build_for(replace(PADDED_STYLE, width=256, mask_keeps_diagonal=False), "train")
    compiled = compiled_file(ExtraHeadsBuild(**vars(build))).read_bytes()
    kernels = b"tenfold_TensorCores", b"tenfold_KeyGradients", b"tenfold_Widen"
    assert all(word in compiled for word in (b"gfx1201", b"hipblasLt", *kernels))


@slow
@pytest.mark.exhaustive
def test_each_fused_case_is_entered_rightly():
    """stage=kernels times them only on a GPU and in 16 bits, and a CPU runs the same kernels."""
    from tenfold.backends.max.running.runtime import Runtime

    device, cases = open_device("cpu"), fused_cases([CausalAttention(2, 8, 2, 2, 16, False)])
    entries = tuple(Entry(case, "Mojo") for case in cases)
    run = Runtime(compiled_file(KernelBuild("bf16", target_of(device), entries)), device)
    for entry in entries:
        rivals = Contender.of("PyTorch", entry.case.pytorch), contender(entry, run, None)
        assert [result.correct for result in race(entry.case, rivals, device, "bf16", 1e-3)] == [True, True], entry


@slow
@pytest.mark.exhaustive
@pytest.mark.parametrize("target", ["gfx1201", "sm_90a"])
@pytest.mark.parametrize("kernels", ["graph", "mojo"])
def test_everything_compiles_ahead_of_time(cli, tmp_path, target, kernels):
    options = f"backend.target={target}", f"backend.attention={kernels}", f"backend.matmul={kernels}"
    cli("stage=precompile", "backend=max", "device=cpu", *options, "backend.compiled_dir=compiled")
    assert [target.encode() in path.read_bytes() for path in tmp_path.glob("compiled/*.mef")] == [True, True]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("stage=pretrain precision=fp16", "Use precision=bf16 or fp32"),
        ("stage=pretrain backend.attention=flash", "Choose from: auto, graph, mojo"),
        ("stage=pretrain backend.target=gfx1201", "is not this device"),
        ("stage=precompile backend.target=radeon", "such as sm_90a or gfx1201"),
        ("stage=precompile backend.target=sm_90a precision=fp32", "TF32"),
        ("stage=precompile backend.target=gfx1100 backend.matmul=mojo", "RDNA4, not gfx1100"),
        ("stage=precompile backend.target=gfx1201 backend.attention=mojo precision=fp32", "takes 16-bit heads"),
        ("stage=precompile backend=eager", "Use backend=max"),
    ],
)
def test_a_mistake_gets_one_line_with_the_fix(refused, arguments, message):
    assert message in refused("backend=max", "device=cpu", *arguments.split())


def test_a_gpus_pool_grows_in_chunks_within_what_torch_leaves(monkeypatch):
    from tenfold.backends.max.running import runtime

    monkeypatch.setattr(runtime, "_session", functools.cache(pytest.fail))  # none is open yet
    monkeypatch.setattr(runtime.os, "environ", settings := {})
    monkeypatch.setattr(Device, "free_bytes", lambda device: 12 * 2**30)
    runtime.size_memory_pool(Device(torch.device("cuda", 0), "Radeon"), captures=False, torch_bytes=5 * 2**30)
    assert {name.partition("MANAGER_")[2]: value for name, value in settings.items()} == {
        "SIZE": str(7 * 2**30),
        "CHUNK_PERCENT": "1",
    }


def test_without_max_the_message_gives_the_install_command(refused, monkeypatch):
    find = importlib.util.find_spec
    monkeypatch.setattr(importlib.util, "find_spec", lambda name, *rest: None if name == "max" else find(name, *rest))
    assert "pip install 'max" in refused("backend=max", "stage=pretrain", "device=cpu")


@slow
def test_a_finished_build_is_kept_when_the_compiler_aborts_as_it_exits(tmp_path):
    assert compiled_file(AbortingBuild("fp32", "cpu", finishes_first=True), tmp_path).stat().st_size


@needs_max
def test_a_compiler_that_aborts_earlier_leaves_no_build(tmp_path):
    with pytest.raises(UnavailableError, match="ended with code -6"):
        compiled_file(AbortingBuild("fp32", "cpu", finishes_first=False), tmp_path)
    assert not list(tmp_path.glob("*.mef"))

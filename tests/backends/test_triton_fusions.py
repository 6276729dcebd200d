"""The fusions that backend=triton offers behind keys: the MLP's epilogues, the FP8 head, and casts in the update."""

from dataclasses import replace

import pytest
import torch

from support import DEVICES, GPT2_STYLE, LLAMA_STYLE, VASWANI_STYLE, needs_max, random_weights
from tenfold.backends import create_backend
from tenfold.backends.hardware.device import open_device
from tenfold.backends.interface import Batch, Shape, TrainerSpec, TrainState
from tenfold.backends.optim.update import OptimizerConfig
from tenfold.experiments.gate import run_gate
from tenfold.model.config import PRESETS
from tenfold.model.operations import ACTIVATIONS

pytest.importorskip("triton")
from tenfold.backends.triton import head, mlp
from tenfold.backends.triton.kernels import loss
from tenfold.backends.triton.kernels import mlp as mlp_kernels
from tenfold.backends.triton.kernels.matmul import Factors
from tenfold.backends.triton.optimizer import FlatOptimizer
from tenfold.backends.triton.scaling import Scales, fp8_formats

pytestmark = pytest.mark.slow
every_device = pytest.mark.parametrize("device", DEVICES)
FUSED_MLP = {"fused_mlp": "always"}
ONE_LAYER, SHAPE = replace(GPT2_STYLE, layers=1), Shape(4, 24)
GATED = replace(LLAMA_STYLE, layers=1, bias=True, mlp_dropout=0.1)


def gate(device, precision, config, options, **settings):
    backend = create_backend("triton", open_device(device), precision, **options)
    return run_gate(backend, config, "train", **{"shapes": [SHAPE]} | settings)


def exhaustive(*values):
    return pytest.param(*values, marks=pytest.mark.exhaustive)


@every_device
@pytest.mark.parametrize(
    ("precision", "config", "options", "settings"),
    [
        ("fp8", replace(VASWANI_STYLE, layers=1), FUSED_MLP | {"recompute": True}, {"matrices": "muon"}),
        ("fp32", GATED, {"fused_mlp": "always"}, {"activation_checkpointing": True}),
        exhaustive("fp8", replace(GPT2_STYLE, width=64), FUSED_MLP, {"activation_checkpointing": True}),
        exhaustive("fp8", GATED, FUSED_MLP, {"shapes": [Shape(3, 23)]}),
        exhaustive("fp8", GATED, {"all_fp8": False}, {}),
        exhaustive("fp16", GATED, {"fused_mlp": "always", "recompute": True}, {}),
    ],
)
def test_the_keys_pass_the_gate(device, precision, config, options, settings, monkeypatch):
    monkeypatch.setattr(head, "_HEAD_TOKENS", 64)  # so that the head's gradient is summed over chunks
    result = gate(device, precision, config, options, **settings)
    assert result.passed, result.table()


@pytest.mark.gpu
@pytest.mark.parametrize("preset", ["314m", "314m-modern"])
@pytest.mark.parametrize(
    ("precision", "options"),
    [
        *(("fp8", options) for options in ({}, {"all_fp8": False}, FUSED_MLP)),
        ("bf16", FUSED_MLP),
        pytest.param("fp8", {"attention": "mojo"}, marks=needs_max),
    ],
    ids=str,
)
def test_each_key_passes_the_gate_at_full_width(preset, precision, options):
    matrices = "muon" if preset == "314m-modern" else "adamw"
    result = gate("cuda", precision, PRESETS[preset], options, quick=True, shapes=[Shape(8, 1024)], matrices=matrices)
    assert result.passed, result.table()


@needs_max
@pytest.mark.exhaustive
def test_the_mojo_attention_serves_a_run_in_fp8():
    result = gate("cpu", "fp8", ONE_LAYER, {"attention": "mojo"})
    assert result.passed, result.table()


@every_device
def test_all_fp8_leaves_no_matmul_of_a_training_step_in_16_bits(device, monkeypatch):
    backend = create_backend("triton", open_device(device), "fp8", capture=False)
    trainer = backend.trainer(ONE_LAYER, TrainState(random_weights(ONE_LAYER)), TrainerSpec((SHAPE,)))
    monkeypatch.setattr("tenfold.backends.triton.matmuls.Matmuls.__call__", lambda *_, **__: pytest.fail("16 bits"))
    trainer.step([Batch(*torch.randint(101, (2, *SHAPE), generator=torch.Generator().manual_seed(0)))], 1e-5)
    counted = {name for name, found in trainer.rounding().items() if found.values}
    assert {"head's input", "head's weight", "blocks.0.attention.out's input"} <= counted


@every_device
def test_the_logits_gradient_in_fp8_keeps_a_probability_of_one_in_a_billion(device):
    logits = torch.tensor([[1, 1e-3, 1e-6, 1e-9, 1]] * 2, device=device).log()
    found = torch.empty(2, 5, dtype=torch.float8_e5m2, device=device)
    loss.cross_entropy(logits, torch.tensor([1, -100], device=device), 4, None, found)
    expected = torch.tensor([[1, -1, 1e-6, 1e-9, 0], [0] * 5])
    torch.testing.assert_close(found.cpu().float() / loss.FP8_GRADIENT_FACTOR.value, expected, rtol=0.125, atol=0)


@every_device
@pytest.mark.parametrize("card", ["", "gfx1201"])
@pytest.mark.parametrize(("tiling", "kind"), [(0, "swiglu"), (1, "gelu"), (2, "relu2")])
def test_each_tiling_of_the_fused_matmuls_agrees_with_fp64_at_odd_sizes(device, card, tiling, kind, monkeypatch):
    monkeypatch.setattr(mlp_kernels, "amd_card", lambda: card)
    torch.manual_seed(0)
    rows, width, hidden = 1100 if tiling == 2 else 131, 67, 140  # the first has more than one band of tiles
    outputs = 2 * hidden if kind == "swiglu" else hidden
    shapes = (rows, width), (outputs, width), (rows, width), (width, hidden)
    x, up, d_out, down = (torch.randn(shape).mul(0.35).to(device, torch.float16) for shape in shapes)
    bias, d_bias = torch.randn(outputs).to(device), torch.zeros(outputs, device=device)
    projected, activated = mlp_kernels.matmul_and_activate(
        Factors(x, up.T), torch.float16, bias, kind, None, None, True, tiling
    )
    d_projected = mlp_kernels.matmul_and_differentiate(
        Factors(d_out, down), projected, bias, kind, d_bias, None, None, tiling
    )
    exact = (x.double() @ up.double().T).requires_grad_()
    exact_activated = ACTIVATIONS[kind](exact + bias)
    exact_activated.backward(d_out.double() @ down.double())
    pairs = (projected, exact), (activated, exact_activated), (d_projected, exact.grad), (d_bias, exact.grad.sum(0))
    for found, expected in pairs:
        torch.testing.assert_close(found.double(), expected, rtol=0, atol=3e-3 * float(expected.detach().abs().max()))


@pytest.mark.parametrize(("precision", "winner"), [("fp32", "fused 2"), ("fp8", "separate")])
def test_timing_the_mlps_kernels_changes_no_gradient_and_the_winner_runs(precision, winner, monkeypatch):
    class Race:
        def fastest(self, work, timers):
            for timer in timers.values():
                timer()
            launched.clear()
            return winner

    def step(fused_mlp):
        backend = create_backend("triton", open_device("cpu"), precision, matmul="vendor")
        backend._fused_mlp = fused_mlp
        backend._matmuls = replace(backend._matmuls, choices=Race())
        trainer = backend.trainer(ONE_LAYER, TrainState(random_weights(ONE_LAYER)), TrainerSpec((Shape(1, 16),)))
        trainer.step([Batch(*torch.randint(101, (2, 1, 16), generator=torch.Generator().manual_seed(0)))], 0.0)
        return trainer.state().moments

    launched, launch = [], mlp_kernels.launch
    monkeypatch.setattr(
        mlp_kernels, "launch", lambda *a, **named: (launched.append(named["ROWS"]), launch(*a, **named))
    )
    monkeypatch.setattr(mlp, "seconds_of", lambda work: (work(), 0.0)[1])
    torch.testing.assert_close(step("auto"), step("never"), rtol=1e-4, atol=1e-7)
    assert launched == ([] if winner == "separate" else [64])


@every_device
@pytest.mark.parametrize("matrices", ["adamw", "muon"])
def test_the_update_writes_the_same_fp8_copies_as_a_separate_pass_also_when_it_is_skipped(device, matrices):
    config, opened = replace(ONE_LAYER, width=80, vocab_size=16), open_device(device)
    dtype = torch.bfloat16 if opened.is_gpu else torch.float16

    def copies(casts_again):
        scales, state = Scales(4, fp8_formats(opened), opened), TrainState(random_weights(config))
        rule = OptimizerConfig(matrices=matrices)
        optimizer = FlatOptimizer(config, state, rule, dtype, opened.torch, scales, clears=False)
        names = "blocks.0.attention.qkv.weight", "blocks.0.mlp.down.weight"
        layers = [scales.add_layer(optimizer.padded["cast"][name], False, False) for name in names]
        scales.requires_fit.fill_(False)
        for name, gradient in random_weights(config, seed=1).items():
            optimizer.gradients[name].copy_(gradient)
        for loss_scale in (1.0, torch.nan):
            optimizer.update(*torch.tensor([0.1, loss_scale], device=opened.torch))
            if casts_again:
                scales.cast_weights()
            tensors = [tensor for layer in layers for tensor in (layer.weight.values, layer.transposed)]
            yield [tensor.to("cpu", copy=True).float() for tensor in (*tensors, *optimizer.padded["cast"].values())]

    torch.testing.assert_close(list(copies(True)), list(copies(False)), rtol=0, atol=0)

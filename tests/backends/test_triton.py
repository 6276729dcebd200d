"""What is particular to backend=triton. The shared contract covers its results."""

import math
from dataclasses import replace

import pytest
import torch

from support import DEVICES, GPT2_STYLE, OTHER_STYLE, SMALL, VASWANI_STYLE, needs_triton, random_weights
from tenfold.backends import create_backend
from tenfold.backends.hardware.device import open_device
from tenfold.backends.interface import Batch, Shape, TrainerSpec, TrainState
from tenfold.backends.optim.update import OptimizerConfig
from tenfold.errors import WrongResultError
from tenfold.experiments.gate import run_gate

pytestmark = [needs_triton, pytest.mark.slow]
every_device = pytest.mark.parametrize("device", DEVICES)
ONE_LAYER = replace(GPT2_STYLE, layers=1)


@every_device
def test_passes_the_gate_on_its_own_matmul_and_attention(device):
    backend = create_backend("triton", open_device(device), "fp32", matmul="triton", attention="triton")
    result = run_gate(backend, replace(OTHER_STYLE, layers=1, bias=True), "train")
    assert result.passed, result.table()


@every_device
@pytest.mark.parametrize("work", ["evaluate", "decode"])
def test_int8_weights_pass_their_tolerance(device, work):
    result = run_gate(create_backend("triton", open_device(device), "fp32", int8=True), OTHER_STYLE, work)
    assert result.passed and result.checks[0].error > 1e-4, result.table()


@every_device
@pytest.mark.parametrize(
    ("precision", "options"),
    [("fp16", {"stream_bits": 16, "recompute": True}), ("fp8", {"moment_bits": 16, "recompute": True})],
)
def test_passes_the_gate_in_less_memory(device, precision, options):
    backend = create_backend("triton", open_device(device), precision, **options)
    result = run_gate(backend, replace(ONE_LAYER, mlp_dropout=0.1), "train", shapes=[Shape(4, 24)])
    assert result.passed, result.table()


@pytest.mark.gpu
@pytest.mark.parametrize("config", [GPT2_STYLE, VASWANI_STYLE], ids=["pre-norm", "post-norm"])
def test_bf16_keeps_16_bits_only_when_told_and_passes_the_gate(config):
    usual = create_backend("triton", open_device("cuda"), "bf16")
    narrow = create_backend("triton", open_device("cuda"), "bf16", stream_bits=16, moment_bits=16)
    assert "16-bit" not in usual.provider(config, "train")
    assert "16-bit stream and moments" in narrow.provider(config, "train")
    for backend in usual, narrow:
        result = run_gate(backend, config, "train")
        assert result.passed, result.table()


@pytest.mark.parametrize(
    "changes",
    [{}, {"lora_rank": 8, "head_size": 16, "embedding_skip": True, "value_embeddings": 1}],
    ids=["plain", "with adapters and shortcuts"],
)
def test_the_memory_that_a_token_keeps_is_what_the_estimate_says(changes):
    def kept(**options):
        """By one more layer."""
        backend, sizes, estimates = create_backend("triton", open_device("cpu"), "fp16", **options), [], []
        for config in (replace(ONE_LAYER, **changes), replace(GPT2_STYLE, **changes)):
            model = backend.trainer(config, TrainState(random_weights(config)), TrainerSpec((Shape(1, 24),))).model
            saved = []
            with torch.autograd.graph.saved_tensors_hooks(lambda x, saved=saved: saved.append(x.untyped_storage()), id):
                model.hidden(torch.ones(1, 24, dtype=torch.long))
            sizes.append(sum({storage.data_ptr(): storage.nbytes() for storage in saved}.values()) / 24)
            estimates.append(backend.activation_bytes(config, False))
        assert sizes[1] - sizes[0] == pytest.approx(estimates[1] - estimates[0], rel=0.03)
        return sizes[1] - sizes[0]

    assert kept(stream_bits=16, recompute=True) < (0.75 if changes else 0.6) * kept()


@every_device
def test_a_16_bit_moment_follows_a_change_far_below_its_last_bit(device):
    from tenfold.backends.triton.kernels.optimizer import adamw_step

    state = [torch.ones(4096, dtype=dtype, device=device) for dtype in (*[torch.float32] * 2, *[torch.bfloat16] * 2)]
    for update in range(50):
        controls = torch.tensor([0.0, 1, 1, 1, update], device=device)
        adamw_step([state[0], state[1].zero_(), *state[2:]], None, controls, 0.0, OptimizerConfig(beta2=0.999))
    squares = state[3].float()
    assert float(squares.mean()) == pytest.approx(0.999**50, rel=1e-3) and float(squares.std()) < 0.02


@every_device
@pytest.mark.parametrize("sums_early", [False, True])
def test_a_step_owes_nothing_to_the_gradient_that_the_last_one_left(device, sums_early, monkeypatch):
    config, shapes = replace(ONE_LAYER, head_bias=True, frozen="blocks.0.mlp.up.*"), (Shape(2, 24), Shape(3, 8))
    monkeypatch.setattr("tenfold.backends.triton.trainer.has_second_stream", lambda *_: sums_early)
    if device == "cpu":  # it takes the same path, on its one stream
        monkeypatch.setattr("tenfold.backends.triton.gradients._weight_gradient_stream", lambda _: None)
        monkeypatch.setattr(torch.cuda, "current_device", lambda: 0)
    backend, generator = create_backend("triton", open_device(device), "fp32"), torch.Generator().manual_seed(0)
    trainer = backend.trainer(config, TrainState(random_weights(config)), TrainerSpec(shapes))
    eager = create_backend("eager", open_device("cpu"), "fp32")
    oracle = eager.trainer(config, TrainState(random_weights(config)), TrainerSpec(shapes))
    assert len(trainer.optimizer.squares._early) == (3 if sums_early else 0)
    for order in shapes, shapes[::-1]:
        batches = [Batch(*torch.randint(config.vocab_size, (2, *shape), generator=generator)) for shape in order]
        for gradient in trainer.optimizer.gradients.values():
            gradient.fill_(math.nan)
        assert trainer.step(batches, 0.0) == pytest.approx(oracle.step(batches, 0.0), rel=1e-4)


@every_device
def test_a_decoder_whose_sampling_is_wrong_is_refused(device, monkeypatch):
    from tenfold.backends.triton import decoder

    backend, right = create_backend("triton", open_device(device), "fp32"), decoder.sample_into
    monkeypatch.setattr(
        decoder, "sample_into", lambda out, logits, uniform, temperature: right(out, logits, 1 - uniform, temperature)
    )
    with pytest.raises(WrongResultError, match="sampling is wrong"):
        backend.decoder(ONE_LAYER, random_weights(ONE_LAYER))


def test_the_interpreter_verifies_and_reports_no_speed(cli):
    small = [*SMALL, "model.layers=1", "backend=triton"]
    verified = cli("stage=verify", *small).record
    assert verified.gate == "pass" and "interpreter" in verified.provider and verified.tokens_per_s is None
    refused = cli("stage=pretrain", *small, status=2).record
    assert (refused.status, refused.tokens_per_s) == ("unsupported", None) and "stage=verify" in refused.reason


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("precision=bf16", "Use precision=fp32 or fp16"),
        ("precision=fp8 model.width=40", "multiples of 16"),
        ("precision=fp8 backend=eager", "Only backend=triton"),
        ("precision=fp32 backend.moment_bits=16", "coarser than fp32"),
        ("backend.stream_bits=8", "must be 16 or 32"),
        ("backend.fused_mlp=sometimes", "never, auto, always"),
        ("precision=tf32", "no TF32"),
        ("backend.attention=triton model.width=256 model.heads=1", "at most 128"),
    ],
)
def test_a_mistake_gets_one_line_with_the_fix(refused, arguments, message):
    assert message in refused("stage=verify", "backend=triton", "device=cpu", *arguments.split())


def test_the_fastest_kernel_is_timed_once_and_remembered():
    from tenfold.backends.triton.choices import Choices

    device = open_device("cpu")
    timers = {"refuses": lambda: math.inf, "fast": lambda: 1.0, "as fast": lambda: 0.99, "slow": lambda: 2.0}
    assert Choices(device).fastest("work", timers) == "fast"
    assert Choices(device).fastest("work", dict.fromkeys(timers, pytest.fail)) == "fast"
    Choices(device).path.write_text("{")
    assert Choices(device).fastest("work", timers | {"slow": lambda: 0.5}) == "slow"

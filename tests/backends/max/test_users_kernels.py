"""A user's own Mojo GEMM and attention. Training here runs on the build that the contract tests use too."""

from dataclasses import replace

import pytest
import torch

from support import GPT2_STYLE, HOME_STYLE, ROOT, needs_max, random_weights
from tenfold.backends import create_backend
from tenfold.backends.hardware.device import open_device
from tenfold.backends.interface import Shape, TrainState
from tenfold.backends.max.users_kernels import UsersKernels
from tenfold.conf.keywords import settings_from
from tenfold.errors import UnsupportedError, UserError
from tenfold.experiments.gate import run_gate
from tenfold.experiments.running.cell import Cell, Placement
from tenfold.experiments.running.gating import GateFailedError
from tenfold.experiments.running.recording import start_record
from tenfold.experiments.running.training import gated_trainer

pytestmark = [needs_max, pytest.mark.slow]
GEMM, TILED, ATTENTION = (ROOT / f"docs/examples/{name}.mojo" for name in ("gemm", "tiled_gemm", "attention"))
MODEL = ["backend=max", "device=cpu", "model.width=32", "model.context=24", "model.vocab_size=101"]
VERIFY = ["stage=verify", *MODEL]
KERNELS = ["stage=kernels", *MODEL, "kernels.largest_square=36", "kernels.seconds=0.01"]
DROPS_AN_ODD_TERM = "in range(k):  #", "in range(k - k % 2):  #"


def edited(example, path, old, new):
    assert old in example.read_text()
    path.write_text(example.read_text().replace(old, new))
    return str(path)


def on_cpu(**files):
    return create_backend("max", open_device("cpu"), "fp32", **{key: str(path) for key, path in files.items()})


def failed(backend, work="train", config=GPT2_STYLE):
    return [check.name for check in run_gate(backend, config, work, shapes=[Shape(3, 23)]).checks if not check.passed]


@pytest.mark.parametrize("work", ["train", "decode"])
@pytest.mark.parametrize("gemm", [GEMM, TILED], ids=["row-major", "transposed in place"])
def test_the_examples_pass_the_gate(gemm, work):
    assert failed(on_cpu(gemm=gemm, attention_kernel=ATTENTION), work) == []


@pytest.mark.exhaustive
def test_the_examples_pass_the_gate_in_bf16_with_grouped_heads_rope_and_dropout():
    backend = create_backend("max", open_device("cpu"), "bf16", gemm=str(GEMM), attention_kernel=str(ATTENTION))
    assert failed(backend, config=replace(HOME_STYLE, attention_dropout=0.0)) == []


@pytest.mark.gpu
@pytest.mark.parametrize("gemm", [GEMM, TILED], ids=["row-major", "transposed in place"])
def test_the_examples_pass_the_gate_on_a_gpu(gemm):
    backend = create_backend("max", open_device("cuda"), "bf16", gemm=str(gemm), attention_kernel=str(ATTENTION))
    assert failed(backend, config=replace(GPT2_STYLE, width=256)) == []


def test_a_gemm_that_is_wrong_only_in_the_weights_gradient_fails_the_gate(tmp_path):
    """Only that matmul sums over the 69 tokens, and the other sums have an even length."""
    found = failed(on_cpu(gemm=edited(GEMM, tmp_path / "mine.mojo", *DROPS_AN_ODD_TERM)))
    assert "gradients" in found
    assert "logits" not in found


def start_training(workdir, backend):
    """Do what stage=pretrain does before its first step, which there would need a larger vocabulary's build."""
    settings = settings_from({"stage": "pretrain", "backend": "max", "workdir": str(workdir)})
    cell = Cell(settings, Placement(), start_record(settings))
    gated_trainer(cell, backend, GPT2_STYLE, TrainState(random_weights(GPT2_STYLE)), [Shape(4, 24)])
    return cell.record


def test_a_pass_is_remembered_until_the_file_is_edited_and_a_wrong_backward_pass_is_caught(tmp_path, capfd):
    path = tmp_path / "my attention.mojo"
    path.write_text(ATTENTION.read_text())
    assert "your attention (my attention.mojo" in start_training(tmp_path, on_cpu(attention_kernel=path)).provider
    capfd.readouterr()
    start_training(tmp_path, on_cpu(attention_kernel=path))
    assert "Checking max" not in capfd.readouterr().err
    edited(ATTENTION, path, "for later in range(token, ", "for later in range(token + 1, ")
    with pytest.raises(GateFailedError, match="gradients"):
        start_training(tmp_path, on_cpu(attention_kernel=path))
    assert "Compiling MAX" not in capfd.readouterr().err


def test_training_reports_the_whole_step_beside_ours(tmp_path, capfd):
    metrics = start_training(tmp_path, on_cpu(gemm=GEMM)).metrics
    theirs, ours = (1e3 * metrics[f"{side}_step_seconds"] for side in ("your", "our"))
    assert f"{theirs:,.1f} ms with gemm.mojo, and {ours:,.1f} ms with our kernels" in capfd.readouterr().err


def test_an_error_that_their_kernel_raises_is_shown_and_our_kernels_do_not_call_it(tmp_path):
    raising = 'if m > 0:\n        raise Error("no tile fits the ", context.api())\n    comptime if target'
    backend = on_cpu(gemm=edited(GEMM, tmp_path / "mine.mojo", "comptime if target", raising))
    weights, tokens = random_weights(GPT2_STYLE), torch.ones(1, 8, dtype=torch.long)
    with pytest.raises(UserError, match=r"^Your kernel raised an error: no tile fits the cpu$"):
        backend.evaluator(GPT2_STYLE, weights).logits(tokens)
    assert backend.with_our_kernels().evaluator(GPT2_STYLE, weights).logits(tokens).isfinite().all()


@pytest.mark.parametrize("alone", [True, pytest.param(False, marks=pytest.mark.exhaustive)])
def test_single_kernels_are_checked_in_every_case_and_timed_only_where_right(cli, tmp_path, monkeypatch, alone):
    if alone:  # MAX's own kernels take minutes more
        monkeypatch.setattr("tenfold.experiments.benchmarks.max_contenders.builtin_entries", lambda *_: [])
    edited(GEMM, tmp_path / "mine.mojo", *DROPS_AN_ODD_TERM)
    ran = cli(*KERNELS, "backend.gemm=mine.mojo", f"backend.attention_kernel={ATTENTION}", status=1)
    results = ran.record.raw["kernels"]
    untimed = [(result["size"], result["kernel"]) for result in results if not result["seconds"]]
    assert untimed == [("9x9x9", "Mojo, yours")]
    assert [result["case"] for result in results if result["kernel"] == "Mojo, yours"] == [
        *("forward matmul", "input gradient", "weight gradient"),
        *("attention, forward", "attention, forward and backward"),
        *["square matmul"] * 3,
    ]
    again = cli(*KERNELS, f"backend.gemm={TILED}")
    assert "Compiling MAX" not in again.err


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("var each = sums", "var each = sum_s", "Line 29: use of unknown declaration 'sum_s'"),
        (
            "parallelize(work, m)",
            'comptime assert dtype == DType.int8, "only int8"',
            "Line 37: constraint failed: only",
        ),
        (", context: DeviceContext) raises:", ", context: DeviceContext, more: Int) raises:", "cannot be called"),
        ("def gemm[", "def matmul[", "has no `def gemm`"),
    ],
    ids=["parsing", "instantiation", "signature", "name"],
)
def test_a_file_that_does_not_compile_is_refused_with_its_line(refused, tmp_path, old, new, message):
    edited(GEMM, tmp_path / "my gemm.mojo", old, new)
    assert message in refused(*VERIFY, "backend.gemm=my gemm.mojo")


@pytest.mark.parametrize("target", ["gfx1201", "sm_90a"])
@pytest.mark.parametrize(
    "files",
    [pytest.param((GEMM, None), marks=pytest.mark.exhaustive), (TILED, None), (None, ATTENTION)],
    ids=["gemm", "tiled", "attention"],
)
def test_the_examples_compile_for_a_gpu(files, target):
    kernels = UsersKernels.read(*(path and str(path) for path in files))
    (library,) = filter(None, kernels.libraries("bf16", target, 24, None))
    assert target.encode() in library.read_bytes()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["backend.gemm=mine.mojo"], "is not a file"),
        ([f"backend.gemm={GEMM}", "backend.matmul=graph"], "Unset backend.matmul"),
        ([f"backend.attention_kernel={ATTENTION}", "backend.attention=graph"], "Unset backend.attention"),
        ([f"backend.attention_kernel={ATTENTION}", "model.dropout=0.1"], "Set model.attention_dropout=0"),
        ([f"backend.attention_kernel={ATTENTION}", "model.masked_token=0"], "no padding mask"),
    ],
)
def test_what_their_kernel_cannot_serve_is_refused(refused, arguments, message):
    assert message in refused(*VERIFY, *arguments)


def test_an_opaque_model_refuses_their_kernel():
    with pytest.raises(UnsupportedError, match=r"backend\.gemm serves only the built-in transformer"):
        on_cpu(gemm=GEMM).for_opaque_model(False)

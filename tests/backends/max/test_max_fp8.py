"""FP8 training on MAX. All tests but the exhaustive ones share one build, whose model has every kind of epilogue."""

from dataclasses import replace

import pytest
import torch

from support import GPT2_STYLE, LLAMA_STYLE, SHORTCUT_STYLE, VASWANI_STYLE, needs_max, random_weights
from tenfold.backends import create_backend
from tenfold.backends.hardware.device import _DRIVER_BYTES, _OTHER_RUNTIME_BYTES, GIB, open_device
from tenfold.backends.interface import Batch, Shape, TrainerSpec, TrainState
from tenfold.backends.max.compiler.builds import compiled_file
from tenfold.backends.max.running.scales import Scales
from tenfold.backends.optim.update import OptimizerConfig
from tenfold.experiments.gate import run_gate
from tenfold.model.config import PRESETS
from tenfold.model.weights import initial_weights

pytestmark = [needs_max, pytest.mark.slow]
MODEL = replace(SHORTCUT_STYLE, layers=2, bias=True, dropout=0.1, mlp_dropout=0.2, zero_init=True)
SHAPES = [Shape(4, 24), Shape(3, 23)]  # the second's tokens are no multiple of 16
BATCH = Batch(*torch.randint(101, (2, *SHAPES[0]), generator=torch.Generator().manual_seed(0)))


def checks(config=MODEL, device="cpu", matmul="auto", **options):
    backend = create_backend("max", open_device(device), "fp8", matmul=matmul)
    return {check.name: check for check in run_gate(backend, config, "train", shapes=SHAPES, **options).checks}


def failed(*arguments, **options):
    return [check for check in checks(*arguments, **options).values() if not check.passed]


def trainer(weights):
    backend = create_backend("max", open_device("cpu"), "fp8")
    return backend.trainer(MODEL, TrainState(weights), TrainerSpec((SHAPES[0],)))


@pytest.mark.parametrize("checkpointing", [False, True])
def test_it_is_as_far_from_fp64_as_its_emulation(checkpointing):
    found = checks(activation_checkpointing=checkpointing)
    assert [check for check in found.values() if not check.passed] == []
    assert found["gradients"].error > 0.5 * found["gradients"].eager_error > 2e-3  # both did run in 8 bits


def test_a_scale_that_does_not_match_its_weights_fails_the_gate(monkeypatch):
    from tenfold.backends.max.running.fp8_trainer import Fp8Trainer

    rescale = Fp8Trainer._rescale

    def rescale_wrongly(self):
        rescale(self)
        self.scales.scale[..., -1] *= 1.3

    monkeypatch.setattr(Fp8Trainer, "_rescale", rescale_wrongly)
    assert "gradients" in [check.name for check in failed()]


def test_a_step_whose_scales_do_not_fit_is_repeated_and_counts_once():
    """The projections start at zero, so the gradients before them first appear in the second step."""
    training = trainer(initial_weights(MODEL, 0))
    for _ in range(2):
        training.step([BATCH], 1e-5)
    state = training.state()
    assert (state.updates, training.repeated_steps) == (2, 1)
    assert state.moments["exp_avg/blocks.0.mlp.up.weight"].any()


def test_the_rounding_of_each_copy_is_counted_once():
    training = trainer(random_weights(MODEL))
    training.step([BATCH], 1e-5)
    rounding = training.rounding()
    assert len(rounding) == 12 * MODEL.layers + 2
    assert all(found.flushed < 0.1 * found.values for found in rounding.values())
    assert rounding["blocks.1.mlp.up's input"].values == BATCH.inputs.numel() * MODEL.width
    assert not any(found.values for found in training.rounding().values())


def test_the_warm_up_that_claims_a_gpus_memory_changes_nothing(monkeypatch):
    from tenfold.backends.max.running.state import FlatState

    expected = trainer(random_weights(MODEL)).step([BATCH], 1e-3)
    monkeypatch.setattr(FlatState, "_reserve_memory", FlatState._warm_up)
    assert trainer(random_weights(MODEL)).step([BATCH], 1e-3) == expected


def test_the_memory_plan_counts_both_fp8_copies_of_every_matrix():
    fp8, bf16 = (create_backend("max", open_device("cpu"), precision) for precision in ("fp8", "bf16"))
    weights = random_weights(MODEL).items()
    matrices = sum(weight.numel() for name, weight in weights if name.startswith("blocks.") and weight.ndim == 2)
    added = fp8.state_bytes(MODEL, OptimizerConfig()) - bf16.state_bytes(MODEL, OptimizerConfig())
    assert added == 2 * (matrices + 128 * MODEL.width)  # the head's 101 rows are padded
    assert fp8.activation_bytes(MODEL, checkpointing=False) > 0


@pytest.mark.parametrize(("precision", "measured_gib"), [("fp8", 13.23), ("bf16", 12.58)])
def test_the_memory_plan_allows_the_eight_rows_that_an_h200_ran_within_14_gib(precision, measured_gib):
    backend, config = create_backend("max", open_device("cpu"), precision, target="sm_90a"), PRESETS["314m"]
    planned = backend.state_bytes(config, OptimizerConfig()) + 8 * 1024 * backend.activation_bytes(config, False)
    assert measured_gib < (planned + _DRIVER_BYTES + _OTHER_RUNTIME_BYTES) / GIB < 13.7


@pytest.mark.exhaustive
def test_it_pretrains_and_fine_tunes_from_the_command_line(cli):
    for stage in ("pretrain", "sft"):
        record = cli(f"stage={stage}", "backend=max", "device=cpu", "precision=fp8", "train.steps=4").record
        assert (record.gate, record.precision) == ("pass", "fp8")


def test_a_scale_rises_at_once_falls_slowly_and_ignores_a_bad_step():
    scales = Scales(replace(MODEL, layers=1), torch.device("cpu"))
    scales.settle()
    scales.amax[:4, 0] = torch.tensor([4480, 112, 1e-3, torch.nan])
    assert scales.check_fit()
    scales.rescale()
    assert scales.scale[:4, 0].tolist() == pytest.approx([20, 0.9, 2e-3 / 448, 1])


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("config", "matrices"),
    [
        (MODEL, "muon"),
        # In a narrower SwiGLU, a few values make up the second moment, and any two roundings of them differ widely.
        (replace(LLAMA_STYLE, width=128, mlp_width=336), "adamw"),
        (replace(VASWANI_STYLE, mlp="gelu"), "adamw"),
    ],
)
def test_it_passes_the_gate_with_muon_swiglu_and_post_norm(config, matrices):
    assert failed(config, matrices=matrices) == []


@pytest.mark.gpu
@pytest.mark.parametrize("matmul", ["vendor", "mojo"])
@pytest.mark.parametrize("config", [MODEL, GPT2_STYLE, LLAMA_STYLE], ids=["shortcuts", "gelu", "swiglu"])
def test_it_passes_the_gate_on_a_gpu(config, matmul):
    if matmul == "mojo" and (torch.version.hip or torch.cuda.get_device_capability() != (9, 0)):
        pytest.skip("the fused kernel is for Hopper")
    assert failed(replace(config, width=256, mlp_width=528), "cuda", matmul) == []


@pytest.mark.parametrize(
    "device", [pytest.param("cpu", marks=pytest.mark.exhaustive), pytest.param("cuda", marks=pytest.mark.gpu)]
)
def test_each_kernel_matches_fp64(cli, device):
    """On Hopper, these are both the fused kernel and the vendor's. No size fills the kernels' tiles."""
    sizes = "model.width=272", "model.context=200", "kernels.rows=2", "kernels.seconds=0.01"
    results = cli("stage=kernels", "backend=max", "precision=fp8", f"device={device}", *sizes).record.raw["kernels"]
    assert [result for result in results if not result["correct"]] == []
    assert len({result["case"] for result in results if result["kernel"] != "PyTorch"}) == 6


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("target", "matmul", "marks"),
    [
        ("sm_90a", "mojo", [b"tenfold_WarpgroupFp8Matmul"]),
        ("sm_90a", "vendor", [b"cublasLtMatmul"]),
        ("gfx1201", "vendor", [b"hipblasLtMatmul", b"tenfold_Widen"]),
    ],
)
def test_it_compiles_for_a_gpu(target, matmul, marks):
    """The build also holds the shortcuts' kernels, and the calls of a user's own."""
    backend = create_backend("max", open_device("cpu"), "fp8", target=target, matmul=matmul)
    build = backend.build_for(replace(MODEL, width=256, attention_dropout=0.0), "train")
    compiled = compiled_file(replace(build, with_users_kernels=True)).read_bytes()
    marks = [*marks, b"tenfold_EpiloguePass", b"tenfold_MixGradients", b"tenfold_ValueGradients", b"tenfold_Transpose"]
    assert [mark for mark in marks if mark not in compiled] == []


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("backend.target=sm_80", "needs NVIDIA's sm_89 or later or AMD's RDNA4, not sm_80"),
        ("backend.target=gfx1100", "not gfx1100"),
        ("backend.target=gfx1201 backend.matmul=mojo", "is for Hopper (sm_90a), not gfx1201"),
        ("backend.matmul=graph", "has no FP8"),
        ("model.width=40", "multiples of 16"),
    ],
)
def test_what_has_no_fp8_is_refused_by_name(refused, arguments, message):
    assert message in refused("stage=precompile", "backend=max", "device=cpu", "precision=fp8", *arguments.split())

"""Each Triton kernel against fp64 at odd sizes, past 2**31 elements, and compiled for cards that are not at hand."""

import re
import subprocess
import sys
from dataclasses import replace
from functools import partial

import pytest
import torch

from support import DEVICES, GPT2_STYLE, LLAMA_STYLE, OTHER_STYLE, ROOT, VASWANI_STYLE, random_weights
from tenfold.backends import create_backend
from tenfold.backends.decoding.sampling import Sampling
from tenfold.backends.hardware.device import open_device
from tenfold.backends.interface import Batch, Shape, TrainerSpec, TrainState
from tenfold.backends.optim.update import OptimizerConfig, orthogonalized
from tenfold.backends.residual import Norm
from tenfold.experiments.benchmarks import fused_cases as cases
from tenfold.experiments.benchmarks.kernel_cases import CausalAttention, Matmul
from tenfold.model.dropout import Dropout
from tenfold.model.masks import key_mask
from tenfold.model.operations import unfused_attention

triton = pytest.importorskip("triton")
import triton.language as tl  # noqa: E402

from tenfold.backends.triton import scaling, tuning  # noqa: E402
from tenfold.backends.triton.decoder import TritonDecoder  # noqa: E402
from tenfold.backends.triton.kernels import (  # noqa: E402
    activation,
    attention,
    fp8,
    interpreter,
    loss,
    mlp,
    norm,
    optimizer,
    sampling,
    symmetric,
)
from tenfold.backends.triton.kernels import matmul as matmul  # noqa: E402
from tenfold.experiments.benchmarks.triton_cases import on_triton  # noqa: E402

pytestmark = pytest.mark.slow


def assert_close_to_fp64(case, kernel, device, dtype):
    torch.manual_seed(0)
    inputs = [tensor.to(device) for tensor in case.inputs(dtype)]
    exact = case.exact(*(tensor.double() if tensor.is_floating_point() else tensor for tensor in inputs))
    share = {torch.float32: 1e-5, torch.float16: 3e-3, torch.bfloat16: 3e-2}[dtype]
    for found, expected in zip(kernel(*inputs), exact, strict=True):
        torch.testing.assert_close(found.double(), expected, rtol=0, atol=share * float(expected.abs().max()) + 1e-6)


@pytest.mark.parametrize(
    ("device", "dtype"),
    [
        ("cpu", torch.float32),
        ("cpu", torch.float16),
        *(pytest.param("cuda", dtype, marks=pytest.mark.gpu) for dtype in (torch.float32, torch.bfloat16)),
    ],
)
class TestAgainstFp64:
    @pytest.mark.parametrize(
        "case",
        [
            cases.ResidualNorm(301, 77),
            cases.ResidualNorm(3, 1025, centred=False),
            *(cases.BiasedActivation(131, 259, kind) for kind in ("gelu", "swiglu", "relu2")),
            cases.TransformedHeads(3, 2, 203, 18),
            cases.Loss(7, 4099),
            cases.Loss(131, 101),
            cases.Update(131, 129),
            *(cases.OneToken(3, 131, 77, kind) for kind in ("gelu", "swiglu")),
        ],
        ids=lambda case: f"{case.name} {case.size}",
    )
    def test_a_fused_kernel(self, case, device, dtype):
        assert_close_to_fp64(case, partial(on_triton, case), device, dtype)

    @pytest.mark.parametrize("shape", [(2, 131, 4, 2, 20), (1, 1, 1, 1, 64)])
    def test_attention(self, shape, device, dtype):
        case = CausalAttention(*shape, backward=True)
        assert_close_to_fp64(case, lambda *inputs: case.using(attention.flash_attention, *inputs), device, dtype)

    def test_a_product_with_more_than_one_band_of_tiles(self, device, dtype):
        case = Matmul("", 1100, 131, 67, (True, True))
        assert_close_to_fp64(case, lambda a, b: [matmul.matmul(a.T, b.T)], device, dtype)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("shape", [(270, 300), (150, 131), (131, 300), (300, 67)])
def test_muons_halved_matmuls_apply_the_quintic_to_each_singular_value(device, shape):
    torch.manual_seed(0)
    matrices = torch.randn(2, *shape)
    left, values, right = torch.linalg.svd(matrices.double(), full_matrices=False)
    values = values / values.norm(dim=1, keepdim=True)
    for _ in range(5):
        values = 3.4445 * values - 4.7750 * values**3 + 2.0315 * values**5
    found = symmetric.orthogonalize(matrices.to(device)).cpu().double()
    torch.testing.assert_close(found, left * values[:, None] @ right, rtol=0, atol=2e-3)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("power", [1, 2, 30])
def test_iterations_on_the_gram_matrix_are_as_exact_as_plain_ones_in_bf16_on_a_steep_spectrum(device, power):
    torch.manual_seed(0)
    left, _, right = torch.linalg.svd(torch.randn(1, 150, 600), full_matrices=False)
    matrices = left * torch.arange(1.0, 151) ** -power @ right
    exact = orthogonalized(matrices.double(), torch.float64)
    found, plain = symmetric.orthogonalize(matrices.to(device)).cpu(), orthogonalized(matrices, torch.bfloat16)
    assert (found - exact).norm() < (plain - exact).norm()


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("temperature", [0, 1e-35, 0.8, 1e30])
def test_a_sampled_token_is_where_the_running_sum_passes_its_random_number(device, temperature):
    torch.manual_seed(0)
    logits, uniforms = 3 * torch.randn(6, 40_000), torch.tensor([0, 0.2, 0.5, 0.7, 0.999, 1 - 2**-24])
    logits[:, 39_001:], logits[0, :9] = 99, -torch.inf  # the first lie past the vocabulary
    tokens = torch.empty(6, dtype=torch.long, device=device)
    found = sampling.sample_into(tokens, logits.to(device)[:, :39_001], uniforms, temperature).cpu()[:, None]
    if temperature < 1e-30:
        assert torch.equal(found[:, 0], logits[:, :39_001].argmax(1))
        return
    shares = (logits[:, :39_001].double() / temperature).softmax(1)
    probability, upto = shares.gather(1, found)[:, 0], shares.cumsum(1).gather(1, found)[:, 0]
    assert ((probability > 0) & (upto - probability - 2e-5 < uniforms) & (uniforms < upto + 2e-5)).all()  # sums in fp32


def test_the_interpreter_sums_down_a_column_as_exactly_as_a_tree_does():
    gradient, gradients = torch.full((4096, 4), 0.1), (torch.zeros(4), torch.zeros(4), None)
    layer_norm = Norm(torch.ones(4), torch.zeros(4), 1e-5, centred=True)
    norm.add_norm_backward(gradient, None, torch.ones(4096, 4), layer_norm, gradients, with_branch=False)
    torch.testing.assert_close(gradients[1].double(), gradient.double().sum(0), rtol=5e-7, atol=0)


@pytest.mark.parametrize("device", DEVICES)
def test_offsets_stay_right_past_two_to_the_31(device, monkeypatch):
    """The interpreter runs only the last program, so these gigabytes are never touched."""
    from triton.runtime.interpreter import GridExecutor, interpreter_builder

    whole, set_block = interpreter.interpret, interpreter_builder.set_grid_idx

    def only_the_last(kernel, grid, *arguments, **constants):
        def at_the_end(*_):
            interpreter_builder.set_grid_dim(*(*grid, 1, 1)[:3])
            set_block(*(size - 1 for size in (*grid, 1, 1)[:3]))

        monkeypatch.setattr(interpreter_builder, "set_grid_idx", at_the_end)
        whole(kernel, (1,), *arguments, **constants)

    monkeypatch.setattr(interpreter, "interpret", only_the_last)
    monkeypatch.setattr(GridExecutor, "_restore_args_dev", lambda *_: None)
    x, norm_weight = torch.empty(2**23 + 3, 256, dtype=torch.float16, device=device), torch.ones(256, device=device)
    last = x[-1].copy_(torch.linspace(-3, 5, 256)).float()
    close = {"atol": 1e-2, "rtol": 1e-2, "check_dtype": False}
    torch.testing.assert_close(activation.activate(x, None, "relu2")[-1], last.relu() ** 2, **close)
    normed = norm.add_norm(x, None, None, Norm(norm_weight, None, 0.0, True), torch.float16)[1]
    torch.testing.assert_close(normed[-1], (last - last.mean()) / last.std(correction=0), **close)
    del normed
    torch.testing.assert_close(matmul.matmul(x, x[-1:].T)[-1, 0], last @ last, **close)
    losses = loss.cross_entropy(x, torch.full((len(x),), 7, device=device), 256, norm_weight[0])
    torch.testing.assert_close((losses[-1], x[-1, 7]), (-last.log_softmax(0)[7], last.softmax(0)[7] - 1), **close)


def launches(config, precision, formats, amd, monkeypatch, **options):
    """Every launch of a step and a token, with a GPU's tiles. Nothing runs, so the values mean nothing."""
    seen, weights = [], random_weights(config)
    monkeypatch.setattr(
        interpreter, "interpret", lambda kernel, _, *arguments, **named: seen.append((kernel, arguments, named))
    )
    for name, module in list(sys.modules.items()):
        if name.startswith("tenfold.backends.triton.kernels."):
            monkeypatch.setattr(module, "is_interpreted", lambda tensor: False, raising=False)
            monkeypatch.setattr(module, "amd_card", lambda: amd, raising=False)
            monkeypatch.setattr(module, "overlaps_launches", lambda: not amd, raising=False)
    monkeypatch.setattr(scaling, "fp8_formats", lambda device: formats)
    monkeypatch.setattr(scaling, "_casts_by_hardware", lambda device: amd == "gfx1201")
    monkeypatch.setattr(
        torch, "_scaled_mm", lambda a, b, *_, out_dtype, **__: torch.zeros(len(a), b.size(1), dtype=out_dtype)
    )
    backend = create_backend("triton", open_device("cpu"), precision, matmul="triton", **options)
    tokens = torch.ones(1, 16).long()
    backend.base = "bf16" if precision == "fp8" else precision
    spec = TrainerSpec((Shape(1, 16),), OptimizerConfig(matrices="muon"))
    monkeypatch.setattr(optimizer, "orthogonalized", lambda matrices, dtype: matrices)  # no kernel of ours, and slow
    monkeypatch.setattr(torch.Tensor, "__matmul__", lambda a, b: a.new_zeros(*a.shape[:-1], b.size(-1)))
    backend._moment_dtype = torch.bfloat16 if precision == "fp8" else torch.float32
    backend.trainer(config, TrainState(weights), spec).step([Batch(tokens, tokens)], 0.0)
    backend.quantized = precision == "fp8"
    monkeypatch.setattr(TritonDecoder, "_check_sampling", lambda self: self.sample(self.next_logits, 0.0, Sampling()))
    if not config.lora_rank:
        backend.decoder(config, weights)
    return seen


def compile_for(target, kernel, arguments, named):
    from triton.compiler import ASTSource
    from triton.runtime.jit import mangle_type

    arguments = *arguments, *(named.get(name) for name in kernel.arg_names[len(arguments) :])  # dropout's come by name
    options = {name: named[name] for name in ("num_warps", "num_stages", "launch_pdl") if name in named}
    values = dict(zip(kernel.arg_names, arguments, strict=False))
    constants = {name: value for name, value in named.items() if name.isupper()}
    constants |= {name: value for name, value in values.items() if value is None or (type(value) is int and value == 1)}
    signature = {name: "constexpr" if name in constants else mangle_type(values[name]) for name in kernel.arg_names}
    aligned = [torch.is_tensor(value) or (type(value) is int and value % 16 == 0) for value in arguments]
    # As a launch says of a tensor under 2 GB, where buffer instructions are on: from Triton 3.6, by default.
    small = [["tt.pointer_range", 32]] if target.backend == "hip" and triton.knobs.amd.use_buffer_ops else []
    hints = {
        (index,): [["tt.divisibility", 16], *(small if torch.is_tensor(arguments[index]) else [])]
        for index, yes in enumerate(aligned)
        if yes and kernel.arg_names[index] not in constants
    }
    return triton.compile(ASTSource(kernel, signature, constants, hints), target=target, options=options)


WIDE = {"layers": 1, "width": 1024, "heads": 16, "context": 1024, "kv_heads": None}
EVERY_SWITCH = replace(OTHER_STYLE, **WIDE, bias=True, norm="layernorm", mlp="swiglu", dropout=0.1, mlp_dropout=0.1)
USUAL_FP8, FNUZ_FP8 = (torch.float8_e4m3fn,) * 2, (torch.float8_e4m3fnuz,) * 2
CARDS = {"gfx1201": (32, "v_wmma", USUAL_FP8), "gfx1100": (32, "v_wmma", None), "gfx942": (64, "v_mfma", FNUZ_FP8)}


@pytest.mark.parametrize(
    ("card", "config", "precision"),
    [
        *((card, EVERY_SWITCH, "fp8" if formats else "fp16") for card, (_, _, formats) in CARDS.items()),
        *(
            pytest.param(card, config, precision, marks=pytest.mark.exhaustive)
            for card in ("gfx1201", "sm_90")
            for config, precision in (
                (replace(GPT2_STYLE, **WIDE), "fp8"),
                (replace(VASWANI_STYLE, **WIDE), "fp8"),
                (replace(GPT2_STYLE, **WIDE, mlp="gelu_exact", dropout=0.1), "fp8"),
                (replace(LLAMA_STYLE, **WIDE | {"heads": 8}), "fp32"),
                (replace(OTHER_STYLE, **WIDE | {"heads": 8}), "fp16"),
            )
        ),
    ],
    ids=lambda value: getattr(value, "name", value),
)
def test_every_kernel_compiles_for_the_card(card, config, precision):
    apart(check_compiled, card, config, precision)


def apart(function, *arguments):
    """Triton keeps a part of its first AMD target's code for the whole process."""
    script = "import runpy; from tenfold.model.config import ModelConfig; "
    script += f"runpy.run_path({__file__!r})[{function.__name__!r}]"
    done = subprocess.run([sys.executable, "-c", f"{script}(*{arguments!r})"], cwd=ROOT / "tests", capture_output=True)
    assert done.returncode == 0, done.stderr.decode()[-3000:]


def launch_variants(card, config, precision, **options):
    """Return each kernel's distinct launches, those with the fewest tensors left out first."""
    variants, formats = {}, CARDS[card][2] if card in CARDS else USUAL_FP8
    for launch in launches(config, precision, formats, card if card in CARDS else "", pytest.MonkeyPatch(), **options):
        left_out = tuple(value is None for value in (*launch[1], *launch[2].values()))
        variants.setdefault(launch[0], {})[left_out, str([v for k, v in launch[2].items() if k.isupper()])] = launch
    return {
        kernel: [found[variant] for variant in sorted(found, key=lambda variant: sum(variant[0]))]
        for kernel, found in variants.items()
    }


def check_launch(card, precision, kernel, arguments, named):
    from triton.backends.compiler import GPUTarget

    lanes, instruction, _ = CARDS.get(card, (32, "mma", None))
    target = GPUTarget("hip", card, lanes) if card in CARDS else GPUTarget("cuda", 90, lanes)
    compiled = compile_for(target, kernel, arguments, named)
    assembly = compiled.asm["amdgcn" if card in CARDS else "ptx"]
    assert compiled.metadata.shared <= (65_536 if card in CARDS else 227 * 1024), kernel
    assert precision == "fp32" or set(re.findall(r"vgpr_spill_count: +(\d+)", assembly)) <= {"0"}, kernel
    if precision != "fp32" and kernel.fn.__name__.startswith(("_matmul", "_attention", "_symmetric")):
        assert instruction in assembly, kernel
    writes_bytes = any(getattr(value, "dtype", None) == torch.uint8 for value in arguments)
    if writes_bytes and kernel.fn.__name__ != "_transpose":
        assert "v_cvt_pk_fp8_f32" in assembly, kernel
        assert ("buffer_store" in assembly) == triton.knobs.amd.use_buffer_ops, kernel
    if card not in CARDS and kernel.fn.__name__.endswith(("_casting", "_both_ways")):  # or ptxas would corrupt it
        assert not re.search(r"convert_layout.*xf8", compiled.asm["ttgir"]), kernel


def check_compiled(card, config, precision):
    # A head in 16 bits keeps our matmul among the launches. `check_fusions_compiled` has the head in FP8.
    variants = launch_variants(card, config, precision, all_fp8=False)
    muon = optimizer._muon_casting if precision == "fp8" else optimizer._muon_weights
    assert {attention._attention_keys, optimizer._adamw, muon, matmul._matmul} <= variants.keys()
    assert len(variants) >= (18 if precision == "fp32" else 19)  # fp32 leaves Muon to BLAS
    for found in variants.values():
        for launch in found[:1] if config == EVERY_SWITCH else found:
            check_launch(card, precision, *launch)


@pytest.mark.parametrize(
    ("card", "config", "precision", "tiling"),
    [
        ("gfx1201", EVERY_SWITCH, "fp8", 0),
        ("sm_90", EVERY_SWITCH, "fp8", 0),
        *(
            pytest.param(card, replace(GPT2_STYLE, **WIDE), precision, tiling, marks=pytest.mark.exhaustive)
            for card in ("gfx1201", "sm_90")
            for precision in ("fp8", "fp16")
            for tiling in range(mlp.TILINGS)
        ),
        pytest.param("gfx942", EVERY_SWITCH, "fp8", 0, marks=pytest.mark.exhaustive),
        pytest.param("gfx1100", EVERY_SWITCH, "fp16", 0, marks=pytest.mark.exhaustive),
    ],
    ids=lambda value: getattr(value, "name", value),
)
def test_the_kernels_behind_keys_compile_for_the_card(card, config, precision, tiling):
    apart(check_fusions_compiled, card, config, precision, tiling)


def check_fusions_compiled(card, config, precision, tiling):
    pytest.MonkeyPatch().setattr("tenfold.backends.triton.mlp.Mlp._fastest", lambda *_: tiling)
    variants = launch_variants(card, config, precision, fused_mlp="always")
    kernels = [mlp._matmul_activation, mlp._matmul_derivative]
    if precision == "fp8" and tiling == 0:
        kernels += [optimizer._adamw_casting, optimizer._muon_casting, loss._loss]
    for kernel in kernels:
        check_launch(card, precision, *variants[kernel][0])


SHORTCUTS = {"value_embeddings": 1, "embedding_skip": True, "previous_token": True, "logit_cap": 15.0}


@pytest.mark.parametrize(
    ("card", "config", "precision"),
    [
        ("gfx1201", replace(EVERY_SWITCH, layers=2, mlp_width=256, **SHORTCUTS), "fp8"),
        *(
            pytest.param(card, config, precision, marks=pytest.mark.exhaustive)
            for card in ("gfx1201", "sm_90")
            for config, precision in (
                (replace(OTHER_STYLE, **WIDE | {"layers": 2, "heads": 8}, **SHORTCUTS), "fp8"),
                (replace(OTHER_STYLE, **WIDE | {"layers": 2, "width": 640, "heads": 5}, **SHORTCUTS), "fp16"),
                (replace(LLAMA_STYLE, **WIDE | {"width": 2560, "heads": 20}, qk_norm=True, lora_rank=16), "fp16"),
            )
        ),
    ],
    ids=lambda value: getattr(value, "name", value),
)
def test_the_kernels_of_shortcuts_and_adapters_compile_for_the_card(card, config, precision):
    apart(check_shortcuts_compiled, card, config, precision)


def check_shortcuts_compiled(card, config, precision):
    variants = launch_variants(card, config, precision, fused_mlp="always" if config.lora_rank else "never")
    checked = set()
    for kernel, found in variants.items():
        for _, arguments, named in found:
            has_shortcut = named.get("CAP") or any(named.get(name) is not None for name in ("table", "embedded"))
            if has_shortcut or config.lora_rank:
                check_launch(card, precision, kernel, arguments, named)
                checked.add(kernel)
    assert len(checked) >= 9


def loop_lengths(assembly):
    """Return the number of instructions in each innermost loop that has a matmul, by LLVM's comments on its blocks."""
    loops = {}
    for block in re.split(r"^(?=\.LBB\w+:|; %bb\.)", assembly, flags=re.MULTILINE):
        found = re.search(r"^\.L(BB\w+)" if "Inner Loop Header" in block else r"in Loop: Header=(BB\w+)", block)
        if found:
            loops.setdefault(found[1], []).extend(re.findall(r"^\t([a-z]\w+)", block, flags=re.MULTILINE))
    return [len(loop) for loop in loops.values() if any(name.startswith("v_wmma") for name in loop)]


# By head size and padding mask: the most instructions in the main loop of each launch, on Triton 3.5 and on later ones.
MOST_INSTRUCTIONS = {
    (64, False): ((360, 350, 340), (310, 300, 300)),
    (64, True): ((400, 430, 360), (350, 350, 330)),
    (128, False): ((490, 290, 330, 280), (310, 260, 320, 250)),
    (128, True): ((500, 330, 360, 300), (340, 280, 350, 290)),
}


def count_instructions(dim, is_padded):
    from triton.backends.compiler import GPUTarget

    seen, patch = [], pytest.MonkeyPatch()
    patch.setattr(attention, "launch", lambda kernel, _, *arguments, **named: seen.append((kernel, arguments, named)))
    patch.setattr(attention, "is_interpreted", lambda tensor: False)
    patch.setattr(attention, "amd_card", lambda: "gfx1201")
    x = torch.zeros(1, 1024, 16, dim, dtype=torch.bfloat16)
    mask = key_mask(torch.ones(1, 1024, dtype=torch.bool), False) if is_padded else None
    forward = x, x, x, *attention.attend(x, x, x, None, mask)
    attention.attend_backward(x, forward, [attention.Destination(x)] * 3, None, mask)
    limits = MOST_INSTRUCTIONS[dim, is_padded][not triton.__version__.startswith("3.5.")]
    for (kernel, arguments, named), matmuls, limit in zip(
        seen, (2, 3, 4) if dim == 64 else (2, 3, 3, 2), limits, strict=True
    ):
        assembly = compile_for(GPUTarget("hip", "gfx1201", 32), kernel, arguments, named).asm["amdgcn"]
        # Each WMMA takes 16 x 16 x 16. The loop stands once for the main tiles, and again for those on the diagonal,
        # where the compiler may unroll it.
        per_step = matmuls * named["BLOCK"] * named["STEP"] * dim // 16**3
        lengths = loop_lengths(assembly)
        copies = 2 if len(lengths) == 2 else 1 + named["BLOCK"] // named["STEP"]
        assert assembly.count("v_wmma") * named["num_warps"] == copies * per_step, (kernel, named)
        assert set(re.findall(r"vgpr_spill_count: +(\d+)", assembly)) == {"0"}, (kernel, named)
        assert lengths[-1 if kernel is attention._attention_keys else 0] <= limit, (kernel, lengths)


@pytest.mark.parametrize(("dim", "is_padded"), MOST_INSTRUCTIONS)
def test_a_radeons_attention_issues_only_the_wmmas_that_it_needs_and_few_other_instructions(dim, is_padded):
    apart(count_instructions, dim, is_padded)


@pytest.mark.parametrize(
    ("device", "dtype"), [("cpu", torch.float16), pytest.param("cuda", torch.bfloat16, marks=pytest.mark.gpu)]
)
@pytest.mark.parametrize("time", [20, 32])
def test_attention_is_right_on_the_tiles_for_short_rows(device, dtype, time, monkeypatch):
    monkeypatch.setattr(attention, "is_interpreted", lambda tensor: False)
    case = CausalAttention(2, time, 2, 1, 64, backward=True)
    assert_close_to_fp64(case, lambda *inputs: case.using(attention.flash_attention, *inputs), device, dtype)


@pytest.mark.parametrize(
    ("device", "dtype"), [("cpu", torch.float16), pytest.param("cuda", torch.bfloat16, marks=pytest.mark.gpu)]
)
@pytest.mark.parametrize("is_transposed", [False, True])
@pytest.mark.parametrize("has_masks", [False, True])
def test_a_radeons_attention_is_right_in_both_its_forms(device, dtype, is_transposed, has_masks, monkeypatch):
    """The padding hides a whole tile at the start of a row, and dropout comes with it."""
    monkeypatch.setattr(attention, "is_interpreted", lambda tensor: False)
    monkeypatch.setattr(attention, "amd_card", lambda: "gfx1201")
    monkeypatch.setattr(attention, "_holds_columns_in_threads", lambda: is_transposed)
    torch.manual_seed(0)
    query, key, value, gradient = (torch.randn(1, heads, 131, 20).to(device, dtype) for heads in (2, 1, 1, 2))
    positions, mask, dropout = torch.arange(131, device=device)[None], None, None
    if has_masks:
        mask = key_mask((positions >= 40) & (positions % 7 > 0), keeps_diagonal=False)
        keys = (torch.randint(-(2**31), 2**31, shape, dtype=torch.int32).to(device) | 1 for shape in ((1, 131), (2,)))
        dropout = Dropout(0.2, *keys)

    def results(attend, dtype):
        leaves = [tensor.to(dtype, copy=True).requires_grad_() for tensor in (query, key, value)]
        output = attend(*leaves, mask, dropout)
        return output.detach(), *torch.autograd.grad(output, leaves, gradient.to(dtype))

    pairs = zip(results(attention.flash_attention, dtype), results(unfused_attention, torch.float64), strict=True)
    for found, expected in pairs:
        limit = {torch.float16: 3e-3, torch.bfloat16: 3e-2}[dtype] * float(expected.abs().max())
        torch.testing.assert_close(found.double(), expected, rtol=0, atol=limit)


@triton.jit
def _round_all(values, rounded, COUNT: tl.constexpr):
    index = tl.arange(0, COUNT)
    tl.store(rounded + index, attention._round_to_bf16(tl.load(values + index)).to(tl.int16, bitcast=True))


@pytest.mark.parametrize("device", DEVICES)
def test_a_radeons_rounding_to_bf16_differs_from_pytorchs_only_on_ties(device):
    torch.manual_seed(0)
    values = torch.randn(4096) * 10 ** torch.linspace(-40, 37, 4096)
    values[:6] = torch.tensor([0, torch.inf, -torch.inf, torch.nan, 3.4e38, 2 - 2**-20])
    values = torch.where(values.view(torch.int32) & 0xFFFF == 0x8000, 1.0, values)
    rounded = torch.empty(4096, dtype=torch.int16, device=device)
    attention.launch(_round_all, (1,), values.to(device), rounded, COUNT=4096)
    torch.testing.assert_close(rounded.cpu().view(torch.bfloat16), values.bfloat16(), rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("index", range(tuning.TILINGS))
def test_each_tiling_that_a_radeon_may_choose_is_right(device, index, monkeypatch):
    """With a GPU's tiles, also in the interpreter."""
    for name, module in list(sys.modules.items()):
        if name.startswith("tenfold.backends.triton.kernels."):
            monkeypatch.setattr(module, "is_interpreted", lambda tensor: False, raising=False)
            monkeypatch.setattr(module, "amd_card", lambda: "gfx1201", raising=False)
    trials = tuning.trials(replace(GPT2_STYLE, context=8, heads=1), torch.float16, torch.device(device), 4)
    monkeypatch.setattr("tenfold.backends.triton.kernels.launch.chosen_tilings", dict.fromkeys(trials, index))
    for make in trials.values():
        make()()
    fused = cases.ResidualNorm(9, 300), cases.BiasedActivation(9, 259), cases.Loss(2, 4099), cases.Update(33, 129)
    for case in fused:
        assert_close_to_fp64(case, partial(on_triton, case), device, torch.float16)
    for case in (CausalAttention(1, 131, 1, 1, dim, backward=True) for dim in (20, 72)):
        assert_close_to_fp64(case, partial(case.using, attention.flash_attention), device, torch.float16)
    case = Matmul("", 131, 67, 40)
    assert_close_to_fp64(case, partial(case.using, matmul.matmul), device, torch.float16)


@pytest.mark.parametrize("device", DEVICES)
def test_the_check_of_a_cast_to_fp8_passes_a_right_one_and_fails_one_that_truncates(device, monkeypatch):
    assert fp8.cast_matches_pytorch(torch.device(device), by_hardware=False)
    cast = fp8.cast_both_ways

    def truncating(weight, *copies):
        cast((weight.float().view(torch.int32) >> 20 << 20).view(torch.float32).to(weight.dtype), *copies)

    monkeypatch.setattr(fp8, "cast_both_ways", truncating)
    assert not fp8.cast_matches_pytorch(torch.device(device), by_hardware=False)


@pytest.mark.parametrize("device", DEVICES)
def test_the_check_of_a_cast_to_fp8_fails_a_kernel_whose_transposed_store_is_wrong(device, monkeypatch):
    launch = fp8.launch

    def spoiling(kernel, grid, weight, fp8_copy, state, transposed, *sizes, **options):
        launch(kernel, grid, weight, fp8_copy, state, transposed, *sizes, **options)
        if transposed is not None:
            transposed.view(torch.uint8)[9, 0] += 1

    monkeypatch.setattr(fp8, "launch", spoiling)
    assert not fp8.cast_matches_pytorch(torch.device(device), by_hardware=False)


@pytest.mark.parametrize("shape", [(8, 256), (48, 80), (192, 128)])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
@pytest.mark.parametrize("device", DEVICES)
def test_a_weight_is_cast_both_ways_as_pytorch_casts_it(device, dtype, shape):
    if (device, dtype) == ("cpu", torch.bfloat16):
        pytest.skip("the interpreter computes wrongly in bf16")
    weight, kind = torch.randn(shape, generator=torch.Generator().manual_seed(0)).to(dtype), torch.float8_e4m3fn
    state = torch.zeros(fp8.STATE, device=device)
    state[fp8.SCALE], state[fp8.LIMIT] = 1 / 32, 448
    fp8_copy = fp8.Fp8Copy(kind, state, torch.empty(shape, dtype=kind, device=device))
    fp8.cast_both_ways(weight.to(device), fp8_copy, transposed := torch.empty(shape[::-1], dtype=kind, device=device))
    expected = (32 * weight.float()).to(kind).float()
    assert torch.equal(fp8_copy.take().cpu().float(), expected) and torch.equal(transposed.cpu().float().T, expected)

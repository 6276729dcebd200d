"""The Mojo GPU kernels against fp64, on CPU threads that imitate Ampere's, RDNA4's and Hopper's instructions."""

import ctypes
import math
import struct
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F

from support import ROOT, needs_max
from tenfold.backends.optim.update import OptimizerConfig, adamw
from tenfold.model.dropout import Dropout, dropped
from tenfold.model.masks import key_mask
from tenfold.model.operations import ACTIVATIONS, IGNORE, rotate, unfused_attention

pytestmark = [needs_max, pytest.mark.slow]
CARDS = ("ampere", "radeon", "hopper")
every_card = pytest.mark.parametrize("card", CARDS)
both_widths = pytest.mark.parametrize(("form", "width"), [(0, 1032), (1, 13)])


@pytest.fixture(scope="module")
def launch(tmp_path_factory):
    path = tmp_path_factory.mktemp("emulated") / "emulated.so"
    build = [Path(sys.executable).with_name("mojo"), "build", "-O1", "--emit", "shared-lib", "-o", path]
    subprocess.run([*build, "-I", ROOT / "backends/max", Path(__file__).with_name("emulated.mojo")], check=True)
    library = ctypes.CDLL(path)

    def run(kernel, *arguments, card="ampere", threads=128):
        words = [value.data_ptr() if torch.is_tensor(value) else value or 0 for value in arguments]
        packed = b"".join(struct.pack("d" if isinstance(word, float) else "q", word) for word in words)
        team = torch.zeros(2**21, dtype=torch.uint8)
        library.start_team(ctypes.c_int64(team.data_ptr()), ctypes.c_int64(threads))

        def thread(index):
            place = map(ctypes.c_int64, (team.data_ptr(), index, CARDS.index(card)))
            return library.run_thread(*place, kernel.encode(), packed)

        with ThreadPoolExecutor(threads) as pool:
            assert not any(pool.map(thread, range(threads)))

    return run


class Fenced:
    """Tensors between NaNs, so that a read or a write past an end shows."""

    def __init__(self, dtype):
        self.dtype, self.whole, self.generator = dtype, [], torch.Generator().manual_seed(0)

    def empty(self, *shape, dtype=None):
        self.whole.append(torch.full((torch.Size(shape).numel() + 2048,), torch.nan, dtype=dtype or self.dtype))
        return self.whole[-1][1024:-1024].view(shape)

    def random(self, *shape):
        return self.empty(*shape).copy_(torch.randn(shape, generator=self.generator))

    def assert_matches(self, found, expected):
        assert all(tensor[:1024].isnan().all() and tensor[-1024:].isnan().all() for tensor in self.whole)
        share = 1e-5 if self.dtype == torch.float32 else 1e-2
        for ours, exact in zip(found, expected, strict=True):
            torch.testing.assert_close(ours.double(), exact, rtol=0, atol=share * float(exact.abs().max()) + 1e-6)


def dropout_for(tokens, channels, rate=0.3):
    """With its words."""
    generator = torch.Generator().manual_seed(1)
    keys = [torch.randint(-(2**31), 2**31, shape, generator=generator).int() | 1 for shape in (tokens, (channels,))]
    return (Dropout(rate, *keys), [*keys, Dropout(rate, *keys).threshold()]) if rate else (None, [0, 0, 0])


def padding_mask(padding, rows, time):
    """Padding at the start hides the whole first tile, leaves the second alone, and comes again at the end."""
    if padding == "scattered":
        return key_mask(torch.rand(rows, time, generator=torch.Generator().manual_seed(2)) > 0.4, keeps_diagonal=True)
    positions = torch.arange(time).expand(rows, time)
    return key_mask((positions >= 64) & (positions < time - 5), keeps_diagonal=False)


def leaves(*tensors):
    return [tensor.double().requires_grad_() for tensor in tensors]


def strided(*tensors):
    return [word for tensor in tensors for word in (tensor, tensor.stride(1))]


@every_card
@pytest.mark.parametrize(
    ("form", "shape", "padding"),
    [
        (0, (2, 2, 1, 9, 8), "scattered"),
        (0, (1, 1, 1, 330, 64), "at the start"),
        (1, (1, 2, 1, 134, 72), None),
    ],
)
def test_attention_and_its_gradients(launch, card, form, shape, padding):
    """The first form has dropout and a padding mask. Hopper's longest row goes round the ring."""
    (rows, heads, kv_heads, time, dim), memory = shape, Fenced(torch.bfloat16)
    time, dim = (time, dim) if card == "hopper" else (min(time, 140 if padding else 70), dim - form)
    mask = padding and padding_mask(padding, rows, time)
    qkv, d_qkv = (make(rows, time, heads + 2 * kv_heads, dim) for make in (memory.random, memory.empty))
    gradient, output = memory.random(rows, time, heads, dim), memory.empty(rows, time, heads, dim)
    inputs, gradients = (packed.split([heads, kv_heads, kv_heads], 2) for packed in (qkv, d_qkv))
    log_sum_exp = memory.empty(rows, heads, time, dtype=torch.float32)
    dropout, keys = dropout_for((rows, time), heads, 0.5 * (form == 0))  # whose scale adds no rounding
    arguments = rows, time, heads, kv_heads, dim, log_sum_exp, *keys, *strided(*inputs, output, *gradients, gradient)
    launch(
        f"attention {form}", *arguments, mask and mask.last_query, card=card, threads=256 if card == "hopper" else 128
    )
    exact = leaves(*inputs)
    expected = unfused_attention(*(tensor.transpose(1, 2) for tensor in exact), mask, dropout).transpose(1, 2)
    memory.assert_matches(
        [output, *gradients], [expected.detach(), *torch.autograd.grad(expected, exact, gradient.double())]
    )


@pytest.mark.parametrize("form", range(3), ids=["x w.T + bias", "dy w + other", "dy.T x + sums"])
@pytest.mark.parametrize("card", [*CARDS, "tiled"])
def test_the_matmuls_of_a_linear_layer_in_a_batch(launch, card, form):
    m, n, depth = {"hopper": (136, 264, 136), "tiled": (70, 67, 275)}.get(card, (136, 144, 40))
    m, n, depth = (3, 131, 67) if form == 1 and card in CARDS[:2] else (m, n, depth)
    memory = Fenced(torch.float32 if card == "tiled" else torch.bfloat16)
    left = memory.random(2, depth, m).mT if form == 2 else memory.random(2, m, depth)
    right = memory.random(2, n, depth).mT if form == 0 else memory.random(2, depth, n)
    result = memory.empty(2, m, n, dtype=torch.float32 if form == 2 else None)
    bias, added = 9 * torch.randn(n), 9 * torch.randn_like(result)
    arguments = result, left, right, m, n, depth, bias, added, 2, m * n, m * depth, depth * n, 0.5, 2.0
    if card == "tiled":
        launch(f"tiled {form}", *arguments)
    else:
        launch(f"matmul {form}", *arguments, card=card, threads=768 if card == "hopper" else 128)
    product = left.double() @ right.double()
    memory.assert_matches([result], [product / 2 + 2 * added.double() if form else product + bias])


def test_a_result_starts_as_what_blas_is_to_add_to(launch):
    memory = Fenced(torch.float32)
    result, bias, added = memory.empty(3, 131), memory.random(131), memory.random(3, 131)
    launch("start", 3, result, 0, 0, 3, 131, 0, bias, added, 1, 0, 0, 0, 0.5, 2.0)
    memory.assert_matches([result], [2 * added.double() + bias])


@both_widths
def test_column_sums(launch, form, width):
    memory = Fenced(torch.bfloat16)
    x, sums = memory.random(101, width), memory.empty(width, dtype=torch.float32).fill_(3)
    launch(f"column sums {form}", sums, x, 101)
    memory.assert_matches([sums], [3 + x.double().sum(0)])


@both_widths
def test_the_residual_sum_its_norm_and_their_gradients(launch, form, width):
    wide, narrow, centred = Fenced(torch.float32), Fenced(torch.bfloat16), form == 0
    x, d_total, vectors = wide.random(5, width).add_(3), wide.random(5, width), [wide.random(width) for _ in range(3)]
    (weight, bias, branch_bias), (branch, d_normed) = vectors, (narrow.random(5, width) for _ in range(2))
    total, d_x, statistics = wide.empty(5, width), wide.empty(5, width), wide.empty(5, 2)
    normed, d_branch = (narrow.empty(5, width) for _ in range(2))
    sums, (dropout, keys) = [wide.empty(width).zero_() for _ in vectors], dropout_for((1, 5), width)
    common = *keys, weight, bias, 0.1, centred
    launch(f"norm {form}", 5, total, normed, statistics, x, branch, branch_bias, *common)
    launch(f"norm backward {form}", d_x, d_branch, d_total, d_normed, total, statistics, *common, 5, 0, 0, *sums)
    exact = branch, x, weight, bias, branch_bias = leaves(branch, x, *vectors)
    summed = x + dropout.of_channels((branch + branch_bias)[None])[0]
    expected = (F.layer_norm if centred else F.rms_norm)(summed, (width,), weight, eps=0.1) + bias
    gradients = torch.autograd.grad([summed, expected], exact, [d_total.double(), d_normed.double()])
    narrow.assert_matches([normed, d_branch], [expected.detach(), gradients[0]])
    wide.assert_matches([total, d_x, *sums], [summed.detach(), *gradients[1:]])


@both_widths
def test_an_activation_with_its_bias_and_dropout(launch, form, width):
    memory, (dropout, keys) = Fenced(torch.float32), dropout_for((1, 11), width)
    x, bias, gradient = memory.random(11, width << form), memory.random(width << form), memory.random(11, width)
    output, d_x, sums = memory.empty(11, width), memory.empty(*x.shape), memory.empty(*bias.shape).zero_()
    launch(f"activation {form}", output, x, bias, *keys, 11, d_x, gradient, x, bias, *keys, 11, 0, 0, sums)
    exact = leaves(x, bias)
    expected = dropped(ACTIVATIONS["swiglu" if form else "gelu"](sum(exact))[None], dropout)[0]
    memory.assert_matches(
        [output, d_x, sums], [expected.detach(), *torch.autograd.grad(expected, exact, gradient.double())]
    )


@pytest.mark.parametrize(("form", "dim"), [(0, 32), (1, 22)])
def test_qk_norm_and_rope(launch, form, dim):
    memory, sizes = Fenced(torch.float32), (2 * 9, 2, 1, 0, 0)
    qkv, gradient, transformed = memory.random(2, 9, 4, dim), memory.random(2, 9, 3, dim), memory.empty(2, 9, 3, dim)
    weights, angles = ([memory.random(*shape) for _ in range(2)] for shape in ((dim,), (9, 1, dim // 2)))
    sums, transform = [memory.empty(dim).zero_() for _ in weights], (*weights, 0.1, *angles, 9, 0.5)
    exact = leaves(qkv[:, :, :3], *weights)
    query, key = (F.rms_norm(x, (dim,), w, 0.1) for x, w in zip(exact[0].split(2, 2), exact[1:], strict=True))
    expected = torch.cat([rotate(query, *angles) / 2, rotate(key, *angles)], 2)
    gradients = torch.autograd.grad(expected, exact, gradient.double())
    launch(
        f"heads {form}",
        *strided(transformed, qkv),
        *transform,
        *sizes,
        *strided(gradient, qkv),
        *transform,
        *sizes,
        *sums,
    )
    memory.assert_matches([transformed, gradient, *sums], [expected.detach(), *gradients])


def test_the_loss_and_its_gradient_leave_out_the_padding(launch):
    memory, targets = Fenced(torch.bfloat16), torch.tensor([16388, IGNORE, 0])
    logits, losses = memory.random(3, 16448).sub_(9), memory.empty(3, dtype=torch.float32)
    (exact,) = leaves(logits)
    launch("loss", 3, losses, logits, targets, torch.tensor([0.5]), threads=512)
    expected = F.cross_entropy(exact[:, :16389], targets, reduction="none")
    torch.testing.assert_close(losses, expected.detach().float())
    gradient = torch.autograd.grad(expected.sum() / 2, exact)[0]
    torch.testing.assert_close(logits, gradient.bfloat16(), atol=1e-9, rtol=1e-2)
    memory.assert_matches([], [])


def test_the_loss_and_its_gradient_with_a_cap_on_the_logits(launch):
    memory, targets = Fenced(torch.bfloat16), torch.tensor([44, IGNORE, 0])
    logits, losses = memory.random(3, 64).mul_(3), memory.empty(3, dtype=torch.float32)
    logits[0, :2] = torch.tensor([500, -500])  # their exponentials leave fp32's range
    (exact,) = leaves(logits)
    launch("capped loss", 3, losses, logits, targets, torch.tensor([0.5]), threads=512)
    expected = F.cross_entropy(2 * torch.tanh(exact[:, :45] / 2), targets, reduction="none")
    torch.testing.assert_close(losses, expected.detach().float())
    memory.assert_matches([logits], torch.autograd.grad(expected.sum() / 2, exact))


@both_widths
def test_the_embedding_skip_and_its_gradients(launch, form, width):
    memory = Fenced(torch.float32)
    x, embedded, gradient, d_embedded = (memory.random(19, width) for _ in range(4))
    weights, sums = [memory.random(width) for _ in range(2)], [memory.empty(width).zero_() for _ in range(2)]
    mixed, d_x, earlier = memory.empty(19, width), memory.empty(19, width), d_embedded.double()
    inputs = x, embedded, weights[0], 2.0, weights[1], 16.0
    launch(f"mix {form}", 19, mixed, *inputs, d_x, d_embedded, gradient, *inputs, 19, 0, 0, *sums)
    exact = leaves(x, embedded, *weights)
    expected = 2 * exact[2] * exact[0] + 16 * exact[3] * exact[1]
    gradients = torch.autograd.grad(expected, exact, gradient.double())
    memory.assert_matches([mixed, d_x, d_embedded - earlier, *sums], [expected.detach(), *gradients])


@both_widths
def test_a_value_embedding_and_its_gradients(launch, form, width):
    memory, tokens = Fenced(torch.float32), torch.tensor([4, 0, 4, 2, 4, 1, 1, 0, 4, 2])
    projected, gradient = (memory.random(1, 10, 3 * width)[..., -width:] for _ in range(2))
    table, weight = Fenced(torch.bfloat16).random(5, width), memory.random(width)
    values, sums = memory.empty(1, 10, width), [memory.empty(*tensor.shape).zero_() for tensor in (table, weight)]
    rows = table, tokens, weight, 16.0
    launch(
        f"values {form}", 10, values, *strided(projected), *rows, sums[0], *strided(gradient), *rows, 10, 0, 0, sums[1]
    )
    exact = leaves(table, weight)
    expected = projected + 16 * exact[1] * exact[0][tokens]
    memory.assert_matches(
        [values, *sums], [expected.detach(), *torch.autograd.grad(expected, exact, gradient.double())]
    )


def test_an_embeddings_gradient_adds_repeats_and_spares_the_padding(launch):
    memory, tokens = Fenced(torch.float32), torch.tensor([4, 0, 4, 2, 4])
    sums, gradient = memory.random(5, 300), memory.random(5, 300)
    expected = sums.double().index_add(0, tokens, gradient.double() * (tokens != 2)[:, None])
    launch("rows", 2 * 3, sums, gradient, tokens, 5, 300, 2, 3)
    memory.assert_matches([sums], [expected])


@pytest.mark.parametrize("is_finite", [True, False])
def test_adamw_clips_updates_and_rounds(launch, is_finite):
    memory, squares = Fenced(torch.float32), torch.tensor([0.0 if is_finite else math.inf])
    state = [memory.random(2**14) for _ in range(4)]
    weight, gradient, mean, square = (tensor.double() for tensor in (*state[:3], state[3].abs_()))
    cast, controls = (
        state[0].bfloat16(),
        torch.tensor([0.1, 0.2, 3, 0.9, 0.95, 1e-3, 2, 1 / 0.19, 1 / 0.0975, 0.1, 0.05]),
    )
    launch("squares", squares, state[1], 2**14, threads=512)
    launch("adamw", 8, *state, cast, controls, squares)
    if is_finite:
        rule, clipped = OptimizerConfig(eps=1e-3, weight_decay=0.2), gradient * 3 / gradient.norm()
        (weight,), (mean, square) = adamw(weight[None], clipped, (mean, square), 0.1, 2, rule)
    memory.assert_matches(state, [weight, gradient, mean, square])
    assert torch.equal(cast, state[0].bfloat16())


def test_muons_passes_around_its_matmuls(launch):
    memory, size, narrow = Fenced(torch.float32), 2**14 + 64, Fenced(torch.bfloat16)
    state, x, cast = [memory.random(2, size) for _ in range(3)], narrow.empty(2, size), narrow.empty(2, size)
    weight, gradient, mean = (tensor.double() for tensor in state)
    arguments = (
        *state,
        0,
        cast,
        torch.tensor([0.1, 0.2, 1, 0.9, 50, 0.1]),
        torch.tensor([4.0]),
        x,
        memory.empty(4),
        size,
    )
    for number in range(3):
        launch(f"muon {number}", 4, *arguments)
    mean = 0.9 * mean + 0.05 * gradient
    weight = weight - 0.1 * (50 * x.double() + 0.2 * weight)
    narrow.assert_matches([x, cast], [F.normalize(0.9 * mean + 0.05 * gradient), weight])
    memory.assert_matches(state, [weight, gradient, mean])


@both_widths
def test_a_linear_layer_on_a_few_tokens(launch, form, width):
    """With the residual sum, or else with a LayerNorm and SwiGLU."""
    wide, narrow = Fenced(torch.float32), Fenced(torch.bfloat16)
    x, weight = (wide if form else narrow).random(2, width), narrow.random(11 << form, width)
    bias, residual, output = wide.random(11 << form), wide.random(2, 11), wide.empty(2, 11)
    norm = [wide.random(width) for _ in range(2)] if form else [0, 0]
    launch(f"project {form}", 2 + form, output, x, *norm, 0.1, 1, weight, bias, 0 if form else residual, 2)
    normed = F.layer_norm(x.double(), (width,), *map(torch.Tensor.double, norm), 0.1) if form else x.double()
    projected = F.linear(normed, weight.double(), bias.double())
    wide.assert_matches([output], [ACTIVATIONS["swiglu"](projected) if form else projected + residual])


@pytest.mark.parametrize(("form", "dim", "slots"), [(0, 32, (539, 20)), (1, 22, (0, 3))])
def test_one_token_attends_to_what_its_row_has_filled_and_writes_the_cache(launch, form, dim, slots):
    memory = Fenced(torch.float32)
    cache, output = [memory.random(2, 2, 550, dim) for _ in range(2)], memory.empty(2, 4, 1, dim)
    query, *new = parts = memory.random(2, 1, 8, dim).split([4, 2, 2], 2)
    filled = []
    for row, slot in enumerate(slots):
        pairs = zip(cache, new, strict=True)
        filled.append([torch.cat([old[row, :, :slot], own[row, 0, :, None]], 1)[None].double() for old, own in pairs])
        for part in cache:
            part[row, :, slot:] = torch.nan
    launch(f"attend cache {form}", 8, output, *cache, *strided(*parts), torch.tensor(slots), 1, 4, 2, 550, threads=512)
    for row, slot in enumerate(slots):
        expected = unfused_attention(query[row, None].transpose(1, 2).double(), *filled[row], torch.tensor(True), None)
        found = [output[row, None], *(part[row, None, :, : slot + 1] for part in cache)]
        memory.assert_matches(found, [expected, *filled[row]])


FP8 = torch.float8_e4m3fn


def fp8_state(scale):
    return torch.tensor([scale, 0, 0, 0, 0, 0, 0, 0], dtype=torch.float32)


def fp8_results(memory, m, n):
    """Return bytes for both layouts, which lie between NaNs."""
    return [memory.empty(rows, columns // 2).view(torch.uint8) for rows, columns in ((m, n), (n, -(-m // 16) * 16))]


def assert_is_transpose_of(values, transposed):
    """The padding may be zeros of either sign."""
    assert torch.equal(transposed.view(FP8).float(), F.pad(values.view(FP8).float().T, (0, -len(values) % 16)))


def assert_is_cast_of(exact, state, values, transposed):
    """Each value is within half of e4m3's step, which is a sixteenth of itself or 2^-10."""
    scaled = (exact / state[0]).clamp(-448, 448)
    torch.testing.assert_close(values.view(FP8).double(), scaled, rtol=1 / 16 + 1e-4, atol=2**-10 + 1e-3)
    assert_is_transpose_of(values, transposed)
    assert float(state[1]) == pytest.approx(float(exact.abs().max()), rel=1e-4)


@pytest.mark.parametrize("form", range(3), ids=["activation", "derivative", "add"])
@pytest.mark.parametrize("card", ["hopper", "ampere"], ids=["fused", "as a pass"])
def test_an_fp8_matmul_with_its_epilogue(launch, card, form):
    """The rows fill no tile. Only the second form has tiles that are not sampled, and the last goes round the ring."""
    (m, n, depth), memory = [(37, 272, 144), (395, 144, 144), (37, 16, 784)][form], Fenced(torch.bfloat16)
    left, right = (memory.random(rows, depth).mul(30).to(FP8) for rows in (m, n))
    states, (dropout, keys) = [fp8_state(scale) for scale in (0.004, 0.0008, 0.01)], dropout_for((1, m), n)
    sums = (left.double() @ right.double().T).bfloat16().double()  # the epilogue reads them in bf16
    bias, d_bias, other = torch.randn(n), torch.zeros(n), memory.random(m, n)
    other, result = (
        (other.float(), memory.empty(m, n, dtype=torch.float32)) if form == 2 else (other, memory.empty(m, n))
    )
    copies = [0, 0, 0] if form == 2 else [states[2], *fp8_results(memory, m, n)]
    epilogue = m, n, *states[:2], bias, other if form else 0, *keys, result, *copies, 0
    arguments = *epilogue, left, right, depth, d_bias if form == 1 else 0, sums.float()
    launch(f"fp8 {form}", *arguments, card=card, threads=768 if card == "hopper" else 128)

    linear, (before,) = sums * 0.004 * 0.0008 + bias, leaves(other)
    (derivative,) = torch.autograd.grad(ACTIVATIONS["gelu"](before).sum(), before)
    exact = dropped([ACTIVATIONS["gelu"](linear), linear * derivative, linear][form][None], dropout)[0]
    memory.assert_matches([result], [[linear, exact, exact + other][form]])
    if form < 2:
        assert_is_cast_of(exact, *copies)
    if (form, card) == (1, "hopper"):
        torch.testing.assert_close(d_bias.double(), exact.sum(0), rtol=0, atol=1e-3)


@pytest.mark.parametrize("time", [80, 21], ids=["in the kernels", "as a pass"])
def test_the_attention_writes_its_output_and_its_packed_gradient_in_fp8(launch, time):
    """A head fills only part of its second panel, and the last tile of a row ends where the next row starts."""
    rows, heads, dim, memory = 2, 2, 72, Fenced(torch.bfloat16)
    qkv, d_qkv = (make(rows, time, heads + 2, dim) for make in (memory.random, memory.empty))
    gradient, output = memory.random(rows, time, heads, dim), memory.empty(rows, time, heads, dim)
    inputs, gradients = (packed.split([heads, 1, 1], 2) for packed in (qkv, d_qkv))
    log_sum_exp, d_bias = memory.empty(rows, heads, time, dtype=torch.float32), torch.zeros(4 * dim)
    copies = [(fp8_state(0.02), *fp8_results(memory, rows * time, count * dim)) for count in (heads, heads + 2)]
    casts = [word for copy in copies for word in (*copy[1].shape, *[0] * 8, *copy, 0)]
    problem = rows, time, heads, 1, dim, log_sum_exp, 0, 0, 0, *strided(*inputs, output, *gradients, gradient), 0
    launch("fp8 attention", *problem, *casts, d_bias, card="hopper", threads=256)

    exact = leaves(*inputs)
    expected = unfused_attention(*(tensor.transpose(1, 2) for tensor in exact), None, None).transpose(1, 2)
    packed = torch.cat(torch.autograd.grad(expected, exact, gradient.double()), 2).view(rows * time, -1)
    memory.assert_matches([output, d_bias], [expected.detach(), packed.sum(0)])
    assert_is_cast_of(output.double().view(rows * time, -1), *copies[0])
    state, values, transposed = copies[1]
    torch.testing.assert_close(values.view(FP8).double() * 0.02, packed, rtol=1 / 16, atol=0.02)
    assert_is_transpose_of(values, transposed)
    assert float(state[1]) == pytest.approx(float(packed.abs().max()), rel=1e-2)


def test_the_cast_to_fp8_rounds_as_pytorchs_and_counts_what_it_loses(launch):
    """It covers every e4m3 value, every tie between two, their neighbours in fp32, and some that saturate."""
    steps = torch.arange(127, dtype=torch.uint8).view(FP8).float()
    edges = torch.cat([steps, (steps[1:] + steps[:-1]) / 2, torch.tensor([1e-6, 460.0, 1e4])])
    cases = torch.cat([edges, edges.nextafter(2 * edges), edges.nextafter(edges / 2)])
    x, memory = F.pad(torch.cat([cases, -cases]), (0, 11 * 144 - 2 * len(cases))).view(11, 144), Fenced(torch.bfloat16)
    state, (values, transposed), d_bias = fp8_state(1), fp8_results(memory, 11, 144), torch.ones(144)
    launch("fp8 cast", 11, 144, *[0] * 8, state, values, transposed, 0, x, d_bias)
    expected = x.clamp(-448, 448).to(FP8)
    assert torch.equal(values.view(FP8).float(), expected.float())
    assert_is_cast_of(x.double(), state, values, transposed)
    lost = [x != 0, x.abs() > 448, (x != 0) & (expected.float() == 0)]
    assert state.view(torch.int32)[2:5].tolist() == [int(mask.sum()) for mask in lost]
    memory.assert_matches([d_bias], [1 + x.double().sum(0)])


def test_the_cast_to_fp8_keeps_a_nan(launch):
    x, state = torch.zeros(1, 144).index_fill(1, torch.tensor([77]), torch.nan), fp8_state(1)
    values, transposed = fp8_results(Fenced(torch.bfloat16), 1, 144)
    launch("fp8 cast", 1, 144, *[0] * 8, state, values, transposed, 0, x, 0)
    assert torch.equal(values.view(FP8).float().isnan(), x.isnan())
    assert state[1].isnan()

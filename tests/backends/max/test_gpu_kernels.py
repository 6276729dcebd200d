"""The Mojo GPU kernels against fp64, on CPU threads that imitate NVIDIA's and RDNA4's warps."""

import ctypes
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F

from support import ROOT, needs_max
from tenfold.model.operations import IGNORE, unfused_attention

pytestmark = [needs_max, pytest.mark.slow]
FORWARD, BACKWARD, TENSOR_CORES, TILED, ATTEND_CACHE, COLUMN_SUMS = 0, 1, 2, 5, 8, 9
NORM, NORM_GRADIENTS, LOSSES, LOSS_GRADIENT = 10, 12, 14, 15


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    path = tmp_path_factory.mktemp("emulated") / "emulated.so"
    build = [Path(sys.executable).with_name("mojo"), "build", "-O1", "--emit", "shared-lib", "-o", path]
    subprocess.run([*build, "-I", ROOT / "backends/max", Path(__file__).with_name("emulated.mojo")], check=True)
    return ctypes.CDLL(path)


@pytest.fixture(params=["nvidia", "radeon"])
def launch(library, request):
    def run(kernel, *arguments):
        given, team = torch.zeros(16, dtype=torch.int64), torch.zeros(2**16, dtype=torch.uint8)
        given[: len(arguments)] = torch.tensor([a.data_ptr() if torch.is_tensor(a) else a for a in arguments])
        library.start_team(ctypes.c_int64(team.data_ptr()))

        def thread(index):
            values = team.data_ptr(), index, request.param == "radeon", kernel, given.data_ptr()
            return library.run_thread(*map(ctypes.c_int64, values))

        with ThreadPoolExecutor(128) as pool:
            assert not any(pool.map(thread, range(128)))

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


@pytest.mark.parametrize("shape", [(2, 2, 1, 9, 5), (1, 1, 1, 70, 64), (1, 1, 1, 20, 72)])
def test_attention_and_its_gradients(launch, shape):
    (rows, heads, kv_heads, time, dim), memory = shape, Fenced(torch.bfloat16)
    *inputs, gradient = (memory.random(rows, time, count, dim) for count in (heads, kv_heads, kv_heads, heads))
    output, *gradients = (memory.empty(*like.shape) for like in (gradient, *inputs))
    log_sums, deltas = (memory.empty(rows, heads, time, dtype=torch.float32) for _ in range(2))
    for kernel in (FORWARD, BACKWARD):
        launch(kernel, rows, time, heads, kv_heads, dim, *inputs, output, log_sums, gradient, *gradients, deltas)
    exact = [tensor.double().requires_grad_() for tensor in inputs]
    expected = unfused_attention(*(tensor.transpose(1, 2) for tensor in exact), None).transpose(1, 2)
    memory.assert_matches(
        [output, *gradients], [expected.detach(), *torch.autograd.grad(expected, exact, gradient.double())]
    )


@pytest.mark.parametrize("form", range(3), ids=["x w.T", "dy w", "dy.T x"])
@pytest.mark.parametrize(
    ("kernel", "m", "n", "depth"),
    [(TENSOR_CORES, 136, 144, 40), (TENSOR_CORES, 3, 131, 67), (TILED, 70, 67, 275), (TILED, 2, 9, 264)],
)
def test_the_products_of_a_linear_layer(launch, form, kernel, m, n, depth):
    memory = Fenced(torch.float32 if kernel == TILED else torch.bfloat16)
    left = memory.random(depth, m).T if form == 2 else memory.random(m, depth)
    right = memory.random(n, depth).T if form == 0 else memory.random(depth, n)
    launch(kernel + form, matmul := memory.empty(m, n), left, right, m, n, depth)
    memory.assert_matches([matmul], [left.double() @ right.double()])


@pytest.mark.parametrize(("dim", "slots"), [(5, (0, 3)), (16, (139, 20))])
def test_one_token_attends_to_what_its_row_has_filled_and_writes_the_cache(launch, dim, slots):
    memory = Fenced(torch.float32)
    cache, new = ([memory.random(2, 2, count, dim) for _ in range(2)] for count in (150, 1))
    filled = []
    for row, slot in enumerate(slots):
        filled.append(
            [
                torch.cat([old[row, :, :slot], added[row]], 1)[None].double()
                for old, added in zip(cache, new, strict=True)
            ]
        )
        for part in cache:
            part[row, :, slot:] = torch.nan
    query, output = memory.random(2, 6, 1, dim), memory.empty(2, 6, 1, dim)
    launch(ATTEND_CACHE, output, *cache, query, *new, 150, dim, 3, torch.tensor(slots), 2, 4)
    for row, slot in enumerate(slots):
        expected = unfused_attention(query[row, None].double(), *filled[row], torch.tensor(True))
        found = [output[row, None], *(part[row, None, :, : slot + 1] for part in cache)]
        memory.assert_matches(found, [expected, *filled[row]])


@pytest.mark.parametrize(("rows", "columns"), [(101, 264), (1, 13)])
def test_column_sums(launch, rows, columns):
    memory = Fenced(torch.bfloat16)
    x, sums, scratch = memory.random(rows, columns), *(memory.empty(n, columns, dtype=torch.float32) for n in (1, 3))
    launch(COLUMN_SUMS, sums, scratch, x, rows, columns, 3)
    memory.assert_matches([sums[0]], [x.double().sum(0)])


@pytest.mark.parametrize(("form", "width"), [(0, 1032), (1, 13)], ids=["LayerNorm", "RMSNorm"])
def test_a_norm_and_its_gradients(launch, form, width):
    wide, narrow = Fenced(torch.float32), Fenced(torch.bfloat16)
    x, added, gain, bias = wide.random(5, width).add_(3), wide.random(5, width), wide.random(width), wide.random(width)
    output, gradient = narrow.empty(5, width), narrow.random(5, width)
    figures, d_x, sums = wide.empty(5, 2), wide.empty(5, width), wide.empty(2, 2, width)
    launch(NORM + form, output, figures, x, gain, bias, 5, torch.tensor([0.1]))
    launch(NORM_GRADIENTS + form, d_x, sums, gradient, x, figures, gain, added, 5, 2)
    exact = [tensor.double().requires_grad_() for tensor in (x, gain, bias)]
    expected = (F.rms_norm if form else F.layer_norm)(exact[0], (width,), exact[1], eps=0.1) + exact[2]
    narrow.assert_matches([output], [expected.detach()])
    wide.assert_matches(
        [d_x if form else d_x - added, *sums.sum(0)], torch.autograd.grad(expected, exact, gradient.double())
    )


def test_the_loss_and_its_gradient(launch):
    memory, targets = Fenced(torch.bfloat16), torch.tensor([4100, IGNORE, 0])
    logits, gradient, losses = (
        memory.random(3, 4101).sub_(9),
        memory.empty(3, 4101),
        memory.empty(3, dtype=torch.float32),
    )
    launch(LOSSES, losses, logits, targets, 3)
    launch(LOSS_GRADIENT, gradient, logits, targets, 3, torch.tensor([0.5]))
    expected = F.cross_entropy(exact := logits.double().requires_grad_(), targets, reduction="none")
    torch.testing.assert_close(losses, expected.detach().float())
    torch.testing.assert_close(
        gradient, torch.autograd.grad(expected.sum() / 2, exact)[0].bfloat16(), atol=1e-9, rtol=1e-2
    )
    memory.assert_matches([], [])

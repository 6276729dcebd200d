"""The FP8 matmuls of an MLP with the work that follows each, and the cast, as cases in plain PyTorch."""

from dataclasses import dataclass

import torch
from torch import Tensor

from tenfold.experiments.benchmarks.fused_cases import FusedCase, Tensors
from tenfold.experiments.benchmarks.kernel_cases import Case
from tenfold.model.config import ModelConfig, round_up
from tenfold.model.operations import gelu

FP8 = torch.float8_e4m3fn
OPERAND_SCALES = 1 / 32, 1 / 64  # an FP8 result has a scale of 1


def _both_layouts(values: Tensor) -> list[Tensor]:
    """Return the values in FP8, and their transpose. The reference's stay in fp64."""
    values = values if values.dtype == torch.float64 else values.to(FP8)
    return [values, values.T.contiguous()]


@dataclass(frozen=True)
class Fp8Matmul(FusedCase):
    """The inputs are (m, depth) and (n, depth) in FP8, a bias, the epilogue's (m, n) matrix, and the two scales."""

    m: int
    n: int
    depth: int
    epilogue: str  # "activation", "residual add", "derivative", "no epilogue" or "gradient add"

    @property
    def name(self) -> str:
        return f"FP8 matmul, {self.epilogue}"

    @property
    def flops(self) -> int:  # type: ignore[override]
        return 2 * self.m * self.n * self.depth

    @property
    def is_forward(self) -> bool:
        return self.epilogue in ("activation", "residual add")

    @property
    def is_plain(self) -> bool:
        """Return whether cuBLASLt can do all of it."""
        return self.epilogue in ("no epilogue", "gradient add")

    def inputs(self, dtype: torch.dtype) -> list[Tensor]:
        sides = zip((self.m, self.n), OPERAND_SCALES, strict=True)
        operands = [(torch.randn(rows, self.depth) * self.depth**-0.25 / scale).to(FP8) for rows, scale in sides]
        other = torch.randn(self.m, self.n).to(dtype if self.epilogue == "derivative" else torch.float32)
        return [*operands, torch.randn(self.n), other, *map(torch.tensor, OPERAND_SCALES)]

    def forward(self, left: Tensor, right: Tensor, bias: Tensor, other: Tensor, *scales: Tensor) -> Tensors:
        if left.dtype == torch.float64:
            sums = left @ right.T * scales[0] * scales[1]
        else:
            result = torch.float32 if self.epilogue == "gradient add" else torch.bfloat16
            is_fast = self.is_forward and left.is_cuda
            sums = torch._scaled_mm(left, right.T, scales[0], scales[1], out_dtype=result, use_fast_accum=is_fast)
        sums = sums + bias.to(sums.dtype) if self.is_forward else sums
        if self.epilogue == "activation":
            return [sums, *_both_layouts(gelu(sums))]
        if self.epilogue == "derivative":
            return _both_layouts(torch.ops.aten.gelu_backward(sums, other, approximate="tanh"))
        return [sums if self.epilogue == "no epilogue" else other + sums]


@dataclass(frozen=True)
class Fp8Cast(FusedCase):
    tokens: int
    width: int
    name = "cast to FP8, in both layouts"

    def inputs(self, dtype: torch.dtype) -> list[Tensor]:
        return [torch.randn(self.tokens, self.width).to(dtype)]

    def forward(self, x: Tensor) -> Tensors:
        return _both_layouts(x)


def fp8_cases(config: ModelConfig, rows: int) -> list[Case]:
    """Return the cast and the matmuls of an MLP of the model's size with GELU, in the order of a training step."""
    tokens, narrow, wide = (round_up(size, 16) for size in (rows * config.context, config.width, config.hidden_width))
    return [
        Fp8Cast(tokens, narrow),
        Fp8Matmul(tokens, wide, narrow, "activation"),
        Fp8Matmul(tokens, narrow, wide, "residual add"),
        Fp8Matmul(tokens, wide, narrow, "derivative"),
        Fp8Matmul(wide, narrow, tokens, "gradient add"),
        Fp8Matmul(tokens, narrow, wide, "no epilogue"),
    ]

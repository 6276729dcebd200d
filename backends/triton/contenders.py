"""What backend=triton enters in stage=kernels: its matmul and attention, and its fused kernels beside Inductor's."""

from collections.abc import Callable, Sequence
from functools import partial

from torch import Tensor

from tenfold.backends.benchmarks import Case, CausalAttention, Contender, Matmul
from tenfold.backends.triton import cases as fused
from tenfold.backends.triton.kernels.attention import MAX_HEAD_DIM, flash_attention
from tenfold.backends.triton.kernels.matmul import matmul

_VOCABULARY = 30_080


def contenders(cases: Sequence[Case], tf32: bool) -> list[tuple[Case, Contender]]:
    entered: list[tuple[Case, str, Callable[..., Sequence[Tensor]]]] = []
    for case in cases:
        if isinstance(case, Matmul):
            entered.append((case, "Triton", partial(case.using, partial(matmul, tf32=tf32))))
        elif isinstance(case, CausalAttention) and case.head_dim <= MAX_HEAD_DIM:
            entered.append((case, "Triton", partial(case.using, flash_attention)))
    shape = next(case for case in cases if isinstance(case, CausalAttention))
    tokens, width = shape.rows * shape.time, shape.heads * shape.head_dim
    for own in (
        fused.residual_norm(tokens, width),
        fused.biased_activation(tokens, 4 * width),
        fused.shaped_heads(shape.rows, shape.time, shape.heads, shape.head_dim + shape.head_dim % 2),
        fused.loss(tokens // 4, _VOCABULARY),
        fused.update(16 * width, width),
        fused.one_token(1, width, 4 * width),
    ):
        entered += [(own, "Inductor", fused.compiled(own)), (own, "Triton", own.triton)]
    return [(case, Contender.of(name, function)) for case, name, function in entered]

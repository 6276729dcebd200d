"""A user's own Mojo kernels as contenders of stage=kernels. One small graph calls them, whatever their files hold."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from tenfold.backends.hardware.device import DTYPES
from tenfold.backends.max import MaxBackend
from tenfold.backends.max.attention import attention_words
from tenfold.backends.max.compiler.builds import compiled_file
from tenfold.backends.max.compiler.model_builds import ProgramBuild
from tenfold.backends.max.traces.schemas import ours
from tenfold.backends.max.traces.tracing import Input, Program, kernel_program
from tenfold.backends.max.users_kernels import UsersKernels
from tenfold.console import say
from tenfold.experiments.benchmarks.contenders import Contender
from tenfold.experiments.benchmarks.kernel_cases import Case, CausalAttention, Matmul

_NAME = "Mojo, yours"
# The first word chooses the kernel in `tenfold_users_kernel`.
_MATMULS, _FORWARD, _BACKWARD = {(False, False): 0, (False, True): 1, (True, False): 2}, 3, 4
_Calls = tuple[list[list[int]], list[Tensor], list[Tensor]]  # each call's words, the results, and any other tensors


@dataclass(frozen=True)
class CallerBuild(ProgramBuild):
    work = "caller"
    sources = (*ProgramBuild.sources, "experiments/benchmarks/users_contenders.py")

    @property
    def host_inputs(self) -> list[str]:
        return ["users"]

    def programs(self) -> list[Program]:
        inputs = [Input((1,)), Input(("words",), torch.int64, on_host=True)]
        return [kernel_program("call", lambda *tensors: ours.users_kernel(*tensors, DTYPES[self.precision]), inputs)]


def cases_for_users(users: UsersKernels, cases: Sequence[Case]) -> list[Case]:
    """Return the cases that the user's kernels take, so that an edit is timed soon. Without any, return them all."""
    if not users.files:
        return list(cases)
    return [case for case in cases if (users.gemm if isinstance(case, Matmul) else users.attention)]


def compile_users_kernels(backend: MaxBackend, head_dim: int) -> list[Path]:
    """Compile what is missing, and return the user's libraries followed by the graph that calls them."""
    if not (libraries := [path for path in backend.users_libraries(head_dim) if path]):
        return []
    caller = CallerBuild(backend.selection.precision, backend.target, "mojo")
    return [*libraries, compiled_file(caller, backend.options.compiled_dir)]


def users_contenders(backend: MaxBackend, cases: Sequence[Case], head_dim: int) -> list[tuple[Case, Contender]]:
    if not (paths := compile_users_kernels(backend, head_dim)):
        return []
    from tenfold.backends.max.running.runtime import Runtime

    run = Runtime(paths[-1], backend.device)
    run.set_host_input("users", backend.users.entry_points(backend.users_libraries(head_dim)))
    if backend.users.gemm and not backend.users.reads_transposed:
        say(
            "The times of your GEMM in the forward matmul and the weight gradient include a transposed copy of one "
            "operand, as they do in training. Define gemm_transposed to avoid it."
        )
    return [(case, Contender(_NAME, partial(_bind, run, case), run.hand_over)) for case in cases]


def _unwritten(like: Tensor, shape: Sequence[int] | None = None) -> Tensor:
    """Return a result that is full of NaN, so that a value that the kernel leaves out is seen."""
    return like.new_full(shape or like.shape, torch.nan)


def _matmul_calls(case: Matmul, left: Tensor, right: Tensor) -> _Calls:
    result = _unwritten(left, (case.m, case.n))
    addresses = (tensor.data_ptr() for tensor in (result, left, right))
    return [[_MATMULS[case.transposed], *addresses, case.m, case.n, case.depth]], [result], []


def _attention_calls(case: CausalAttention, *inputs: Tensor) -> _Calls:
    results = [_unwritten(tensor) for tensor in (inputs[0], *(inputs[:3] if case.backward else ()))]
    saved, tensors = _unwritten(inputs[0], (case.rows, case.heads, case.time)).float(), [*inputs[:3], *results]
    calls = [[_FORWARD, *attention_words(tensors[:4], saved)]]
    if case.backward:
        calls.append([_BACKWARD, *attention_words([*tensors, inputs[3]], saved)])
    return calls, results, [saved]


def _bind(run: Any, case: Any, inputs: Sequence[Tensor]) -> Callable[[], Sequence[Any]]:
    calls = _matmul_calls(case, *inputs) if isinstance(case, Matmul) else _attention_calls(case, *inputs)
    anchor, *words = run.share([torch.empty(1, device=run.torch), *map(torch.tensor, calls[0])])

    def call() -> Sequence[Any]:
        for each in words:
            run("call", anchor, each)
        return calls[1]

    return call

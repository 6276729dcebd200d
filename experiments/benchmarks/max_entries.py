"""Which kernels stage=kernels times on MAX for each case: MAX's own, and our Mojo kernels."""

from collections.abc import Sequence
from dataclasses import dataclass

from tenfold import storage
from tenfold.backends.hardware.device import DTYPES
from tenfold.backends.max.selection import KernelSelection
from tenfold.backends.max.targets import WIDEST_GPU_HEAD, runs_mojo_kernels
from tenfold.experiments.benchmarks.fp8_cases import Fp8Cast, Fp8Matmul
from tenfold.experiments.benchmarks.fused_cases import FusedCase, TransformedHeads, Update
from tenfold.experiments.benchmarks.kernel_cases import Case, CausalAttention, Matmul

VENDORS_GEMM, VENDORS_FP8_GEMM = "MAX, vendor's BLAS", "Vendor's, then a pass"


@dataclass(frozen=True)
class Entry:
    """One kernel on one case, which becomes one graph."""

    case: Matmul | CausalAttention | FusedCase
    kernel: str

    @property
    def graph(self) -> str:
        return f"kernel_{storage.digest(repr(self))}"

    @property
    def files(self) -> tuple[str, ...]:
        """Return the kernel's source files if it is our fastest one for the case on a GPU, and otherwise nothing."""
        if self.kernel not in ("Mojo", "Mojo, tensor cores"):
            return ()
        if isinstance(self.case, FusedCase):
            return (self.case.kernel_file,)
        name = "matmul" if isinstance(self.case, Matmul) else "attention"
        return name, f"{name}_gpu", f"{name}_hopper"


def builtin_entries(cases: Sequence[Case], selection: KernelSelection) -> list[Entry]:
    """Return the entries of MAX's kernels and ours that run on this target in this precision."""
    on_gpu, is_16_bit = selection.for_gpu, DTYPES[selection.precision].itemsize == 2
    max_runs, mojo_runs = selection.has_matmuls, runs_mojo_kernels(selection.target)
    entries = []
    for case in cases:
        if isinstance(case, Matmul):
            offered = {
                "MAX": max_runs,
                "Mojo, tiled": mojo_runs,
                "Mojo, tensor cores": mojo_runs and on_gpu and is_16_bit,
                VENDORS_GEMM: max_runs and mojo_runs and on_gpu,
            }
        elif isinstance(case, CausalAttention):
            offered = {
                "MAX, unfused": max_runs,
                "MAX, fused": max_runs and on_gpu and is_16_bit and not case.backward,  # it has no backward pass
                "Mojo": mojo_runs and (not on_gpu or (is_16_bit and case.head_dim <= WIDEST_GPU_HEAD)),
            }
        elif isinstance(case, Fp8Matmul):
            by_blas_alone = case.is_plain and selection.target.startswith("sm_")
            offered = {
                "Mojo, then a pass": not on_gpu,
                "Mojo, fused": selection.target == "sm_90a" and not by_blas_alone,
                VENDORS_FP8_GEMM: on_gpu and not by_blas_alone,
                VENDORS_GEMM: by_blas_alone,
            }
        elif isinstance(case, Fp8Cast):
            offered = {"Mojo, one pass": True}
        elif isinstance(case, FusedCase):
            offered = {"Mojo": mojo_runs and on_gpu and is_16_bit and _kernel_takes(case)}
        else:
            continue
        entries += [Entry(case, kernel) for kernel, runs in offered.items() if runs]
    return entries


def _kernel_takes(case: FusedCase) -> bool:
    """The kernels take only what training gives them: whole chunks to update, and both query and key heads."""
    if isinstance(case, Update):
        return case.rows * case.columns % 2**14 == 0
    return not isinstance(case, TransformedHeads) or case.heads > 1

"""Which kernels backend=max uses on a target: MAX's own, our Mojo kernels, or the vendor's BLAS."""

from dataclasses import dataclass

from tenfold.backends.max.targets import (
    has_fp8_tensor_cores,
    require_mojo_attention,
    require_mojo_kernels,
    runs_mojo_attention,
    runs_mojo_kernels,
)
from tenfold.errors import UnsupportedError
from tenfold.model.config import ModelConfig

_FIXED_TOKENS, _MOST_FIXED_ROWS = 2048, 8


@dataclass(frozen=True)
class KernelSelection:
    target: str
    precision: str
    asked_attention: str  # backend.attention
    asked_matmul: str  # backend.matmul
    in_fp8: bool = False  # training's large matmuls are in FP8, and `precision` is that of all else

    @property
    def for_gpu(self) -> bool:
        return not self.target.startswith("cpu")

    @property
    def matmul(self) -> str:
        """Return "graph", "mojo" or "vendor"."""
        if self.asked_matmul != "auto":
            return self.asked_matmul
        if not self.for_gpu:
            return "mojo"
        return "vendor" if runs_mojo_kernels(self.target) else "graph"

    @property
    def fuses_fp8(self) -> bool:
        """Return whether the FP8 matmuls that have an epilogue run on our GEMM, which is for Hopper."""
        return self.in_fp8 and self.target == "sm_90a" and self.asked_matmul in ("auto", "mojo")

    @property
    def mojo_kernels(self) -> bool:
        """Return whether the norms, the activations, the loss and the update run on our kernels."""
        return self.matmul != "graph"

    @property
    def has_matmuls(self) -> bool:
        """Return whether MAX has matmuls of this precision. On NVIDIA it has TF32 in place of fp32."""
        return self.precision != ("fp32" if self.target.startswith("sm_") else "tf32")

    def mojo_attention(self, config: ModelConfig) -> bool:
        """Return whether this model gets the Mojo attention. Raise if that was asked for and cannot run."""
        if self.asked_attention == "mojo":
            require_mojo_attention(self.target, self.precision, config.head_dim)
        return self.asked_attention != "graph" and runs_mojo_attention(self.target, self.precision, config.head_dim)

    def fixed_rows(self, config: ModelConfig) -> int | None:
        """Return the number of rows that micro-batches are cut or padded to, or None if any shape will do.

        On a GPU, MAX's own matmul falls back to a naive kernel unless its sizes are fixed.
        """
        if not self.for_gpu or (self.mojo_kernels and self.mojo_attention(config)):
            return None
        return max(1, min(_FIXED_TOKENS // config.context, _MOST_FIXED_ROWS))

    def check(self) -> None:
        """Raise if the target cannot run this selection, whatever the model is."""
        if self.precision == "fp16":
            raise UnsupportedError("backend=max has no loss scaling, and so no fp16. Use precision=bf16 or fp32.")
        if not self.has_matmuls:
            raise UnsupportedError(
                "MAX's fp32 matmuls are TF32 on NVIDIA, and only there. Use that precision, or bf16."
            )
        if self.matmul == "vendor" and not self.for_gpu:
            raise UnsupportedError("backend.matmul=vendor is a GPU's BLAS. On a CPU, unset it.")
        if self.asked_attention == "mojo" or self.mojo_kernels:
            require_mojo_kernels(self.target)
        if self.in_fp8:
            self._check_fp8()

    def _check_fp8(self) -> None:
        if self.for_gpu and not has_fp8_tensor_cores(self.target):
            raise UnsupportedError(
                f"FP8 on backend=max needs NVIDIA's sm_89 or later or AMD's RDNA4, not {self.target}. "
                "Use precision=bf16."
            )
        if not self.mojo_kernels:
            raise UnsupportedError("backend.matmul=graph has no FP8. Unset it, or use precision=bf16.")
        if self.for_gpu and self.matmul == "mojo" and self.target != "sm_90a":
            raise UnsupportedError(
                f"The fused Mojo FP8 matmul is for Hopper (sm_90a), not {self.target}. Unset backend.matmul."
            )

"""The `backend.*` keys of backend=triton."""

from dataclasses import dataclass

from tenfold.backends.pytorch.attention import PYTORCH_FUSED
from tenfold.errors import require, require_choice


@dataclass(frozen=True)
class Options:
    attention: str = "auto"
    matmul: str = "auto"
    capture: bool | None = None  # if unset, it is on where the GPU passes the CUDA graph probe
    int8: bool = False  # store the weights in int8, for decoding and evaluation
    stream_bits: int = 32  # the size of the residual stream and its gradient in training
    moment_bits: int = 32
    recompute: bool | None = None  # recompute norms and activations; if unset, only where memory is short
    all_fp8: bool = True  # in FP8, the head and the layer after attention run in it too
    fused_mlp: str = "auto"  # the activation runs in the matmuls' epilogues: never, always, or where that is faster

    def __post_init__(self) -> None:
        require_choice("backend.attention", self.attention, ("auto", "triton", "mojo", *PYTORCH_FUSED))
        require_choice("backend.matmul", self.matmul, ("auto", "triton", "vendor"))
        require_choice("backend.fused_mlp", self.fused_mlp, ("never", "auto", "always"))
        for key in ("stream_bits", "moment_bits"):
            require(getattr(self, key) in (16, 32), f"backend.{key} must be 16 or 32.")

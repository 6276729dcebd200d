"""Chooses the causal attention kernel for the device. `drops` turns on dropout, and `has_mask` a padding mask."""

from .attention_cpu import attend_on_cpu
from .attention_gpu import attend_on_gpu
from .attention_hopper import WARP_ROWS, attend_on_hopper
from .fp8_epilogue import NO_CAST, Cast
from .gpu import Launcher
from .problems import Attention
from .users import attend_by_users, users_kernels_at


def attend[
    L: Launcher, //, dtype: DType, dim: Int, drops: Bool, has_mask: Bool, backward: Bool
](mut gpu: L, problem: Attention) raises:
    """Run the forward or backward pass. With a `dim` of 0, the kernels for every head size are compiled."""
    _ = attend[dtype, dim, drops, has_mask, backward, casts=False](gpu, problem, NO_CAST)


def attend[
    L: Launcher, //, dtype: DType, dim: Int, drops: Bool, has_mask: Bool, backward: Bool, *, casts: Bool
](mut gpu: L, problem: Attention, cast: Cast) raises -> Bool:
    """Return whether the kernel has also done the `cast` of its results. Only Hopper's can, on whole warps of rows."""
    comptime if L.takes_users and not (drops or has_mask):
        var users = users_kernels_at(gpu.users_kernels())
        if users.attention:
            attend_by_users[backward](gpu.device_context(), users, problem)
            return False
    comptime if L.on_cpu:
        attend_on_cpu[dtype, has_mask, backward](problem)
    elif dim == 0:
        if problem.dim > 128:
            raise Error("The Mojo attention takes heads of at most 128 channels on a GPU.")
        elif problem.dim % 8:
            attend[dtype, 127, drops, has_mask, backward](gpu, problem)
        elif problem.dim > 64:
            attend[dtype, 128, drops, has_mask, backward](gpu, problem)
        else:
            attend[dtype, 64, drops, has_mask, backward](gpu, problem)
    elif L.hopper and dtype == DType.bfloat16 and dim % 8 == 0:
        var can_cast = casts and problem.time % WARP_ROWS == 0
        attend_on_hopper[64 if dim <= 64 else 128, drops, has_mask, backward, casts](
            gpu, problem, cast if can_cast else NO_CAST
        )
        return can_cast
    else:
        attend_on_gpu[dtype, 64 if dim <= 64 else 128, dim % 8 == 0, drops, has_mask, backward](gpu, problem)
    return False

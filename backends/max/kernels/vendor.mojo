"""Matrix matmuls on cuBLAS or hipBLASLt, through MAX's own binding, with either side transposed in place."""

from layout import Coord, TileTensor, row_major
from linalg.matmul.vendor.blas import matmul
from max.gpu.host import DeviceContext
from std.sys.info import _accelerator_arch

from .tiles import at

comptime ON_NVIDIA = "sm_" in _accelerator_arch() or "nvidia" in _accelerator_arch()


def multiply_by_vendor[
    result: DType, dtype: DType, left_transposed: Bool, right_transposed: Bool
](context: DeviceContext, c: Int, a: Int, b: Int, m: Int, n: Int, depth: Int, kept: Float32) raises:
    """`c` becomes the matmul plus `kept` times itself."""
    comptime tf32 = dtype == DType.float32 and ON_NVIDIA  # as MAX's own matmul does
    comptime if left_transposed and not right_transposed and ON_NVIDIA:
        # The transposed result, column by column, is the same memory, and needs only the right side transposed.
        matmul[use_tf32=tf32](
            context,
            TileTensor(at[result](c), row_major(Coord(n, m))),
            TileTensor(at[dtype](b), row_major(Coord(n, depth))),
            TileTensor(at[dtype](a), row_major(Coord(m, depth))),
            transpose_b=True,
            beta=kept,
        )
    else:
        matmul[use_tf32=tf32](
            context,
            TileTensor(at[result](c), row_major(Coord(m, n))),
            TileTensor(at[dtype](a), row_major(Coord(depth, m) if left_transposed else Coord(m, depth))),
            TileTensor(at[dtype](b), row_major(Coord(n, depth) if right_transposed else Coord(depth, n))),
            c_row_major=True,
            transpose_a=left_transposed,
            transpose_b=right_transposed,
            beta=kept,
        )

"""Column sums on a GPU, for the gradients of biases and norm weights. Adjacent threads read adjacent values."""

from std.math import ceildiv

from .fragments import Matrix
from .gpu import THREADS, Arguments, Kernel, Launcher, Shared, Sums, Thread, arguments

comptime COLUMNS = 8 * 32


struct ColumnSums[dtype: DType, aligned: Bool](Kernel):
    """A block sums every `parts`-th group of four rows, for 256 columns, into one row of the result."""

    comptime shared_bytes = 4 * 8 * THREADS

    @staticmethod
    @always_inline
    def run[T: Thread](thread: T, shared: Shared[DType.uint8], given: Arguments):
        var rows, columns, parts = Int(given[2]), Int(given[3]), Int(given[4])
        var x = Matrix[Self.dtype](Int(given[1]), rows, columns, columns)
        var part, left = (
            thread.block() // ceildiv(columns, COLUMNS),
            thread.block() % ceildiv(columns, COLUMNS) * COLUMNS,
        )
        var column, sums = left + thread.index() % 32 * 8, Sums(0)
        for first in range(4 * part + thread.index() // 32, rows, 16 * parts):
            var values = Array[SIMD[Self.dtype, 8], 4](fill=0)
            comptime for i in range(4):  # all four loads start before the first is needed
                values[i] = x.eight[Self.aligned](first + 4 * parts * i, column)
            comptime for i in range(4):
                sums += values[i].cast[DType.float32]()
        var by_warp = shared.unsafe_bitcast[Float32]()
        by_warp.unsafe_store[alignment=16](8 * thread.index(), sums)
        thread.barrier()
        for i in range(thread.index(), min(COLUMNS, columns - left), THREADS):
            var total = Float32(0)
            comptime for warp in range(4):
                total += by_warp[unsafe_offset=warp * COLUMNS + i]
            Matrix[DType.float32](Int(given[0]), parts, columns, columns).at(part, left + i)[] = total


def sum_columns_on_gpu[
    L: Launcher, //, dtype: DType, aligned: Bool
](gpu: L, sums: Int, scratch: Int, x: Int, rows: Int, columns: Int, parts: Int) raises:
    """In two passes through `scratch` (parts, columns), so that the order of the sums is fixed."""
    gpu.launch[ColumnSums[dtype, aligned]](
        parts * ceildiv(columns, COLUMNS), arguments(scratch, x, rows, columns, parts)
    )
    gpu.launch[ColumnSums[DType.float32, aligned]](
        ceildiv(columns, COLUMNS), arguments(sums, scratch, parts, columns, 1)
    )

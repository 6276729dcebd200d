"""A tiled matmul on the CPU, in fp32 or bf16, which reads a transposed operand in place.

Each task packs a slab of both operands into fp32 once, and sweeps a register tile over them. So it never makes the
transposed copies that MAX's own matmul needs. The accumulators restart every DEPTH terms, which keeps a matmul over a
whole vocabulary as accurate as PyTorch's. A matmul with only a few rows goes to `matvec` instead.
"""

from max.algorithm import parallelize
from std.math import align_up, ceildiv
from std.sys import num_logical_cores

from .problems import FEW_ROWS, Form, Matmul
from .tiles import LANES, Floats, Scratch, Vector, at, load

# Twelve accumulators, two vectors of one operand and one value of the other fill AVX2's sixteen registers.
comptime ROWS = 6
comptime COLUMNS = 2 * LANES
comptime DEPTH = 256
comptime STREAMS = 4  # rows that `matvec` reads side by side, which keeps more loads in flight
comptime TASK_ROWS = 64


@always_inline
def pack[
    dtype: DType, //, panel: Int, depth_is_inner: Bool
](into: Floats, source: Pointer[Scalar[dtype], MutUntrackedOrigin], stride: Int, count: Int, depth: Int):
    """Pack into panels of (depth, panel). Values past `count` are stale, and reach only sums that are never read."""
    comptime if depth_is_inner:
        for i in range(count):
            var line = into.unsafe_offset(i // panel * panel * depth + i % panel)
            for k in range(depth):
                line[unsafe_offset=k * panel] = source[unsafe_offset=i * stride + k].cast[DType.float32]()
    else:
        var whole = count - count % panel
        for k in range(depth):
            for first in range(0, whole, panel):
                comptime for i in range(0, panel, 2):
                    var pair = source.unsafe_load[width=2](k * stride + first + i)
                    into.unsafe_store(first * depth + k * panel + i, pair.cast[DType.float32]())
            for i in range(whole, count):
                into[unsafe_offset=whole * depth + k * panel + i - whole] = source[unsafe_offset=k * stride + i].cast[
                    DType.float32
                ]()


@always_inline
def add_tile(tile: Floats, a: Floats, b: Floats, depth: Int):
    var sums = Array[Vector, 2 * ROWS](fill=Vector(0))
    for k in range(depth):
        var left = load(b, k * COLUMNS)
        var right = load(b, k * COLUMNS + LANES)
        comptime for i in range(ROWS):
            var factor = Vector(a[unsafe_offset=k * ROWS + i])
            sums[2 * i] = factor.fma(left, sums[2 * i])
            sums[2 * i + 1] = factor.fma(right, sums[2 * i + 1])
    comptime for i in range(2 * ROWS):
        tile.unsafe_store(i * LANES, load(tile, i * LANES) + sums[i])


@always_inline
def dots[
    dtype: DType, //, count: Int
](rows: Pointer[Scalar[dtype], MutUntrackedOrigin], x: Pointer[Scalar[dtype], MutUntrackedOrigin], size: Int) -> SIMD[
    DType.float32, count
]:
    """Return the dot products of x with each of `count` rows."""
    var sums = Array[Vector, count](fill=Vector(0))
    var whole = size - size % LANES
    for k in range(0, whole, LANES):
        var part = x.unsafe_load[width=LANES](k).cast[DType.float32]()
        comptime for i in range(count):
            sums[i] = rows.unsafe_load[width=LANES](i * size + k).cast[DType.float32]().fma(part, sums[i])
    var result = SIMD[DType.float32, count](0)
    comptime for i in range(count):
        result[i] = sums[i].reduce_add()
        for k in range(whole, size):
            result[i] += (
                rows[unsafe_offset=i * size + k].cast[DType.float32]() * x[unsafe_offset=k].cast[DType.float32]()
            )
    return result


def matvec[
    dtype: DType
](
    y: Pointer[Scalar[dtype], MutUntrackedOrigin],
    x: Pointer[Scalar[dtype], MutUntrackedOrigin],
    w: Pointer[Scalar[dtype], MutUntrackedOrigin],
    batch: Int,
    outputs: Int,
    size: Int,
):
    """Set y to the matmul of x (batch, size) with the transpose of w (outputs, size)."""

    def work(task: Int) {imm}:
        var stop = min(outputs, (task + 1) * TASK_ROWS)
        var whole = stop - stop % STREAMS
        for row in range(task * TASK_ROWS, whole, STREAMS):
            for item in range(batch):
                var sums = dots[STREAMS](w.unsafe_offset(row * size), x.unsafe_offset(item * size), size)
                y.unsafe_store(item * outputs + row, sums.cast[dtype]())
        for row in range(whole, stop):
            for item in range(batch):
                var sum = dots[1](w.unsafe_offset(row * size), x.unsafe_offset(item * size), size)
                y.unsafe_store(item * outputs + row, sum.cast[dtype]())

    parallelize(work, ceildiv(outputs, TASK_ROWS))


@no_inline
def multiply_on_cpu[form: Form](problem: Matmul):
    comptime left_transposed, right_transposed = form.left_transposed, form.right_transposed
    var c, a, b = at[form.result](problem.result), at[form.dtype](problem.left), at[form.dtype](problem.right)
    var m, n, size = problem.m, problem.n, problem.depth
    comptime if form.is_forward():
        if m <= FEW_ROWS:
            return matvec(at[form.dtype](problem.result), at[form.dtype](problem.left), b, m, n, size)

    # Large slabs amortise the packing, so they are halved only until every core has work.
    var down = ceildiv(m, 384)
    var across = ceildiv(n, 768)
    while down * across < num_logical_cores() and max(m // down, n // across) >= 96:
        if m // down > n // across:
            down *= 2
        else:
            across *= 2
    var slab_rows = align_up(ceildiv(m, down), ROWS)
    var slab_columns = align_up(ceildiv(n, across), COLUMNS)
    var slabs_down = ceildiv(m, slab_rows)

    def work(task: Int) {imm}:
        var top = task % slabs_down * slab_rows
        var start = task // slabs_down * slab_columns
        var rows = min(slab_rows, m - top)
        var columns = min(slab_columns, n - start)
        var scratch = Scratch(slab_rows * slab_columns + DEPTH * (slab_rows + slab_columns))
        var tiles = scratch.take(slab_rows * slab_columns)
        var packed_a = scratch.take(DEPTH * slab_rows)
        var packed_b = scratch.take(DEPTH * slab_columns)
        for k in range(0, size, DEPTH):
            var depth = min(DEPTH, size - k)
            comptime if left_transposed:
                pack[ROWS, False](packed_a, a.unsafe_offset(k * m + top), m, rows, depth)
            else:
                pack[ROWS, True](packed_a, a.unsafe_offset(top * size + k), size, rows, depth)
            comptime if right_transposed:
                pack[COLUMNS, True](packed_b, b.unsafe_offset(start * size + k), size, columns, depth)
            else:
                pack[COLUMNS, False](packed_b, b.unsafe_offset(k * n + start), n, columns, depth)
            for column in range(0, columns, COLUMNS):
                for row in range(0, rows, ROWS):
                    var tile = tiles.unsafe_offset(column * slab_rows + row * COLUMNS)
                    add_tile(tile, packed_a.unsafe_offset(row * depth), packed_b.unsafe_offset(column * depth), depth)
        var whole = columns - columns % COLUMNS
        for row in range(rows):

            @always_inline
            def finish[count: Int](column: Int, panel: Int) {imm}:
                var sums = tiles.unsafe_load[width=count](panel * slab_rows + row * COLUMNS + column - panel)
                sums = problem.epilogue[form](sums, top + row, start + column)
                c.unsafe_store((top + row) * n + start + column, sums.cast[form.result]())

            for column in range(0, whole, COLUMNS):
                finish[COLUMNS](column, column)
            for column in range(whole, columns):
                finish[1](column, whole)
        _ = scratch^

    parallelize(work, slabs_down * ceildiv(n, slab_columns))

"""One new token on the CPU: a matrix-vector matmul, and attention that writes the cache and reads only what is filled.

Both are bound by memory, so each reads its matrix once, in order, and copies nothing. They take fp32 or bf16, and add
in fp32.
"""

from max.algorithm import parallelize
from std.math import ceildiv, exp, sqrt

from .gpu import Arguments
from .tiles import LANES, Vector, at

comptime STREAMS = 4  # rows read side by side, which keeps more loads in flight
comptime TASK_ROWS = 64


@always_inline
def dots[
    dtype: DType, //, count: Int
](rows: Pointer[Scalar[dtype], MutUntrackedOrigin], x: Pointer[Scalar[dtype], MutUntrackedOrigin], size: Int) -> SIMD[
    DType.float32, count
]:
    """Of x with each of `count` rows."""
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
    """Sets y to x (batch, size) times the transpose of w (outputs, size)."""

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


def attend_cache[dtype: DType](given: Arguments, key_heads: Int):
    """`given` is as for the GPU's `AttendCache`, and `key_heads` counts those of all rows."""
    var results, all_keys, all_values = at[dtype](Int(given[0])), at[dtype](Int(given[1])), at[dtype](Int(given[2]))
    var queries, new_keys, new_values = at[dtype](Int(given[3])), at[dtype](Int(given[4])), at[dtype](Int(given[5]))
    var slots, dim, group = Int(given[6]), Int(given[7]), Int(given[8])

    def work(task: Int) {imm}:
        var filled = Int(at[DType.int64](Int(given[9]) + 8 * (task // Int(given[10])))[]) + 1
        var own_keys = all_keys.unsafe_offset(task * slots * dim)
        var own_values = all_values.unsafe_offset(task * slots * dim)
        for d in range(dim):
            own_keys[unsafe_offset=(filled - 1) * dim + d] = new_keys[unsafe_offset=task * dim + d]
            own_values[unsafe_offset=(filled - 1) * dim + d] = new_values[unsafe_offset=task * dim + d]
        var weights = List[Float32](length=filled, fill=0)
        var whole = dim - dim % LANES
        for head in range(task * group, (task + 1) * group):
            var top = Float32.MIN_FINITE
            for slot in range(filled):
                var score = dots[1](own_keys.unsafe_offset(slot * dim), queries.unsafe_offset(head * dim), dim)
                weights[slot] = score / sqrt(Float32(dim))
                top = max(top, weights[slot])
            var total = Float64(0)
            for slot in range(filled):
                weights[slot] = exp(max(weights[slot] - top, -60))
                total += weights[slot].cast[DType.float64]()

            @always_inline
            def mix[width: Int](d: Int) {imm}:
                var sum = SIMD[DType.float32, width](0)
                for slot in range(filled):
                    sum += own_values.unsafe_load[width=width](slot * dim + d).cast[DType.float32]() * weights[slot]
                results.unsafe_store(head * dim + d, (sum / total.cast[DType.float32]()).cast[dtype]())

            for d in range(0, whole, LANES):
                mix[LANES](d)
            for d in range(whole, dim):
                mix[1](d)

    parallelize(work, key_heads)

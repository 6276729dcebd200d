"""One new token on a GPU: a matrix-vector matmul, and attention that writes the cache and reads only what is filled.

Both are bound by memory, so each reads its matrix once and copies nothing. They add in fp32. A head has at most 128 channels.
"""

from std.math import ceildiv, exp, sqrt
from std.sys import size_of

from .fragments import Matrix
from .gpu import THREADS, Arguments, Global, Kernel, Launcher, Shared, Thread, arguments


@always_inline
def warp_reduce[T: Thread, //, largest: Bool = False](thread: T, var value: Float32) -> Float32:
    comptime for bit in range(5):
        var other = thread.shuffle_xor(value, 1 << bit)
        value = max(value, other) if largest else value + other
    return value


@always_inline
def dot[dtype: DType](a: Matrix[dtype], a_row: Int, b: Matrix[dtype], b_row: Int, part: Int, parts: Int) -> Float32:
    var sums = SIMD[DType.float32, 8](0)
    if a.is_aligned() and b.is_aligned():
        for k in range(8 * part, a.columns, 64 * parts):
            var left = Array[SIMD[dtype, 8], 8](fill=0)
            var right = Array[SIMD[dtype, 8], 8](fill=0)
            comptime for i in range(8):  # all the loads start before the first is needed
                left[i], right[i] = a.eight[True](a_row, k + 8 * i * parts), b.eight[True](b_row, k + 8 * i * parts)
            comptime for i in range(8):
                sums += left[i].cast[DType.float32]() * right[i].cast[DType.float32]()
    else:
        for k in range(part, a.columns, parts):
            sums[0] += a.at(a_row, k)[].cast[DType.float32]() * b.at(b_row, k)[].cast[DType.float32]()
    return sums.reduce_add()


struct Matvec[dtype: DType](Kernel):
    """A warp for each row of the matrix."""

    comptime shared_bytes = 16

    @staticmethod
    @always_inline
    def run[T: Thread](thread: T, shared: Shared[DType.uint8], given: Arguments):
        var batch, outputs, size = Int(given[3]), Int(given[4]), Int(given[5])
        var x, w = Matrix[Self.dtype](Int(given[1]), batch, size, size), Matrix[Self.dtype](
            Int(given[2]), outputs, size, size
        )
        var row = thread.block() * (THREADS // 32) + thread.index() // 32
        for item in range(batch if row < outputs else 0):
            var sum = warp_reduce(thread, dot(w, row, x, item, thread.index() % 32, 32))
            if thread.index() % 32 == 0:
                Matrix[Self.dtype](Int(given[0]), batch, outputs, outputs).at(item, row)[] = sum.cast[Self.dtype]()


def matvec_on_gpu[L: Launcher, //, dtype: DType](gpu: L, c: Int, a: Int, b: Int, m: Int, n: Int, depth: Int) raises:
    gpu.launch[Matvec[dtype]](ceildiv(n, THREADS // 32), arguments(c, a, b, m, n, depth))


struct AttendCache[dtype: DType](Kernel):
    """A block for each key head. Its threads score a slot each, and then sum a channel each."""

    comptime shared_bytes = 4 * (THREADS + 4)

    @staticmethod
    @always_inline
    def run[T: Thread](thread: T, shared: Shared[DType.uint8], given: Arguments):
        """Arguments: output, keys, values, query, key, value, slots, head_dim, heads to a key, the address of each
        row's new slot, and key heads to a row.
        """
        var slots, dim, group = Int(given[6]), Int(given[7]), Int(given[8])
        var own_slot = Int(given[9]) + 8 * (thread.block() // Int(given[10]))
        var filled = Int(Global[DType.int64](unsafe_from_address=own_slot)[]) + 1

        @always_inline
        def part(tensor: Int, rows: Int) {imm} -> Matrix[Self.dtype]:
            return Matrix[Self.dtype](
                Int(given[tensor]) + thread.block() * rows * dim * size_of[Self.dtype](), rows, dim, dim
            )

        var keys, values, i = part(1, slots), part(2, slots), thread.index()
        var weights = shared.unsafe_bitcast[Float32]()
        var warp_tops = weights.unsafe_offset(THREADS)
        if i < dim:
            keys.at(filled - 1, i)[] = part(4, 1).get(0, i)
            values.at(filled - 1, i)[] = part(5, 1).get(0, i)
        thread.barrier()
        for head in range(group):
            var top, total, result = Float32(-1e30), Float32(0), Float32(0)
            for first in range(0, filled, THREADS):
                var score = Float32(-1e30)
                if first + i < filled:
                    score = dot(keys, first + i, part(3, group), head, 0, 1) / sqrt(Float32(dim))
                warp_tops[unsafe_offset=i // 32] = warp_reduce[True](thread, score)
                thread.barrier()
                var new_top = max(top, warp_tops.unsafe_load[width=4]().reduce_max())
                weights[unsafe_offset=i] = exp(score - new_top) if first + i < filled else 0
                thread.barrier()
                total, result, top = total * exp(top - new_top), result * exp(top - new_top), new_top
                for slot in range(0, min(THREADS, filled - first), 64):
                    var seen = SIMD[Self.dtype, 64](0)
                    comptime for j in range(64):
                        seen[j] = values.at(min(first + slot + j, filled - 1), min(i, dim - 1))[]
                    var shares = weights.unsafe_load[width=64](slot)
                    total += shares.reduce_add()
                    result += (shares * seen.cast[DType.float32]()).reduce_add()
            if i < dim:
                part(0, group).at(head, i)[] = (result / total).cast[Self.dtype]()

"""The simplest GEMM that `backend.gemm` takes: one sum for each result, on a CPU or a GPU."""

from max.algorithm import parallelize
from max.gpu import global_idx
from max.gpu.host import DeviceContext
from std.math import ceildiv

comptime Values[dtype: DType] = Pointer[Scalar[dtype], MutUntrackedOrigin]


def kernel[dtype: DType](c: Values[dtype], a: Values[dtype], b: Values[dtype], m: Int64, n: Int64, k: Int64):
    var index = Int64(global_idx.x)
    if index < m * n:
        var sum = Float32(0)
        for i in range(k):
            var left = a[unsafe_offset=Int(index // n * k + i)].cast[DType.float32]()
            sum += left * b[unsafe_offset=Int(i * n + index % n)].cast[DType.float32]()
        c[unsafe_offset=Int(index)] = sum.cast[dtype]()


def gemm[
    dtype: DType, target: StaticString
](c: Values[dtype], a: Values[dtype], b: Values[dtype], m: Int, n: Int, k: Int, context: DeviceContext) raises:
    """Sets c (m, n) to a (m, k) times b (k, n). All are row-major, and on the device."""
    comptime if target == "cpu":

        def work(row: Int) {imm}:
            var sums = List[Float32](length=n, fill=0)
            var each = sums.unsafe_ptr()
            for i in range(k):  # along b's rows, as they lie in memory
                var left = a[unsafe_offset=row * k + i].cast[DType.float32]()
                for column in range(n):
                    each[unsafe_offset=column] += left * b[unsafe_offset=i * n + column].cast[DType.float32]()
            for column in range(n):
                c[unsafe_offset=row * n + column] = sums[column].cast[dtype]()

        parallelize(work, m)
    else:
        context.enqueue_function[kernel[dtype]](
            c, a, b, Int64(m), Int64(n), Int64(k), grid_dim=ceildiv(m * n, 256), block_dim=256
        )

"""The simplest GEMM that `backend.gemm` takes: one sum for each result, on a CPU or a GPU."""

from max.algorithm import parallelize
from max.gpu import global_idx
from max.gpu.host import DeviceContext
from std.math import ceildiv

comptime Values[dtype: DType] = Pointer[Scalar[dtype], MutUntrackedOrigin]


def one_result[dtype: DType](c: Values[dtype], a: Values[dtype], b: Values[dtype], index: Int, n: Int, k: Int):
    var sum = Float32(0)
    for i in range(k):
        var left = a[unsafe_offset=index // n * k + i].cast[DType.float32]()
        sum += left * b[unsafe_offset=i * n + index % n].cast[DType.float32]()
    c[unsafe_offset=index] = sum.cast[dtype]()


def kernel[dtype: DType](c: Values[dtype], a: Values[dtype], b: Values[dtype], m: Int64, n: Int64, k: Int64):
    if Int(global_idx.x) < Int(m * n):
        one_result(c, a, b, Int(global_idx.x), Int(n), Int(k))


def gemm[
    dtype: DType, target: StaticString
](c: Values[dtype], a: Values[dtype], b: Values[dtype], m: Int, n: Int, k: Int, context: DeviceContext) raises:
    """Sets c (m, n) to a (m, k) times b (k, n). All are row-major, and on the device."""
    comptime if target == "cpu":

        def work(row: Int) {imm}:
            for column in range(n):
                one_result(c, a, b, row * n + column, n, k)

        parallelize(work, m)
    else:
        context.enqueue_function[kernel[dtype]](
            c, a, b, Int64(m), Int64(n), Int64(k), grid_dim=ceildiv(m * n, 256), block_dim=256
        )

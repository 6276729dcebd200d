"""The kernels as MAX's custom operations. Each picks the version for the device that the graph is compiled for."""

import extensibility
from extensibility import InputTensor, OutputTensor
from extensibility import _MutableInputTensor as MutableInputTensor
from max.algorithm import parallelize
from max.gpu.host import DeviceContext

from .attention import Heads, backward_group, forward_head
from .attention_gpu import attend_on_gpu
from .decoding import attend_cache
from .decoding_gpu import AttendCache
from .gpu import Device, arguments
from .matmul import multiply
from .matmul_gpu import multiply_on_gpu
from .tiles import at


@extensibility.register("tenfold_attention")
struct AttentionOperation:
    @staticmethod
    def execute[
        dtype: DType, //, target: StaticString
    ](
        output: OutputTensor[dtype=dtype, rank=4, ...],
        log_sums: OutputTensor[dtype=DType.float32, rank=3, ...],
        query: InputTensor[dtype=dtype, rank=4, ...],
        key: InputTensor[dtype=dtype, rank=4, ...],
        value: InputTensor[dtype=dtype, rank=4, ...],
        context: DeviceContext,
    ) raises:
        var rows, time, heads, dim = query.dim_size(0), query.dim_size(1), query.dim_size(2), query.dim_size(3)
        var o = Heads[dtype](Int(output.unsafe_ptr()), time, heads, dim)
        var q = Heads[dtype](Int(query.unsafe_ptr()), time, heads, dim)
        var k = Heads[dtype](Int(key.unsafe_ptr()), time, key.dim_size(2), dim)
        var v = Heads[dtype](Int(value.unsafe_ptr()), time, key.dim_size(2), dim)
        var sums = at[DType.float32](Int(log_sums.unsafe_ptr()))
        comptime if target == "cpu":

            def work(task: Int) {imm}:
                forward_head(o, sums, q, k, v, task // heads, task % heads)

            parallelize(work, rows * heads)
        else:
            var given = arguments(
                rows, time, heads, k.heads, dim, q.address, k.address, v.address, o.address, Int(sums)
            )
            attend_on_gpu[dtype, False](Device(context), given)


@extensibility.register("tenfold_attention_backward")
struct AttentionBackwardOperation:
    @staticmethod
    def execute[
        dtype: DType, //, target: StaticString
    ](
        d_query: OutputTensor[dtype=dtype, rank=4, ...],
        d_key: OutputTensor[dtype=dtype, rank=4, ...],
        d_value: OutputTensor[dtype=dtype, rank=4, ...],
        deltas: OutputTensor[dtype=DType.float32, rank=3, ...],
        d_output: InputTensor[dtype=dtype, rank=4, ...],
        query: InputTensor[dtype=dtype, rank=4, ...],
        key: InputTensor[dtype=dtype, rank=4, ...],
        value: InputTensor[dtype=dtype, rank=4, ...],
        output: InputTensor[dtype=dtype, rank=4, ...],
        log_sums: InputTensor[dtype=DType.float32, rank=3, ...],
        context: DeviceContext,
    ) raises:
        """`deltas` is scratch memory for a GPU."""
        var rows, time, heads, dim = query.dim_size(0), query.dim_size(1), query.dim_size(2), query.dim_size(3)
        var key_heads = key.dim_size(2)
        var dq = Heads[dtype](Int(d_query.unsafe_ptr()), time, heads, dim)
        var dk = Heads[dtype](Int(d_key.unsafe_ptr()), time, key_heads, dim)
        var dv = Heads[dtype](Int(d_value.unsafe_ptr()), time, key_heads, dim)
        var q = Heads[dtype](Int(query.unsafe_ptr()), time, heads, dim)
        var k = Heads[dtype](Int(key.unsafe_ptr()), time, key_heads, dim)
        var v = Heads[dtype](Int(value.unsafe_ptr()), time, key_heads, dim)
        var o = Heads[dtype](Int(output.unsafe_ptr()), time, heads, dim)
        var d_o = Heads[dtype](Int(d_output.unsafe_ptr()), time, heads, dim)
        var sums = at[DType.float32](Int(log_sums.unsafe_ptr()))
        comptime if target == "cpu":

            def work(task: Int) {imm}:
                backward_group(dq, dk, dv, q, k, v, o, d_o, sums, task // key_heads, task % key_heads)

            parallelize(work, rows * key_heads)
        else:
            var given = arguments(
                rows,
                time,
                heads,
                key_heads,
                dim,
                q.address,
                k.address,
                v.address,
                o.address,
                Int(sums),
                d_o.address,
                dq.address,
                dk.address,
                dv.address,
                Int(deltas.unsafe_ptr()),
            )
            attend_on_gpu[dtype, True](Device(context), given)


@extensibility.register("tenfold_matmul")
struct MatmulOperation:
    @staticmethod
    def execute[
        dtype: DType, //, target: StaticString, left_transposed: Bool, right_transposed: Bool, tiled: Bool
    ](
        output: OutputTensor[dtype=dtype, rank=2, ...],
        left: InputTensor[dtype=dtype, rank=2, ...],
        right: InputTensor[dtype=dtype, rank=2, ...],
        context: DeviceContext,
    ) raises:
        """`tiled` keeps a GPU off its tensor cores."""
        var c, a, b = Int(output.unsafe_ptr()), Int(left.unsafe_ptr()), Int(right.unsafe_ptr())
        var m, n, depth = output.dim_size(0), output.dim_size(1), left.dim_size(0 if left_transposed else 1)
        comptime if target == "cpu":
            multiply[left_transposed, right_transposed](at[dtype](c), at[dtype](a), at[dtype](b), m, n, depth)
        else:
            multiply_on_gpu[dtype, left_transposed, right_transposed, tiled](Device(context), c, a, b, m, n, depth)


@extensibility.register("tenfold_attend_cache")
struct AttendCacheOperation:
    @staticmethod
    def execute[
        dtype: DType, //, target: StaticString
    ](
        output: OutputTensor[dtype=dtype, rank=4, ...],
        keys: MutableInputTensor[dtype=dtype, rank=4, ...],
        values: MutableInputTensor[dtype=dtype, rank=4, ...],
        query: InputTensor[dtype=dtype, rank=4, ...],
        key: InputTensor[dtype=dtype, rank=4, ...],
        value: InputTensor[dtype=dtype, rank=4, ...],
        position: InputTensor[dtype=DType.int64, rank=2, ...],
        context: DeviceContext,
    ) raises:
        """The cache is (rows, kv_heads, slots, head_dim), and the rest (rows, heads, 1, head_dim)."""
        var given = arguments(
            Int(output.unsafe_ptr()),
            Int(keys.unsafe_ptr()),
            Int(values.unsafe_ptr()),
            Int(query.unsafe_ptr()),
            Int(key.unsafe_ptr()),
            Int(value.unsafe_ptr()),
            keys.dim_size(2),
            keys.dim_size(3),
            query.dim_size(1) // keys.dim_size(1),
            Int(position.unsafe_ptr()),
            keys.dim_size(1),
        )
        comptime if target == "cpu":
            attend_cache[dtype](given, keys.dim_size(0) * keys.dim_size(1))
        else:
            Device(context).launch[AttendCache[dtype]](keys.dim_size(0) * keys.dim_size(1), given)

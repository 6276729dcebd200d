"""The custom operations that only a GPU has. A result named `scratch` is the kernel's own memory."""

import extensibility
from extensibility import InputTensor, OutputTensor
from extensibility import _MutableInputTensor as MutableInputTensor
from max.gpu.host import DeviceContext

from .attention_gpu import attend_on_gpu
from .decoding_gpu import matvec_on_gpu
from .gpu import Arguments, Device, arguments
from .rows_gpu import Loss, Norm, NormGradients
from .sums_gpu import sum_columns_on_gpu
from .tiles import MATVEC_ROWS
from .vendor import multiply_by_vendor

comptime F32 = DType.float32


@extensibility.register("tenfold_vendor_matmul")
struct VendorMatmulOperation:
    @staticmethod
    def execute[
        dtype: DType, //, target: StaticString, left_transposed: Bool, right_transposed: Bool
    ](
        output: OutputTensor[dtype=dtype, rank=2, ...],
        left: InputTensor[dtype=dtype, rank=2, ...],
        right: InputTensor[dtype=dtype, rank=2, ...],
        context: DeviceContext,
    ) raises:
        """A few rows go to our own matrix-vector matmul, which a CUDA graph can hold."""
        var c, a, b = Int(output.unsafe_ptr()), Int(left.unsafe_ptr()), Int(right.unsafe_ptr())
        var m, n, depth = output.dim_size(0), output.dim_size(1), left.dim_size(0 if left_transposed else 1)
        comptime if right_transposed and not left_transposed:
            if m <= MATVEC_ROWS:
                return matvec_on_gpu[dtype](Device(context), c, a, b, m, n, depth)
        multiply_by_vendor[dtype, dtype, left_transposed, right_transposed](context, c, a, b, m, n, depth, 0)


@extensibility.register("tenfold_add_weight_gradient")
struct AddWeightGradientOperation:
    @staticmethod
    def execute[
        dtype: DType, //, target: StaticString
    ](
        sums: MutableInputTensor[dtype=F32, rank=2, ...],
        left: InputTensor[dtype=dtype, rank=2, ...],
        right: InputTensor[dtype=dtype, rank=2, ...],
        context: DeviceContext,
    ) raises:
        """Adds the transpose of `left` times `right`, on the vendor's BLAS."""
        var c, a, b = Int(sums.unsafe_ptr()), Int(left.unsafe_ptr()), Int(right.unsafe_ptr())
        multiply_by_vendor[F32, dtype, True, False](
            context, c, a, b, sums.dim_size(0), sums.dim_size(1), left.dim_size(0), 1
        )


@extensibility.register("tenfold_column_sums")
struct ColumnSumsOperation:
    @staticmethod
    def execute[
        dtype: DType, //, target: StaticString, aligned: Bool
    ](
        sums: OutputTensor[dtype=F32, rank=1, ...],
        scratch: OutputTensor[dtype=F32, rank=2, ...],
        x: InputTensor[dtype=dtype, rank=2, ...],
        context: DeviceContext,
    ) raises:
        var to, through, source = Int(sums.unsafe_ptr()), Int(scratch.unsafe_ptr()), Int(x.unsafe_ptr())
        sum_columns_on_gpu[dtype, aligned](
            Device(context), to, through, source, x.dim_size(0), x.dim_size(1), scratch.dim_size(0)
        )


@extensibility.register("tenfold_norm")
struct NormOperation:
    @staticmethod
    def execute[
        dtype: DType, //, target: StaticString, width: Int, centred: Bool
    ](
        output: OutputTensor[dtype=dtype, rank=2, ...],
        figures: OutputTensor[dtype=F32, rank=2, ...],
        x: InputTensor[dtype=F32, rank=2, ...],
        gain: InputTensor[dtype=F32, rank=1, ...],
        bias: InputTensor[dtype=F32, rank=1, ...],
        eps: InputTensor[dtype=F32, rank=1, ...],
        context: DeviceContext,
    ) raises:
        var given = arguments(Int(output.unsafe_ptr()), Int(figures.unsafe_ptr()), Int(x.unsafe_ptr()))
        given[3], given[4] = Int64(Int(gain.unsafe_ptr())), Int64(Int(bias.unsafe_ptr()))
        given[5], given[6] = Int64(x.dim_size(0)), Int64(Int(eps.unsafe_ptr()))
        Device(context).launch[Norm[dtype, width, centred]](x.dim_size(0), given)


@extensibility.register("tenfold_norm_backward")
struct NormBackwardOperation:
    @staticmethod
    def execute[
        dtype: DType, //, target: StaticString, width: Int, centred: Bool, adds: Bool
    ](
        d_x: OutputTensor[dtype=F32, rank=2, ...],
        partial_sums: OutputTensor[dtype=F32, rank=2, ...],
        d_output: InputTensor[dtype=dtype, rank=2, ...],
        x: InputTensor[dtype=F32, rank=2, ...],
        figures: InputTensor[dtype=F32, rank=2, ...],
        gain: InputTensor[dtype=F32, rank=1, ...],
        added: InputTensor[dtype=F32, rank=2, ...],
        context: DeviceContext,
    ) raises:
        var given = arguments(
            Int(d_x.unsafe_ptr()),
            Int(partial_sums.unsafe_ptr()),
            Int(d_output.unsafe_ptr()),
            Int(x.unsafe_ptr()),
            Int(figures.unsafe_ptr()),
            Int(gain.unsafe_ptr()),
            Int(added.unsafe_ptr()),
            x.dim_size(0),
            partial_sums.dim_size(0),
        )
        Device(context).launch[NormGradients[dtype, width, centred, adds]](partial_sums.dim_size(0), given)


@extensibility.register("tenfold_losses")
struct LossesOperation:
    @staticmethod
    def execute[
        dtype: DType, //, target: StaticString, vocab: Int
    ](
        losses: OutputTensor[dtype=F32, rank=1, ...],
        logits: InputTensor[dtype=dtype, rank=2, ...],
        targets: InputTensor[dtype=DType.int64, rank=1, ...],
        context: DeviceContext,
    ) raises:
        var rows = logits.dim_size(0)
        var given = arguments(Int(losses.unsafe_ptr()), Int(logits.unsafe_ptr()), Int(targets.unsafe_ptr()), rows)
        Device(context).launch[Loss[dtype, vocab, False]](rows, given)


@extensibility.register("tenfold_loss_backward")
struct LossBackwardOperation:
    @staticmethod
    def execute[
        dtype: DType, //, target: StaticString, vocab: Int
    ](
        d_logits: OutputTensor[dtype=dtype, rank=2, ...],
        logits: InputTensor[dtype=dtype, rank=2, ...],
        targets: InputTensor[dtype=DType.int64, rank=1, ...],
        weight: InputTensor[dtype=F32, rank=1, ...],
        context: DeviceContext,
    ) raises:
        var to, source, rows = Int(d_logits.unsafe_ptr()), Int(logits.unsafe_ptr()), logits.dim_size(0)
        var given = arguments(to, source, Int(targets.unsafe_ptr()), rows, Int(weight.unsafe_ptr()))
        Device(context).launch[Loss[dtype, vocab, True]](rows, given)


def packed(
    rows: Int,
    time: Int,
    heads: Int,
    dim: Int,
    stride: Int,
    qkv: Int,
    d_qkv: Int,
    output: Int,
    log_sums: Int,
    d_output: Int,
    deltas: Int,
) -> Arguments:
    """The attention kernels' arguments, for 16-bit queries, keys and values that lie side by side."""
    var key_heads = (stride // dim - heads) // 2
    var key, value = 2 * heads * dim, 2 * (heads + key_heads) * dim
    var given = arguments(rows, time, heads, key_heads, dim, qkv, qkv + key, qkv + value, output, log_sums)
    return given + arguments(d_output, d_qkv, d_qkv + key, d_qkv + value, deltas, stride).shift_right[10]()


@extensibility.register("tenfold_packed_attention")
struct PackedAttentionOperation:
    @staticmethod
    def execute[
        dtype: DType, //, target: StaticString
    ](
        output: OutputTensor[dtype=dtype, rank=4, ...],
        log_sums: OutputTensor[dtype=F32, rank=3, ...],
        qkv: InputTensor[dtype=dtype, rank=3, ...],
        context: DeviceContext,
    ) raises:
        var rows, time, heads, dim = output.dim_size(0), output.dim_size(1), output.dim_size(2), output.dim_size(3)
        var source, to, sums = Int(qkv.unsafe_ptr()), Int(output.unsafe_ptr()), Int(log_sums.unsafe_ptr())
        attend_on_gpu[dtype, False](
            Device(context), packed(rows, time, heads, dim, qkv.dim_size(2), source, 0, to, sums, 0, 0)
        )


@extensibility.register("tenfold_packed_attention_backward")
struct PackedAttentionBackwardOperation:
    @staticmethod
    def execute[
        dtype: DType, //, target: StaticString
    ](
        d_qkv: OutputTensor[dtype=dtype, rank=3, ...],
        scratch: OutputTensor[dtype=F32, rank=3, ...],
        d_output: InputTensor[dtype=dtype, rank=4, ...],
        qkv: InputTensor[dtype=dtype, rank=3, ...],
        output: InputTensor[dtype=dtype, rank=4, ...],
        log_sums: InputTensor[dtype=F32, rank=3, ...],
        context: DeviceContext,
    ) raises:
        var rows, time, heads, dim = output.dim_size(0), output.dim_size(1), output.dim_size(2), output.dim_size(3)
        var source, to, result = Int(qkv.unsafe_ptr()), Int(d_qkv.unsafe_ptr()), Int(output.unsafe_ptr())
        var sums, gradient, deltas = Int(log_sums.unsafe_ptr()), Int(d_output.unsafe_ptr()), Int(scratch.unsafe_ptr())
        var given = packed(rows, time, heads, dim, qkv.dim_size(2), source, to, result, sums, gradient, deltas)
        attend_on_gpu[dtype, True](Device(context), given)

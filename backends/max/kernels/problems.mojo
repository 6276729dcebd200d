"""The arguments of a matmul and of an attention, whichever kernel runs them. Every field is one 64-bit word."""

from std.sys import size_of

from .fragments import Matrix, column_of, columns_past, row_of, rows_past
from .gpu import Floats, Floats8, Thread, divide, item
from .reductions import lanes_reduce

comptime HIDDEN = Float32(-1e30)
# The forward pass gives this score to a key that the padding mask hides. Padding can hide a whole tile, and its score
# is then the running maximum, which must be small enough to cancel against itself once it is scaled.
comptime PADDED = Float32(-1e7)
comptime LOG2_E = Float32(1.4426950408889634)
comptime FEW_ROWS = 4  # a matmul with at most this many rows is bound by memory


@fieldwise_init
struct Dropout(ImplicitlyCopyable):
    """Dropout as model/dropout.py defines it: a value is kept where the product of two keys reaches the threshold."""

    var tokens: Int
    var channels: Int
    var threshold: Int

    @always_inline
    def factors[count: SIMDLength](self, products: SIMD[DType.int32, count]) -> Floats[count]:
        var scale = Float32(2**32) / Float32(2**31 - self.threshold)
        return products.ge(Int32(self.threshold)).select(Floats[count](scale), Floats[count](0))

    @always_inline
    def of_channels[width: Int](self, values: Floats8, row: Int, column: Int) -> Floats8:
        if not self.tokens:
            return values
        var channels = Matrix[DType.int32](self.channels, 1, width, width).load_eight[width % 8 == 0](0, column)
        return values * self.factors(channels * item[DType.int32](self.tokens, row)[])


comptime NO_DROPOUT = Dropout(0, 0, 0)


struct Form(TrivialRegisterPassable):
    """The compile-time properties of a matmul. A transposed operand is stored as its transpose."""

    var dtype: DType
    var left: DType  # the left operand's type, which differs from `dtype` only for cuBLASLt in FP8
    var result: DType
    var left_transposed: Bool
    var right_transposed: Bool
    var biased: Bool
    var adds: Bool  # result = alpha * left * right + beta * added

    def __init__(
        out self,
        dtype: DType,
        left_transposed: Bool = False,
        right_transposed: Bool = False,
        *,
        biased: Bool = False,
        adds: Bool = False,
        fp32_result: Bool = False,
    ):
        self.dtype, self.left, self.result = dtype, dtype, DType.float32 if fp32_result else dtype
        self.left_transposed, self.right_transposed, self.biased, self.adds = (
            left_transposed,
            right_transposed,
            biased,
            adds,
        )

    def is_forward(self) -> Bool:
        """Return whether this is a linear layer's forward matmul, with nothing added."""
        var is_plain = self.result == self.dtype and not (self.biased or self.adds)
        return is_plain and self.right_transposed and not self.left_transposed


@fieldwise_init
struct Matmul(ImplicitlyCopyable):
    """A batch of matmuls of (m, depth) by (depth, n). The `step` fields are the strides of the batch."""

    var result: Int
    var left: Int
    var right: Int
    var m: Int
    var n: Int
    var depth: Int
    var bias: Int  # in fp32
    var added: Int  # it has the result's layout, and may be the result itself
    var batch: Int
    var result_step: Int
    var left_step: Int
    var right_step: Int
    var alpha: Float64
    var beta: Float64  # if this is 0, `added` is not read, and may hold anything

    def __init__(
        out self, result: Int, left: Int, right: Int, m: Int, n: Int, depth: Int, bias: Int = 0, added: Int = 0
    ):
        self = Self(result, left, right, m, n, depth, bias, added, 1, m * n, m * depth, depth * n, 1, 1)

    def into_gradient(self, overwrites: Bool) -> Self:
        """Return this matmul, added to its result unless it `overwrites` that."""
        var problem = self
        problem.added, problem.beta = self.result, Float64(0 if overwrites else 1)
        return problem

    @always_inline
    def one[form: Form](self, index: Int) -> Self:
        """Return one matmul of the batch."""
        var member, offset = self, index * self.result_step * size_of[form.result]()
        member.result, member.added = self.result + offset, self.added + offset
        member.left += index * self.left_step * size_of[form.dtype]()
        member.right += index * self.right_step * size_of[form.dtype]()
        return member

    def is_aligned[form: Form](self) -> Bool:
        var strides = (self.m if form.left_transposed else self.depth) | (
            self.depth if form.right_transposed else self.n
        )
        var steps = self.n | self.result_step | self.left_step | self.right_step
        return (strides | steps) % 8 == 0 and (self.result | self.left | self.right | self.added | self.bias) % 16 == 0

    @always_inline
    def epilogue[
        count: SIMDLength, //, form: Form, aligned: Bool = False
    ](self, var sums: Floats[count], row: Int, column: Int, inside: Bool = True) -> Floats[count]:
        """Apply the addend and the bias to adjacent sums of a row. It reads only if they are `inside` the result."""
        comptime together = Int(count) if aligned else 1
        comptime if form.adds:
            comptime alignment = together * size_of[form.result]()
            var at = item[form.result](self.added, row * self.n + column)
            var added = at.unsafe_load[width=count, alignment=alignment]() if inside and self.beta != 0 else 0
            sums = added.cast[DType.float32]().fma(Float32(self.beta), sums * Float32(self.alpha))
        comptime if form.biased:
            sums += item[DType.float32](self.bias, column).unsafe_load[
                width=count, alignment=4 * together
            ]() if inside else 0
        return sums


@fieldwise_init
struct Heads(ImplicitlyCopyable):
    """A tensor (rows, time, heads, head_dim), with a stride of `stride` values between tokens."""

    var address: Int
    var stride: Int


@fieldwise_init
struct Attention(ImplicitlyCopyable):
    var rows: Int
    var time: Int
    var heads: Int
    var key_heads: Int
    var dim: Int
    var log_sum_exp: Int  # (rows, heads, time)
    var dropout: Dropout
    var query: Heads
    var key: Heads
    var value: Heads
    var output: Heads
    var d_query: Heads
    var d_key: Heads
    var d_value: Heads
    var d_output: Heads
    var last_query: Int  # (rows, time) in int32: the padding mask, as `KeyMask` in model/masks.py defines it

    @always_inline
    def group(self) -> Int:
        return divide(self.heads, self.key_heads)[0]

    @always_inline
    def task(self, block: Int, heads: Int, side: Int) -> Tuple[Int, Int, Int]:
        """Return a block's row, its head, and how many blocks of `side` tokens in that head have more work.

        Heads are scheduled in sections whose keys fit the cache. In each section the longest blocks start first, so
        that few are still running at the end.
        """
        var blocks = divide(self.time + side - 1, side)[0]
        var per_section = max(1, divide(2**22, self.time * self.dim)[0])
        var section, within = divide(block, per_section * blocks)
        var rank, member = divide(within, min(per_section, self.rows * heads - section * per_section))
        var row, head = divide(section * per_section + member, heads)
        return row, head, rank

    @always_inline
    def dropout_factors[T: Thread](self, thread: T, row: Int, head: Int, top: Int, left: Int) -> Floats8:
        """Return dropout's factors for 16 x 16 weights. They are the same whether the rows are queries or keys."""

        @always_inline
        def key(first: Int, ahead: Int) {imm} -> Int32:
            var keys = item[DType.int32](self.dropout.tokens, row * self.time + first)
            return keys[unsafe_offset=ahead] if Int32(ahead) < Int32(self.time - first) else 0

        var head_key, products = item[DType.int32](self.dropout.channels, head)[], SIMD[DType.int32, 8](0)
        comptime for i in range(8):
            var down = head_key * key(top + row_of(thread, 0), rows_past[T](i))
            products[i] = down * key(left + column_of(thread, 0), columns_past[T](i))
        return self.dropout.factors(products)

    @always_inline
    def has_padding[T: Thread](self, thread: T, row: Int, first_key: Int) -> Bool:
        """Return whether the mask hides any of 64 keys. Most tiles have no padding, and so skip `hide_padding`."""
        var found = Float32(0)
        comptime for half in range(2):
            var key = first_key + 32 * half + thread.index() % 32
            var last = item[DType.int32](self.last_query, row * self.time + min(key, self.time - 1))[]
            found = 1 if last < Int32(self.time - 1) else found
        return lanes_reduce[32, largest=True](thread, found) > 0

    @always_inline
    def hide_padding[
        T: Thread, //, rows_are_keys: Bool = False
    ](self, thread: T, var scores: Floats8, row: Int, top: Int, left: Int, hidden: Float32) -> Floats8:
        """Return 16 x 16 scores with `hidden` wherever the padding mask hides the key from the query."""
        var down, across = top + row_of(thread, 0), left + column_of(thread, 0)
        var first_key, first_query = down if rows_are_keys else across, Int32(across if rows_are_keys else down)
        var last_queries = item[DType.int32](self.last_query, row * self.time + first_key)
        comptime for i in range(8):
            comptime key = rows_past[T](i) if rows_are_keys else columns_past[T](i)
            comptime query = columns_past[T](i) if rows_are_keys else rows_past[T](i)
            var last = last_queries[unsafe_offset=key] if Int32(key) < Int32(self.time - first_key) else 0
            scores[i] = scores[i] if first_query + Int32(query) <= last else hidden
        return scores


@always_inline
def hide_future[
    T: Thread, //, rows_are_keys: Bool = False
](thread: T, var scores: Floats8, top: Int, left: Int) -> Floats8:
    var lead = Int32(left + column_of(thread, 0) - top - row_of(thread, 0))
    comptime for i in range(8):
        var ahead = lead + Int32(columns_past[T](i) - rows_past[T](i))
        scores[i] = HIDDEN if (ahead < 0 if rows_are_keys else ahead > 0) else scores[i]
    return scores

"""The optimiser's update on flat buffers. One pass computes the gradient's norm, and a second does all of AdamW.

The second pass clips, updates, and casts the weights for the matmuls. If the norm is not finite, it changes nothing.
Muon takes all matrices of one shape at once. backends/optim/update.py defines both rules.
"""

from std.math import align_up, ceildiv, sqrt
from std.sys import size_of

from .gpu import Bytes, Floats, Kernel, Launcher, Thread, Accumulator, divide, item, active_threads
from .matmul import multiply
from .problems import Form, Matmul
from .reductions import REDUCTION_BYTES, AddTotal, block_reduce, total_of

comptime F32 = DType.float32
comptime CHUNK = 2**14  # values for each block
comptime ALIGNMENT = 64  # each parameter in a flat buffer starts at a multiple of this
comptime NEWTON_SCHULZ_STEPS = 5
comptime QUINTIC = SIMD[DType.float64, 4](3.4445, -4.7750, 2.0315, 0)


@always_inline
def read[dtype: DType = F32](address: Int, index: Int) -> Floats[4]:
    return item[dtype](address, index).unsafe_load[width=4, alignment=4 * size_of[dtype]()]().cast[F32]()


@always_inline
def write[dtype: DType = F32](address: Int, index: Int, values: Floats[4]):
    item[dtype](address, index).unsafe_store[alignment=4 * size_of[dtype]()](values.cast[dtype]())


@fieldwise_init
struct Squares(Kernel):
    comptime shared_bytes = REDUCTION_BYTES
    var partials: Int
    var gradient: Int

    @always_inline
    def run[T: Thread](self, thread: T, shared: Bytes):
        var sums, turn = SIMD[Accumulator[T], 4](0), 0
        for first in range(4 * thread.index(), CHUNK, 16 * active_threads[T]):
            comptime for i in range(4):
                var values = read(self.gradient, thread.block() * CHUNK + first + 4 * active_threads[T] * i)
                sums += (values * values).cast[Accumulator[T]]()
        var total = block_reduce(thread, shared, turn, sums.reduce_add().cast[F32]())
        if thread.index() == 0:
            item[F32](self.partials, thread.block())[] = total


def add_squares[L: Launcher](mut gpu: L, total: Int, gradient: Int, count: Int) raises:
    var partials = gpu.reserve(4 * count // CHUNK)
    gpu.launch(count // CHUNK, Squares(partials, gradient))
    gpu.launch(1, AddTotal(total, partials, count // CHUNK))


@fieldwise_init
struct Group(ImplicitlyCopyable):
    """Parameters that share an update rule. `controls` holds its settings, in the order that traces/update.py gives."""

    var weight: Int
    var gradient: Int
    var mean: Int
    var square: Int
    var cast: Int
    var controls: Int
    var squares: Int  # the sum of squares of the whole model's gradient

    @always_inline
    def control(self, index: Int) -> Float32:
        return item[F32](self.controls, index)[]

    @always_inline
    def is_finite(self) -> Bool:
        return item[F32](self.squares)[] <= Float32.MAX_FINITE

    @always_inline
    def clipping(self) -> Float32:
        return 1 / max(sqrt(item[F32](self.squares)[]) / self.control(2), 1)

    @always_inline
    def apply_update[dtype: DType](self, index: Int, weight: Floats[4], direction: Floats[4]):
        var updated = weight - self.control(0) * (direction + self.control(1) * weight)
        write(self.weight, index, updated)
        comptime if dtype != F32:
            if self.cast:
                write[dtype](self.cast, index, updated)


@fieldwise_init
struct AdamW[dtype: DType](Kernel):
    comptime CHUNK = 2**11
    var group: Group

    @always_inline
    def run[T: Thread](self, thread: T, shared: Bytes):
        ref group = self.group
        var beta1, beta2, eps = group.control(3), group.control(4), group.control(5)
        var one_minus_beta1, one_minus_beta2 = group.control(9), group.control(10)
        var mean_correction, square_correction, clipping, is_finite = (
            group.control(7),
            group.control(8),
            group.clipping(),
            group.is_finite(),
        )
        for i in range(
            thread.block() * Self.CHUNK + 4 * thread.index(), (thread.block() + 1) * Self.CHUNK, 4 * active_threads[T]
        ):
            if is_finite:
                var gradient, weight = read(group.gradient, i) * clipping, read(group.weight, i)
                var mean = beta1 * read(group.mean, i) + one_minus_beta1 * gradient
                var square = beta2 * read(group.square, i) + one_minus_beta2 * gradient * gradient
                write(group.mean, i, mean)
                write(group.square, i, square)
                group.apply_update[Self.dtype](
                    i, weight, mean * mean_correction / (sqrt(square * square_correction) + eps)
                )


@fieldwise_init
struct MuonPass[dtype: DType, number: Int](Kernel):
    """Muon's three elementwise passes: 0 is the momentum, 1 divides by each matrix's norm, and 2 applies the update."""

    comptime shared_bytes = REDUCTION_BYTES
    var group: Group
    var x: Int
    var partials: Int
    var size: Int  # the number of values in a matrix, rounded up to the alignment

    @always_inline
    def run[T: Thread](self, thread: T, shared: Bytes):
        ref group = self.group
        var chunks = ceildiv(self.size, CHUNK)
        var matrix, chunk = divide(thread.block(), chunks)
        var momentum, factor, sums, turn = group.control(3), group.control(4), SIMD[Accumulator[T], 4](0), 0
        var one_minus_momentum = group.control(5)
        var is_finite, start = group.is_finite(), matrix * self.size + chunk * CHUNK
        comptime if Self.number == 0:
            factor = group.clipping()
        elif Self.number == 1:
            factor = 1 / max(sqrt(total_of(thread, shared, self.partials + 4 * matrix * chunks, chunks)), 1e-12)
        for i in range(start + 4 * thread.index(), min(start + CHUNK, (matrix + 1) * self.size), 4 * active_threads[T]):
            comptime if Self.number == 0:
                var gradient = read(group.gradient, i) * factor
                var mean = momentum * read(group.mean, i) + one_minus_momentum * gradient
                var nesterov = momentum * mean + one_minus_momentum * gradient
                sums += (nesterov * nesterov).cast[Accumulator[T]]()
                write[Self.dtype](self.x, i, nesterov)
                if is_finite:
                    write(group.mean, i, mean)
            elif Self.number == 1:
                write[Self.dtype](self.x, i, read[Self.dtype](self.x, i) * factor)
            else:
                if is_finite:
                    group.apply_update[Self.dtype](i, read(group.weight, i), read[Self.dtype](self.x, i) * factor)
        comptime if Self.number == 0:
            var total = block_reduce(thread, shared, turn, sums.reduce_add().cast[F32]())
            if thread.index() == 0:
                item[F32](self.partials, thread.block())[] = total


def muon[L: Launcher, //, dtype: DType](mut gpu: L, group: Group, count: Int, rows: Int, columns: Int) raises:
    var size, side, is_tall = align_up(rows * columns, ALIGNMENT), min(rows, columns), rows > columns
    var blocks, square = count * ceildiv(size, CHUNK), align_up(side * side, ALIGNMENT)
    var start, other = gpu.reserve(size_of[dtype]() * count * size), gpu.reserve(size_of[dtype]() * count * size)
    var gram, polynomial = gpu.reserve(size_of[dtype]() * count * square), gpu.reserve(
        size_of[dtype]() * count * square
    )
    var x, partials = start, gpu.reserve(4 * blocks)
    gpu.launch(blocks, MuonPass[dtype, 0](group, x, partials, size))
    gpu.launch(blocks, MuonPass[dtype, 1](group, x, partials, size))
    for _ in range(NEWTON_SCHULZ_STEPS):
        var first = Matmul(gram, x, x, side, side, max(rows, columns), 0, 0, count, square, size, size, 1, 0)
        if is_tall:
            multiply[Form(dtype, True), batched=True](gpu, first)
        else:
            multiply[Form(dtype, False, True), batched=True](gpu, first)
        var second = Matmul(
            polynomial, gram, gram, side, side, side, 0, gram, count, square, square, square, QUINTIC[2], QUINTIC[1]
        )
        multiply[Form(dtype, adds=True), batched=True](gpu, second)
        var third = Matmul(other, x, polynomial, rows, columns, side, 0, x, count, size, size, square, 1, QUINTIC[0])
        if not is_tall:
            third.left, third.right, third.left_step, third.right_step = polynomial, x, square, size
        multiply[Form(dtype, adds=True), batched=True](gpu, third)
        swap(x, other)
    gpu.launch(blocks, MuonPass[dtype, 2](group, x, partials, size))

"""Everything that follows an FP8 matmul's sums, done while they are still on the chip, or else in one pass over them.

In order: the operands' scales, the bias, the activation or its derivative, dropout and the residual add. The result can
be stored in 16 or 32 bits, in FP8, and in FP8 transposed, since a weight's gradient sums over the tokens and an FP8
matmul needs that dimension innermost. The same code casts a tensor that no matmul made. Widths are multiples of 16.

A warp finishes one tile at a time. Each of its threads has eight columns of adjacent rows, so it can store both layouts
from its own registers.

Scaling is delayed. A scale comes from earlier steps, and each cast records its largest magnitude (amax) for later ones.
A sample of the tiles also counts the values that saturate or are flushed to zero.
"""

from std.atomic import Atomic, Ordering
from std.math import ceildiv
from std.memory import bitcast
from std.sys import is_nvidia_gpu, llvm_intrinsic, size_of

from .activation import activated
from .gpu import THREADS, Bytes, Floats, Floats8, Global, Kernel, Thread, divide, item
from .problems import NO_DROPOUT, Dropout
from .reductions import lanes_reduce

comptime FP8 = DType.float8_e4m3fn
comptime F32 = DType.float32
comptime LARGEST, FLUSHED = Float32(448), Float32(1) / 1024  # e4m3's limit, and the most that rounds to zero
comptime SCALE, AMAX, COUNTS, STATE_WORDS = 0, 1, 2, 8  # the 32-bit words of a copy's state, as in running/scales.py
comptime SAMPLED_VALUES = 2**15
comptime TILE_ROWS, TILE_COLUMNS = 32, 64  # a column of 32 rows in FP8 fills one sector of the cache
comptime PADDING = 16  # an FP8 matmul needs the length of its sums to be a multiple of this
comptime FourRows = Floats[32]  # of eight columns


@always_inline
def to_fp8[count: SIMDLength, //, format: DType](var scaled: Floats[count]) -> SIMD[DType.uint8, count]:
    """Cast with saturation, as NVIDIA's instruction does. NaN stays NaN, so that a bad step is still skipped."""
    comptime if not is_nvidia_gpu():
        comptime limit = Floats[count](LARGEST if format == FP8 else 57344)
        scaled = scaled.gt(limit).select(limit, scaled)
        scaled = scaled.lt(-limit).select(-limit, scaled)
    return bitcast[DType.uint8](scaled.cast[format]())


@always_inline
def by_column(rows: SIMD[DType.uint8, 32]) -> SIMD[DType.uint32, 8]:
    """Transpose four rows of eight bytes."""
    var first, second = rows.slice[8](), rows.slice[8, offset=8]()
    var third, fourth = rows.slice[8, offset=16](), rows.slice[8, offset=24]()
    var upper = bitcast[DType.uint16, 8](first.interleave(second))
    var lower = bitcast[DType.uint16, 8](third.interleave(fourth))
    return bitcast[DType.uint32, 8](upper.interleave(lower))


@always_inline
def for_four_rows(columns: Floats8) -> FourRows:
    return rebind[FourRows](columns.join(columns).join(columns.join(columns)))


struct Steps(TrivialRegisterPassable):
    """An epilogue's steps. They are fixed at compile time, since a kernel with all would run out of registers."""

    var result: DType  # a result in fp32 is added to another matrix
    var activation: StaticString
    var backward: Bool  # the activation's derivative is applied, and not itself
    var biased: Bool
    var drops: Bool
    var stores: Bool  # in the type `result`
    var casts: Bool  # to FP8, in `format`
    var format: DType

    def __init__(
        out self,
        result: DType = DType.bfloat16,
        activation: StaticString = "none",
        *,
        backward: Bool = False,
        biased: Bool = False,
        drops: Bool = False,
        stores: Bool = False,
        casts: Bool = False,
        format: DType = FP8,
    ):
        self.result, self.activation, self.backward, self.biased = result, activation, backward, biased
        self.drops, self.stores, self.casts, self.format = drops, stores, casts, format

    def is_plain(self) -> Bool:
        """Return whether a matmul's sums are only scaled, or in a weight's gradient also added to their own result."""
        var adds_another = self.result == F32 and not self.backward
        return self.activation == "none" and not (self.biased or self.drops or self.casts or adds_another)


trait Source(ImplicitlyCopyable):
    """Where a tile's sums are."""

    comptime dtype: DType

    def eight(self, down: Int, across: Int) -> SIMD[Self.dtype, 8]:
        """Return eight adjacent sums. The position is within the tile."""
        ...


@fieldwise_init
struct InMemory[source_type: DType](Source):
    comptime dtype = Self.source_type
    var corner: Global[Self.dtype]
    var last_row: Int  # the rows after it read it again
    var stride: Int

    @always_inline
    def eight(self, down: Int, across: Int) -> SIMD[Self.dtype, 8]:
        var row = min(Int32(down), Int32(self.last_row))
        return self.corner.unsafe_load[width=8, alignment=16](Int(row * Int32(self.stride) + Int32(across)))


@fieldwise_init
struct Factors(ImplicitlyCopyable):
    """What a thread keeps from one tile to the next."""

    var of_sums: Float32
    var of_cast: Float32
    var scale: Float32  # of the FP8 result
    var amax: Float32  # after scaling


@fieldwise_init
struct Tally(ImplicitlyCopyable):
    """A thread's statistics of one tile, after scaling."""

    var column_sums: Floats8
    var counts: SIMD[DType.int32, 4]  # the values that are not zero, that saturate, and that are not flushed


@fieldwise_init
struct Epilogue[steps: Steps](ImplicitlyCopyable):
    comptime activates = Self.steps.activation != "none" and not Self.steps.backward
    comptime differentiates = Self.steps.activation != "none" and Self.steps.backward
    comptime adds = Self.steps.result == F32

    var m: Int
    var n: Int
    var left_state: Int
    var right_state: Int
    var bias: Int
    var other: Int  # of the result's shape and type: the activation's input for its derivative, or else the addend
    var dropout: Dropout
    var result: Int  # with an activation, this gets its input, which the backward pass needs
    var state: Int  # of the FP8 result
    var values: Int
    var transposed: Int  # (n, m), with m padded by zeros
    var partials: Int  # if set, this gets the column sums of each tile that is cast, for the gradient of a bias

    @staticmethod
    def of_cast(m: Int, n: Int, state: Int, values: Int, transposed: Int, dropout: Dropout = NO_DROPOUT) -> Self:
        return Self(m, n, 0, 0, 0, 0, dropout, 0, state, values, transposed, 0)

    @staticmethod
    def of_matmul(
        m: Int, n: Int, left_state: Int, right_state: Int, result: Int, bias: Int = 0, added: Int = 0
    ) -> Self:
        return Self(m, n, left_state, right_state, bias, added, NO_DROPOUT, result, 0, 0, 0, 0)

    @always_inline
    def start(self) -> Factors:
        @always_inline
        def scale(state: Int) -> Float32:
            return item[F32](state, SCALE)[] if state else 1

        return Factors(scale(self.left_state) * scale(self.right_state), 1 / scale(self.state), scale(self.state), 0)

    @always_inline
    def has_row[usual: Bool](self, row: Int, further: Int) -> Bool:
        return usual or Int32(further) < Int32(self.m - row)

    @always_inline
    def store_result[usual: Bool](self, values: FourRows, row: Int, column: Int):
        var result = item[Self.steps.result](self.result, row * self.n + column)
        var rounded = values.cast[Self.steps.result]()
        comptime for i in range(4):
            if self.has_row[usual](row, i):
                result.unsafe_store[alignment=16](i * self.n, rounded.slice[8, offset=8 * i]())

    @always_inline
    def apply[usual: Bool](self, sums: FourRows, other: FourRows, row: Int, column: Int, factors: Factors) -> FourRows:
        """Take sums through every step before the cast, and store the result."""
        var values = sums * factors.of_sums
        comptime if Self.steps.biased:
            values += for_four_rows(item[F32](self.bias, column).unsafe_load[width=8, alignment=16]())
        comptime if Self.activates:
            self.store_result[usual](values, row, column)
            values = activated[Self.steps.activation](values)[0]
        elif Self.differentiates:
            values *= activated[Self.steps.activation](other)[1]
        comptime if Self.steps.drops:
            var keys = item[DType.int32](self.dropout.channels, column).unsafe_load[width=8, alignment=16]()
            comptime for i in range(4):
                var token_key = item[DType.int32](self.dropout.tokens, min(row + i, self.m - 1))[]
                var kept = self.dropout.factors(keys * token_key)
                values = values.insert[offset=8 * i](values.slice[8, offset=8 * i]() * kept)
        comptime if Self.adds:
            values += other
        comptime if Self.steps.stores and not Self.activates:
            self.store_result[usual](values, row, column)
        return values

    @always_inline
    def cast[
        usual: Bool
    ](self, values: FourRows, row: Int, column: Int, mut factors: Factors, mut tally: Tally) -> SIMD[DType.uint32, 8]:
        """Store the values in FP8 and take their statistics. Return each column's four bytes."""
        var scaled, largest = values, Floats8(0)
        comptime for i in range(4):
            var one_row = values.slice[8, offset=8 * i]() * (factors.of_cast if self.has_row[usual](row, i) else 0)
            scaled = scaled.insert[offset=8 * i](one_row)
            tally.column_sums += one_row
            largest = larger(largest, abs(one_row)) if i else abs(one_row)
        comptime for i in range(8):
            factors.amax = larger(factors.amax, largest[i])
        comptime if not usual:
            comptime for i in range(32):
                tally.counts += Floats[4](abs(scaled[i])).gt(Floats[4](0, LARGEST, FLUSHED, 0)).cast[DType.int32]()
        var bytes = to_fp8[Self.steps.format](scaled)
        var words, to = bitcast[DType.uint32, 8](bytes), item[DType.uint32](self.values + row * self.n + column)
        comptime for i in range(4):
            if self.has_row[usual](row, i):
                to.unsafe_store[alignment=8](i * (self.n >> 2), words.slice[2, offset=2 * i]())
        return by_column(bytes)

    @always_inline
    def finish_block[
        S: Source, //, rows: Int, usual: Bool
    ](self, source: S, top: Int, left: Int, down: Int, across: Int, mut factors: Factors, mut tally: Tally):
        """Finish one thread's `rows` rows of eight columns.

        A `usual` tile has all its rows and is not sampled. Its code then has no branch, so all its loads overlap.
        """
        var row, column = top + down, left + across
        var others = item[Self.steps.result](self.other, row * self.n + column)
        var sums, other = SIMD[S.dtype, 8 * rows](0), SIMD[Self.steps.result, 8 * rows](0)
        comptime for i in range(rows):  # start all the loads before the first one is needed
            sums = sums.insert[offset=8 * i](source.eight(down + i, across))
            comptime if Self.differentiates or Self.adds:
                comptime is_optional = Self.adds and Self.steps.backward  # a weight's gradient may be overwritten
                if self.has_row[usual](row, i) and (not is_optional or self.other != 0):
                    other = other.insert[offset=8 * i](others.unsafe_load[width=8, alignment=16](i * self.n))
        var columns = Array[SIMD[DType.uint32, 8], rows // 4](fill=0)
        comptime for i in range(0, rows, 4):
            var four = sums.slice[32, offset=8 * i]().cast[F32]()
            var its_other = other.slice[32, offset=8 * i]().cast[F32]()
            var values = self.apply[usual](four, its_other, row + i, column, factors)
            comptime if Self.steps.casts:
                columns[i // 4] = self.cast[usual](values, row + i, column, factors, tally)
        var padded = (self.m + PADDING - 1) & -PADDING
        if Self.steps.casts and (usual or row < padded):
            var to = item[DType.uint32](self.transposed + column * padded + row)
            comptime for j in range(8):
                var words = SIMD[DType.uint32, rows // 4](0)
                comptime for i in range(rows // 4):
                    words[i] = columns[i][j]
                to.unsafe_store[alignment=rows](j * (padded >> 2), words)

    @always_inline
    def finish[
        T: Thread, S: Source, //, rows: Int = TILE_ROWS
    ](self, thread: T, source: S, top: Int, left: Int, right: Int, mut factors: Factors):
        """Finish a warp's tile, without any columns from `right` on."""
        if top >= self.m or left >= right:
            return
        var lane, tally, is_sampled = thread.index() % T.warp, Tally(0, 0), self.is_sampled[rows](top, left)
        for chunk in range(8 if T.warp == 1 else 1):  # a CPU's one thread does the work of every lane
            var across = 8 * (chunk + (lane & 7))
            tally.column_sums = 0
            for quarter in range(4 if T.warp == 1 else 1):
                var down = (quarter + (lane >> 3)) * (rows // 4)
                if left + across >= right:
                    continue
                if top + rows <= self.m and not is_sampled:
                    self.finish_block[rows // 4, True](source, top, left, down, across, factors, tally)
                else:
                    self.finish_block[rows // 4, False](source, top, left, down, across, factors, tally)
            if Self.steps.casts and self.partials:
                comptime for i in range(8):
                    tally.column_sums[i] = lanes_reduce[T.warp, min(8, T.warp)](thread, tally.column_sums[i])
                if lane < 8 and left + across < right:
                    var to = item[F32](self.partials, divide(top, rows)[0] * self.n + left + across)
                    to.unsafe_store[alignment=16](tally.column_sums * factors.scale)
        if is_sampled:
            tally.counts[2] = tally.counts[0] - tally.counts[2]
            comptime for i in range(3):
                var count = lanes_reduce[T.warp](thread, Float32(tally.counts[i]))
                if lane == 0:
                    _ = Atomic.fetch_add[ordering=Ordering.RELAXED](self.word(COUNTS + i), UInt32(count))

    @always_inline
    def is_sampled[rows: Int](self, top: Int, left: Int) -> Bool:
        var down, across = divide(self.m + rows - 1, rows)[0], divide(self.n + TILE_COLUMNS - 1, TILE_COLUMNS)[0]
        var spacing = divide(down * across, SAMPLED_VALUES // (rows * TILE_COLUMNS))[0] | 1
        # Adding the row samples every band of columns, whatever the spacing is.
        var number = divide(top, rows)[0] * (across + 1) + divide(left, TILE_COLUMNS)[0]
        return Self.steps.casts and divide(number, spacing)[1] == 0

    @always_inline
    def word(self, index: Int) -> Pointer[UInt32, MutUntrackedOrigin]:
        return Pointer[UInt32, MutUntrackedOrigin](unsafe_from_address=self.state + 4 * index)

    @always_inline
    def record_amax[T: Thread](self, thread: T, factors: Factors):
        comptime if Self.steps.casts:
            var amax = factors.amax * factors.scale
            comptime for bit in range(5 if T.warp > 1 else 0):
                amax = larger(amax, thread.shuffle_xor(amax, 1 << bit))
            var bits = bitcast[DType.uint32](amax)  # they are ordered as the magnitudes are, and NaN's are the largest
            if thread.index() % T.warp == 0 and bits > self.word(AMAX)[]:  # most warps can skip the atomic
                Atomic.max[ordering=Ordering.RELAXED](self.word(AMAX), bits)

    @always_inline
    def prefetch[T: Thread](self, thread: T, top: Int, left: Int, columns: Int):
        """Start to load what a warp's row of tiles will read."""
        comptime size = size_of[Self.steps.result]()
        var row = top + thread.index() % TILE_ROWS
        if (Self.differentiates or Self.adds) and row < self.m:
            for column in range(left, min(self.n, left + columns), 128 // size):
                thread.prefetch(self.other + (row * self.n + column) * size)


@always_inline
def larger[count: SIMDLength](a: Floats[count], b: Floats[count]) -> Floats[count]:
    """Return the maximum, or NaN if either is."""
    return llvm_intrinsic["llvm.maximum", Floats[count], has_side_effect=False](a, b)


comptime Cast = Epilogue[Steps(casts=True)]
comptime NO_CAST = Cast.of_cast(0, 0, 0, 0, 0)


@fieldwise_init
struct EpiloguePass[source_type: DType, steps: Steps](Kernel):
    """Runs the epilogue on a matrix in memory. A block takes four tiles, one above another."""

    comptime TILES = THREADS // 32
    comptime resident = 4
    var epilogue: Epilogue[Self.steps]
    var source: Int

    def blocks(self) -> Int:
        return ceildiv(self.epilogue.m, Self.TILES * TILE_ROWS) * ceildiv(self.epilogue.n, TILE_COLUMNS)

    @always_inline
    def run[T: Thread](self, thread: T, shared: Bytes):
        var m, n, factors = self.epilogue.m, self.epilogue.n, self.epilogue.start()
        var down, across = divide(thread.block(), divide(n + TILE_COLUMNS - 1, TILE_COLUMNS)[0])
        for warp in range(thread.index() // 32, Self.TILES, Self.TILES if T.warp > 1 else 1):
            var top, left = (down * Self.TILES + warp) * TILE_ROWS, across * TILE_COLUMNS
            var source = InMemory(item[Self.source_type](self.source, top * n + left), m - 1 - top, n)
            self.epilogue.finish(thread, source, top, left, n, factors)
        self.epilogue.record_amax(thread, factors)

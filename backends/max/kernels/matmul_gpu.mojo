"""Matrix matmuls on a GPU, with either side transposed in place, so that a weight's gradient copies nothing.

`Tiled` is the textbook kernel: shared tiles and scalar multiply-adds, in any precision. `MatrixUnits` takes 16-bit
values, and needs NVIDIA's sm_80 or later or AMD's RDNA4. Both add in fp32, and take any sizes.
"""

from std.math import ceildiv
from std.sys import size_of

from .decoding_gpu import matvec_on_gpu
from .fragments import Matrix, Tile, multiply_add
from .gpu import THREADS, Arguments, Kernel, Launcher, Shared, Sums, Thread, arguments
from .tiles import MATVEC_ROWS


@always_inline
def operand[dtype: DType, depth_is_inner: Bool](address: Int, count: Int, depth: Int) -> Matrix[dtype]:
    return Matrix[dtype](address, count, depth, depth) if depth_is_inner else Matrix[dtype](
        address, depth, count, count
    )


struct Tiled[dtype: DType, left_transposed: Bool, right_transposed: Bool](Kernel):
    """A block makes 64 x 64 results, and a thread 8 x 4 of them."""

    comptime SIDE = 64
    comptime DEPTH = 16
    comptime STRIDE = Self.SIDE + 4
    comptime RESTART = 256  # one running sum over a whole vocabulary would be less exact than the vendor's
    comptime shared_bytes = 2 * 4 * Self.DEPTH * Self.STRIDE

    @staticmethod
    @always_inline
    def stage[
        T: Thread, //, depth_is_inner: Bool
    ](thread: T, tile: Shared[DType.float32], address: Int, count: Int, depth: Int, first: Int, start: Int):
        """Into (DEPTH, SIDE), with neighbouring threads reading neighbouring values."""
        var source = operand[Self.dtype, depth_is_inner](address, count, depth)
        comptime for round in range(Self.SIDE * Self.DEPTH // THREADS):
            var index = round * THREADS + thread.index()
            var i = index // Self.DEPTH if depth_is_inner else index % Self.SIDE
            var k = index % Self.DEPTH if depth_is_inner else index // Self.SIDE
            var value = source.get(first + i, start + k) if depth_is_inner else source.get(start + k, first + i)
            tile[unsafe_offset=k * Self.STRIDE + i] = value.cast[DType.float32]()

    @staticmethod
    @always_inline
    def run[T: Thread](thread: T, shared: Shared[DType.uint8], given: Arguments):
        var m, n, depth = Int(given[3]), Int(given[4]), Int(given[5])
        var top = thread.block() // ceildiv(n, Self.SIDE) * Self.SIDE
        var left = thread.block() % ceildiv(n, Self.SIDE) * Self.SIDE
        var row, column = thread.index() // 16 * 8, thread.index() % 16 * 4
        var a = shared.unsafe_bitcast[Float32]()
        var b = a.unsafe_offset(Self.DEPTH * Self.STRIDE)
        var totals = Array[SIMD[DType.float32, 4], 8](fill=0)
        for restart in range(0, depth, Self.RESTART):
            var sums = Array[SIMD[DType.float32, 4], 8](fill=0)
            for start in range(restart, min(depth, restart + Self.RESTART), Self.DEPTH):
                thread.barrier()
                Self.stage[not Self.left_transposed](thread, a, Int(given[1]), m, depth, top, start)
                Self.stage[Self.right_transposed](thread, b, Int(given[2]), n, depth, left, start)
                thread.barrier()
                comptime for k in range(Self.DEPTH):
                    var factors = a.unsafe_load[width=8, alignment=16](k * Self.STRIDE + row)
                    var values = b.unsafe_load[width=4, alignment=16](k * Self.STRIDE + column)
                    comptime for i in range(8):
                        sums[i] = values.fma(factors[i], sums[i])
            comptime for i in range(8):
                totals[i] += sums[i]
        var c = Matrix[Self.dtype](Int(given[0]), m, n, n)
        comptime for i in range(32):
            if top + row + i // 4 < m and left + column + i % 4 < n:
                c.at(top + row + i // 4, left + column + i % 4)[] = totals[i // 4][i % 4].cast[Self.dtype]()


struct MatrixUnits[dtype: DType, left_transposed: Bool, right_transposed: Bool, aligned: Bool](Kernel):
    """A block makes 128 x 128 results, and each of its warps 64 x 64."""

    comptime SIDE = 128
    comptime DEPTH = 32
    comptime Side[depth_is_inner: Bool] = Tile[
        Self.dtype,
        Self.SIDE if depth_is_inner else Self.DEPTH,
        Self.DEPTH if depth_is_inner else Self.SIDE,
        Self.aligned,
    ]
    comptime Left = Self.Side[not Self.left_transposed]
    comptime Right = Self.Side[Self.right_transposed]
    comptime shared_bytes = Self.Left.bytes + Self.Right.bytes

    @staticmethod
    @always_inline
    def run[T: Thread](thread: T, shared: Shared[DType.uint8], given: Arguments):
        comptime a_inner = not Self.left_transposed
        comptime b_inner = Self.right_transposed
        var m, n, depth = Int(given[3]), Int(given[4]), Int(given[5])
        var top = thread.block() // ceildiv(n, Self.SIDE) * Self.SIDE
        var left = thread.block() % ceildiv(n, Self.SIDE) * Self.SIDE
        var row, column = thread.index() // 64 * 64, thread.index() // 32 % 2 * 64
        var a, b = operand[Self.dtype, a_inner](Int(given[1]), m, depth), operand[Self.dtype, b_inner](
            Int(given[2]), n, depth
        )
        var a_tile = Self.Left(shared, 0)
        var b_tile = Self.Right(shared, Self.Left.bytes)
        var sums = Array[Sums, 16](fill=0)
        a_tile.fetch(thread, a, top if a_inner else 0, 0 if a_inner else top)
        b_tile.fetch(thread, b, left if b_inner else 0, 0 if b_inner else left)
        for next in range(Self.DEPTH, depth + Self.DEPTH, Self.DEPTH):
            thread.barrier()
            a_tile.show(thread)
            b_tile.show(thread)
            thread.barrier()
            a_tile.fetch(thread, a, top if a_inner else next, next if a_inner else top)
            b_tile.fetch(thread, b, left if b_inner else next, next if b_inner else left)
            comptime for k in range(0, Self.DEPTH, 16):
                var rights = Array[SIMD[Self.dtype, 8], 4](fill=0)
                comptime for j in range(4):
                    rights[j] = b_tile.fragment[not b_inner, right=True](thread, column + 16 * j, k)
                comptime for i in range(4):
                    var factor = a_tile.fragment[not a_inner](thread, row + 16 * i, k)
                    comptime for j in range(4):
                        sums[4 * i + j] = multiply_add(thread, factor, rights[j], sums[4 * i + j])
        var c = Matrix[Self.dtype](Int(given[0]), m, n, n)
        comptime for i in range(16):
            c.store[Self.aligned](thread, top + row + i // 4 * 16, left + column + i % 4 * 16, sums[i])


def multiply_on_gpu[
    L: Launcher, //, dtype: DType, left_transposed: Bool, right_transposed: Bool, tiled: Bool
](gpu: L, c: Int, a: Int, b: Int, m: Int, n: Int, depth: Int) raises:
    var given = arguments(c, a, b, m, n, depth)
    comptime if right_transposed and not (left_transposed or tiled):
        if m <= MATVEC_ROWS:
            return matvec_on_gpu[dtype](gpu, c, a, b, m, n, depth)
    comptime if tiled or size_of[dtype]() > 2:
        comptime K = Tiled[dtype, left_transposed, right_transposed]
        gpu.launch[K](ceildiv(m, K.SIDE) * ceildiv(n, K.SIDE), given)
    else:
        var aligned = (n | (m if left_transposed else depth) | (depth if right_transposed else n)) % 8 == 0
        comptime for variant in range(2):
            comptime K = MatrixUnits[dtype, left_transposed, right_transposed, variant == 1]
            if (aligned and (a | b | c) % 16 == 0) == (variant == 1):
                gpu.launch[K](ceildiv(m, K.SIDE) * ceildiv(n, K.SIDE), given)

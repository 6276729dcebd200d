"""Our GPU kernels on 128 CPU threads, with each warp instruction written out from its maker's manual.

The layouts are the PTX ISA's for ldmatrix and mma.m16n8k16, and RDNA4's for v_wmma_f32_16x16x16 in wave32.
"""

from kernels.attention_gpu import attend_on_gpu
from kernels.decoding_gpu import AttendCache
from kernels.gpu import Arguments, Kernel, Launcher, Shared, Sums, Thread
from kernels.matmul_gpu import multiply_on_gpu
from kernels.rows_gpu import Loss, Norm, NormGradients
from kernels.sums_gpu import sum_columns_on_gpu
from kernels.tiles import at
from std.ffi import external_call

# Offsets into the team's memory, which the test allocates. Barrier 4 is the block's, and 0 to 3 are the warps'.
comptime BARRIER_BYTES = 64
comptime MAILBOXES = 1024
comptime SHARED = 16384
comptime SHARED_LIMIT = 48 * 1024


@fieldwise_init
struct Emulated[is_radeon: Bool](Launcher, Thread):
    comptime radeon = Self.is_radeon
    var team: Int
    var thread: Int
    var number: Int

    def index(self) -> Int:
        return self.thread

    def block(self) -> Int:
        return self.number

    def wait(self, barrier: Int):
        _ = external_call["pthread_barrier_wait", Int32](self.team + barrier * BARRIER_BYTES)

    def barrier(self):
        self.wait(4)

    def mailbox(self, lane: Int) -> Pointer[Float32, MutUntrackedOrigin]:
        return at[DType.float32](self.team + MAILBOXES + 64 * (self.thread // 32 * 32 + lane))

    @no_inline
    def post(self, a: Sums, b: Sums):
        self.wait(self.thread // 32)
        self.mailbox(self.thread % 32).unsafe_store(a.join(b))
        self.wait(self.thread // 32)

    def read(self, lane: Int, slot: Int) -> Float32:
        return self.mailbox(lane)[unsafe_offset=slot]

    def shuffle_xor(self, value: Float32, mask: Int) -> Float32:
        self.post(value, 0)
        return self.read(self.thread % 32 ^ mask, 0)

    @no_inline
    def ldmatrix[dtype: DType, //, transposed: Bool](self, row: Shared[dtype]) -> SIMD[dtype, 8]:
        """Lanes 8i to 8i + 7 name the rows of matrix i. Each lane gets two neighbours from each matrix."""
        self.post(row.unsafe_load[width=8, alignment=16]().cast[DType.float32](), 0)
        var values = Sums(0)
        for i in range(8):
            var r, c = self.thread % 32 // 4, self.thread % 4 * 2 + i % 2
            values[i] = self.read(i // 2 * 8 + c, r) if transposed else self.read(i // 2 * 8 + r, c)
        return values.cast[dtype]()

    @no_inline
    def mma[dtype: DType](self, a: SIMD[dtype, 8], b: SIMD[dtype, 4], c: SIMD[DType.float32, 4]) -> type_of(c):
        self.post(a.cast[DType.float32](), rebind[Sums](b.join(b).cast[DType.float32]()))
        var d = c
        for i in range(4):
            var row, column = self.thread % 32 // 4 + i // 2 * 8, self.thread % 4 * 2 + i % 2
            for k in range(16):
                var left = self.read(row % 8 * 4 + k % 8 // 2, k // 8 * 4 + row // 8 * 2 + k % 2)
                d[i] += left * self.read(column * 4 + k % 8 // 2, 8 + k // 8 * 2 + k % 2)
        return d

    @no_inline
    def wmma[dtype: DType](self, a: SIMD[dtype, 8], b: SIMD[dtype, 8], c: Sums) -> Sums:
        self.post(a.cast[DType.float32](), b.cast[DType.float32]())
        var d = c
        for i in range(8):
            var row, column = self.thread % 32 // 16 * 8 + i, self.thread % 16
            for k in range(16):
                d[i] += self.read(k // 8 * 16 + row, k % 8) * self.read(k // 8 * 16 + column, 8 + k % 8)
        return d

    def launch[K: Kernel](self, blocks: Int, arguments: Arguments) raises:
        comptime assert K.shared_bytes <= SHARED_LIMIT
        var shared = Shared[DType.uint8](unsafe_from_address=self.team + SHARED)
        for number in range(blocks):
            for i in range(self.thread, K.shared_bytes, 128):
                shared[unsafe_offset=i] = 255  # a NaN, so that reading what was never written shows
            self.barrier()
            K.run(Self(self.team, self.thread, number), shared, arguments)
            self.barrier()


@export
def start_team(team: Int) abi("C"):
    for barrier in range(5):
        var count = Int32(128 if barrier == 4 else 32)
        _ = external_call["pthread_barrier_init", Int32](team + barrier * BARRIER_BYTES, 0, count)


def run[radeon: Bool](gpu: Emulated[radeon], kernel: Int, given: Arguments) raises:
    if kernel == 0:
        attend_on_gpu[DType.bfloat16, False](gpu, given)
    elif kernel == 1:
        attend_on_gpu[DType.bfloat16, True](gpu, given)
    elif kernel == 8:
        gpu.launch[AttendCache[DType.float32]](Int(given[11]), given)
    elif kernel == 9:
        sum_columns_on_gpu[DType.bfloat16, False](
            gpu, Int(given[0]), Int(given[1]), Int(given[2]), Int(given[3]), Int(given[4]), Int(given[5])
        )
    comptime for i in range(2):  # LayerNorm's form on whole vectors, and RMSNorm's at an odd width
        comptime width = 1032 if i == 0 else 13
        if kernel == 10 + i:
            gpu.launch[Norm[DType.bfloat16, width, i == 0]](Int(given[5]), given)
        elif kernel == 12 + i:
            gpu.launch[NormGradients[DType.bfloat16, width, i == 0, i == 0]](Int(given[8]), given)
        elif kernel == 14 + i:
            gpu.launch[Loss[DType.bfloat16, 4101, i == 1]](Int(given[3]), given)
    comptime for i in range(6):  # the three matmuls of a linear layer, on tensor cores and then tiled
        if kernel == 2 + i:
            multiply_on_gpu[DType.bfloat16 if i < 3 else DType.float32, i % 3 == 2, i % 3 == 0, False](
                gpu, Int(given[0]), Int(given[1]), Int(given[2]), Int(given[3]), Int(given[4]), Int(given[5])
            )


@export
def run_thread(team: Int, thread: Int, radeon: Int, kernel: Int, address: Int) abi("C") -> Int:
    var given = at[DType.int64](address).unsafe_load[width=16]()
    try:
        if radeon:
            run(Emulated[True](team, thread, 0), kernel, given)
        else:
            run(Emulated[False](team, thread, 0), kernel, given)
    except:
        return 1
    return 0

"""What the Hopper kernels share: tiles in the layout that TMA and wgmma need, and a ring buffer of such tiles."""

from .fp8_epilogue import Source
from .fragments import column_of, row_of
from .gpu import THREADS, Bytes, Floats, Coordinates, Shared, TensorMap, Thread

comptime PANEL = 64  # 64 columns of 16 bits are the 128 bytes that one swizzle covers
comptime MBARRIER_BYTES = 8


@always_inline
def coordinates(column: Int, part: Int, row: Int, batch: Int) -> Coordinates:
    return Coordinates(Int32(column), Int32(part), Int32(row), Int32(batch))


@always_inline
def begin_matmuls[T: Thread](thread: T):
    thread.order["wgmma.fence.sync.aligned;"]()


@always_inline
def end_matmuls[T: Thread](thread: T):
    thread.order["wgmma.commit_group.sync.aligned;"]()


@always_inline
def await_matmuls[T: Thread, //, but_the_last: Bool = False](thread: T):
    comptime if but_the_last:
        thread.order["wgmma.wait_group.sync.aligned 1;"]()
    else:
        thread.order["wgmma.wait_group.sync.aligned 0;"]()


@always_inline
def await_stores[T: Thread, //, but_the_last: Bool = False](thread: T):
    """Wait until the TMA stores have finished reading shared memory."""
    comptime if but_the_last:
        thread.order["cp.async.bulk.wait_group.read 1;"]()
    else:
        thread.order["cp.async.bulk.wait_group.read 0;"]()


@always_inline
def fence_for_tma[T: Thread](thread: T):
    thread.order["fence.proxy.async.shared::cta;"]()


@fieldwise_init
struct Panels[dtype: DType, rows: Int, columns: Int](ImplicitlyCopyable):
    """A tile in shared memory, as panels of 64 columns. The 16-byte pieces of each row are swizzled by its index."""

    comptime panel_bytes = 2 * Self.rows * PANEL
    comptime bytes = 2 * Self.rows * Self.columns

    var memory: Bytes  # aligned to 1,024

    @always_inline
    def load[T: Thread](self, thread: T, map: TensorMap, first: Coordinates, mbarrier: Bytes):
        comptime for panel in range(Self.columns // PANEL):
            var to = self.memory.unsafe_offset(panel * Self.panel_bytes)
            thread.load_box(to, map, first + coordinates(panel * PANEL, 0, 0, 0), mbarrier)

    @always_inline
    def descriptor[T: Thread, //, transposed: Bool, every: Int = 1](self, thread: T, depth: Int) -> Int64:
        """Return the wgmma descriptor of the 16 columns that start at `depth`, or if `transposed`, of those 16 rows.

        With `every`, it takes only one group of eight rows in that many.
        """
        var offset = 2 * PANEL * depth if transposed else depth // PANEL * Self.panel_bytes + 2 * (depth % PANEL)
        comptime SWIZZLE, EIGHT_ROWS, NEXT_PANEL = 1 << 62, (every * PANEL) << 32, (Self.panel_bytes // 16) << 16
        var start = thread.shared_address(self.memory) % 2**18  # in a cluster, the higher bits name the block
        var low = (start >> 4) + UInt32(NEXT_PANEL + offset // 16)
        return Int64(SWIZZLE | EIGHT_ROWS) | Int64(low)

    @always_inline
    def thread_pair[T: Thread](self, thread: T, i: Int) -> Shared[Self.dtype]:
        """Return the address for values `i` and `i + 1` of a thread's accumulators. Each warp has 16 rows."""
        var lane, piece = thread.index() % 32, i // 4
        var row = (thread.index() // 32 * 16) % Self.rows + row_of(thread, i % 4)
        var offset = piece // 8 * Self.panel_bytes + 2 * PANEL * row + 16 * (piece % 8 ^ lane // 4) + 4 * (lane % 4)
        return self.memory.unsafe_offset(offset).unsafe_bitcast[Scalar[Self.dtype]]()

    @always_inline
    def thread_values[T: Thread](self, thread: T) -> SIMD[Self.dtype, Self.columns // 2]:
        var values = SIMD[Self.dtype, Self.columns // 2](0)
        comptime for i in range(0, Self.columns // 2, 2):
            values = values.insert[offset=i](self.thread_pair(thread, i).unsafe_load[width=2, alignment=4]())
        return values

    @always_inline
    def stage[T: Thread, count: SIMDLength](self, thread: T, sums: Floats[count]):
        comptime for i in range(0, Self.columns // 2, 2):
            self.thread_pair(thread, i).unsafe_store[alignment=4](sums.slice[2, offset=i]().cast[Self.dtype]())

    @always_inline
    def warp_rows[T: Thread](self, thread: T, panel: Int) -> Bytes:
        var first_row = (thread.index() // 32 * 16) % Self.rows
        return self.memory.unsafe_offset(panel * Self.panel_bytes + 2 * PANEL * first_row)

    @always_inline
    def store[T: Thread, count: SIMDLength](self, thread: T, sums: Floats[count], map: TensorMap, first: Coordinates):
        """Store the warp's 16 rows of `sums` at `first`, by way of this tile. The map's box must have 16 rows."""
        self.stage(thread, sums)
        fence_for_tma(thread)
        thread.warp_barrier()
        if thread.index() % 32 == 0:
            comptime for panel in range(Self.columns // PANEL):
                thread.store_box(self.warp_rows(thread, panel), map, first + coordinates(panel * PANEL, 0, 0, 0))
            thread.order["cp.async.bulk.commit_group;"]()


@fieldwise_init
struct Staged(Source):
    """A warp's rows of one panel, from which an FP8 epilogue reads its sums."""

    comptime dtype = DType.bfloat16
    var memory: Bytes

    @always_inline
    def at(self, down: Int, across: Int) -> Shared[Self.dtype]:
        var offset = 2 * PANEL * down + (2 * across ^ 16 * (down & 7))
        return self.memory.unsafe_offset(offset).unsafe_bitcast[Scalar[Self.dtype]]()

    @always_inline
    def eight(self, down: Int, across: Int) -> SIMD[Self.dtype, 8]:
        return self.at(down, across).unsafe_load[width=8, alignment=16]()


@fieldwise_init
struct Ring[stages: Int, stage_bytes: Int](ImplicitlyCopyable):
    """A ring of stages that TMA fills while the warps read others. Each has a "full" mbarrier and an "empty" one."""

    comptime bytes = Self.stages * Self.stage_bytes
    comptime mbarrier_bytes = 2 * Self.stages * MBARRIER_BYTES

    var memory: Bytes
    var mbarriers: Bytes

    @always_inline
    def start[T: Thread](self, thread: T, reading_warps: Int):
        comptime for stage in range(Self.stages):
            thread.start_mbarrier(self.full(UInt32(stage)), 1)
            thread.start_mbarrier(self.empty(UInt32(stage)), reading_warps)
        fence_for_tma(thread)

    @always_inline
    def slot(self, step: UInt32) -> Int:
        return Int(step % UInt32(Self.stages))

    @always_inline
    def stage(self, step: UInt32, offset: Int = 0) -> Bytes:
        return self.memory.unsafe_offset(self.slot(step) * Self.stage_bytes + offset)

    @always_inline
    def full(self, step: UInt32) -> Bytes:
        return self.mbarriers.unsafe_offset(self.slot(step) * MBARRIER_BYTES)

    @always_inline
    def empty(self, step: UInt32) -> Bytes:
        return self.full(step).unsafe_offset(Self.stages * MBARRIER_BYTES)

    @always_inline
    def claim[T: Thread](self, thread: T, step: UInt32, bytes: Int = Self.stage_bytes) -> Bytes:
        """Wait until the stage is free, and return the mbarrier that the copies into it must signal."""
        thread.await_phase(self.empty(step), step // UInt32(Self.stages) % 2 ^ 1)
        thread.arrive_expecting(self.full(step), bytes)
        return self.full(step)

    @always_inline
    def await_full[T: Thread](self, thread: T, step: UInt32):
        thread.await_phase(self.full(step), step // UInt32(Self.stages) % 2)

    @always_inline
    def release[T: Thread, //, blocks: Int = 1](self, thread: T, step: UInt32):
        """Signal to all `blocks` blocks of the cluster that this warp has finished reading the stage."""
        thread.warp_barrier()
        if thread.index() % 32 < blocks:
            comptime if blocks == 1:
                thread.arrive(self.empty(step))
            else:
                thread.arrive_in(thread.index() % 32, self.empty(step))

"""A GPU as our kernels see it. They touch it only through these traits, so tests can run them on CPU threads."""

from max.gpu import MAX_THREADS_PER_BLOCK_METADATA, barrier, block_idx, thread_idx
from max.gpu.compute.mma import ld_matrix, mma
from max.gpu.host import DeviceContext
from max.gpu.primitives.warp import shuffle_xor
from std.memory import AddressSpace, bitcast, unsafe_stack_allocation
from std.sys import is_amd_gpu, llvm_intrinsic
from std.sys.info import _is_amd_rdna4
from std.utils import StaticTuple

comptime THREADS = 128  # four warps of 32
comptime Shared[dtype: DType] = Pointer[Scalar[dtype], MutUntrackedOrigin, address_space=AddressSpace.SHARED]
comptime Global[dtype: DType] = Pointer[Scalar[dtype], MutUntrackedOrigin, address_space=AddressSpace.GLOBAL]
comptime Sums = SIMD[DType.float32, 8]
comptime Arguments = SIMD[DType.int64, 16]  # addresses and sizes


trait Thread(ImplicitlyCopyable):
    """Each method is one instruction. A thread has NVIDIA's matrix instructions or, if `radeon`, RDNA4's."""

    comptime radeon: Bool

    def index(self) -> Int:
        ...

    def block(self) -> Int:
        ...

    def barrier(self):
        ...

    def shuffle_xor(self, value: Float32, mask: Int) -> Float32:
        ...

    def ldmatrix[dtype: DType, //, transposed: Bool](self, row: Shared[dtype]) -> SIMD[dtype, 8]:
        ...

    def mma[dtype: DType](self, a: SIMD[dtype, 8], b: SIMD[dtype, 4], c: SIMD[DType.float32, 4]) -> type_of(c):
        ...

    def wmma[dtype: DType](self, a: SIMD[dtype, 8], b: SIMD[dtype, 8], c: Sums) -> Sums:
        ...


trait Kernel:
    comptime shared_bytes: Int
    comptime resident: Int = 1  # blocks that must fit a multiprocessor at once, which limits their registers

    @staticmethod
    def run[T: Thread](thread: T, shared: Shared[DType.uint8], arguments: Arguments):
        ...


trait Launcher:
    def launch[K: Kernel](self, blocks: Int, arguments: Arguments) raises:
        ...


@always_inline
def arguments(*values: Int) -> Arguments:
    var packed = Arguments(0)
    for i in range(len(values)):
        packed[i] = Int64(values[i])
    return packed


@fieldwise_init
struct DeviceThread[is_radeon: Bool](Thread):
    comptime radeon = Self.is_radeon

    @always_inline
    def index(self) -> Int:
        return Int(thread_idx.x) & (THREADS - 1)  # the mask tells the compiler that divisions are shifts

    @always_inline
    def block(self) -> Int:
        return Int(block_idx.x)

    @always_inline
    def barrier(self):
        barrier()

    @always_inline
    def shuffle_xor(self, value: Float32, mask: Int) -> Float32:
        return shuffle_xor(value, UInt32(mask))

    @always_inline
    def ldmatrix[dtype: DType, //, transposed: Bool](self, row: Shared[dtype]) -> SIMD[dtype, 8]:
        return ld_matrix[8, transpose=transposed](row)

    @always_inline
    def mma[dtype: DType](self, a: SIMD[dtype, 8], b: SIMD[dtype, 4], c: SIMD[DType.float32, 4]) -> type_of(c):
        var d = c
        mma(d, a, b, c)
        return d

    @always_inline
    def wmma[dtype: DType](self, a: SIMD[dtype, 8], b: SIMD[dtype, 8], c: Sums) -> Sums:
        comptime assert _is_amd_rdna4(), "of AMD's matrix instructions, only RDNA4's are supported"
        comptime if dtype == DType.bfloat16:
            return llvm_intrinsic["llvm.amdgcn.wmma.f32.16x16x16.bf16", Sums, has_side_effect=False](
                bitcast[DType.int16](a), bitcast[DType.int16](b), c
            )
        else:
            return llvm_intrinsic["llvm.amdgcn.wmma.f32.16x16x16.f16", Sums, has_side_effect=False](a, b, c)


@__llvm_metadata(MAX_THREADS_PER_BLOCK_METADATA=StaticTuple[Int32, 1](THREADS))
@__llvm_metadata(`nvvm.minctasm`=K.resident.__mlir_index__())
def entry[K: Kernel](arguments: Arguments):
    var shared = unsafe_stack_allocation[K.shared_bytes, DType.uint8, alignment=16, address_space=AddressSpace.SHARED]()
    K.run(DeviceThread[is_amd_gpu()](), shared, arguments)


@fieldwise_init
struct Device(Launcher):
    var context: DeviceContext

    def launch[K: Kernel](self, blocks: Int, arguments: Arguments) raises:
        self.context.enqueue_function[entry[K]](arguments, grid_dim=blocks, block_dim=THREADS)

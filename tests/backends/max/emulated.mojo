"""Our GPU kernels on the emulator. A test names one, and gives its arguments as 64-bit words."""

from emulator import EVERYONE, Emulated, start_barrier
from kernels.activation import Activate, ActivationGradients, activate_backward
from kernels.attention import attend
from kernels.decoding import AttendCache, Layer, Project
from kernels.embedding import AddRows
from kernels.fp8 import attend_and_cast, cast_to_fp8, multiply_fp8, run_pass
from kernels.fp8_epilogue import Cast, Epilogue, Steps
from kernels.gpu import Kernel
from kernels.heads import TransformHeads, transform_heads
from kernels.loss import Loss
from kernels.matmul import StartResult, multiply_tiled
from kernels.matmul_gpu import TensorCores, tiles_of
from kernels.matmul_hopper import multiply_on_hopper
from kernels.norm import AddNorm, AddNormGradients, add_norm_backward
from kernels.optimizer import AdamW, MuonPass, add_squares
from kernels.problems import Attention, Form, Matmul
from kernels.reductions import add_column_sums
from kernels.shortcuts import AddValues, Mix, MixGradients, ValueGradients, add_values_backward, mix_backward
from std.sys import size_of

comptime BF16 = DType.bfloat16
comptime F32 = DType.float32
comptime Portable = Emulated[False, False]


@fieldwise_init
struct Words(ImplicitlyCopyable):
    var address: Int

    def take[T: ImplicitlyCopyable](mut self) -> T:
        self.address += size_of[T]()
        return Pointer[T, MutUntrackedOrigin](unsafe_from_address=self.address - size_of[T]())[]


def launch[K: Kernel](gpu: Portable, var words: Words) raises:
    var blocks = words.take[Int]()
    gpu.launch(blocks, words.take[K]())


def on_tensor_cores[
    radeon: Bool, hopper: Bool
](var gpu: Emulated[radeon, hopper], name: String, var words: Words) raises:
    comptime for i in range(2):  # with dropout and a padding mask, and then on wide heads with neither
        comptime dim = 64 if i == 0 else 128 if hopper else 127
        if name == String("attention ", i):
            var problem = words.take[Attention]()
            attend[BF16, dim, i == 0, i == 0, False](gpu, problem)
            attend[BF16, dim, i == 0, i == 0, True](gpu, problem)
    comptime for i in range(3):  # a linear layer's matmuls
        comptime form = Form(BF16, i == 2, i == 0, biased=i == 0, adds=i > 0, fp32_result=i == 2)
        if name == String("matmul ", i):
            var problem = words.take[Matmul]()
            comptime if hopper:
                multiply_on_hopper[form](gpu, problem)
            else:
                gpu.launch(tiles_of(problem, 128), TensorCores[form, i != 1](problem))


def in_fp8[hopper: Bool](var gpu: Emulated[False, hopper], name: String, var words: Words) raises:
    """Hopper runs the fused matmul. Any other card runs only its epilogue, on sums that the test has made."""
    comptime for i in range(3):  # the MLP's forward matmul, its backward one, and an add in fp32
        comptime steps = Steps(
            F32 if i == 2 else BF16,
            StaticString("none") if i == 2 else StaticString("gelu"),
            backward=i == 1,
            biased=True,
            drops=True,
            stores=True,
            casts=i < 2,
        )
        if name == String("fp8 ", i):
            var epilogue, left, right = words.take[Epilogue[steps]](), words.take[Int](), words.take[Int]()
            var depth, d_bias, sums = words.take[Int](), words.take[Int](), words.take[Int]()
            comptime if hopper:
                multiply_fp8[144 if i == 1 else 0](gpu, left, right, depth, epilogue, d_bias)
            else:
                run_pass[F32](gpu, sums, epilogue)
    comptime if hopper:
        if name == "fp8 attention":
            var problem = words.take[Attention]()
            attend_and_cast[128, False, False, False, 0](gpu, problem, words.take[Cast](), 0)
            var cast = words.take[Cast]()
            attend_and_cast[128, False, False, True, 288](gpu, problem, cast, words.take[Int]())
    else:
        if name == "fp8 cast":
            var epilogue = words.take[Cast]()
            cast_to_fp8[F32, 144](gpu, words.take[Int](), epilogue, words.take[Int]())


def on_any(var gpu: Portable, name: String, var words: Words) raises:
    comptime for i in range(3):
        if name == String("tiled ", i):
            multiply_tiled[Form(F32, i == 2, i == 0, biased=i == 0, adds=i > 0)](gpu, words.take[Matmul]())
    comptime for i in range(2):  # on whole vectors, and at an odd size
        comptime width = 1032 if i == 0 else 13
        comptime dim = 32 if i == 0 else 22
        comptime kind = StaticString("gelu") if i == 0 else StaticString("swiglu")
        if name == String("norm ", i):
            launch[AddNorm[BF16, BF16, width]](gpu, words)
        elif name == String("norm backward ", i):
            var kernel = words.take[AddNormGradients[BF16, BF16, width]]()
            add_norm_backward(gpu, kernel, words.take[Int](), words.take[Int](), words.take[Int]())
        elif name == String("activation ", i):
            var kernel = words.take[Activate[F32, F32, kind, width]]()
            gpu.launch(kernel.blocks(), kernel)
            var gradients = words.take[ActivationGradients[F32, kind, width]]()
            activate_backward(gpu, gradients, words.take[Int]())
        elif name == String("heads ", i):
            transform_heads(gpu, words.take[TransformHeads[F32, dim, False]]())
            var kernel = words.take[TransformHeads[F32, dim, True]]()
            transform_heads(gpu, kernel, words.take[Int](), words.take[Int]())
        elif name == String("mix ", i):
            gpu.launch(words.take[Int](), words.take[Mix[width]]())
            var gradients = words.take[MixGradients[width]]()
            mix_backward(gpu, gradients, words.take[Int](), words.take[Int]())
        elif name == String("values ", i):
            gpu.launch(words.take[Int](), words.take[AddValues[F32, BF16, width]]())
            var gradients = words.take[ValueGradients[F32, BF16, width]]()
            add_values_backward(gpu, gradients, words.take[Int]())
        elif name == String("column sums ", i):
            add_column_sums[BF16, width](gpu, words.take[Int](), words.take[Int](), words.take[Int]())
        elif name == String("project ", i):
            launch[Project[BF16, BF16 if i == 0 else F32, F32, StaticString("none") if i == 0 else kind, width, 11]](
                gpu, words
            )
        elif name == String("attend cache ", i):
            launch[AttendCache[F32, dim]](gpu, words)
    comptime for i in range(3):
        if name == String("muon ", i):
            launch[MuonPass[BF16, i]](gpu, words)
    if name == "loss":
        launch[Loss[BF16, 16389, 16448]](gpu, words)
    elif name == "capped loss":
        launch[Loss[BF16, 45, 64, 2.0]](gpu, words)
    elif name == "squares":
        add_squares(gpu, words.take[Int](), words.take[Int](), words.take[Int]())
    elif name == "adamw":
        launch[AdamW[BF16]](gpu, words)
    elif name == "rows":
        launch[AddRows[F32]](gpu, words)
    elif name == "start":
        launch[StartResult[Form(F32, biased=True, adds=True)]](gpu, words)


@export
def start_team(team: Int, threads: Int) abi("C"):
    start_barrier(team, EVERYONE, threads)


@export
def run_thread(team: Int, thread: Int, card: Int, name: Int, words: Int) abi("C") -> Int:
    var kernel = String(unsafe_from_utf8_ptr=Pointer[UInt8, ImmUntrackedOrigin](unsafe_from_address=name))
    try:
        if kernel.startswith("fp8"):
            if card == 0:
                in_fp8(Portable(team, thread, 1, 0, 0), kernel, Words(words))
            else:
                in_fp8(Emulated[False, True](team, thread, 1, 0, 0), kernel, Words(words))
        elif card == 0:
            on_tensor_cores(Portable(team, thread, 1, 0, 0), kernel, Words(words))
            on_any(Portable(team, thread, 1, 0, 0), kernel, Words(words))
        elif card == 1:
            on_tensor_cores(Emulated[True, False](team, thread, 1, 0, 0), kernel, Words(words))
        else:
            on_tensor_cores(Emulated[False, True](team, thread, 1, 0, 0), kernel, Words(words))
    except:
        return 1
    return 0

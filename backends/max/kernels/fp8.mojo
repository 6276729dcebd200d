"""Chooses how an FP8 matmul, a cast, and an attention that writes FP8 run on the device."""

from std.math import ceildiv
from std.sys import size_of

from .attention import attend
from .attention_hopper import WARP_ROWS
from .device import ON_NVIDIA
from .fp8_epilogue import F32, FP8, TILE_ROWS, Cast, Epilogue, EpiloguePass, Steps
from .fp8_hopper import multiply_fp8_on_hopper
from .gpu import Bytes, Kernel, Launcher, Thread, active_threads, item
from .matmul_cpu import multiply_on_cpu
from .problems import Attention, Form, Matmul
from .reductions import AddPartials, add_partials
from .vendor import multiply_by_binding, multiply_by_cublaslt


def form_with(left: DType, result: DType) -> Form:
    var form = Form(FP8 if left.is_float8() else left, False, True)
    form.left, form.result = left, result
    return form


@fieldwise_init
struct Widen[format: DType](Kernel):
    """Copies FP8 values into bf16, which holds them exactly."""

    comptime CHUNK = 4096  # values for each block
    var result: Int
    var source: Int
    var count: Int

    @always_inline
    def run[T: Thread](self, thread: T, shared: Bytes):
        var start = thread.block() * Self.CHUNK
        for first in range(start + 8 * thread.index(), min(start + Self.CHUNK, self.count), 8 * active_threads[T]):
            var values = item[Self.format](self.source, first).unsafe_load[width=8, alignment=8]()
            var wide = values.cast[F32]().cast[DType.bfloat16]()
            item[DType.bfloat16](self.result, first).unsafe_store[alignment=16](wide)


def widened[L: Launcher, //, format: DType](mut gpu: L, source: Int, count: Int) raises -> Int:
    var result = gpu.reserve(2 * count)
    gpu.launch(ceildiv(count, Widen[format].CHUNK), Widen[format](result, source, count))
    return result


def with_partials[
    L: Launcher, steps: Steps
](mut gpu: L, var epilogue: Epilogue[steps], d_bias: Int, tile_rows: Int = TILE_ROWS) raises -> Epilogue[steps]:
    if d_bias:
        epilogue.partials = gpu.reserve(4 * ceildiv(epilogue.m, tile_rows) * epilogue.n)
    return epilogue


def add_bias_gradient[
    L: Launcher, //, width: Int
](gpu: L, epilogue: Epilogue, d_bias: Int, tile_rows: Int = TILE_ROWS) raises:
    """`width` is 0 where there is no bias, so that no kernel is compiled."""
    comptime if width:
        add_partials(gpu, AddPartials[width](epilogue.partials, ceildiv(epilogue.m, tile_rows), 1, d_bias, 0, 0, 0))


def run_pass[L: Launcher, steps: Steps, //, source_type: DType](gpu: L, source: Int, epilogue: Epilogue[steps]) raises:
    var kernel = EpiloguePass[source_type, steps](epilogue, source)
    gpu.launch(kernel.blocks(), kernel)


def cast_to_fp8[
    L: Launcher, steps: Steps, //, dtype: DType, bias_width: Int
](mut gpu: L, x: Int, epilogue: Epilogue[steps], d_bias: Int) raises:
    """Cast `x`, after any dropout, and add its column sums to `d_bias`."""
    var whole = with_partials(gpu, epilogue, d_bias)
    run_pass[dtype](gpu, x, whole)
    add_bias_gradient[bias_width](gpu, whole, d_bias)


def attend_and_cast[
    L: Launcher, //, dim: Int, drops: Bool, has_mask: Bool, backward: Bool, bias_width: Int
](mut gpu: L, problem: Attention, cast: Cast, d_bias: Int) raises:
    """Run the attention, and cast its output, or else its packed gradient, whose column sums go to `d_bias`."""
    var whole = with_partials(gpu, cast, d_bias, WARP_ROWS)
    var has_cast = attend[DType.bfloat16, dim, drops, has_mask, backward, casts=True](gpu, problem, whole)
    if not has_cast:
        run_pass[DType.bfloat16](gpu, problem.d_query.address if backward else problem.output.address, whole)
    add_bias_gradient[bias_width](gpu, whole, d_bias, WARP_ROWS if has_cast else TILE_ROWS)


def multiply_fp8[
    L: Launcher, steps: Steps, //, bias_width: Int = 0, left_format: DType = FP8
](mut gpu: L, left: Int, right: Int, depth: Int, epilogue: Epilogue[steps], d_bias: Int = 0) raises:
    """Multiply `left` (m, depth) by the transpose of `right` (n, depth), and add the column sums to `d_bias`."""
    comptime on_nvidia = not L.on_cpu and ON_NVIDIA
    var whole = with_partials(gpu, epilogue, d_bias)
    var problem = Matmul(whole.result, left, right, whole.m, whole.n, depth, added=whole.other)
    comptime if steps.is_plain() and on_nvidia:  # cuBLASLt does that much itself
        comptime form = form_with(left_format, steps.result)
        multiply_by_cublaslt(
            gpu.device_context(), form, problem, whole.left_state, whole.right_state, not steps.backward
        )
    elif L.hopper and not L.vendor:
        multiply_fp8_on_hopper(gpu, left, right, depth, whole)
    else:
        # The sums are not yet scaled, which bf16's range allows. Only a weight's gradient needs more digits.
        comptime sums = F32 if steps.backward and steps.result == F32 else DType.bfloat16
        # MAX's binding to hipBLASLt takes only operands of one type, so mixed formats are multiplied in bf16.
        comptime widens = left_format != FP8 and not on_nvidia
        comptime form = form_with(DType.bfloat16 if widens else left_format, sums)
        problem.result, problem.added = gpu.reserve(size_of[sums]() * whole.m * whole.n), 0
        comptime if widens:
            problem.left = widened[left_format](gpu, left, whole.m * depth)
            problem.right = widened[FP8](gpu, right, whole.n * depth)
        comptime if L.on_cpu:
            multiply_on_cpu[form](problem)
        elif on_nvidia:
            multiply_by_cublaslt(gpu.device_context(), form, problem, 0, 0, not steps.backward)
        else:
            multiply_by_binding[form](gpu.device_context(), problem, 0)
        run_pass[form.result](gpu, problem.result, whole)
    add_bias_gradient[bias_width](gpu, whole, d_bias)

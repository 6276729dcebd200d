"""Matmuls on cuBLAS or hipBLASLt, which MAX loads. They read a transposed operand in place."""

from _cublas.cublas import CUDA_CUBLAS_LIBRARY
from layout import Coord, TileTensor, row_major
from linalg.matmul.vendor.blas import _get_global_handle, matmul
from max.gpu.host import DeviceContext

from .device import ON_NVIDIA
from .problems import Form, Matmul
from .tiles import at

comptime WORKSPACE_BYTES = 2**25  # as NVIDIA advises for Hopper


def cuda_type(dtype: DType) -> Int32:
    if dtype.is_float8():
        return Int32(29 if dtype == DType.float8_e5m2 else 28)
    return Int32(0 if dtype == DType.float32 else 2 if dtype == DType.float16 else 14)


@no_inline
def multiply_by_cublas(context: DeviceContext, form: Form, problem: Matmul, result_scale: Float32) raises:
    """Call cuBLAS directly, since MAX's own binding would zero the workspace before every matmul.

    cuBLAS is column-major, so it is asked for the transpose of the result.
    """
    comptime IN_FP32, IN_TF32, ANY_ALGORITHM = Int32(68), Int32(77), Int32(-1)
    var workspace, alpha, beta = (
        context.enqueue_create_buffer[DType.uint8](WORKSPACE_BYTES),
        Float32(problem.alpha),
        result_scale,
    )
    with context.push_context():
        var handle = Int(_get_global_handle[DType.bfloat16](context)._get_cublas().value())
        ref cublas = CUDA_CUBLAS_LIBRARY.get_or_create_ptr()[]
        var status = cublas.call["cublasSetWorkspace_v2", Int32](handle, Int(workspace.unsafe_ptr()), WORKSPACE_BYTES)
        status |= cublas.call["cublasGemmEx", Int32](
            handle,
            Int32(Int(form.right_transposed)),
            Int32(Int(form.left_transposed)),
            Int32(problem.n),
            Int32(problem.m),
            Int32(problem.depth),
            Pointer(to=alpha),
            problem.right,
            cuda_type(form.dtype),
            Int32(problem.depth if form.right_transposed else problem.n),
            problem.left,
            cuda_type(form.dtype),
            Int32(problem.m if form.left_transposed else problem.depth),
            Pointer(to=beta),
            problem.result,
            cuda_type(form.result),
            Int32(problem.n),
            IN_TF32 if form.dtype == DType.float32 else IN_FP32,  # as MAX's own matmul does
            ANY_ALGORITHM,
        )
        if status:
            raise Error("cuBLAS failed with status ", status)
    _ = workspace^


@no_inline
def multiply_by_cublaslt(
    context: DeviceContext, form: Form, problem: Matmul, left_scale: Int, right_scale: Int, is_fast: Bool
) raises:
    """Multiply in FP8, with the scales at these addresses on the device, and add to the result if it is `added`.

    MAX's own binding takes no such scales. If it `is_fast`, the sums stay in the tensor cores' lower precision.
    """
    comptime IN_FP32, TRANSPOSE_A, A_SCALE, B_SCALE, FAST, MOST_WORKSPACE = 68, 3, 17, 18, 25, 1
    var workspace = context.enqueue_create_buffer[DType.uint8](WORKSPACE_BYTES)
    with context.push_context():
        # A cuBLAS handle also serves cuBLASLt, and the first library loads the second.
        var handle = Int(_get_global_handle[DType.bfloat16](context)._get_cublas().value())
        ref cublas = CUDA_CUBLAS_LIBRARY.get_or_create_ptr()[]
        var stream, operation, preference, a, b, result = 0, 0, 0, 0, 0, 0
        var status = cublas.call["cublasGetStream_v2", Int32](handle, Pointer(to=stream))
        status |= cublas.call["cublasLtMatmulDescCreate", Int32](Pointer(to=operation), Int32(IN_FP32), Int32(0))
        # The bytes of each attribute are the first ones of a little-endian word.
        for attribute, var value, bytes in [
            (Int(TRANSPOSE_A), 1, 4),
            (Int(A_SCALE), right_scale, 8),
            (Int(B_SCALE), left_scale, 8),
            (Int(FAST), Int(is_fast), 1),
        ]:
            status |= cublas.call["cublasLtMatmulDescSetAttribute", Int32](
                operation, Int32(attribute), Pointer(to=value), bytes
            )
        var m, n, depth, bytes = problem.m, problem.n, problem.depth, Int(WORKSPACE_BYTES)
        comptime layout = "cublasLtMatrixLayoutCreate"
        status |= cublas.call[layout, Int32](Pointer(to=a), cuda_type(form.dtype), depth, n, depth)
        status |= cublas.call[layout, Int32](Pointer(to=b), cuda_type(form.left), depth, m, depth)
        status |= cublas.call[layout, Int32](Pointer(to=result), cuda_type(form.result), n, m, n)
        status |= cublas.call["cublasLtMatmulPreferenceCreate", Int32](Pointer(to=preference))
        status |= cublas.call["cublasLtMatmulPreferenceSetAttribute", Int32](
            preference, Int32(MOST_WORKSPACE), Pointer(to=bytes), Int(8)
        )
        var algorithm, found = SIMD[DType.int64, 16](0), Int32(0)
        status |= cublas.call["cublasLtMatmulAlgoGetHeuristic", Int32](
            handle, operation, a, b, result, result, preference, Int32(1), Pointer(to=algorithm), Pointer(to=found)
        )
        var alpha, beta = Float32(1), Float32(1 if problem.added else 0)
        if found and not status:
            status = cublas.call["cublasLtMatmul", Int32](
                handle,
                operation,
                Pointer(to=alpha),
                problem.right,
                a,
                problem.left,
                b,
                Pointer(to=beta),
                problem.result,
                result,
                problem.result,
                result,
                Pointer(to=algorithm),
                Int(workspace.unsafe_ptr()),
                bytes,
                stream,
            )
        for made in [a, b, result]:
            _ = cublas.call["cublasLtMatrixLayoutDestroy", Int32](made)
        _ = cublas.call["cublasLtMatmulPreferenceDestroy", Int32](preference)
        _ = cublas.call["cublasLtMatmulDescDestroy", Int32](operation)
        if status or not found:
            raise Error("cuBLASLt has no FP8 matmul of ", m, " x ", n, " x ", depth, " here (status ", status, ").")
    _ = workspace^


@no_inline
def multiply_by_vendor[form: Form](context: DeviceContext, problem: Matmul, result_scale: Float32) raises:
    """Set the result to alpha times the matmul, plus `result_scale` times the old result."""
    comptime if ON_NVIDIA:
        multiply_by_cublas(context, form, problem, result_scale)
    else:
        multiply_by_binding[form](context, problem, result_scale)


def multiply_by_binding[form: Form](context: DeviceContext, problem: Matmul, result_scale: Float32) raises:
    """Call MAX's own binding, which is hipBLASLt on a Radeon."""
    var m, n, depth = problem.m, problem.n, problem.depth
    matmul(
        context,
        TileTensor(at[form.result](problem.result), row_major(Coord(m, n))),
        TileTensor(
            at[form.dtype](problem.left), row_major(Coord(depth, m) if form.left_transposed else Coord(m, depth))
        ),
        TileTensor(
            at[form.dtype](problem.right), row_major(Coord(n, depth) if form.right_transposed else Coord(depth, n))
        ),
        c_row_major=True,
        transpose_a=form.left_transposed,
        transpose_b=form.right_transposed,
        alpha=Float32(problem.alpha),
        beta=result_scale,
    )

"""Lowers traced programs to MAX graphs. They share one module, because most of MAX's compile time is per module."""

import functools
import operator
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from max.dtype import DType
from max.graph import AlgebraicDim, BufferType, DeviceRef, Dim, Graph, Module, TensorType, ops
from torch.fx import Node
from torch.fx.node import map_arg

from tenfold.backends.max.compiler.gpu_rules import add_weight_gradient, column_sums, vendor_matmul
from tenfold.backends.max.compiler.kernel_rules import HOST_INPUTS, call_kernel, written_by
from tenfold.backends.max.compiler.opaque_rules import OPAQUE_RULES
from tenfold.backends.max.compiler.package import KERNELS, packaged
from tenfold.backends.max.compiler.rules import DTYPES, MOJO_RULES, RULES, Result, mojo_matmul, ours
from tenfold.backends.max.traces.schemas import KERNEL_OPERATIONS
from tenfold.backends.max.traces.tracing import Program, aten
from tenfold.errors import UnsupportedError

_ALL_RULES = RULES | OPAQUE_RULES
_MASK_PARTS = (aten.le, aten.eq, aten.logical_and, aten.bitwise_and, aten.logical_not, aten.bitwise_not)


def missing_rules(programs: Sequence[Program]) -> list[str]:
    used = {node.target for program in programs for node in program.nodes()}
    return sorted(map(str, used - _ALL_RULES.keys() - KERNEL_OPERATIONS))


def lower(programs: Sequence[Program], device: DeviceRef, matmul: str, host_inputs: Sequence[str] = ()) -> Module:
    """Return a module with a graph for each program.

    `matmul` is "graph" for MAX's own, "mojo" for ours, or "vendor" for BLAS. On a GPU, the last two also use our
    column sums. `host_inputs` names those of `HOST_INPUTS` that each graph takes last.
    """
    if missing := missing_rules(programs):
        raise UnsupportedError(
            f"backend=max has no rule for: {', '.join(missing)}. Add them to backends/max/compiler, or use "
            "backend=eager."
        )
    module = Module()
    for program in programs:
        add_graph(module, program, device, matmul, host_inputs)
    return module


def _result(program: Program, node: Node, device: DeviceRef, index: int = 0) -> Result:
    value = node.meta["val"]
    value = value if isinstance(value, torch.Tensor) else value[index]
    factors = map(program.sizes.factors, value.shape)
    shape = [
        functools.reduce(operator.mul, map(Dim, [fixed, *names] if fixed != 1 or not names else names))
        for fixed, names in factors
    ]
    return Result(shape, DTYPES[value.dtype], DeviceRef.CPU() if node.meta.get("on_host") else device)


def add_graph(
    module: Module, program: Program, device: DeviceRef, matmul: str, host_inputs: Sequence[str] = ()
) -> None:
    nodes, mojo_kernels, vendor = program.nodes(), matmul != "graph", matmul == "vendor"
    written = {tensor for node in nodes for tensor in written_by(node)}
    written |= {node.all_input_nodes[0] for node in nodes if node.target is ours.write_cache.default}
    calls_mojo = mojo_kernels or any(node.target in {*MOJO_RULES, *KERNEL_OPERATIONS} for node in nodes)
    kernels = [packaged(KERNELS)] if calls_mojo else []
    kinds = [BufferType if node in program.stores or node in written else TensorType for node in program.inputs]
    specs = [_result(program, node, device) for node in program.inputs]
    types = [
        kind(spec.dtype, _as_input_shape(spec.shape), spec.device) for kind, spec in zip(kinds, specs, strict=True)
    ]
    types += [TensorType(DType.int64, [HOST_INPUTS[name].words], DeviceRef.CPU()) for name in host_inputs]
    with Graph(program.name, input_types=types, module=module, custom_extensions=kernels) as graph:
        inputs = dict(zip(program.inputs, graph.inputs, strict=False))
        on_host = {name: value.tensor for name, value in zip(host_inputs, graph.inputs[len(specs) :], strict=True)}
        values: dict[Node, Any] = {}
        for (node, value), spec in zip(inputs.items(), specs, strict=True):
            value = ops.buffer_load(value.buffer) if node in program.stores else value
            values[node] = value if _as_input_shape(spec.shape) == spec.shape else ops.rebind(value.tensor, spec.shape)
        for node in nodes:
            if node.target in KERNEL_OPERATIONS:
                result_types = [
                    _result(program, node, device, index).type for index in range(len(node.meta.get("val") or ()))
                ]
                values[node] = call_kernel(
                    node.target, map_arg(node.args, values.__getitem__), result_types, device, vendor, on_host
                )
                continue
            out = _result(program, node, device)
            if mojo_kernels and node.target is aten.mm.default:
                (left, first), (right, second) = (_untransposed(operand, program) for operand in node.args)
                multiply = vendor_matmul if vendor else mojo_matmul
                values[node] = multiply(out, values[left], values[right], (first, second))
            elif not device.is_cpu() and _transposes_the_larger(node, program):
                left, right = values[_untransposed(node.args[0], program)[0]], values[node.all_input_nodes[-1]]
                values[node] = RULES[node.target](replace(out, shape=out.shape[::-1]), right.T, left).T
            elif mojo_kernels and not device.is_cpu() and _sums_columns(node):
                values[node] = column_sums(out, values[_before_upcast(node.args[0], program)])
            # MAX's own matmul would fuse this as an epilogue, but ours cannot
            elif mojo_kernels and _is_pointwise_by_token(node):
                values[node] = _by_token(node, out, values)
            else:
                arguments, options = map_arg((node.args, node.kwargs), values.__getitem__)
                if node.target is aten.where.self:
                    arguments = (_mask_at(node.args[0], out, values), *arguments[1:])
                values[node] = _apply_rule(node, out, arguments, options)
        for node, new in program.stores.items():
            if vendor and (operands := _weight_gradient(node, new, program)):
                add_weight_gradient(inputs[node].buffer, *(values[operand] for operand in operands))
            elif mojo_kernels and (lookups := _table_gradients(node, new)):
                for lookup in lookups:
                    parts = [inputs[node].buffer, *map(values.__getitem__, lookup.all_input_nodes)]
                    ops.inplace_custom("tenfold_add_rows", device, parts, parameters={"padding": lookup.args[3]})
            elif not device.is_cpu() and values[new].rank == 2 and any(n.target is aten.mm.default for n in nodes):
                # MAX 26.7's compiler crashes when it fuses a plain store into a GPU matmul.
                ops.buffer_store_slice(inputs[node].buffer, values[new], [slice(None)] * 2)
            else:
                ops.buffer_store(inputs[node].buffer, values[new])
        graph.output(*(values[node] for node in program.outputs))


def _apply_rule(node: Node, out: Result, arguments: Sequence[Any], options: Mapping[str, Any]) -> Any:
    try:
        return _ALL_RULES[node.target](out, *arguments, **options)
    except TypeError as error:  # a user's model may pass an argument that the rule does not know
        raise UnsupportedError(
            f"backend=max has no rule for {node.target} with these arguments ({error}). Use backend=eager."
        ) from None


def _mask_at(node: Any, out: Result, values: dict[Node, Any]) -> Any:
    """Return a mask, computed at the full shape at which it is used.

    MAX 26.7 miscompiles a comparison of broadcast values that is broadcast again: every row gets the first row's mask.
    """
    if not isinstance(node, Node):
        return node
    if values[node].shape == out.shape:
        return values[node]
    if getattr(node.target, "overloadpacket", None) not in _MASK_PARTS:
        return ops.broadcast_to(values[node], out.shape)
    parts = (_mask_at(argument, out, values) for argument in node.args)
    return RULES[node.target](replace(out, dtype=values[node].dtype), *parts)


def _untransposed(matrix: Any, program: Program) -> tuple[Node, bool]:
    """Return the matrix as it is stored in memory, and whether `matrix` is its transpose."""
    if matrix.target is aten.permute.default and matrix.args[1] == [1, 0] and matrix not in program.inputs:
        source, transposed = _untransposed(matrix.args[0], program)
        return source, not transposed
    return matrix, False


def _transposes_the_larger(node: Any, program: Program) -> bool:
    """Return whether to swap a matmul's operands. MAX copies a transposed left one, so that should be the smaller."""
    if node.target is not aten.mm.default or [_untransposed(operand, program)[1] for operand in node.args] != [
        True,
        False,
    ]:
        return False
    return bool(node.meta["val"].size(0) > node.meta["val"].size(1))


def _is_pointwise_by_token(node: Any) -> bool:
    if torch.Tag.pointwise not in getattr(node.target, "tags", ()) and node.target is not aten._to_copy.default:
        return False
    shape, shapes = node.meta["val"].shape, [other.meta["val"].shape for other in node.all_input_nodes]
    return len(shape) == 3 and shape in shapes and all(other == shape or len(other) < 2 for other in shapes)


def _by_token(node: Node, out: Result, values: dict[Node, Any]) -> Any:
    """Lower a pointwise operation on (tokens, width), the matmuls' shape. MAX fuses nothing across dynamic reshapes."""

    def flat(operand: Node) -> Any:
        return ops.flatten(values[operand], 0, 1) if values[operand].rank == 3 else values[operand]

    (rows, length, width), (arguments, options) = out.shape, map_arg((node.args, node.kwargs), flat)
    return _apply_rule(node, replace(out, shape=[rows * length, width]), arguments, options).reshape(out.shape)


def _weight_gradient(gradient: Node, new: Any, program: Program) -> tuple[Node, Node] | None:
    """If `new` is `gradient + left.T @ right`, return `left` and `right` as they are stored."""
    if new.target is not aten.add.Tensor or new.args[0] is not gradient:
        return None
    matmul: Any
    matmul, flipped = _untransposed(_before_upcast(new.args[1], program), program)
    if matmul.target is not aten.mm.default:
        return None
    (left, first), (right, second) = (_untransposed(operand, program) for operand in matmul.args)
    return None if not first or second else (right, left) if flipped else (left, right)


def _table_gradients(gradient: Node, new: Any) -> list[Any]:
    """If `new` is `gradient` plus the backward passes of some lookups in an embedding, return those passes."""

    def terms(node: Any) -> list[Any]:
        is_sum = getattr(node, "target", None) is aten.add.Tensor and not node.kwargs
        return [term for addend in node.args for term in terms(addend)] if is_sum else [node]

    first, *added = terms(new)
    are_lookups = all(getattr(term, "target", None) is aten.embedding_dense_backward.default for term in added)
    return added if first is gradient and are_lookups else []


def _sums_columns(node: Any) -> bool:
    if node.target is not aten.sum.dim_IntList:
        return False
    rank = node.args[0].meta["val"].ndim
    return rank > 1 and sorted(axis % rank for axis in node.args[1] or ()) == list(range(rank - 1))


def _before_upcast(node: Any, program: Program) -> Node:
    """Skip a cast to fp32, since our kernels accumulate in fp32 anyway and MAX cannot fuse a cast into them."""
    is_upcast = node.target is aten._to_copy.default and node.meta["val"].dtype == torch.float32
    return node.args[0] if is_upcast and node not in program.inputs else node


def _as_input_shape(shape: list[Dim]) -> list[Dim]:
    """Give each size such as `rows * length` a name of its own, since a graph's input cannot have a product."""
    return [Dim(str(size).replace(" * ", "_x_")) if isinstance(size, AlgebraicDim) else size for size in shape]

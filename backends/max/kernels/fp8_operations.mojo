"""The FP8 matmul, cast and head as MAX custom operations. traces/schemas.py declares their arguments.

`states` holds the state of each FP8 copy in a block. A parameter that ends in `_copy` is the index of one.
"""

import extensibility
from extensibility import InputTensor, OutputTensor
from extensibility import _MutableInputTensor as MutableInputTensor
from max.gpu.host import DeviceContext

from .fp8 import cast_to_fp8, multiply_fp8
from .fp8_epilogue import F32, Epilogue, Steps
from .fp8_head import add_fp8_head_loss
from .loss import Head
from .machine import Machine
from .problems import Dropout
from .tensors import ABSENT, address, cast_of, is_set, last_size, number, rows_of, state

comptime BF16 = DType.bfloat16


@extensibility.register("tenfold_fp8_cast")
struct Fp8CastOperation:
    @staticmethod
    def execute[
        target: StaticString, result_copy: Int, bias_width: Int, threshold: Int
    ](
        values: OutputTensor,
        transposed: OutputTensor,
        states: MutableInputTensor,
        d_bias: MutableInputTensor,
        x: InputTensor,
        tokens: InputTensor,
        channels: InputTensor,
        context: DeviceContext,
    ) raises:
        var machine = Machine[target](context)
        var dropout = Dropout(address(tokens), address(channels), threshold)
        var epilogue = Epilogue[Steps(drops=tokens.rank != ABSENT, casts=True)].of_cast(
            rows_of(x), last_size(x), state(states, result_copy), address(values), address(transposed), dropout
        )
        cast_to_fp8[x.dtype, bias_width](machine, address(x), epilogue, address(d_bias))


@extensibility.register("tenfold_fp8_cast_weight")
struct Fp8CastWeightOperation:
    @staticmethod
    def execute[
        target: StaticString
    ](
        values: MutableInputTensor,
        transposed: MutableInputTensor,
        its_state: MutableInputTensor,
        weight: InputTensor,
        context: DeviceContext,
    ) raises:
        var machine = Machine[target](context)
        cast_to_fp8[weight.dtype, 0](machine, address(weight), cast_of(values, transposed, address(its_state)), 0)


@extensibility.register("tenfold_fp8_matmul")
struct Fp8MatmulOperation:
    @staticmethod
    def execute[
        target: StaticString,
        left_copy: Int,
        right_copy: Int,
        result_copy: Int,
        activation: StaticString,
        backward: Bool,
        bias_width: Int,
        threshold: Int,
        vendor: Bool,
    ](
        result: OutputTensor,
        values: OutputTensor,
        transposed: OutputTensor,
        states: MutableInputTensor,
        d_weight: MutableInputTensor,
        d_bias: MutableInputTensor,
        left: InputTensor,
        right: InputTensor,
        bias: InputTensor,
        other: InputTensor,
        tokens: InputTensor,
        channels: InputTensor,
        overwrites: InputTensor,
        context: DeviceContext,
    ) raises:
        """With `d_weight`, the result is added to that, unless it `overwrites` it."""
        comptime in_place = d_weight.rank != ABSENT
        comptime result_type = F32 if in_place else BF16 if result.rank == ABSENT else result.dtype
        comptime steps = Steps(
            result_type,
            activation,
            backward=backward,
            biased=bias.rank != ABSENT,
            drops=tokens.rank != ABSENT,
            stores=in_place or result.rank != ABSENT,
            casts=values.rank != ABSENT,
        )
        var machine = Machine[target, vendor](context)
        var epilogue = Epilogue[steps](
            rows_of(left),
            rows_of(right),
            state(states, left_copy),
            state(states, right_copy),
            address(bias),
            address(d_weight) if in_place and not is_set(overwrites) else address(other),
            Dropout(address(tokens), address(channels), threshold),
            address(d_weight) if in_place else address(result),
            0 if values.rank == ABSENT else state(states, result_copy),
            address(values),
            address(transposed),
            0,
        )
        multiply_fp8[bias_width](machine, address(left), address(right), last_size(left), epilogue, address(d_bias))


@extensibility.register("tenfold_fp8_head_loss")
struct Fp8HeadLossOperation:
    @staticmethod
    def execute[
        target: StaticString, input_copy: Int, weight_copy: Int, vocab: Int, padded: Int, cap: Int, vendor: Bool
    ](
        d_x: OutputTensor,
        states: MutableInputTensor,
        loss_sum: MutableInputTensor,
        d_weight: MutableInputTensor,
        d_bias: MutableInputTensor,
        x: InputTensor,
        weight: InputTensor,
        transposed_weight: InputTensor,
        bias: InputTensor,
        targets: InputTensor,
        loss_weight: InputTensor,
        overwrites: InputTensor,
        context: DeviceContext,
    ) raises:
        var machine = Machine[target, vendor](context)
        var head = Head(
            address(loss_sum),
            address(x),
            address(weight),
            address(bias),
            address(targets),
            rows_of(x),
            last_size(x),
            address(loss_weight),
            address(d_x),
            address(d_weight),
            address(d_bias),
            is_set(overwrites),
        )
        add_fp8_head_loss[vocab, padded, number(cap), bias.rank != ABSENT](
            machine, head, address(transposed_weight), state(states, input_copy), state(states, weight_copy)
        )
        _ = machine^

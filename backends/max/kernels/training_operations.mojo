"""The model's operations and the update as MAX custom operations. traces/schemas.py declares their arguments."""

import extensibility
from extensibility import InputTensor, OutputTensor
from extensibility import _MutableInputTensor as MutableInputTensor
from max.gpu.host import DeviceContext

from .activation import Activate, ActivationGradients, activate_backward
from .attention import attend
from .fp8 import attend_and_cast
from .heads import TransformHeads, HeadTransform, transform_heads
from .loss import Head, add_head_loss
from .machine import Machine
from .matmul import multiply
from .norm import AddNorm, AddNormGradients, Norm, add_norm_backward
from .optimizer import AdamW, Group, add_squares, muon
from .problems import Dropout, Form, Matmul
from .reductions import add_column_sums
from .tensors import ABSENT, address, cast_of, is_set, last_size, number, packed_attention, rows_of, split, state


@extensibility.register("tenfold_add_norm")
struct AddNormOperation:
    @staticmethod
    def execute[
        target: StaticString, dtype: DType, width: Int, eps: Int, centred: Bool, threshold: Int
    ](
        total: OutputTensor,
        normed: OutputTensor,
        statistics: OutputTensor,
        x: InputTensor,
        branch: InputTensor,
        branch_bias: InputTensor,
        weight: InputTensor,
        bias: InputTensor,
        tokens: InputTensor,
        channels: InputTensor,
        context: DeviceContext,
    ) raises:
        var dropout = Dropout(address(tokens), address(channels), threshold)
        var norm = Norm(address(weight), address(bias), number(eps), Int(centred))
        var kernel = AddNorm[dtype, dtype if normed.rank == ABSENT else normed.dtype, width](
            address(total),
            address(normed),
            address(statistics),
            address(x),
            address(branch),
            address(branch_bias),
            dropout,
            norm,
        )
        Machine[target](context).launch(rows_of(x), kernel)


@extensibility.register("tenfold_add_norm_backward")
struct AddNormBackwardOperation:
    @staticmethod
    def execute[
        target: StaticString, dtype: DType, width: Int, centred: Bool, threshold: Int
    ](
        d_x: OutputTensor,
        d_branch: OutputTensor,
        d_weight: MutableInputTensor,
        d_bias: MutableInputTensor,
        d_branch_bias: MutableInputTensor,
        d_total: InputTensor,
        d_normed: InputTensor,
        total: InputTensor,
        statistics: InputTensor,
        weight: InputTensor,
        tokens: InputTensor,
        channels: InputTensor,
        context: DeviceContext,
    ) raises:
        var machine = Machine[target](context)
        var rows = rows_of(d_total) if d_normed.rank == ABSENT else rows_of(d_normed)
        var dropout, norm = Dropout(address(tokens), address(channels), threshold), Norm(
            address(weight), 0, 0, Int(centred)
        )
        var kernel = AddNormGradients[dtype, dtype if d_normed.rank == ABSENT else d_normed.dtype, width](
            address(d_x),
            address(d_branch),
            address(d_total),
            address(d_normed),
            address(total),
            address(statistics),
            dropout,
            norm,
            rows,
            0,
            0,
        )
        add_norm_backward(machine, kernel, address(d_weight), address(d_bias), address(d_branch_bias))


@extensibility.register("tenfold_linear")
struct LinearOperation:
    @staticmethod
    def execute[
        target: StaticString, vendor: Bool
    ](
        output: OutputTensor,
        x: InputTensor,
        weight: InputTensor,
        bias: InputTensor,
        users: InputTensor,
        context: DeviceContext,
    ) raises:
        var problem = Matmul(
            address(output), address(x), address(weight), rows_of(x), rows_of(weight), last_size(x), address(bias)
        )
        multiply[Form(x.dtype, False, True, biased=bias.rank != ABSENT)](
            Machine[target, vendor, users.rank != ABSENT](context, users=address(users)), problem
        )


@extensibility.register("tenfold_linear_backward")
struct LinearBackwardOperation:
    @staticmethod
    def execute[
        target: StaticString, width: Int, vendor: Bool
    ](
        d_x: OutputTensor,
        d_weight: MutableInputTensor,
        d_bias: MutableInputTensor,
        gradient: InputTensor,
        x: InputTensor,
        weight: InputTensor,
        overwrites: InputTensor,
        users: InputTensor,
        context: DeviceContext,
    ) raises:
        var machine = Machine[target, vendor, users.rank != ABSENT](context, users=address(users))
        var rows, depth = rows_of(x), last_size(x)
        comptime if d_bias.rank != ABSENT:
            add_column_sums[x.dtype, width](machine, address(d_bias), address(gradient), rows)
        var to_weight = Matmul(address(d_weight), address(gradient), address(x), width, depth, rows)
        multiply[Form(x.dtype, True, adds=True, fp32_result=True)](machine, to_weight.into_gradient(is_set(overwrites)))
        multiply[Form(x.dtype)](machine, Matmul(address(d_x), address(gradient), address(weight), rows, depth, width))


@extensibility.register("tenfold_activate")
struct ActivateOperation:
    @staticmethod
    def execute[
        target: StaticString, kind: StaticString, width: Int, threshold: Int
    ](
        output: OutputTensor,
        x: InputTensor,
        bias: InputTensor,
        tokens: InputTensor,
        channels: InputTensor,
        context: DeviceContext,
    ) raises:
        var dropout = Dropout(address(tokens), address(channels), threshold)
        var kernel = Activate[x.dtype, x.dtype, kind, width](
            address(output), address(x), address(bias), dropout, rows_of(x)
        )
        Machine[target](context).launch(kernel.blocks(), kernel)


@extensibility.register("tenfold_activate_backward")
struct ActivateBackwardOperation:
    @staticmethod
    def execute[
        target: StaticString, kind: StaticString, width: Int, threshold: Int
    ](
        d_x: OutputTensor,
        d_bias: MutableInputTensor,
        gradient: InputTensor,
        x: InputTensor,
        bias: InputTensor,
        tokens: InputTensor,
        channels: InputTensor,
        context: DeviceContext,
    ) raises:
        var machine = Machine[target](context)
        var dropout = Dropout(address(tokens), address(channels), threshold)
        var kernel = ActivationGradients[x.dtype, kind, width](
            address(d_x), address(gradient), address(x), address(bias), dropout, rows_of(x), 0, 0
        )
        activate_backward(machine, kernel, address(d_bias))


@extensibility.register("tenfold_packed_attention")
struct PackedAttentionOperation:
    @staticmethod
    def execute[
        target: StaticString,
        heads: Int,
        key_heads: Int,
        dim: Int,
        eps: Int,
        query_scale: Int,
        threshold: Int,
        result_copy: Int,
    ](
        output: OutputTensor,
        log_sum_exp: OutputTensor,
        transformed: OutputTensor,
        fp8_values: OutputTensor,
        fp8_transposed: OutputTensor,
        states: MutableInputTensor,
        qkv: InputTensor,
        query_weight: InputTensor,
        key_weight: InputTensor,
        cos: InputTensor,
        sin: InputTensor,
        tokens: InputTensor,
        channels: InputTensor,
        last_query: InputTensor,
        values: InputTensor,
        users: InputTensor,
        context: DeviceContext,
    ) raises:
        var machine = Machine[target, False, users.rank != ABSENT](context, users=address(users))
        var dropout = Dropout(address(tokens), address(channels), threshold)
        var problem = packed_attention[qkv.dtype, heads, key_heads, dim](
            qkv.dim_size(0),
            qkv.dim_size(1),
            address(qkv),
            address(transformed),
            address(output),
            address(log_sum_exp),
            dropout,
            address(values),
            address(last_query),
        )
        comptime if transformed.rank != ABSENT:
            var transform = HeadTransform(
                address(query_weight),
                address(key_weight),
                number(eps),
                address(cos),
                address(sin),
                rows_of(cos),
                number(query_scale),
            )
            var source = split[qkv.dtype](address(qkv), 0, heads, key_heads, dim)[0]
            transform_heads(
                machine,
                TransformHeads[qkv.dtype, dim, False](
                    problem.query, source, transform, rows_of(qkv), heads, key_heads, 0, 0
                ),
            )
        comptime drops, has_mask = tokens.rank != ABSENT, last_query.rank != ABSENT
        comptime if states.rank == ABSENT:
            attend[qkv.dtype, dim, drops, has_mask, False](machine, problem)
        else:
            var cast = cast_of(fp8_values, fp8_transposed, state(states, result_copy))
            attend_and_cast[dim, drops, has_mask, False, 0](machine, problem, cast, 0)


@extensibility.register("tenfold_packed_attention_backward")
struct PackedAttentionBackwardOperation:
    @staticmethod
    def execute[
        target: StaticString,
        heads: Int,
        key_heads: Int,
        dim: Int,
        eps: Int,
        query_scale: Int,
        threshold: Int,
        result_copy: Int,
        bias_width: Int,
    ](
        d_qkv: OutputTensor,
        fp8_values: OutputTensor,
        fp8_transposed: OutputTensor,
        states: MutableInputTensor,
        d_bias: MutableInputTensor,
        d_query_weight: MutableInputTensor,
        d_key_weight: MutableInputTensor,
        gradient: InputTensor,
        output: InputTensor,
        log_sum_exp: InputTensor,
        transformed: InputTensor,
        qkv: InputTensor,
        query_weight: InputTensor,
        key_weight: InputTensor,
        cos: InputTensor,
        sin: InputTensor,
        tokens: InputTensor,
        channels: InputTensor,
        last_query: InputTensor,
        values: InputTensor,
        users: InputTensor,
        context: DeviceContext,
    ) raises:
        var machine = Machine[target, False, users.rank != ABSENT](context, users=address(users))
        var dropout = Dropout(address(tokens), address(channels), threshold)
        var problem = packed_attention[qkv.dtype, heads, key_heads, dim](
            qkv.dim_size(0),
            qkv.dim_size(1),
            address(qkv),
            address(transformed),
            address(output),
            address(log_sum_exp),
            dropout,
            address(values),
            address(last_query),
            address(d_qkv),
            address(gradient),
        )
        comptime drops, has_mask = tokens.rank != ABSENT, last_query.rank != ABSENT
        comptime if states.rank == ABSENT:
            attend[qkv.dtype, dim, drops, has_mask, True](machine, problem)
        else:
            var cast = cast_of(fp8_values, fp8_transposed, state(states, result_copy))
            attend_and_cast[dim, drops, has_mask, True, bias_width](machine, problem, cast, address(d_bias))
        comptime if transformed.rank != ABSENT:
            var transform = HeadTransform(
                address(query_weight),
                address(key_weight),
                number(eps),
                address(cos),
                address(sin),
                rows_of(cos),
                number(query_scale),
            )
            var source = split[qkv.dtype](address(qkv), 0, heads, key_heads, dim)[0]
            var kernel = TransformHeads[qkv.dtype, dim, True](
                problem.d_query, source, transform, rows_of(qkv), heads, key_heads, 0, 0
            )
            transform_heads(machine, kernel, address(d_query_weight), address(d_key_weight))


@extensibility.register("tenfold_head_loss")
struct HeadLossOperation:
    @staticmethod
    def execute[
        target: StaticString, vocab: Int, padded: Int, cap: Int, vendor: Bool
    ](
        d_x: OutputTensor,
        loss_sum: MutableInputTensor,
        d_weight: MutableInputTensor,
        d_bias: MutableInputTensor,
        x: InputTensor,
        weight: InputTensor,
        bias: InputTensor,
        targets: InputTensor,
        loss_weight: InputTensor,
        overwrites: InputTensor,
        users: InputTensor,
        context: DeviceContext,
    ) raises:
        var machine = Machine[target, vendor, users.rank != ABSENT](context, users=address(users))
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
        add_head_loss[x.dtype, vocab, padded, number(cap), bias.rank != ABSENT, d_x.rank != ABSENT](machine, head)


@extensibility.register("tenfold_add_squares")
struct AddSquaresOperation:
    @staticmethod
    def execute[target: StaticString](total: MutableInputTensor, gradient: InputTensor, context: DeviceContext) raises:
        var machine = Machine[target](context)
        add_squares(machine, address(total), address(gradient), gradient.size())


@extensibility.register("tenfold_adamw")
struct AdamWOperation:
    @staticmethod
    def execute[
        target: StaticString
    ](
        weight: MutableInputTensor,
        gradient: MutableInputTensor,
        mean: MutableInputTensor,
        square: MutableInputTensor,
        cast: MutableInputTensor,
        controls: InputTensor,
        squares: InputTensor,
        context: DeviceContext,
    ) raises:
        var group = Group(
            address(weight),
            address(gradient),
            address(mean),
            address(square),
            address(cast),
            address(controls),
            address(squares),
        )
        Machine[target](context).launch(weight.size() // AdamW[cast.dtype].CHUNK, AdamW[cast.dtype](group))


@extensibility.register("tenfold_muon")
struct MuonOperation:
    @staticmethod
    def execute[
        target: StaticString, dtype: DType, vendor: Bool
    ](
        weight: MutableInputTensor,
        gradient: MutableInputTensor,
        mean: MutableInputTensor,
        cast: MutableInputTensor,
        controls: InputTensor,
        squares: InputTensor,
        context: DeviceContext,
    ) raises:
        var machine = Machine[target, vendor](context)
        var group = Group(
            address(weight), address(gradient), address(mean), 0, address(cast), address(controls), address(squares)
        )
        muon[dtype](machine, group, weight.dim_size(0), weight.dim_size(1), weight.dim_size(2))

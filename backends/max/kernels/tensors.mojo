"""Turns MAX's tensors into the addresses that our kernels take."""

from extensibility import ManagedTensorSlice
from std.memory import bitcast
from std.sys import size_of

from .fp8_epilogue import STATE_WORDS, Cast
from .problems import Attention, Dropout, Heads

comptime ABSENT = 5  # A graph has no optional arguments or results, so a tensor of this rank stands for none.


@always_inline
def address(tensor: ManagedTensorSlice) -> Int:
    return 0 if tensor.rank == ABSENT else Int(tensor.unsafe_ptr())


@always_inline
def is_set(flag: ManagedTensorSlice) -> Bool:
    """Read a flag of one word in the host's memory. An absent one is not set."""
    return flag.rank != ABSENT and Pointer[Int, MutUntrackedOrigin](unsafe_from_address=address(flag))[] != 0


@always_inline
def last_size(tensor: ManagedTensorSlice) -> Int:
    return tensor.dim_size[tensor.rank - 1]()


@always_inline
def rows_of(tensor: ManagedTensorSlice) -> Int:
    return tensor.size() // last_size(tensor)


@always_inline
def number(bits: Int) -> Float64:
    """Return the float with these bits. An operation's parameters cannot be floats, so they arrive as integers."""
    return bitcast[DType.float64](Int64(bits))


@always_inline
def state(states: ManagedTensorSlice, index: Int) -> Int:
    """Return the address of one FP8 copy's state."""
    return address(states) + 4 * STATE_WORDS * index


@always_inline
def cast_of(values: ManagedTensorSlice, transposed: ManagedTensorSlice, its_state: Int) -> Cast:
    return Cast.of_cast(rows_of(values), last_size(values), its_state, address(values), address(transposed))


def split[
    dtype: DType
](packed: Int, transformed: Int, heads: Int, key_heads: Int, dim: Int) -> Tuple[Heads, Heads, Heads]:
    """Split a packed projection into queries, keys and values. If `transformed` is set, the first two are there."""
    var bytes, stride = size_of[dtype]() * dim, (heads + 2 * key_heads) * dim
    var query = Heads(transformed, (heads + key_heads) * dim) if transformed else Heads(packed, stride)
    return (
        query,
        Heads(query.address + bytes * heads, query.stride),
        Heads(packed + bytes * (heads + key_heads), stride),
    )


def packed_attention[
    dtype: DType, heads: Int, key_heads: Int, dim: Int
](
    rows: Int,
    time: Int,
    qkv: Int,
    transformed: Int,
    output: Int,
    log_sum_exp: Int,
    dropout: Dropout,
    values: Int,
    last_query: Int = 0,
    d_qkv: Int = 0,
    d_output: Int = 0,
) -> Attention:
    """If `values` is set, attention reads those in place of the projection's."""
    var query, key, value = split[dtype](qkv, transformed, heads, key_heads, dim)
    if values:
        value = Heads(values, key_heads * dim)
    var d_query, d_key, d_value = split[dtype](d_qkv, 0, heads, key_heads, dim)
    var results, gradients = Heads(output, heads * dim), Heads(d_output, heads * dim)
    return Attention(
        rows,
        time,
        heads,
        key_heads,
        dim,
        log_sum_exp,
        dropout,
        query,
        key,
        value,
        results,
        d_query,
        d_key,
        d_value,
        gradients,
        last_query,
    )

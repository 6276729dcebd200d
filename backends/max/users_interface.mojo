"""What a user's attention kernel receives. Their file imports this as `tenfold`."""

from std.bit import next_power_of_two
from std.builtin.device_passable import DevicePassable, DeviceTypeEncoder

# One head's channels in fp32. A SIMD's size must be a power of two, so any further lanes hold zeros.
comptime Channels[dim: Int] = SIMD[DType.float32, next_power_of_two(dim)]


@fieldwise_init
struct Heads[dtype: DType, dim: Int](ImplicitlyCopyable):
    """A tensor (rows, time, heads, dim) on the device. It may be a slice of a wider one, so tokens have a stride."""

    var address: Int
    var stride: Int
    var time: Int

    @always_inline
    def at(self, row: Int, token: Int, head: Int) -> Pointer[Scalar[Self.dtype], MutUntrackedOrigin]:
        """Return a pointer to the head's `dim` adjacent channels."""
        var first = Pointer[Scalar[Self.dtype], MutUntrackedOrigin](unsafe_from_address=self.address)
        return first.unsafe_offset((row * self.time + token) * self.stride + head * Self.dim)

    @always_inline
    def load(self, row: Int, token: Int, head: Int) -> Channels[Self.dim]:
        var values, source = Channels[Self.dim](0), self.at(row, token, head)
        comptime for i in range(Self.dim):
            values[i] = source[unsafe_offset=i].cast[DType.float32]()
        return values

    @always_inline
    def store(self, row: Int, token: Int, head: Int, values: Channels[Self.dim]):
        var to = self.at(row, token, head)
        comptime for i in range(Self.dim):
            to[unsafe_offset=i] = values[i].cast[Self.dtype]()


@fieldwise_init
struct Attention[dtype: DType, dim: Int](DevicePassable, ImplicitlyCopyable):
    """Causal attention. The query head `head` reads the key and value head `head // (heads // key_heads)`."""

    comptime device_type: AnyType = Self
    comptime scale = Float32(Float64(Self.dim) ** -0.5)  # NVIDIA's sqrt cannot run at compile time

    var rows: Int
    var time: Int
    var heads: Int
    var key_heads: Int
    var query: Heads[Self.dtype, Self.dim]
    var key: Heads[Self.dtype, Self.dim]
    var value: Heads[Self.dtype, Self.dim]
    var output: Heads[Self.dtype, Self.dim]
    var saved_address: Int
    # Only the backward pass has these.
    var d_query: Heads[Self.dtype, Self.dim]
    var d_key: Heads[Self.dtype, Self.dim]
    var d_value: Heads[Self.dtype, Self.dim]
    var d_output: Heads[Self.dtype, Self.dim]

    @always_inline
    def saved(self, row: Int, token: Int, head: Int) -> Pointer[Float32, MutUntrackedOrigin]:
        """Return a pointer to the number that each query keeps for the backward pass, usually its log-sum-exp."""
        var first = Pointer[Float32, MutUntrackedOrigin](unsafe_from_address=self.saved_address)
        return first.unsafe_offset((row * self.heads + head) * self.time + token)

    def _to_device_type(self, mut encoder: Some[DeviceTypeEncoder], target: MutOpaquePointer[_]):
        encoder.encode(self, target)

    @staticmethod
    def get_type_name() -> String:
        return "Attention"

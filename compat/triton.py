"""The residual add that Triton's lowering once deferred behind `+`."""

from dataclasses import dataclass

from torch import Tensor

from tenfold.backends.triton.kernels.norm import Norm
from tenfold.backends.triton.linear import Linear
from tenfold.backends.triton.operations import Unsummed, summed_and_normed


@dataclass
class Branch:
    values: Tensor
    layer: Linear

    def __radd__(self, stream: "Tensor | PendingSum") -> "PendingSum":
        x = stream.total if isinstance(stream, PendingSum) else stream
        assert x is not None, "a norm reads the stream between any two branches"
        return PendingSum(x, self)


@dataclass
class PendingSum:
    x: Tensor
    branch: Branch
    total: Tensor | None = None


def normalize(norm: Norm, reader: Linear, stream: Tensor | PendingSum) -> Tensor:
    if isinstance(stream, Tensor):
        return summed_and_normed(stream, norm, reader)[1]
    stream.total, normed = summed_and_normed(
        Unsummed(stream.x, stream.branch.values, stream.branch.layer), norm, reader
    )
    return normed

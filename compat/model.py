"""The model's released ways in, from before it named its operations."""

from dataclasses import asdict, dataclass, field, fields, replace
from functools import partial
from typing import Any

from torch import Tensor

from tenfold.model.operations import Attend, fused_attention
from tenfold.model.own.config import OpaqueConfig, OwnSettings
from tenfold.model.resolving import resolve_own
from tenfold.model.transformer import Attention, Transformer


def attention_forward(self: Any, x: Tensor, positions: Tensor, rotary: Any, cache: Any) -> Tensor:
    return self.out(self.mix(self.qkv(x), positions, rotary, cache))


def mlp_forward(self: Any, x: Tensor) -> Tensor:
    return self.down(self.activation(self.up(x)))


def _mix_with(attention: Attention, attend: Attend, *given: Any) -> Tensor:
    return Attention.mix(attention, given[0], given[1], given[2], given[3], attend, *given[5:])


def _set_attend(attention: Any, attend: Attend) -> None:
    attention.mix = partial(_mix_with, attention, attend)


attend = property(lambda attention: getattr(attention.mix, "args", (None, fused_attention))[1], _set_attend)


def set_attention(model: Transformer, attend: Attend) -> Transformer:
    if isinstance(model, Transformer):
        model.ops = replace(model.ops, attend=attend)
    return model


def checkpoint_blocks(model: Transformer) -> None:
    vars(model).update(vars(model.recomputing()))


@dataclass(frozen=True)
class _ReleasedKeys:
    name: str = "tiny"
    layers: int = 2
    width: int = 128
    heads: int = 4
    context: int = 256
    vocab_size: int = 512
    kv_heads: int | None = None
    mlp_width: int | None = None
    positions: str = "learned"
    norm: str = "layernorm"
    mlp: str = "gelu"
    qk_norm: bool = False
    bias: bool = True
    tied_embeddings: bool = False
    norm_eps: float = 1e-5
    rotary_base: float = 10_000.0
    zero_init: bool = field(default=False, kw_only=True)
    file: str = ""
    factory: str = ""
    arguments: str = ""
    multiplied: int = 0
    dropout: bool = True
    with_dropout: bool = field(default=True, kw_only=True)

    def __post_init__(self) -> None:
        object.__setattr__(self, "with_dropout", self.with_dropout and self.dropout)


class _AnyOpaque(type):
    def __instancecheck__(cls, instance: object) -> bool:
        return isinstance(instance, OpaqueConfig)


class OwnConfig(_ReleasedKeys, OpaqueConfig, metaclass=_AnyOpaque):
    """An `OpaqueConfig` with the keys that it once shared with our model."""

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self.sizes, name)

    def _plain(self) -> OpaqueConfig:
        return OpaqueConfig(**{key.name: getattr(self, key.name) for key in fields(OpaqueConfig)})

    def __eq__(self, other: object) -> bool:
        return self._plain() == (other._plain() if type(other) is OwnConfig else other)

    def __hash__(self) -> int:
        return hash(self._plain())


def describe(own: OwnSettings) -> OwnConfig:
    return OwnConfig(**asdict(resolve_own(own).config))

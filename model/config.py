"""The model's switches and presets."""

from dataclasses import dataclass, field, fields, replace
from typing import Any

from tenfold.errors import require, require_choice, require_positive

CHOICES = {"positions": ("learned", "rotary"), "norm": ("layernorm", "rmsnorm"), "mlp": ("gelu", "swiglu", "relu2")}
# Every other key is a switch, which a backend must declare. `zero_init` shapes only the first weights.
_NOT_SWITCHES = ("name", "layers", "width", "heads", "context", "vocab_size", "zero_init")


@dataclass(frozen=True)
class ModelConfig:
    """The defaults are GPT-2's blocks."""

    name: str = "tiny"
    layers: int = 2
    width: int = 128
    heads: int = 4
    context: int = 256
    vocab_size: int = 512  # pretraining raises it to hold the tokenizer
    kv_heads: int | None = None  # fewer than `heads` groups them; unset means `heads`
    mlp_width: int | None = None  # unset means 4 x width, or 8/3 x width for SwiGLU's three matrices
    positions: str = "learned"
    norm: str = "layernorm"
    mlp: str = "gelu"
    qk_norm: bool = False
    bias: bool = True
    tied_embeddings: bool = False
    norm_eps: float = 1e-5
    rotary_base: float = 10_000.0
    zero_init: bool = field(default=False, kw_only=True)  # of the projections that add to the residual stream

    def __post_init__(self) -> None:
        require_positive("model.", self, "layers", "width", "heads", "context", "vocab_size", "kv_heads", "mlp_width")
        require_positive("model.", self, "norm_eps", "rotary_base")
        for key, choices in CHOICES.items():
            require_choice(f"model.{key}", getattr(self, key), choices)
        require(self.context >= 8, f"model.context={self.context} is too short. Set it to 8 or more.")
        require(self.width % self.heads == 0, f"model.heads={self.heads} must divide model.width={self.width}.")
        require(
            self.heads % self.key_heads == 0, f"model.kv_heads={self.kv_heads} must divide model.heads={self.heads}."
        )
        require(
            self.positions != "rotary" or self.head_dim % 2 == 0,
            f"Rotary positions need an even head size, not {self.head_dim}. Change model.width or model.heads.",
        )

    @property
    def head_dim(self) -> int:
        return self.width // self.heads

    @property
    def key_heads(self) -> int:
        return self.kv_heads or self.heads

    @property
    def qkv_width(self) -> int:
        return self.width + 2 * self.key_heads * self.head_dim

    @property
    def hidden_width(self) -> int:
        return self.mlp_width or (round_up(8 * self.width // 3, 64) if self.mlp == "swiglu" else 4 * self.width)

    @property
    def up_width(self) -> int:
        """SwiGLU's gate and value come from one matrix."""
        return self.hidden_width * (2 if self.mlp == "swiglu" else 1)

    @property
    def reads_projection(self) -> bool:
        """Whether attention takes the packed projection as it is."""
        return self.positions != "rotary" and not self.qk_norm

    @property
    def matmul_parameters(self) -> int:
        block = self.width * (self.qkv_width + self.width + self.up_width + self.hidden_width)
        return self.layers * block + self.width * self.vocab_size

    def flops_per_token(self) -> int:
        """Forward and backward, at the full context."""
        return _flops_per_token(self)

    def differences(self, other: object) -> list[str]:
        """Each key that differs, as `model.key is THIS, not OTHER`."""
        if not isinstance(other, ModelConfig):
            return [f"model is {self.name}, not your own"]
        return [f"model.{text}" for text in _differences(self, other)]

    def switches(self) -> set[str]:
        """Those that are off their defaults, as `qk_norm` or, for a choice, `mlp=swiglu`."""
        changed = (key.name for key in fields(self) if getattr(self, key.name) != key.default)
        return {f"{key}={getattr(self, key)}" if key in CHOICES else key for key in changed if key not in _NOT_SWITCHES}

    # What follows is also what an `OpaqueConfig` answers, so that the stages need not ask which kind they hold.

    has_kinks = False  # as ReLU has, where a rounding flips a derivative
    unfused_at = ()  # the lines of a user's code that store attention's scores

    @property
    def sizes(self) -> "ModelConfig":
        return self

    def code_version(self) -> str:
        """Of code beyond tenfold's own."""
        return ""

    def for_checking(self, most_layers: int | None = None) -> "ModelConfig":
        """A model that computes the same each time, and may be cheaper."""
        return replace(self, layers=min(self.layers, most_layers or self.layers))

    def holding(self, tokens: int) -> "ModelConfig":
        """With a vocabulary that has room for a tokenizer of this size."""
        return self if tokens <= self.vocab_size else replace(self, vocab_size=round_up(tokens, 64))


def all_switches() -> set[str]:
    """Every one that a config can have."""
    keys = {key.name: key.default for key in fields(ModelConfig) if key.name not in _NOT_SWITCHES}
    choices = {f"{key}={value}" for key, values in CHOICES.items() for value in values if value != keys[key]}
    return keys.keys() - CHOICES.keys() | choices


def _flops_per_token(config: Any) -> int:
    return 6 * config.matmul_parameters + 12 * config.layers * config.width * config.context


def _differences(config: Any, other: Any) -> list[str]:
    pairs = ((key.name, getattr(config, key.name)) for key in fields(config) if hasattr(other, key.name))
    return [f"{name} is {ours}, not {getattr(other, name)}" for name, ours in pairs if ours != getattr(other, name)]


def round_up(value: int, multiple: int) -> int:
    return -(-value // multiple) * multiple


PRESETS = {
    config.name: config
    for config in (
        ModelConfig(),
        ModelConfig("14m", layers=4, width=384, heads=6, context=1024, vocab_size=8192),
        ModelConfig("124m", layers=12, width=768, heads=12, context=1024, vocab_size=50_257, tied_embeddings=True),
        ModelConfig("314m", layers=20, width=1024, heads=16, context=1024, vocab_size=30_000),
        ModelConfig(
            "314m-modern",
            layers=20,
            width=1024,
            heads=16,
            context=1024,
            vocab_size=30_000,
            positions="rotary",
            norm="rmsnorm",
            mlp="relu2",
            qk_norm=True,
            bias=False,
            zero_init=True,
        ),
    )
}

"""The model's switches and presets."""

from dataclasses import dataclass, field, fields

from tenfold.errors import require, require_choice, require_positive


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
        require_choice("model.positions", self.positions, ("learned", "rotary"))
        require_choice("model.norm", self.norm, ("layernorm", "rmsnorm"))
        require_choice("model.mlp", self.mlp, ("gelu", "swiglu", "relu2"))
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
        return 6 * self.matmul_parameters + 12 * self.layers * self.width * self.context

    def differences(self, other: "ModelConfig") -> list[str]:
        """Each key that differs, as `model.key is THIS, not OTHER`."""
        pairs = ((key.name, getattr(self, key.name), getattr(other, key.name)) for key in fields(self))
        return [f"model.{name} is {ours}, not {theirs}" for name, ours, theirs in pairs if ours != theirs]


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

"""The built-in transformer's config and presets. A switch is any key that changes more than its size."""

from dataclasses import KW_ONLY, asdict, dataclass, fields, replace
from typing import Any

from tenfold.errors import require, require_choice, require_positive

CHOICES = {
    "positions": ("learned", "rotary", "fixed"),
    "norm": ("layernorm", "rmsnorm"),
    "mlp": ("gelu", "swiglu", "relu2", "gelu_exact", "relu", "silu"),
}
_DROPOUT_SITES = ("embedding", "attention", "attention_out", "mlp", "mlp_out")
# Every other key is a switch, which a backend must declare. `zero_init` affects only the initial weights.
_NOT_SWITCHES = ("name", "layers", "width", "heads", "context", "vocab_size", "zero_init")


@dataclass(frozen=True)
class ModelConfig:
    """The sizes and switches of the built-in transformer. The defaults give GPT-2's blocks."""

    name: str = "tiny"

    # Sizes
    layers: int = 2
    width: int = 128
    heads: int = 4
    context: int = 256
    vocab_size: int = 512  # pretraining raises it to hold the tokenizer
    _: KW_ONLY

    # Attention
    kv_heads: int | None = None  # fewer than `heads` gives grouped-query attention; unset means `heads`
    head_size: int | None = None  # unset means width / heads
    attention_scale: float | None = None  # unset means 1 / sqrt(head size)
    qk_norm: bool = False
    masked_token: int | None = None  # attention hides this token wherever it occurs, as a padding mask does
    mask_keeps_diagonal: bool = False  # a hidden key is still seen by its own query

    # Positions
    positions: str = "learned"
    position_rows: int | None = None  # the length of a learned table that is longer than the context
    rotary_base: float = 10_000.0
    rotary_factor: float = 1.0  # Llama 3's scaling, which divides the low frequencies by this
    rotary_context: int = 8192  # Llama 3's `original_max_position_embeddings`
    rotary_low: float = 1.0  # a frequency with fewer turns than this in `rotary_context` is scaled in full
    rotary_high: float = 4.0  # and one with more turns than this is not scaled

    # Norms
    norm: str = "layernorm"
    norm_eps: float = 1e-5
    post_norm: bool = False  # each norm follows its residual add
    embedding_norm: bool = False  # adds a norm between the embeddings and the first block
    final_norm: bool = True

    # The MLP
    mlp: str = "gelu"
    mlp_width: int | None = None  # unset means 4 x width, or 8/3 x width for SwiGLU's three matrices

    # Embeddings
    tied_embeddings: bool = False
    embedding_scale: float = 1.0
    padding_token: int | None = None  # this token's embedding gets no gradient from the inputs

    # Shortcuts from the tokens to the blocks, and a bound on the logits. docs/choosing-a-model.md explains them.
    value_embeddings: int = 0  # the number of tables whose rows are added to attention's values; blocks take turns
    embedding_skip: bool = False  # each block starts from a learnt mix of the stream and the embedding
    previous_token: bool = False  # a learnt share of the previous token's embedding is added to each token's
    logit_cap: float | None = None  # the logits become cap * tanh(logits / cap)

    # Biases. One that is unset follows `bias`.
    bias: bool = True
    qkv_bias: bool | None = None
    attention_out_bias: bool | None = None
    mlp_bias: bool | None = None
    norm_bias: bool | None = None
    head_bias: bool = False

    # Dropout. One that is unset follows `dropout`, so that key alone gives GPT-2's dropout.
    dropout: float = 0.0
    embedding_dropout: float | None = None
    attention_dropout: float | None = None  # on the attention weights
    attention_out_dropout: float | None = None
    mlp_out_dropout: float | None = None
    mlp_dropout: float = 0.0  # after the activation

    # Training
    zero_init: bool = False  # the projections that add to the residual stream start at zero
    frozen: str = ""  # the parameters that do not train, separated by spaces, as "embedding.weight blocks.0.*"
    lora_rank: int = 0  # above 0, only adapters of this rank on the blocks' linear layers train; see sft.lora_rank

    def __post_init__(self) -> None:
        require_positive("model.", self, "layers", "width", "heads", "context", "vocab_size", "kv_heads", "mlp_width")
        require_positive("model.", self, "norm_eps", "rotary_base", "head_size", "attention_scale", "embedding_scale")
        require_positive("model.", self, "rotary_factor", "rotary_context", "rotary_low", "logit_cap")
        require(self.value_embeddings >= 0, "model.value_embeddings must be 0 or more.")
        require(self.lora_rank >= 0, "model.lora_rank must be 0 or more.")
        require(self.rotary_low < self.rotary_high, "model.rotary_high must be above model.rotary_low.")
        for key in ("padding_token", "masked_token"):
            require(0 <= (getattr(self, key) or 0) < self.vocab_size, f"model.{key} must be a token's id.")
        require((self.position_rows or self.context) >= self.context, "model.position_rows must hold the context.")
        for key in ("dropout", *(f"{site}_dropout" for site in _DROPOUT_SITES)):
            require(0 <= (getattr(self, key) or 0) < 1, f"model.{key} must be at least 0 and below 1.")
        for key, choices in CHOICES.items():
            require_choice(f"model.{key}", getattr(self, key), choices)
        require(self.context >= 8, f"model.context={self.context} is too short. Set it to 8 or more.")
        require(
            bool(self.head_size) or self.width % self.heads == 0,
            f"model.heads={self.heads} must divide model.width={self.width}.",
        )
        require(
            self.heads % self.key_heads == 0, f"model.kv_heads={self.kv_heads} must divide model.heads={self.heads}."
        )
        require(
            self.positions != "rotary" or self.head_dim % 2 == 0,
            f"Rotary positions need an even head size, not {self.head_dim}. Change model.width or model.heads.",
        )

    @property
    def head_dim(self) -> int:
        return self.head_size or self.width // self.heads

    @property
    def attention_width(self) -> int:
        return self.heads * self.head_dim

    @property
    def query_scale(self) -> float:
        """Return the factor on the query that turns attention's usual scale into this model's."""
        return self.attention_scale * self.head_dim**0.5 if self.attention_scale else 1.0

    def has_bias(self, part: str) -> bool:
        return self.bias if (value := getattr(self, f"{part}_bias")) is None else value

    def dropout_at(self, site: str) -> float:
        return self.dropout if (value := getattr(self, f"{site}_dropout")) is None else value

    @property
    def has_cache(self) -> bool:
        """Return whether decoding can use a KV cache, which does not hold the tokens that a padding mask needs."""
        return self.masked_token is None

    @property
    def has_dropout(self) -> bool:
        return any(map(self.dropout_at, _DROPOUT_SITES))

    def without_dropout(self) -> "ModelConfig":
        keys = (key for key in fields(self) if key.name.endswith("dropout"))
        return replace(self, **{key.name: key.default for key in keys})  # type: ignore[arg-type]

    @property
    def key_heads(self) -> int:
        return self.kv_heads or self.heads

    @property
    def value_width(self) -> int:
        return self.key_heads * self.head_dim

    @property
    def value_tables(self) -> int:
        """Return the number of value embeddings that the model has, which is at most one for each block."""
        return min(self.value_embeddings, self.layers)

    @property
    def qkv_width(self) -> int:
        return self.attention_width + 2 * self.value_width

    @property
    def hidden_width(self) -> int:
        return self.mlp_width or (round_up(8 * self.width // 3, 64) if self.mlp == "swiglu" else 4 * self.width)

    @property
    def up_width(self) -> int:
        """Return the outputs of the MLP's first layer. SwiGLU's gate and value come from one matrix."""
        return self.hidden_width * (2 if self.mlp == "swiglu" else 1)

    @property
    def reads_projection(self) -> bool:
        """Return whether attention reads the packed QKV projection directly, with no norm, rotation or scale."""
        return self.positions != "rotary" and not self.qk_norm and self.query_scale == 1

    @property
    def block_parameters(self) -> int:
        """Return the parameters of all the blocks' matrices."""
        return self.layers * self.width * (self.qkv_width + self.attention_width + self.up_width + self.hidden_width)

    @property
    def matmul_parameters(self) -> int:
        return self.block_parameters + self.width * self.vocab_size

    def flops_per_token(self) -> int:
        """Return the FLOPs of the forward and backward pass for one token, at the full context."""
        return flops_per_token(self)

    def differences(self, other: object) -> list[str]:
        """Describe each key that differs, as `model.key is THIS, not OTHER`."""
        if not isinstance(other, ModelConfig):
            return [f"model is {self.name}, not your own"]
        return [f"model.{text}" for text in field_differences(self, other)]

    def switches(self) -> set[str]:
        """Return the switches that differ from their defaults, as `qk_norm` or, for a choice, `mlp=swiglu`."""
        changed = (key.name for key in fields(self) if getattr(self, key.name) != key.default)
        return {f"{key}={getattr(self, key)}" if key in CHOICES else key for key in changed if key not in _NOT_SWITCHES}

    # `OpaqueConfig` also has the members below, so that the stages need not ask which kind of config they have.

    unfused_at = ()  # the lines of a user's code that store attention's scores

    @property
    def has_kinks(self) -> bool:
        """Return whether the activation's derivative jumps, so that a rounding error can flip it."""
        return self.mlp == "relu"

    @property
    def sizes(self) -> "ModelConfig":
        return self

    def as_json(self) -> dict[str, Any]:
        return asdict(self)

    def code_version(self) -> str:
        """Return the version of the user's code in this model, of which the built-in transformer has none."""
        return ""

    def for_checking(self, most_layers: int | None = None) -> "ModelConfig":
        """Return the config to check a backend with, which is deterministic and may have fewer layers."""
        return replace(self, layers=min(self.layers, most_layers or self.layers))

    def holding(self, tokens: int) -> "ModelConfig":
        """Return a config whose vocabulary has room for a tokenizer of this size."""
        return self if tokens <= self.vocab_size else replace(self, vocab_size=round_up(tokens, 64))


def all_switches() -> set[str]:
    """Return every switch that a config can have."""
    keys = {key.name: key.default for key in fields(ModelConfig) if key.name not in _NOT_SWITCHES}
    choices = {f"{key}={value}" for key, values in CHOICES.items() for value in values if value != keys[key]}
    return keys.keys() - CHOICES.keys() | choices


def flops_per_token(config: Any) -> int:
    per_weight = 4 if config.sizes.lora_rank else 6  # a frozen matrix needs no gradient of its own
    return per_weight * config.matmul_parameters + 12 * config.layers * config.sizes.attention_width * config.context


def field_differences(config: Any, other: Any) -> list[str]:
    pairs = ((key.name, getattr(config, key.name)) for key in fields(config) if hasattr(other, key.name))
    return [f"{name} is {value}, not {getattr(other, name)}" for name, value in pairs if value != getattr(other, name)]


def round_up(value: int, multiple: int) -> int:
    return -(-value // multiple) * multiple


# The size of 314m with newer blocks, and 313,142,784 parameters.
_MODERN = ModelConfig(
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
)
PRESETS = {
    config.name: config
    for config in (
        # It trains in seconds on a CPU.
        ModelConfig(),
        # It is for measuring on a CPU, where a step takes seconds.
        ModelConfig("14m", layers=4, width=384, heads=6, context=1024, vocab_size=8192),
        # This is GPT-2 small.
        ModelConfig("124m", layers=12, width=768, heads=12, context=1024, vocab_size=50_257, tied_embeddings=True),
        # It has GPT-2's blocks with an untied head, and 314,415,104 parameters.
        ModelConfig("314m", layers=20, width=1024, heads=16, context=1024, vocab_size=30_000),
        _MODERN,
        # Its value embeddings add 92M parameters, which take part in no matmul.
        replace(
            _MODERN,
            name="314m-shortcuts",
            heads=8,
            rotary_base=100_000.0,
            embedding_norm=True,
            value_embeddings=3,
            previous_token=True,
            logit_cap=15.0,
        ),
    )
}

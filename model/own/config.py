"""The `own.*` keys, and the config of a model that backends can only run or trace whole."""

from dataclasses import dataclass, field, replace

from tenfold.errors import require, require_positive
from tenfold.model.config import ModelConfig, _differences, _flops_per_token
from tenfold.model.own.inspection import Facts, facts_of
from tenfold.model.own.source import Recipe, fingerprint, named_file


@dataclass(frozen=True)
class OwnSettings:
    file: str | None = None
    factory: str | None = None  # a class or function; unset: the file's outermost module class
    arguments: str | None = None  # as in "vocab_size=30000, layers=20"
    context: int | None = None  # unset: from an attribute such as block_size
    fuse_attention: bool | None = None  # in a model that is not recognised. Unset: where the gate agrees
    recognize: bool = True  # run it as our model, where it is proved to compute the same

    def __post_init__(self) -> None:
        require_positive("own.", self, "context")
        others = self.factory, self.arguments, self.context, self.fuse_attention
        require(bool(self.file) or not any(others), "The own.* keys describe your own model. Set own.file too.")


@dataclass(frozen=True)
class OpaqueConfig:
    """A user's module. Its sizes are what inspection found, and it has none of our switches."""

    name: str
    layers: int
    width: int
    heads: int
    context: int
    vocab_size: int
    file: str  # the name alone
    factory: str
    arguments: str
    multiplied: int  # parameters in matmuls
    with_dropout: bool = field(default=True, kw_only=True)

    @property
    def recipe(self) -> Recipe:
        return Recipe(named_file(self.file), self.factory, self.arguments)

    @property
    def facts(self) -> Facts:
        return facts_of(self.recipe, self.context)

    @property
    def matmul_parameters(self) -> int:
        return self.multiplied

    @property
    def has_kinks(self) -> bool:
        return self.facts.has_kinks

    @property
    def unfused_at(self) -> tuple[str, ...]:
        return self.facts.written_out

    @property
    def sizes(self) -> ModelConfig:
        """Our model at the same sizes, for single kernels."""
        return ModelConfig(self.name, self.layers, self.width, self.heads, self.context, self.vocab_size)

    def flops_per_token(self) -> int:
        return _flops_per_token(self)

    def differences(self, other: object) -> list[str]:
        if not isinstance(other, OpaqueConfig):
            return [f"model is the one in {self.file}, not {getattr(other, 'name', other)}"]
        keys = ("file ", "factory ", "arguments ", "context ")
        other = replace(
            other, name=self.name, factory=other.factory if self.factory and other.factory else self.factory
        )
        return [f"{'own' if text.startswith(keys) else 'model'}.{text}" for text in _differences(self, other)]

    def code_version(self) -> str:
        """It refuses a file that the user has not named."""
        return fingerprint(self.recipe.path)

    def for_checking(self, most_layers: int | None = None) -> "OpaqueConfig":
        """It has no layers to leave out. No two backends draw alike, so dropout is off."""
        return replace(self, with_dropout=False)

    def holding(self, tokens: int) -> "OpaqueConfig":
        require(
            tokens <= self.vocab_size,
            f"Your model has {self.vocab_size:,} logits, and the tokenizer {tokens:,} tokens. "
            "Set data.tokenizer to your own, or change data.vocab_size or own.arguments.",
        )
        return self


AnyConfig = ModelConfig | OpaqueConfig

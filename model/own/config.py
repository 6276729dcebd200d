"""The `own.*` keys, and the config that stands for a user's model wherever ours would have one."""

from dataclasses import dataclass
from pathlib import Path

from tenfold.errors import require, require_positive
from tenfold.model.config import ModelConfig
from tenfold.model.own.inspection import Facts, facts_of
from tenfold.model.own.source import Recipe, name_file, named_file


@dataclass(frozen=True)
class OwnSettings:
    file: str | None = None
    factory: str | None = None  # a class or function; unset: the file's only module class
    arguments: str | None = None  # as in "vocab_size=30000, layers=20"
    context: int | None = None  # unset: from an attribute such as block_size
    fuse_attention: bool = False

    def __post_init__(self) -> None:
        require_positive("own.", self, "context")
        others = self.factory, self.arguments, self.context, self.fuse_attention
        require(bool(self.file) or not any(others), "The own.* keys describe your own model. Set own.file too.")


@dataclass(frozen=True)
class OwnConfig(ModelConfig):
    """Its sizes are what inspection found, and its switches mean nothing."""

    file: str = ""  # the name alone
    factory: str = ""
    arguments: str = ""
    multiplied: int = 0
    dropout: bool = True  # the gate turns it off, since no two backends draw alike

    @property
    def recipe(self) -> Recipe:
        return Recipe(named_file(self.file), self.factory, self.arguments)

    @property
    def facts(self) -> Facts:
        return facts_of(self.recipe, self.context)

    @property
    def matmul_parameters(self) -> int:
        return self.multiplied

    def differences(self, other: ModelConfig) -> list[str]:
        if not isinstance(other, OwnConfig):
            return [f"model is the one in {self.file}, not {other.name}"]
        keys = {f"model.{name} ": f"own.{name} " for name in ("file", "factory", "arguments", "context")}
        return [
            next((text.replace(ours, key) for ours, key in keys.items() if text.startswith(ours)), text)
            for text in super().differences(other)
        ]


def describe(own: OwnSettings) -> OwnConfig:
    """Imports the file, and lets checkpoints of that name use it."""
    path = name_file(own.file or "")
    recipe = Recipe(path, own.factory or "", own.arguments or "")
    facts = facts_of(recipe, own.context)
    sizes = facts.layers, facts.width, facts.heads, facts.context, facts.vocab_size
    return OwnConfig(
        own.factory or Path(path).stem,
        *sizes,
        file=path.name,
        factory=recipe.factory,
        arguments=recipe.arguments,
        multiplied=facts.multiplied,
    )

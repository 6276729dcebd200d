"""A user's module behind the few methods that our trainers and the gate call on a model."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from tenfold.model.operations import summed_cross_entropy
from tenfold.model.own.config import OpaqueConfig
from tenfold.model.own.source import construct, explained


class OpaqueModel(nn.Module):
    """It has no cache and no hidden state to hand on, so `hidden` is the tokens themselves."""

    def __init__(
        self, config: OpaqueConfig, weights: Mapping[str, Tensor], device: torch.device | str, dtype: torch.dtype
    ) -> None:
        super().__init__()
        torch.backends.mha.set_fastpath_enabled(False)  # it is for inference, is not traceable, and would run unchecked
        self.config, self.facts, self.path = config, config.facts, config.recipe.path
        self.inner = construct(config.recipe, seed=0).to(device, dtype).train(config.with_dropout)
        for name, parameter in self.inner.named_parameters():
            parameter.requires_grad_(name in self.facts.shapes)
            if name in weights:
                parameter.detach().copy_(weights[name])
        for part in self.inner.modules():  # tensors that were never registered as buffers
            for name, value in vars(part).items():
                if isinstance(value, Tensor):
                    vars(part)[name] = value.to(device, dtype if value.is_floating_point() else None)
        self.run: Callable[..., Tensor] = self.plain

    def lowered(self, lower: Callable[[Callable[..., Tensor]], Callable[..., Tensor]]) -> "OpaqueModel":
        """From now on it runs what a backend makes of `plain`."""
        self.run = lower(self.plain)
        return self

    def recomputing(self) -> "OpaqueModel":
        """With activation checkpointing. Their code calls its blocks itself, so there is no way in but `forward`."""
        for block in self.blocks:
            block.forward = partial(
                checkpoint, block.forward, use_reentrant=False, preserve_rng_state=self.facts.is_random
            )
        return self

    @property
    def blocks(self) -> list[nn.Module]:
        return list(self.inner.get_submodule(self.facts.blocks).children()) if self.facts.blocks else []

    def named_parameters(self, *given: Any, **named: Any) -> Iterator[tuple[str, nn.Parameter]]:
        return ((name, p) for name, p in self.inner.named_parameters() if name in self.facts.shapes)

    def plain(self, tokens: Tensor, targets: Tensor | None = None) -> Tensor:
        """The logits, or with targets the summed loss."""
        logits = self.facts.calling.logits(self.inner, tokens)
        return logits if targets is None else summed_cross_entropy(logits, targets)

    def hidden(self, tokens: Tensor, token_keys: None = None) -> Tensor:
        return tokens

    def summed_loss(self, tokens: Tensor, targets: Tensor) -> Tensor:
        return self(tokens, targets)

    def forward(self, tokens: Tensor, targets: Tensor | None = None) -> Tensor:
        with explained(
            self.path,
            "in its forward pass",
            "Try backend=eager or precision=fp32; stage=ops lists what a backend cannot take.",
        ):
            return self.run(tokens, targets)

    @contextmanager
    def without_dropout(self) -> Iterator[None]:
        was_training = self.inner.training
        self.inner.eval()
        try:
            yield
        finally:
            self.inner.train(was_training)


@contextmanager
def traceable() -> Iterator[None]:
    """nn.TransformerEncoder reads its mask's values to see if it is causal, which is only a hint, and stops a trace."""
    with patch(
        "torch.nn.modules.transformer._detect_is_causal_mask", lambda mask, is_causal=None, size=None: bool(is_causal)
    ):
        yield

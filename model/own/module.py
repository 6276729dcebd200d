"""A user's module behind the few methods that our trainers and the gate call on a model."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from tenfold.model.operations import summed_cross_entropy
from tenfold.model.own.config import OpaqueConfig
from tenfold.model.own.source import construct, explained
from tenfold.model.own.widening import convert, in_fp64


class OpaqueModel(nn.Module):
    """It has no cache and no hidden state to hand on, so `hidden` is the tokens themselves."""

    def __init__(
        self, config: OpaqueConfig, weights: Mapping[str, Tensor], device: torch.device | str, dtype: torch.dtype
    ) -> None:
        super().__init__()
        torch.backends.mha.set_fastpath_enabled(False)  # it is for inference, is not traceable, and would run unchecked
        self.config, self.facts, self.path = config, config.facts, config.recipe.path
        self.inner = construct(config.recipe, 0, undrawn=self.facts.draws_only_weights).train(config.with_dropout)
        self.precision: Callable[[], AbstractContextManager[None]] = in_fp64 if dtype == torch.float64 else nullcontext
        convert(self.inner, device, dtype, lambda: self.plain(torch.ones(1, 3, dtype=torch.long, device=device)))
        for name, parameter in self.inner.named_parameters():
            parameter.requires_grad_(name in self.facts.shapes)
            if name in weights:
                parameter.detach().copy_(weights[name])
        self.run: Callable[..., Tensor] = self.plain
        self.loss: Callable[..., Tensor] = summed_cross_entropy

    def lowered(self, lower: Callable[[Callable[..., Tensor]], Callable[..., Tensor]]) -> "OpaqueModel":
        """From now on it runs what a backend makes of it. Blocks are lowered alone, so that like ones compile once."""
        if self.facts.runs_by_block:
            for block in self.blocks:
                block.forward = lower(block.forward)
            self.loss = lower(summed_cross_entropy)
        else:
            self.run = lower(self.plain)
        return self

    def recomputing(self) -> "OpaqueModel":
        """With activation checkpointing. Their code calls its blocks itself, so there is no way in but `forward`."""
        options: dict[str, Any] = {"use_reentrant": False, "preserve_rng_state": self.facts.is_random}
        if self.precision is in_fp64:
            options["context_fn"] = lambda: (nullcontext(), in_fp64())
        for block in self.blocks:
            block.forward = partial(checkpoint, block.forward, **options)
        return self

    @property
    def blocks(self) -> list[nn.Module]:
        return list(self.inner.get_submodule(self.facts.blocks).children()) if self.facts.blocks else []

    def named_parameters(self, *given: Any, **named: Any) -> Iterator[tuple[str, nn.Parameter]]:
        return ((name, p) for name, p in self.inner.named_parameters() if name in self.facts.shapes)

    def plain(self, tokens: Tensor, targets: Tensor | None = None) -> Tensor:
        """The logits, or with targets the summed loss."""
        with self.precision():
            logits = self.facts.calling.logits(self.inner, tokens)
        return logits if targets is None else self.loss(logits, targets)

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

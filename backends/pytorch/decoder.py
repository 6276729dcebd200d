"""Prefill and one-token decode on a PyTorch model, over a static KV cache."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn

from tenfold.backends.decoding.positions import AppendingDecoder
from tenfold.backends.hardware.capture import Program, capture
from tenfold.backends.hardware.device import DTYPES, Device
from tenfold.backends.pytorch.replay import require_same_results
from tenfold.model.cache import LayerCache, empty_cache
from tenfold.model.transformer import Transformer


def store_matrices_as(model: Transformer, dtype: torch.dtype) -> None:
    """Cast the linear layers once, not at every token. Norms and the residual stream stay in fp32, as in training."""
    model.untie()
    for module in model.modules():
        if isinstance(module, nn.Linear):
            module.to(dtype)
    model.requires_grad_(False)


class TorchDecoder(AppendingDecoder):
    """Decodes eagerly, and attends over only the filled part of the cache."""

    def __init__(self, model: Transformer, batch: int, device: Device, precision: str) -> None:
        super().__init__(model.config.context)
        store_matrices_as(model, DTYPES[precision])
        self.model, self.device, self.precision = model, device, precision
        self.cache = empty_cache(model.config, batch, DTYPES[precision], device.torch)
        self.batch, self.lengths = batch, [0] * batch
        self.last_tokens = torch.zeros(batch, 1, dtype=torch.long, device=device.torch)

    def _append(self, tokens: Tensor, last: Tensor | None) -> Tensor:
        positions = self._positions(tokens.size(1), self.device.torch)
        filled = [layer.first(self.length) for layer in self.cache]
        return self._last_logits(self.model, tokens.to(self.device.torch), positions, filled, last)

    def _last_logits(
        self,
        model: Transformer,
        tokens: Tensor,
        positions: Tensor,
        cache: Sequence[LayerCache],
        last: Tensor | None = None,
    ) -> Tensor:
        with torch.no_grad(), self.device.autocast(self.precision):
            hidden = model.hidden(tokens, positions, cache, previous=self._previous(tokens, last))
            return model.logits(hidden[:, -1] if last is None else hidden[torch.arange(len(last)), last]).float()

    def _previous(self, tokens: Tensor, last: Tensor | None) -> Tensor | None:
        """Return the token before each of these, if the model reads it, and remember each row's last."""
        if not self.model.config.previous_token:
            return None
        previous = torch.cat((self.last_tokens, tokens[:, :-1]), dim=1)
        self.last_tokens.copy_(tokens[:, -1:] if last is None else tokens[torch.arange(len(last)), last, None])
        return previous


class FixedShapeDecoder(TorchDecoder):
    """Decodes over the whole cache under a mask, so that one compiled, captured program serves every position.

    Prefill stays eager: it runs once per prompt, and each prompt has a new length.
    """

    def __init__(
        self,
        model: Transformer,
        batch: int,
        device: Device,
        precision: str,
        lower: Callable[[Transformer], Transformer],
        captured: bool,
    ) -> None:
        super().__init__(model, batch, device, precision)
        self.lowered, self.captured = lower(model), captured
        self.tokens, self.positions = (torch.zeros(batch, 1, dtype=torch.long, device=device.torch) for _ in range(2))
        self.next_logits = torch.zeros(batch, model.config.vocab_size, device=device.torch)
        self.step: Program = self._step
        if captured:
            self._capture()
        else:
            self.step()  # this compiles now, and the first prefill overwrites the slot that it fills

    def _capture(self) -> None:
        (self.step,) = capture([self._step])
        self.tokens.add_(1).remainder_(self.model.config.vocab_size)  # a different token from the warm-up's
        self.positions.zero_()  # so that neither step reads the previous token, which the first one changes
        self.step()
        replayed = self.next_logits.clone()
        self._step()
        require_same_results({"logits": replayed}, {"logits": self.next_logits}, self.device)

    def _step(self) -> None:
        self.next_logits.copy_(self._last_logits(self.lowered, self.tokens, self.positions, self.cache))

    def prefill(self, tokens: Tensor, lengths: Tensor | None = None) -> Tensor:
        logits = super().prefill(tokens, lengths)
        self.positions.copy_(torch.tensor(self.lengths)[:, None] - 1)
        return logits

    def decode(self, tokens: Tensor) -> Tensor:
        if self._advance(1)[0]:
            self.positions.add_(1)
        else:  # no prefill came before this token
            self.positions.zero_()
        self.tokens.copy_(tokens[:, None])
        self.step()
        return self.next_logits

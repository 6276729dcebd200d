"""What the decoders share: a count of the tokens that they hold, which may not pass the context."""

from abc import ABC, abstractmethod

from torch import Tensor


class AppendingDecoder(ABC):
    def __init__(self, context: int) -> None:
        self.context, self.length = context, 0

    def prefill(self, tokens: Tensor) -> Tensor:
        self.length = 0
        return self._append(tokens)

    def decode(self, tokens: Tensor) -> Tensor:
        return self._append(tokens[:, None])

    def _advance(self, count: int) -> int:
        """Claim the next slots and return the first. A write past the end would corrupt a GPU's context."""
        if self.length + count > self.context:
            raise ValueError(f"The cache holds {self.context} tokens, and is full.")
        self.length += count
        return self.length - count

    @abstractmethod
    def _append(self, tokens: Tensor) -> Tensor:
        """The logits after tokens (batch, time), whose slots it claims with `_advance`."""

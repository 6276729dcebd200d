"""Prefill and one-token decode as MAX programs, over a static KV cache that they write in place."""

from collections.abc import Callable
from functools import partial

import torch
from max.driver import Buffer
from torch import Tensor

from tenfold.backends.appending import AppendingDecoder
from tenfold.backends.device import DTYPES
from tenfold.backends.max.runtime import Runtime
from tenfold.backends.max.trainer import split_by_program
from tenfold.backends.torch_decoder import store_matrices_as
from tenfold.model.cache import empty_cache
from tenfold.model.config import ModelConfig
from tenfold.model.weights import Weights, build_model


class MaxDecoder(AppendingDecoder):
    def __init__(
        self, run: Runtime, config: ModelConfig, weights: Weights, batch: int, precision: str, capture: bool = False
    ) -> None:
        super().__init__(config.context)
        model = build_model(config, weights, run.torch)
        store_matrices_as(model, DTYPES[precision])
        self.run = run
        self.weights = split_by_program(config, run, model.state_dict(), tied=False)
        self.cache = [run.share(layer) for layer in empty_cache(config, batch, DTYPES[precision], run.torch)]
        self.replays: list[Callable[[], None]] = []
        if capture:
            self.tokens, self.position = (torch.zeros(n, 1, dtype=torch.long, device=run.torch) for n in (batch, 1))
            given = run.share((self.tokens, self.position))
            self._forward(run, *given)  # loads the kernels; the first prefill overwrites the slot that this fills
            self.next_logits = run.read(self._forward(partial(run.capture, self.replays), *given))

    def decode(self, tokens: Tensor) -> Tensor:
        if not self.replays:
            return super().decode(tokens)
        self.position.fill_(self._advance(1))
        self.tokens.copy_(tokens[:, None])
        self.run.hand_over()
        for replay in self.replays:
            replay()
        self.run.hand_over()
        return self.next_logits

    def _append(self, tokens: Tensor) -> Tensor:
        run, start = self.run, self._advance(tokens.size(1))
        positions = torch.arange(start, self.length)[None]
        return run.read(self._forward(run, run.send(tokens), run.send(positions), start))

    def _forward(self, run: Callable[..., list[Buffer]], tokens: Buffer, positions: Buffer, start: int = 0) -> Buffer:
        x, *rotary = run("embed", *self.weights.embedding, tokens, positions)
        is_one = tokens.shape[1] == 1 and "block_one" in self.run.programs
        block, place = ("block_one", []) if is_one else ("block", [Buffer.from_dlpack(torch.tensor(start))])
        for weights, cache in zip(self.weights.blocks, self.cache, strict=True):
            (x,) = run(block, *weights, x, positions, *rotary, *cache, *place)
        return run("logits", *self.weights.head, x)[0]

"""Prefill and one-token decode as MAX programs, over a static KV cache that they write in place."""

from collections.abc import Callable
from functools import partial

import torch
from max.driver import Buffer
from torch import Tensor

from tenfold.backends.decoding.positions import AppendingDecoder
from tenfold.backends.hardware.device import DTYPES
from tenfold.backends.max.running.runtime import Runtime
from tenfold.backends.max.running.trainer import split_by_program
from tenfold.backends.pytorch.decoder import store_matrices_as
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
        self.stored, self.lengths = empty_cache(config, batch, DTYPES[precision], run.torch), [0] * batch
        self.cache = [run.share(layer) for layer in self.stored]
        self.replays: list[Callable[[], None]] = []
        if capture:
            self.tokens, self.position = (torch.zeros(batch, 1, dtype=torch.long, device=run.torch) for _ in range(2))
            given = run.share((self.tokens, self.position))
            self._forward(
                run, self.cache, given[0], given[1]
            )  # loads the kernels; the first prefill overwrites the slot that this fills
            self.next_logits = run.read(
                self._forward(partial(run.capture, self.replays), self.cache, given[0], given[1])
            )

    def decode(self, tokens: Tensor) -> Tensor:
        if not self.replays:
            return super().decode(tokens)
        starts = self._advance(1)
        if len(set(starts)) == 1:  # which copies nothing to the device
            self.position.fill_(starts[0])
        else:
            self.position.copy_(torch.tensor(starts)[:, None])
        self.tokens.copy_(tokens[:, None])
        self.run.hand_over()
        for replay in self.replays:
            replay()
        self.run.hand_over()
        return self.next_logits

    def _append(self, tokens: Tensor, last: Tensor | None) -> Tensor:
        run, positions = self.run, self._positions(tokens.size(1))
        starts = positions[:, 0].tolist()
        if len(set(starts)) == 1 or "block_one" in run.programs:
            return run.read(self._forward(run, self.cache, run.send(tokens), run.send(positions), starts[0], last))
        rows = []  # MAX's own write to the cache takes one position for all its rows
        for row, start in enumerate(starts):
            cache = [run.share(part[row, None] for part in layer) for layer in self.stored]
            given = run.send(tokens[row, None]), run.send(positions[row, None])
            rows.append(run.read(self._forward(run, cache, given[0], given[1], start)))
        return torch.cat(rows)

    def _forward(
        self,
        run: Callable[..., list[Buffer]],
        caches: list[list[Buffer]],
        tokens: Buffer,
        positions: Buffer,
        start: int = 0,
        last: Tensor | None = None,
    ) -> Buffer:
        x, *rotary = run("embed", *self.weights.embedding, tokens, positions)
        is_one = tokens.shape[1] == 1 and "block_one" in self.run.programs
        block, place = ("block_one", []) if is_one else ("block", [Buffer.from_dlpack(torch.tensor(start))])
        for weights, cache in zip(self.weights.blocks, caches, strict=True):
            (x,) = run(block, *weights, x, positions, *rotary, *cache, *place)
        if last is not None:
            x = self.run.send(self.run.read(x)[torch.arange(len(last)), last, None])
        return run("logits", *self.weights.head, x)[0]

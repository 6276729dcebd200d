"""Prefill and one-token decode as MAX programs, over a static KV cache that they write in place."""

import torch
from max.driver import Buffer
from torch import Tensor

from tenfold.backends.device import DTYPES
from tenfold.backends.max.runtime import Runtime
from tenfold.backends.max.trainer import split_by_program
from tenfold.backends.torch_decoder import store_matrices_as
from tenfold.model.cache import empty_cache
from tenfold.model.config import ModelConfig
from tenfold.model.weights import Weights, build_model


class MaxDecoder:
    def __init__(self, run: Runtime, config: ModelConfig, weights: Weights, batch: int, precision: str) -> None:
        model = build_model(config, weights, run.torch)
        store_matrices_as(model, DTYPES[precision])
        self.run, self.context, self.length = run, config.context, 0
        self.weights = split_by_program(config, run, model.state_dict(), tied=False)
        self.cache = [run.share(layer) for layer in empty_cache(config, batch, DTYPES[precision], run.torch)]

    def prefill(self, tokens: Tensor) -> Tensor:
        self.length = 0
        return self._append(tokens)

    def decode(self, tokens: Tensor) -> Tensor:
        return self._append(tokens[:, None])

    def _append(self, tokens: Tensor) -> Tensor:
        run, stop = self.run, self.length + tokens.size(1)
        if stop > self.context:
            raise ValueError(f"The cache holds {self.context} tokens, and is full.")
        positions, start = (
            run.send(torch.arange(self.length, stop)[None]),
            Buffer.from_dlpack(torch.tensor(self.length)),
        )
        x, *rotary = run("embed", *self.weights.embedding, run.send(tokens), positions)
        block = "block_one" if tokens.size(1) == 1 and "block_one" in run.programs else "block"
        for weights, cache in zip(self.weights.blocks, self.cache, strict=True):
            (x,) = run(block, *weights, x, positions, *rotary, *cache, start)
        self.length = stop
        return run.read(run("logits", *self.weights.head, x)[0])

"""The built-in model's forward and backward passes as a sequence of MAX programs. torch only holds the memory."""

from collections.abc import Sequence

import torch
from max.driver import Buffer
from torch import Tensor

from tenfold.backends.head import head_parameter_names, head_weight_name, padded_vocabulary
from tenfold.backends.interface import Batch, Shape, TrainerSpec, TrainState
from tenfold.backends.max.running.evaluator import Buffers, MaxEvaluator, split_by_program
from tenfold.backends.max.running.runtime import Runtime
from tenfold.backends.max.running.state import FlatState
from tenfold.model.config import ModelConfig
from tenfold.model.dropout import channel_keys

_FLAGS = {is_set: torch.tensor([int(is_set)], device="cpu") for is_set in (False, True)}


class MaxTrainer(FlatState, MaxEvaluator):
    head_inputs: Sequence[Buffer] = ()  # the head's further inputs, which only FP8 has

    def __init__(
        self,
        run: Runtime,
        config: ModelConfig,
        state: TrainState,
        spec: TrainerSpec,
        muon: Runtime | None,
        capture: bool,
    ) -> None:
        tied, types = config.tied_embeddings, {dtype for _, dtype in run.inputs_of("logits")}
        rows = dict.fromkeys(head_parameter_names(config, tied), padded_vocabulary(config))
        cast = torch.bfloat16 if torch.bfloat16 in types else None
        FlatState.__init__(self, run, config, state, spec, muon, rows, cast, capture)
        padded = self.flat.padded
        MaxEvaluator.__init__(self, run, config, padded["weight"], padded["cast"])
        self.gradients = split_by_program(config, run, padded["gradient"], tied, padded["gradient"])
        # With our kernels, a step's first micro-batch overwrites the linear layers' gradients, so they need no zeros.
        self.overwrites = "overwrites" in run.host_inputs
        self.added_gradients = [
            gradient
            for name, gradient in padded["gradient"].items()
            if name != head_weight_name(tied) and not (name.startswith("blocks.") and gradient.ndim == 2)
        ]
        self.channel_keys = run.share(channel_keys(config, run.torch)) if config.has_dropout else []
        self._reserve_memory()

    def _send_batch(self, batch: Batch) -> None:
        super()._send_batch(batch)
        if self.channel_keys:
            self._send_pieces("keys", self._token_keys(batch))

    def _gradients_to_clear(self) -> list[Tensor]:
        return self.added_gradients if self.overwrites else super()._gradients_to_clear()

    def _accumulate_first(self, shape: Shape) -> None:
        self._accumulate(shape, is_first=True)

    def _accumulate(self, shape: Shape, is_first: bool = False) -> None:
        pieces = self._batch(shape, *(["keys"] if self.channel_keys else []))
        for number, (tokens, targets, *keys) in enumerate(pieces):
            if self.overwrites:
                self.run.set_host_input("overwrites", _FLAGS[is_first and number == 0])
            self._accumulate_piece(tokens, targets, keys)

    def _accumulate_piece(self, tokens: Buffer, targets: Buffer, token_keys: Buffers) -> None:
        run, weights, gradients = self.run, self.weights, self.gradients
        first, *keys = [[*token_keys, channel] for channel in self.channel_keys] or [[]] * (1 + len(weights.blocks))
        x, *placement = run("embed", *weights.embedding, tokens, *first)
        saved, lookups = [], self.lookups(x, tokens)
        for layer, (block, block_keys) in enumerate(zip(weights.blocks, keys, strict=True)):
            inputs = [x, *placement, *block_keys, *lookups, *self._further_inputs(layer, tokens)]
            x, *activations = run("block", *block, *inputs)
            saved.append((inputs, [] if self.spec.activation_checkpointing else activations))
        dx = self._head_gradient(x, targets)
        d_skip = run("zeros", dx) if "zeros" in run.programs else []
        for block, block_gradients in zip(reversed(weights.blocks), reversed(gradients.blocks), strict=True):
            inputs, activations = saved.pop()
            activations = activations or run("block", *block, *inputs)[1:]
            (dx,) = run("block_backward", *block, *inputs, *activations, dx, *block_gradients, *d_skip)
        run("embed_backward", *weights.embedding, tokens, *first, dx, *d_skip, *gradients.embedding)

    def _further_inputs(self, layer: int, tokens: Buffer) -> Buffers:
        """Return the last inputs of a block's programs, which only FP8 has."""
        return []

    def _head_gradient(self, x: Buffer, targets: Buffer) -> Buffer:
        run, weights, gradients = self.run, self.weights.head, self.gradients.head
        loss, scale = self.fixed_inputs["loss"], self.fixed_inputs["loss weight"]
        if "head" in run.programs:
            return run("head", *weights, x, targets, loss, scale, *self.head_inputs, *gradients)[0]
        (logits,) = run("logits", *weights, x)
        run("loss", logits, targets, loss)
        return run("head_backward", *weights, x, targets, logits, scale, *gradients)[0]

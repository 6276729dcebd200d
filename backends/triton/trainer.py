"""The optimiser step on the Triton kernels, captured as CUDA graphs in the same way as `compile`'s."""

import math
from contextlib import nullcontext
from dataclasses import replace
from functools import partial

import torch
import torch.distributed as dist

from tenfold.backends.hardware.ranks import Ranks, explaining_lost_ranks
from tenfold.backends.interface import Batch, Rounding, Shape, StepResult
from tenfold.backends.optim.programs import StepPrograms
from tenfold.backends.pytorch.trainer import UPDATE_SCOPE, TorchTrainer
from tenfold.backends.triton.kernels.fp8 import AMAX
from tenfold.backends.triton.kernels.launch import amd_card
from tenfold.backends.triton.lowering import TritonOperations
from tenfold.backends.triton.optimizer import FlatOptimizer
from tenfold.backends.triton.squares import stretches_besides

_MOST_REPEATS = 8
_FEW_TOKENS = 2048  # the kernels of a micro-batch this small leave a large NVIDIA card half idle


def has_second_stream(captured: bool, shape: Shape) -> bool:
    """Return whether a micro-batch of this shape computes its weights' gradients beside the backward pass."""
    return captured and not amd_card() and math.prod(shape) <= _FEW_TOKENS


def sum_squares_early(ops: TritonOperations, optimizer: FlatOptimizer) -> None:
    """Sum the squares of the blocks' weight gradients during the backward pass. Nothing may change them later."""
    optimizer.sum_squares_early(layer.weight_grad for layer in ops.layers.values() if layer.weight_grad is not None)
    ops.head.gradients.squares = optimizer.squares


@explaining_lost_ranks()
def _all_reduce_gradients(optimizer: FlatOptimizer) -> None:
    for gradient in optimizer.flat_gradients:
        dist.all_reduce(gradient)
    if optimizer.scales:  # every rank must repeat the same steps, so all take the largest amax and rank 0's samples
        amax = optimizer.scales.states[:, AMAX].clone()
        dist.all_reduce(amax, dist.ReduceOp.MAX)
        dist.broadcast(optimizer.scales.states, 0)
        optimizer.scales.states[:, AMAX] = amax


class TritonTrainer(TorchTrainer):
    """The gradients have fixed addresses, and a step's first micro-batch overwrites them, whatever its shape.

    The update is two programs. The loss and the norm are read after the first, so the host queues the next step while
    the second still runs.
    """

    optimizer: FlatOptimizer
    _all_reduces = False

    def _make_programs(self) -> StepPrograms:
        starts = {shape: partial(self._accumulate, shape, True) for shape in self.buffers if shape != self.largest}
        return replace(super()._make_programs(), finish_update=self._apply, smaller_starts=starts)

    def _start(self) -> None:
        self._accumulate(self.largest, is_first=True)

    def _accumulate(self, shape: Shape, is_first: bool = False) -> None:
        (inputs, targets), model, scales = self.buffers[shape], self.model, self.optimizer.scales
        ops = model.ops
        assert isinstance(ops, TritonOperations)
        if is_first:
            written = [layer.weight_grad for layer in (ops.head, *ops.layers.values()) if layer.weight_grad is not None]
            for stretch in stretches_besides(self.optimizer.flat_gradients, written):
                stretch.zero_()
        on_second_stream = has_second_stream(self.style.captured, shape)
        first = scales.first_micro_batch() if scales and is_first else nullcontext()
        with torch.enable_grad(), first, ops.head.gradients.micro_batch(is_first, on_second_stream):
            hidden = model.hidden(inputs, token_keys=self.keys.get(shape))
            self.loss_sum.add_(ops.loss_and_gradients(hidden, model.final_norm, targets, self.loss_weight))

    def _send_batch(self, batch: Batch) -> None:
        super()._send_batch(batch)
        self.optimizer.squares.begin_micro_batch(self.is_last)

    def _drop_gradients(self) -> None:
        """Do nothing, since the next step overwrites the gradients."""

    def _update(self) -> None:
        with torch.profiler.record_function(UPDATE_SCOPE):
            self.grad_norm.copy_(self.optimizer.decide(self.lr, self.loss_scale))

    def _apply(self) -> None:
        with torch.profiler.record_function(UPDATE_SCOPE):
            self.optimizer.apply()

    def _run_update(self) -> None:
        if self._all_reduces:
            _all_reduce_gradients(self.optimizer)
        super()._run_update()

    def join(self, ranks: Ranks) -> None:
        """Make the ranks all-reduce their gradients, between the last micro-batch's graph and the update's."""
        self.ranks, self._all_reduces = ranks, True

    def _send_controls(self, lr: float, scale: float, loss_weight: float) -> None:
        # The ranks' gradients are summed, not averaged.
        super()._send_controls(lr, scale, loss_weight / self.ranks.size)

    def finish_step(self) -> StepResult:
        result, scales, repeats = super().finish_step(), self.optimizer.scales, 0
        # Scales are not saved, so a run's first step finds them by repeating too. Some depend on others, which takes a
        # few tries.
        while scales and math.isnan(result.grad_norm) and scales.refused:
            repeats += 1
            scales.requires_fit.fill_(repeats < _MOST_REPEATS)
            self.queue_step(self.queued.batches, self.queued.lr)
            result = super().finish_step()
            scales.requires_fit.fill_(True)
        if scales and not scales.settled:
            scales.settle()
        else:
            self.repeated_steps += repeats > 0
        return result

    def _forget_warm_up(self) -> None:
        if self.optimizer.scales:
            self.optimizer.scales.restart()

    def rounding(self) -> dict[str, Rounding]:
        if not (scales := self.optimizer.scales):
            return {}
        names = {cast.data_ptr(): name.removesuffix(".weight") for name, cast in self.optimizer.padded["cast"].items()}
        labels = [
            f"{names[weight.data_ptr()]}'s {role}"
            for weight, layer in scales.weights
            for role, fp8_copy in (("input", layer.input), ("gradient", layer.gradient), ("weight", layer.weight))
            if fp8_copy
        ]
        return dict(zip(labels, (Rounding(*row) for row in scales.take_counts().long().tolist()), strict=False))

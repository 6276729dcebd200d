"""The work that the gate gives to every side, and what it observes when a backend does it."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from tenfold.backends.interface import Backend, Batch, Evaluator, Shape, TrainerSpec, TrainState
from tenfold.backends.update import MOMENTS, OptimizerConfig
from tenfold.model.config import ModelConfig
from tenfold.model.operations import IGNORE
from tenfold.model.weights import Weights, parameter_count, parameter_shapes

Observation = tuple[str, dict[str, Tensor]]  # a check's name, and its tensors by name

_RATES = (1e-4, 3e-4, 2e-4)  # they change, so that a rate baked into a graph shows
_CLIP = 0.02  # far below the gradient's norm, so that clipping acts
_DECODED_TOKENS = 8


@dataclass(frozen=True)
class Trial:
    config: ModelConfig
    weights: Weights
    spec: TrainerSpec
    steps: list[tuple[list[Batch], float]]  # micro-batches and learning rate
    probe: Batch  # for logits, evaluation, causality and decoding

    @property
    def prompt_length(self) -> int:
        length = self.probe.shape.length
        return length - min(_DECODED_TOKENS, length // 2)


def make_trial(
    config: ModelConfig, length: int, seed: int, activation_checkpointing: bool, matrices: str = "adamw"
) -> Trial:
    generator = torch.Generator().manual_seed(seed)
    shape = Shape(2, length)

    def batch(masked_share: float) -> Batch:
        inputs, targets = (torch.randint(config.vocab_size, shape, generator=generator) for _ in range(2))
        targets[-1, : int(masked_share * length)] = IGNORE
        return Batch(inputs, targets)

    # An eps near the gradient's size makes the update smooth in it. With a tiny one, Adam turns rounding noise on a
    # zero gradient into a full step, and nothing could be compared.
    eps = 0.5 * _CLIP / parameter_count(config) ** 0.5
    optimizer = OptimizerConfig(eps=eps, weight_decay=1.0, clip=_CLIP, matrices=matrices)
    spec = TrainerSpec((shape,), optimizer, activation_checkpointing)
    # Unequal numbers of targets show a wrong weighting of micro-batches.
    steps = [([batch(0.0), batch(0.75)], _RATES[0]), *(([batch(0.25)], rate) for rate in _RATES[1:])]
    return Trial(config, _random_weights(config, generator), spec, steps, batch(0.5))


def _random_weights(config: ModelConfig, generator: torch.Generator) -> Weights:
    """Every parameter matters: no bias is zero, no gain is one, and attention is far from uniform."""
    weights = {}
    for name, shape in parameter_shapes(config).items():
        noise = torch.randn(shape, generator=generator)
        if len(shape) == 2:
            weights[name] = noise.mul_(shape[1] ** -0.5)
        else:
            weights[name] = noise.mul_(0.1).add_(0.0 if name.endswith("bias") or len(shape) > 2 else 1.0)
    return weights


def _observe_forward(evaluator: Evaluator, trial: Trial) -> Iterator[Observation]:
    logits = evaluator.logits(trial.probe.inputs)
    yield "logits", {"logits": logits}
    half = trial.probe.shape.length // 2
    other_future = trial.probe.inputs.clone()
    other_future[:, half:] = (other_future[:, half:] + 1) % trial.config.vocab_size
    yield "causality", {"leak": evaluator.logits(other_future)[:, :half] - logits[:, :half]}
    yield "loss", {"evaluation": torch.tensor([evaluator.evaluate([trial.probe])], dtype=torch.float64)}


def observe_evaluation(backend: Backend, trial: Trial) -> Iterator[Observation]:
    return _observe_forward(backend.evaluator(trial.config, trial.weights), trial)


def observe_training(backend: Backend, trial: Trial) -> Iterator[Observation]:
    """Through the backend's real step. Observations come one at a time, because each is as large as the model."""
    trainer = backend.trainer(trial.config, TrainState(trial.weights), trial.spec)
    yield from _observe_forward(trainer, trial)

    results = [trainer.step(*trial.steps[0])]
    # After one update the first moment is the clipped gradient times a constant.
    yield "gradients", _moment(trainer.state(), MOMENTS[0])
    results += [trainer.step(*step) for step in trial.steps[1:]]
    losses, norms = torch.tensor(results, dtype=torch.float64).T
    yield "loss_curve", {"losses": losses}
    yield "gradient_norm", {"norms": norms}
    state = trainer.state()
    for moment in MOMENTS:
        yield moment, _moment(state, moment)
    yield "updates", {name: weight - trial.weights[name] for name, weight in state.weights.items()}


def _moment(state: TrainState, moment: str) -> dict[str, Tensor]:
    return {name: state.moments[f"{moment}/{name}"] for name in state.weights if f"{moment}/{name}" in state.moments}


def observe_decoding(backend: Backend, trial: Trial) -> Iterator[Observation]:
    decoder = backend.decoder(trial.config, trial.weights)
    tokens, start = trial.probe.inputs[:1], trial.prompt_length
    decoder.prefill(trial.probe.inputs[1:])  # leaves another prompt in every slot, which must not show
    yield "prefill", {"logits": decoder.prefill(tokens[:, :start]).to("cpu", copy=True)}
    decoded = [decoder.decode(token).to("cpu", copy=True) for token in tokens[:, start:].T]
    yield "cached_decode", {"logits": torch.cat(decoded)}

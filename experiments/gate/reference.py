"""The trial in fp64, with written-out attention and the pure update rule, and no backend's trainer or decoder."""

from functools import partial

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from tenfold.backends.device import Device
from tenfold.backends.eager import set_attention
from tenfold.backends.interface import Batch, count_targets
from tenfold.backends.update import MOMENTS, adamw, clip_divisor, gradient_norm, muon
from tenfold.experiments.gate.trial import Trial
from tenfold.model.operations import IGNORE, written_out_attention
from tenfold.model.transformer import Transformer
from tenfold.model.weights import build_model

Reference = dict[str, dict[str, Tensor]]  # by check, then by tensor; on the CPU


def _model(trial: Trial, device: Device) -> Transformer:
    return set_attention(build_model(trial.config, trial.weights, device.torch, torch.float64), written_out_attention)


def _summed_loss(logits: Tensor, targets: Tensor) -> Tensor:
    chosen = logits.gather(-1, targets.clamp(min=0)[..., None])[..., 0]
    return ((logits.logsumexp(dim=-1) - chosen) * (targets != IGNORE)).sum()


def _accumulate(model: Transformer, batches: list[Batch], device: Device) -> float:
    """One sequence at a time, so that it fits a 16 GB card."""
    count, total = count_targets(batches), 0.0
    for batch in batches:
        for inputs, targets in zip(batch.inputs.to(device.torch), batch.targets.to(device.torch), strict=True):
            loss = _summed_loss(model(inputs[None])[0], targets) / count
            loss.backward()
            total += loss.item()
    return total


@torch.no_grad()
def evaluation_reference(trial: Trial, device: Device) -> Reference:
    model = _model(trial, device)
    logits = torch.cat([model(row[None].to(device.torch)).cpu() for row in trial.probe.inputs])
    loss = _summed_loss(logits, trial.probe.targets) / count_targets([trial.probe])
    return {"logits": {"logits": logits}, "loss": {"evaluation": loss[None]}}


def training_reference(trial: Trial, device: Device) -> Reference:
    reference = evaluation_reference(trial, device)
    model, config = _model(trial, device), trial.spec.optimizer
    for block in model.blocks:
        block.forward = partial(checkpoint, block.forward, use_reentrant=False)
    parameters = dict(model.named_parameters())
    # The moments wait on the CPU: in fp64 they would take 4.7 GiB of the card at 314M parameters.
    means, squares = ({name: torch.zeros((), dtype=torch.float64) for name in parameters} for _ in MOMENTS)
    losses, norms = [], []
    for update, (batches, lr) in enumerate(trial.steps, start=1):
        losses.append(_accumulate(model, batches, device))
        gradients = {name: p.grad for name, p in parameters.items() if p.grad is not None}
        model.zero_grad()
        norm = gradient_norm(gradients.values())
        norms.append(norm.item())
        with torch.no_grad():
            for name, parameter in parameters.items():
                gradient = gradients.pop(name) / clip_divisor(norm, config)
                mean = means[name].to(device.torch)
                if config.takes_muon(name, parameter):
                    updated, mean = muon(parameter, gradient, mean, lr, config)
                    squares.pop(name, None)
                else:
                    moments = (mean, squares[name].to(device.torch))
                    updated, (mean, square) = adamw(parameter, gradient, moments, lr, update, config)
                    squares[name] = square.cpu()
                parameter.copy_(updated)
                means[name] = mean.cpu()
        if update == 1:
            reference["gradients"] = dict(means)
    return reference | {
        "loss_curve": {"losses": torch.tensor(losses, dtype=torch.float64)},
        "gradient_norm": {"norms": torch.tensor(norms, dtype=torch.float64)},
        MOMENTS[0]: means,
        MOMENTS[1]: squares,
        "updates": {name: (p.detach() - trial.weights[name].to(device.torch)).cpu() for name, p in parameters.items()},
    }


@torch.no_grad()
def decoding_reference(trial: Trial, device: Device) -> Reference:
    """A full forward pass, with no cache."""
    logits = _model(trial, device)(trial.probe.inputs[:1].to(device.torch))[0, trial.prompt_length - 1 :].cpu()
    return {"prefill": {"logits": logits[:1]}, "cached_decode": {"logits": logits[1:]}}

"""FP8's scales, and the gate that holds them against an emulation."""

from dataclasses import replace

import pytest
import torch

from support import DEVICES, GPT2_STYLE, OTHER_STYLE, needs_triton
from tenfold.backends import create_backend
from tenfold.backends.hardware.device import open_device
from tenfold.backends.interface import Batch, Rounding, Shape, TrainerSpec, TrainState
from tenfold.experiments.gate import run_gate
from tenfold.model.weights import initial_weights
from tenfold.pipeline.training.rounding import RoundingWatch

pytestmark = [needs_triton, pytest.mark.slow, pytest.mark.parametrize("device", DEVICES)]
ONE_LAYER, SHAPE = replace(GPT2_STYLE, layers=1), Shape(4, 24)
FROM_ZERO = replace(OTHER_STYLE, layers=1, width=64, zero_init=True)


def checks(device, config):
    result = run_gate(create_backend("triton", open_device(device), "fp8"), config, "train", shapes=[SHAPE])
    return {check.name: check for check in result.checks}


def failed(device, config):
    return [name for name, check in checks(device, config).items() if not check.passed]


def test_it_is_as_far_from_fp64_as_its_emulation_and_a_wrong_scale_is_further(device, monkeypatch):
    from tenfold.backends.triton.kernels.fp8 import SCALE, Fp8Copy

    found = checks(device, ONE_LAYER)
    assert all(check.passed for check in found.values()), found
    assert found["gradients"].error > 0.5 * found["gradients"].eager_error > 2e-3  # both did run in 8 bits
    monkeypatch.setattr(Fp8Copy, "scale", property(lambda fp8_copy: 1.1 * fp8_copy.state[SCALE]))
    assert "gradients" in failed(device, ONE_LAYER)


@pytest.mark.exhaustive
def test_a_scale_that_is_slow_to_leave_one_fails_from_the_first_weights_alone(device, monkeypatch):
    from tenfold.backends.triton import scaling

    assert failed(device, FROM_ZERO) == []
    settle = scaling.Scales.settle

    def settle_and_lag(scales):
        monkeypatch.setattr(scaling, "_FITS", (0.0, 1e30))
        monkeypatch.setattr(scaling, "_LONGEST_MEMORY", 1e30)
        settle(scales)

    def start(scales, *arguments, real=scaling.Scales.__init__, fits=scaling._FITS):
        monkeypatch.setattr(scaling, "_FITS", fits)
        monkeypatch.setattr(scaling, "_LONGEST_MEMORY", 8.0)
        real(scales, *arguments)

    monkeypatch.setattr(scaling.Scales, "settle", settle_and_lag)
    monkeypatch.setattr(scaling.Scales, "__init__", start)
    backend = create_backend("triton", open_device(device), "fp8", capture=False)  # a graph would keep the first limits
    result = run_gate(backend, FROM_ZERO, "train", shapes=[SHAPE])
    assert [check.name for check in result.checks if not check.passed] == ["first_weights"]


def test_a_step_whose_scales_do_not_fit_is_repeated_and_counts_once(device):
    backend, weights = create_backend("triton", open_device(device), "fp8"), initial_weights(FROM_ZERO, 0)
    trainer = backend.trainer(FROM_ZERO, TrainState(weights), TrainerSpec((SHAPE,)))
    batch = Batch(*torch.randint(101, (2, *SHAPE), generator=torch.Generator().manual_seed(0)))
    for _ in range(2):
        trainer.step([batch], 1e-5)
    state, rounding = trainer.state(), trainer.rounding()
    assert (state.updates, trainer.repeated_steps) == (2, 1) and state.moments["exp_avg/blocks.0.mlp.up.weight"].any()
    assert len(rounding) == 14 and all(0 <= found.flushed < 0.1 * found.values for found in rounding.values())
    assert rounding["blocks.0.mlp.up's weight"].values > 0 == trainer.rounding()["blocks.0.mlp.up's input"].values


def test_saturated_and_flushed_values_are_counted_and_warned_of(device, capfd):
    from tenfold.backends.triton.scaling import Scales, fp8_formats

    opened = open_device(device)
    values = torch.tensor([0.0, 1e-4, 1.0, 1e3], device=opened.torch).repeat_interleave(
        torch.tensor([96, 3000, 900, 100]).to(opened.torch)
    )
    scales = Scales(1, fp8_formats(opened), opened)
    scales.add_layer(values.view(64, 64), False, False)  # at a scale of 1
    scales.requires_fit.fill_(False)
    scales.check_misfit()
    scales.update()
    counted = Rounding(*scales.take_counts()[0].long().tolist())
    assert counted == (4000, 100, 3000)

    class Counting:
        repeated_steps = 0

        def rounding(self):
            return {"healthy": Rounding(4000, 0, 0), "a tensor": counted}

    watch = RoundingWatch(incidents := {})
    assert (
        watch.look(Counting(), 50)
        == watch.look(Counting(), 100)
        == {"fp8/worst_saturated": 0.025, "fp8/worst_flushed": 0.75}
    )
    err = capfd.readouterr().err
    assert (
        err.count("Warning") == 2
        and "flushed 75% of the values in a tensor" in err
        and incidents["fp8_flushed"] == 0.375
    )

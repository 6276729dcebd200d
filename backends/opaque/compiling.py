"""Dynamo on a user's model: where its graph breaks, and compiling or fusing what lies between."""

import functools
import logging
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch.fx import GraphModule

from tenfold.backends.hardware.device import Device
from tenfold.backends.opaque.fusing import fuse_attention
from tenfold.backends.pytorch.inductor import compiler_settings, training_options
from tenfold.model import transformer
from tenfold.model.own.config import AnyConfig, OpaqueConfig
from tenfold.model.own.source import explained, place_in
from tenfold.model.weights import build_model, parameter_shapes

_LIKELY_TOKENS = 4096  # in a micro-batch that memory limits


class Survey(NamedTuple):
    breaks: list[tuple[str, str]]  # the reason, and the source line
    fusable: int  # attention layers


def _dynamo(function: Callable[..., Any], backend: Callable[..., Any]) -> Callable[..., Any]:
    compiled = torch.compile(function, backend=backend, dynamic=False)

    def call(*arguments: Any, **named: Any) -> Any:
        logging.disable(logging.WARNING)  # a page for each graph break; stage=ops gives them in a line
        try:
            with compiler_settings(), warnings.catch_warnings(action="ignore"):
                return compiled(*arguments, **named)
        finally:
            logging.disable(logging.NOTSET)

    return call


@functools.cache
def _compiler(inductor: bool, fuse: bool, on_gpu: bool) -> Callable[..., Any]:
    """One for each setting, since Dynamo reuses what it has traced only for the same object."""

    def backend(module: GraphModule, inputs: list[Any]) -> Any:
        if fuse:
            fuse_attention(module)
        if not inductor:
            return module.forward
        from torch._inductor.compile_fx import compile_fx

        return compile_fx(module, inputs, config_patches=training_options(on_gpu) or None)

    return backend


def lowered(function: Callable[..., Any], inductor: bool, fuse: bool, on_gpu: bool) -> Callable[..., Any]:
    return _dynamo(function, _compiler(inductor, fuse, on_gpu)) if inductor or fuse else function


def source_file(config: AnyConfig) -> Path:
    return config.recipe.path if isinstance(config, OpaqueConfig) else Path(transformer.__file__)


def survey(config: AnyConfig) -> Survey:
    return _survey(config.for_checking() if config.code_version() else config, config.code_version())


@functools.cache
def _survey(config: AnyConfig, version: str) -> Survey:
    model: Any = _any_weights(config, "cpu")
    path = source_file(config)
    breaks: dict[tuple[str, str], None] = {}
    fusable = 0

    def backend(module: Any, inputs: list[Any]) -> Any:
        swapped = fuse_attention(module)
        if (reason := module.compile_subgraph_reason).graph_break:
            breaks[reason.reason.strip().splitlines()[0], place_in(path, reason.user_stack)] = None

        def run(*given: Any) -> Any:
            nonlocal fusable
            fusable += swapped
            return module.forward(*given)

        return run

    lower = functools.partial(_dynamo, backend=backend)
    with torch.random.fork_rng([]), explained(path, "under torch.compile", "Use backend=eager."):
        (model.lowered(lower) if isinstance(config, OpaqueConfig) else lower(model.forward))(
            torch.ones(2, 8, dtype=torch.long)
        )
    return Survey(list(breaks), fusable * (not isinstance(config, OpaqueConfig) or not config.facts.compares_tokens))


def _any_weights(config: AnyConfig, place: torch.device | str) -> Any:
    """The model, for a trial in which its values do not matter."""
    shapes = parameter_shapes(config).items()
    return build_model(config, {name: torch.full((), 0.01).expand(shape) for name, shape in shapes}, place)


def measured_token_bytes(model: Any, device: Device, precision: str) -> int:
    """What a second row keeps on a GPU for the backward pass, and a share of the rest, such as the weights' casts."""
    context, kept = model.config.context, []
    for rows in (1, 2):
        tokens = torch.ones(rows, context, dtype=torch.long, device=device.torch)
        before = torch.cuda.memory_allocated(device.torch)
        with torch.enable_grad(), device.autocast(precision):
            logits = model(tokens)
        kept.append(torch.cuda.memory_allocated(device.torch) - before)
        del logits
    per_row = kept[1] - kept[0]
    return int(per_row / context + (kept[0] - per_row) / max(context, _LIKELY_TOKENS))


def waits_for_host(model: Any, device: torch.device) -> bool:
    """A CUDA graph cannot hold a value that is read back, or a copy from the CPU."""
    tokens = torch.ones(2, 8, dtype=torch.long, device=device)
    model.plain(tokens)
    with warnings.catch_warnings(record=True) as seen:
        warnings.simplefilter("always")
        torch.cuda.set_sync_debug_mode("warn")
        try:
            model.plain(tokens)
        finally:
            torch.cuda.set_sync_debug_mode("default")
    return any("called a synchronizing" in str(warning.message) for warning in seen)

"""Hugging Face folders, read as our config and weights, and the reverse."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from torch import Tensor

from tenfold.errors import UnsupportedError, require
from tenfold.model.config import ModelConfig
from tenfold.model.huggingface import llama
from tenfold.model.huggingface.files import CONFIG, read_all_tensors, reading
from tenfold.model.huggingface.gpt2 import as_gpt2, load_gpt2, read_gpt2_config
from tenfold.model.own.config import AnyConfig, OpaqueConfig
from tenfold.model.weights import Weights

__all__ = ["as_gpt2", "as_transformers", "load_gpt2", "read_config", "read_gpt2_config", "read_weights"]

_SWITCHES = {  # those that the export knows of. A newer one must not be lost on the way
    *("kv_heads", "mlp_width", "positions=rotary", "rotary_base", "norm=rmsnorm", "norm_eps", "qk_norm"),
    *("mlp=swiglu", "mlp=relu2", "bias", "tied_embeddings", "mlp=gelu_exact", "mlp=relu", "mlp=silu"),
    *("head_size", "attention_scale", "qkv_bias", "attention_out_bias", "mlp_bias", "norm_bias", "positions=fixed"),
    *("rotary_factor", "rotary_context", "rotary_low", "rotary_high", "padding_token"),
}


def read_config(folder: Path) -> ModelConfig:
    with reading(folder / CONFIG) as theirs:
        kind, kinds = theirs.get("model_type"), ("gpt2", *llama.FAMILIES)
        require(kind in kinds, f"{folder / CONFIG} describes a {kind} model. Choose one of: {', '.join(kinds)}.")
        return read_gpt2_config(folder) if kind == "gpt2" else llama.our_config(theirs, folder / CONFIG)


def read_weights(folder: Path, config: ModelConfig) -> dict[str, Tensor]:
    """`config` is the folder's, with its own context or a shorter one."""
    if config.name != "gpt2":
        return llama.our_weights(config, read_all_tensors(folder), folder)
    weights = load_gpt2(folder)[1]
    return weights | {"position_embedding.weight": weights["position_embedding.weight"][: config.context].clone()}


def as_transformers(config: AnyConfig, weights: Weights) -> tuple[dict[str, Any], dict[str, Tensor]]:
    """The content of config.json and model.safetensors, for whichever of transformers' classes computes the same."""
    if isinstance(config, OpaqueConfig):
        raise UnsupportedError("transformers has no class for your own model. Use export.format=onnx.")
    config = config.without_dropout()
    if unknown := config.switches() - _SWITCHES:
        raise UnsupportedError(f"transformers has no equivalent of model.{min(unknown)}. Use export.format=onnx.")
    if config.positions == "rotary":
        needed = replace(config, norm="rmsnorm", attention_scale=None)
    else:
        mlp = "gelu" if config.mlp == "swiglu" else config.mlp
        kv_heads = None if config.key_heads != config.heads else config.kv_heads
        needed = replace(config, norm="layernorm", mlp=mlp, qk_norm=False, kv_heads=kv_heads, head_size=None)
        needed = needed if config.attention_scale == 1 else replace(needed, attention_scale=None)
    if odd := [
        f"model.{key}={str(value).lower()}" for key, value in vars(config).items() if value != vars(needed)[key]
    ]:
        raise UnsupportedError(
            f"transformers has no equivalent of {' or '.join(odd)} with model.positions={config.positions}. "
            "Use export.format=onnx."
        )
    if config.positions == "rotary":
        return llama.as_llama(config, weights)
    theirs, tensors = as_gpt2(config, weights)
    return {"model_type": "gpt2", "architectures": ["GPT2LMHeadModel"]} | theirs, tensors

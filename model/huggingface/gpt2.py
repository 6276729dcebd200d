"""Hugging Face GPT-2 folders, to and from our config and weights."""

import re
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from tenfold.errors import require
from tenfold.model.config import ModelConfig
from tenfold.model.huggingface.files import CONFIG, read_all_tensors, reading, require_supported
from tenfold.model.weights import Weights, check_weights, parameter_shapes, split_name

_OUR_NAMES = {
    "wte": "embedding",
    "wpe": "position_embedding",
    "ln_f": "final_norm",
    "lm_head": "head",
    "ln_1": "attention_norm",
    "attn.c_attn": "attention.qkv",
    "attn.c_proj": "attention.out",
    "ln_2": "mlp_norm",
    "mlp.c_fc": "mlp.up",
    "mlp.c_proj": "mlp.down",
}
_KEY = re.compile(r"(?:transformer\.)?(?:h\.(\d+)\.)?(.*?)(\.\w+)?")
_ACTIVATIONS = {"gelu": "gelu_new", "relu2": "relu2", "gelu_exact": "gelu", "relu": "relu", "silu": "silu"}
_MLPS = {theirs: ours for ours, theirs in _ACTIVATIONS.items()} | {"gelu_pytorch_tanh": "gelu", "swish": "silu"}
_SUPPORTED: dict[str, tuple[object, ...]] = {
    "activation_function": tuple(_MLPS),
    "scale_attn_by_inverse_layer_idx": (False,),
    "add_cross_attention": (False,),
}


def load_gpt2(folder: Path) -> tuple[ModelConfig, dict[str, Tensor]]:
    config = read_gpt2_config(folder)
    weights = {}
    for key, tensor in read_all_tensors(folder).items():
        match = _KEY.fullmatch(key)
        assert match is not None
        layer, module, leaf = match.groups("")
        if module == "attn" or (module == "lm_head" and config.tied_embeddings):
            continue  # stored causal masks, and a copy of the embedding
        name = (f"blocks.{layer}." if layer else "") + _OUR_NAMES.get(module, module) + leaf
        # GPT-2's blocks keep their matrices as (in, out).
        weights[name] = (tensor.T if layer and tensor.ndim == 2 else tensor).float().contiguous()
    check_weights(config, weights)
    return config, weights


def as_gpt2(config: ModelConfig, weights: Weights) -> tuple[dict[str, Any], dict[str, Tensor]]:
    """The config and tensors of transformers' GPT-2 class, for a model with GPT-2's blocks."""
    their_names, tensors = {ours: theirs for theirs, ours in _OUR_NAMES.items()}, {}
    for name, shape in parameter_shapes(
        replace(config, bias=True, qkv_bias=None, attention_out_bias=None, mlp_bias=None, norm_bias=None)
    ).items():
        tensor = weights[name] if name in weights else torch.zeros(shape)  # their class always has biases
        layer, module, leaf = split_name(name)
        prefix = f"transformer.h.{layer}." if layer else "" if module == "head" else "transformer."
        tensors[prefix + their_names[module] + leaf] = (tensor.T if layer and tensor.ndim == 2 else tensor).contiguous()
    theirs = {
        "n_layer": config.layers,
        "n_embd": config.width,
        "n_head": config.heads,
        "n_positions": config.context,
        "n_inner": config.hidden_width,
        "activation_function": _ACTIVATIONS[config.mlp],
        "scale_attn_weights": config.attention_scale != 1,
        "vocab_size": config.vocab_size,
        "tie_word_embeddings": config.tied_embeddings,
        "layer_norm_epsilon": config.norm_eps,
    }
    return theirs | dict.fromkeys(("attn_pdrop", "embd_pdrop", "resid_pdrop"), 0.0), tensors


def read_gpt2_config(folder: Path) -> ModelConfig:
    with reading(folder / CONFIG) as theirs:
        return _our_config(theirs, folder / CONFIG)


def _our_config(theirs: dict[str, Any], path: Path) -> ModelConfig:
    kind = theirs.get("model_type")
    require(kind == "gpt2", f"{path} describes a {kind} model. Only GPT-2 folders can be read.")
    require_supported(theirs, _SUPPORTED, path)
    return ModelConfig(
        name="gpt2",
        layers=theirs["n_layer"],
        width=theirs["n_embd"],
        heads=theirs["n_head"],
        context=theirs["n_positions"],
        vocab_size=theirs["vocab_size"],
        mlp_width=theirs.get("n_inner"),
        mlp=_MLPS[theirs.get("activation_function", "gelu_new")],
        attention_scale=None if theirs.get("scale_attn_weights", True) else 1.0,
        tied_embeddings=theirs.get("tie_word_embeddings", True),
        norm_eps=theirs.get("layer_norm_epsilon", 1e-5),
    )

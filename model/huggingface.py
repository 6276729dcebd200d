"""Hugging Face GPT-2 folders, read as our config and weights."""

import json
import re
from pathlib import Path
from typing import Any

from torch import Tensor

from tenfold.errors import UserError, require
from tenfold.model.config import ModelConfig
from tenfold.model.weights import Weights, check_weights, read_tensors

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
_SUPPORTED: dict[str, tuple[object, ...]] = {
    "activation_function": ("gelu_new", "gelu_pytorch_tanh"),
    "scale_attn_weights": (True,),
    "scale_attn_by_inverse_layer_idx": (False,),
    "add_cross_attention": (False,),
}


def load_gpt2(folder: Path) -> tuple[ModelConfig, dict[str, Tensor]]:
    config = read_gpt2_config(folder)
    path = folder / "model.safetensors"
    require(path.is_file(), f"{folder} has no model.safetensors. Pickled weights are never read: save as safetensors.")
    weights = {}
    for key, tensor in read_tensors(path).items():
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
    for name, tensor in weights.items():
        match = re.fullmatch(r"(?:blocks\.(\d+)\.)?(.*)(\.\w+)", name)
        assert match is not None
        layer, module, leaf = match.groups("")
        prefix = f"transformer.h.{layer}." if layer else "" if module == "head" else "transformer."
        tensors[prefix + their_names[module] + leaf] = (tensor.T if layer and tensor.ndim == 2 else tensor).contiguous()
    theirs = {
        "n_layer": config.layers,
        "n_embd": config.width,
        "n_head": config.heads,
        "n_positions": config.context,
        "n_inner": config.hidden_width,
        "vocab_size": config.vocab_size,
        "tie_word_embeddings": config.tied_embeddings,
        "layer_norm_epsilon": config.norm_eps,
    }
    return theirs | dict.fromkeys(("attn_pdrop", "embd_pdrop", "resid_pdrop"), 0.0), tensors


def read_gpt2_config(folder: Path) -> ModelConfig:
    path = folder / "config.json"
    try:
        return _our_config(json.loads(path.read_bytes()), path)
    except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
        raise UserError(f"{path} is not a whole GPT-2 config ({error!r}). Download the model again.") from None


def _our_config(theirs: dict[str, Any], path: Path) -> ModelConfig:
    kind = theirs.get("model_type")
    require(kind == "gpt2", f"{path} describes a {kind} model. Only GPT-2 folders can be read.")
    for key, supported in _SUPPORTED.items():
        value = theirs.get(key, supported[0])
        require(value in supported, f"{path} sets {key}={value}, which has no equivalent here. Use a standard GPT-2.")
    return ModelConfig(
        name="gpt2",
        layers=theirs["n_layer"],
        width=theirs["n_embd"],
        heads=theirs["n_head"],
        context=theirs["n_positions"],
        vocab_size=theirs["vocab_size"],
        mlp_width=theirs.get("n_inner"),
        tied_embeddings=theirs.get("tie_word_embeddings", True),
        norm_eps=theirs.get("layer_norm_epsilon", 1e-5),
    )

"""Llama and its relatives in transformers, to and from our config and weights."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from tenfold.errors import UnsupportedError, require
from tenfold.model.config import ModelConfig
from tenfold.model.huggingface.files import require_supported
from tenfold.model.weights import Weights, parameter_shapes, split_name


@dataclass(frozen=True)
class Family:
    """Where one class differs from Llama. All have rotary positions and RMSNorm."""

    architecture: str
    gated: bool = True
    qk_norm: bool = False
    takes_biases: bool = False  # in all of a block's linear layers
    norms: tuple[str, str] = ("input_layernorm", "post_attention_layernorm")


# An export takes the first that fits.
FAMILIES = {
    "llama": Family("LlamaForCausalLM", takes_biases=True),
    "mistral": Family("MistralForCausalLM"),
    "qwen2": Family("Qwen2ForCausalLM"),
    "qwen3": Family("Qwen3ForCausalLM", qk_norm=True),
    "arcee": Family("ArceeForCausalLM", gated=False, takes_biases=True),
    "apertus": Family(
        "ApertusForCausalLM", gated=False, qk_norm=True, norms=("attention_layernorm", "feedforward_layernorm")
    ),
}
_ACTIVATIONS = {
    "swiglu": "silu",
    "gelu": "gelu_pytorch_tanh",
    "relu2": "relu2",
    "gelu_exact": "gelu",
    "relu": "relu",
    "silu": "silu",
}
_ROPE_KEYS = {
    "rotary_factor": "factor",
    "rotary_context": "original_max_position_embeddings",
    "rotary_low": "low_freq_factor",
    "rotary_high": "high_freq_factor",
}


def _parts(config: ModelConfig, family: Family, name: str) -> dict[str, int]:
    """Their tensors that are stacked to make one of ours, with the rows of each. 0 stands for all rows."""
    key_rows = config.key_heads * config.head_dim
    gate = {"mlp.gate_proj": config.hidden_width} if family.gated else {}
    modules = {
        "embedding": {"model.embed_tokens": 0},
        "final_norm": {"model.norm": 0},
        "head": {"lm_head": 0},
        "attention_norm": {family.norms[0]: 0},
        "attention.qkv": {
            "self_attn.q_proj": config.attention_width,
            "self_attn.k_proj": key_rows,
            "self_attn.v_proj": key_rows,
        },
        "attention.query_norm": {"self_attn.q_norm": 0},
        "attention.key_norm": {"self_attn.k_norm": 0},
        "attention.out": {"self_attn.o_proj": 0},
        "mlp_norm": {family.norms[1]: 0},
        "mlp.up": gate | {"mlp.up_proj": config.hidden_width},
        "mlp.down": {"mlp.down_proj": 0},
    }
    layer, module, leaf = split_name(name)
    return {(f"model.layers.{layer}." if layer else "") + part + leaf: rows for part, rows in modules[module].items()}


def our_config(theirs: dict[str, Any], path: Path) -> ModelConfig:
    kind = theirs["model_type"]
    family, width, heads = FAMILIES[kind], theirs["hidden_size"], theirs["num_attention_heads"]
    rope = theirs.get("rope_parameters") or theirs.get("rope_scaling") or {}
    mlps = {name: mlp for mlp, name in _ACTIVATIONS.items() if (mlp == "swiglu") == family.gated}
    supported: dict[str, tuple[object, ...]] = {
        "hidden_act": tuple(mlps),
        "rope_type": ("default", "llama3"),
        "partial_rotary_factor": (1,),
        "use_sliding_window": (False,),
        "quantization_config": (None,),
    }
    require_supported({"rope_type": rope.get("type", "default")} | theirs | rope, supported, path)
    context = theirs["max_position_embeddings"]
    window = theirs.get("sliding_window", 4096) if kind == "mistral" else None
    is_scaled = rope.get("rope_type", rope.get("type")) == "llama3"
    biases = {
        "qkv_bias": kind == "qwen2" or bool(theirs.get("attention_bias")),
        "attention_out_bias": bool(theirs.get("attention_bias")),
        "mlp_bias": bool(theirs.get("mlp_bias")),
    }
    further: dict[str, Any] = {key: True for key, has in biases.items() if has and not all(biases.values())}
    further |= {ours: rope[key] for ours, key in _ROPE_KEYS.items() if is_scaled}
    return ModelConfig(
        name=kind,
        layers=theirs["num_hidden_layers"],
        width=width,
        heads=heads,
        context=min(context, window or context),  # within its window, windowed attention is the plain kind
        vocab_size=theirs["vocab_size"],
        kv_heads=theirs.get("num_key_value_heads"),
        mlp_width=theirs["intermediate_size"],
        positions="rotary",
        norm="rmsnorm",
        mlp=mlps[theirs["hidden_act"]],
        qk_norm=family.qk_norm,
        bias=all(biases.values()),
        tied_embeddings=theirs.get("tie_word_embeddings", False),
        norm_eps=theirs["rms_norm_eps"],
        rotary_base=float(rope.get("rope_theta", theirs.get("rope_theta", 10_000))),
        head_size=None if theirs.get("head_dim") in (None, width / heads) else theirs["head_dim"],
        **further,
    )


def our_weights(config: ModelConfig, tensors: Weights, folder: Path) -> dict[str, Tensor]:
    """A bias that their file lacks is zero."""
    left, weights = dict(tensors), {}
    for name, shape in parameter_shapes(config).items():
        stack = []
        for part, rows in _parts(config, FAMILIES[config.name], name).items():
            expected = (rows or shape[0], *shape[1:])
            tensor = left.pop(part, torch.zeros(expected) if part.endswith(".bias") else None)
            require(
                tensor is not None and tensor.shape == expected,
                f"{folder} has no {part} of the size that its config gives, {expected}. Download the model again.",
            )
            assert tensor is not None
            stack.append(tensor.float())
        weights[name] = torch.cat(stack)
    # Older files store the rotary frequencies, and a copy of a tied embedding.
    unknown = [name for name in left if not name.endswith(("inv_freq", "lm_head.weight"))]
    require(not unknown, f"{folder} holds {', '.join(unknown[:3])}, which its config has no place for.")
    return weights


def as_llama(config: ModelConfig, weights: Weights) -> tuple[dict[str, Any], dict[str, Tensor]]:
    """The config and tensors of the class that fits a model with rotary positions and RMSNorm."""
    wanted = (config.mlp == "swiglu", config.qk_norm)
    kind, family = next(pair for pair in FAMILIES.items() if (pair[1].gated, pair[1].qk_norm) == wanted)
    qkv_bias, out_bias, mlp_bias = map(config.has_bias, ("qkv", "attention_out", "mlp"))
    if (qkv_bias or out_bias or mlp_bias) and not family.takes_biases:
        raise UnsupportedError(
            "transformers has no equivalent of model.bias=true with model.qk_norm=true. Use export.format=onnx."
        )
    if kind == "llama" and qkv_bias and not (out_bias or mlp_bias or config.head_size):
        kind, family = "qwen2", FAMILIES["qwen2"]
    else:  # one key of theirs says it for both
        qkv_bias = out_bias = qkv_bias or out_bias
    tensors: dict[str, Tensor] = {}
    for name, shape in parameter_shapes(replace(config, qkv_bias=qkv_bias, attention_out_bias=out_bias)).items():
        tensor = weights[name] if name in weights else torch.zeros(shape)
        parts = _parts(config, family, name)
        pieces = tensor.split([rows or len(tensor) for rows in parts.values()])
        tensors |= {part: piece.clone() for part, piece in zip(parts, pieces, strict=True)}
    rope = {"rope_type": "default", "rope_theta": config.rotary_base}
    if config.rotary_factor != 1:
        rope |= {"rope_type": "llama3"} | {key: getattr(config, ours) for ours, key in _ROPE_KEYS.items()}
    theirs = {
        "model_type": kind,
        "architectures": [family.architecture],
        "num_hidden_layers": config.layers,
        "hidden_size": config.width,
        "num_attention_heads": config.heads,
        "num_key_value_heads": config.key_heads,
        "head_dim": config.head_dim,
        "max_position_embeddings": config.context,
        "intermediate_size": config.hidden_width,
        "hidden_act": _ACTIVATIONS[config.mlp],
        "vocab_size": config.vocab_size,
        "attention_bias": out_bias,
        "mlp_bias": mlp_bias,
        "tie_word_embeddings": config.tied_embeddings,
        "rms_norm_eps": config.norm_eps,
        "rope_parameters": rope,
        "rope_theta": config.rotary_base,  # where transformers 4 looks
    }
    is_said_twice = kind == "apertus" or config.rotary_factor != 1  # for transformers 4; Apertus's default is scaled
    return theirs | ({"rope_scaling": rope} if is_said_twice else {}), tensors

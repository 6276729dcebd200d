"""Unfused attention in a graph from Dynamo, swapped for PyTorch's fused one.

It takes any mask that the tokens do not decide to be the causal one. The gate, whose reference runs the model as it is
written, finds out if that is so.
"""

from typing import Any

import torch.nn.functional as F
from torch import Tensor
from torch.fx import GraphModule, Node

_PRODUCTS = ("matmul", "bmm")
_CASTS = ("float", "to", "type", "type_as", "contiguous")
_SCALINGS = ("mul", "imul", "truediv", "itruediv", "div")


def _name(node: Any) -> str:
    is_call = isinstance(node, Node) and node.op.startswith("call_")
    return str(getattr(node.target, "__name__", node.target)) if is_call else ""


def _argument(node: Node, index: int, name: str, default: Any = None) -> Any:
    return node.args[index] if len(node.args) > index else node.kwargs.get(name, default)


def _from_tokens(mask: Any) -> bool:
    seen, waiting = set(), [mask] if isinstance(mask, Node) else []
    while waiting:
        if (node := waiting.pop()) not in seen:
            seen.add(node)
            waiting += [] if _name(node) in ("ones_like", "new_ones") else node.all_input_nodes
    return any(node.op == "placeholder" and "tokens" in node.name for node in seen)


def _fused(
    query: Tensor, transposed_key: Tensor, value: Tensor, scalings: list[tuple[bool, Any]], dropout: float
) -> Tensor:
    scale = 1.0
    for multiplies, factor in scalings:
        if isinstance(factor, Tensor):
            query = query * factor if multiplies else query / factor
        else:
            scale = scale * factor if multiplies else scale / factor
    q, k, v = (tensor if tensor.ndim > 3 else tensor[:, None] for tensor in (query, transposed_key.mT, value))
    output = F.scaled_dot_product_attention(q, k, v, dropout_p=dropout, is_causal=True, scale=scale)
    return output if value.ndim > 3 else output[:, 0]


def _swap(matmul: Node) -> bool:
    """Back from the last matmul, through dropout, softmax, masks and scales, to the first."""
    chain, scalings, masks, dropout, past_softmax = [matmul], [], [], 0.0, False
    node: Any = matmul.args[0]
    while not (past_softmax and _name(node) in _PRODUCTS):
        name, other = _name(node), _argument(node, 1, "mask") if _name(node) else None
        if name == "dropout" and not past_softmax:
            dropout = _argument(node, 1, "p", 0.5) * bool(_argument(node, 2, "training", True))
        elif name == "softmax" and not past_softmax:
            past_softmax = True
        elif name in ("masked_fill", "masked_fill_", "add", "iadd") and past_softmax:
            masks.append(other)
        elif name in _SCALINGS and past_softmax and isinstance(node.args[0], Node):
            scalings.append(("mul" in name, other))
        elif name not in _CASTS:
            return False
        chain.append(node)
        node = node.args[0]
        in_place = [user for user in node.users if _name(user) == "masked_fill_" and user not in chain]
        chain, masks = chain + in_place, masks + [user.args[1] for user in in_place]
    if not masks or any(map(_from_tokens, masks)):
        return False
    with matmul.graph.inserting_before(matmul):
        fused = matmul.graph.call_function(_fused, (*node.args[:2], matmul.args[1], scalings, dropout))
    fused.meta = matmul.meta
    matmul.replace_all_uses_with(fused)
    for unused in (*chain, node):
        if unused.users:  # the model hands the weights on, so they are still made
            break
        matmul.graph.erase_node(unused)
    return True


def _swap_module(node: Node) -> bool:
    """nn.MultiheadAttention writes attention out unless it is told that nobody wants the weights."""
    wanted = any(user.args[1:] == (1,) and user.users for user in node.users)
    mask = node.kwargs.get("attn_mask")
    if (
        wanted
        or not node.kwargs.get("need_weights")
        or mask is None
        or node.kwargs.get("key_padding_mask") is not None
        or _from_tokens(mask)
    ):
        return False
    node.kwargs = {**node.kwargs, "need_weights": False, "is_causal": True}
    return True


def fuse_attention(module: GraphModule) -> int:
    """Returns how many it swapped."""
    swapped = 0
    for node in list(module.graph.nodes):
        if _name(node) in _PRODUCTS:
            swapped += _swap(node)
        elif _name(node) == "multi_head_attention_forward":
            swapped += _swap_module(node)
    module.recompile()
    return swapped

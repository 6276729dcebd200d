"""stage=ops: the operations of a model that each backend cannot take, with their source lines."""

import re
import traceback
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any
from unittest.mock import patch

import torch

from tenfold.backends import max as max_backend
from tenfold.backends import onnx as onnx_backend
from tenfold.backends.own.compiling import source_file, survey
from tenfold.console import say
from tenfold.errors import UserError
from tenfold.experiments.cell import Cell
from tenfold.model.config import ModelConfig
from tenfold.model.own.config import OwnConfig
from tenfold.model.own.source import place_in
from tenfold.model.weights import initial_weights

Found = list[tuple[str, str]]  # what, and where


def _written_out(config: ModelConfig) -> Found:
    if not isinstance(config, OwnConfig) or not config.facts.written_out:
        return []
    fix = (
        "own.fuse_attention=true swaps it"
        if survey(config).fusable
        else "call F.scaled_dot_product_attention in its place"
    )
    return [(f"every score is stored; {fix}", place) for place in config.facts.written_out]


def _missing_rules(config: ModelConfig) -> Found:
    max_backend.require_installed()
    from tenfold.backends.max.lowering import missing_rules
    from tenfold.backends.max.programs import programs_for

    places: dict[str, str] = {}
    create = torch.fx.Graph.create_node

    def noting(graph: Any, *given: Any, **named: Any) -> Any:
        node = create(graph, *given, **named)
        if node.op == "call_function" and not places.get(str(node.target)):
            places[str(node.target)] = place_in(source_file(config), traceback.extract_stack())
        return node

    with patch.object(torch.fx.Graph, "create_node", noting):
        missing = missing_rules(programs_for(config, "train", "fp32", fused=False))
    return [(name, places.get(name) or "the backward pass") for name in missing]


def _rejected_nodes(config: ModelConfig) -> Found:
    onnx_backend.require_installed()
    import onnx

    from tenfold.backends.onnx.graph import exported_program
    from tenfold.backends.onnx.migraphx import rejections

    def place(node: Any) -> str:
        stack = {item.key: item.value for item in node.metadata_props}.get("pkg.torch.onnx.stack_trace", "")
        frames = [
            traceback.FrameSummary(file, int(line), "") for file, line in re.findall(r'File "(.*?)", line (\d+)', stack)
        ]
        return place_in(source_file(config), frames) or "made by the exporter"

    with TemporaryDirectory() as scratch:  # by way of a file, since a graph in memory holds at most 2 GB
        exported_program(config, initial_weights(config, 0), "fp32")[0].save(Path(scratch, "graph"), external_data=True)
        return [
            (reason, place(node))
            for node, reason in rejections(onnx.load(Path(scratch, "graph"), load_external_data=False))
        ]


_CHECKS: dict[str, Callable[[ModelConfig], Found]] = {
    "Written-out attention": _written_out,
    "Graph breaks, on compile": lambda config: survey(config).breaks,
    "Operations with no rule, on max": _missing_rules,
    "Nodes that MIGraphX rejects, on onnx": _rejected_nodes,
}


def run_ops(cell: Cell) -> None:
    config = cell.chosen_model()
    cell.record.provider = "Traced, not run"
    config = config if isinstance(config, OwnConfig) else replace(config, layers=1)  # all of ours are alike
    say(f"Tracing {config.name} for each backend.")
    for title, check in _CHECKS.items():
        try:
            found = list(dict.fromkeys(check(config)))
        except UserError as error:
            cell.record.raw[title] = str(error)
            print(f"{title}: not checked. {error}", flush=True)
        else:
            cell.record.raw[title] = found
            lines = "".join(f"\n  {place}  {what}" for what, place in found)
            print(f"{title}:{lines or ' none'}", flush=True)

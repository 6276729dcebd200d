"""The builds that run a model: training, decoding, Muon, and the attention that PyTorch calls.

MAX is imported only inside `graphs`, since a machine that loads compiled files may lack the compiler.
"""

from abc import abstractmethod
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import torch

from tenfold.backends.hardware.device import DTYPES
from tenfold.backends.max.compiler.builds import Build
from tenfold.backends.max.compiler.package import KERNELS
from tenfold.backends.max.traces.decoding import decoding_programs
from tenfold.backends.max.traces.opaque import opaque_programs
from tenfold.backends.max.traces.schemas import ours
from tenfold.backends.max.traces.tracing import Input, Program, kernel_program
from tenfold.backends.max.traces.training import training_programs
from tenfold.backends.max.traces.update import fused_muon_programs, muon_programs
from tenfold.model.user.config import OpaqueConfig


@dataclass(frozen=True)
class ProgramBuild(Build):
    """A build whose graphs are traced programs."""

    matmul: str  # "graph", "mojo" or "vendor". The last two also bring our other Mojo kernels

    @property
    def mojo_kernels(self) -> bool:
        return self.matmul != "graph"

    @property
    def calls_mojo(self) -> bool:
        return self.mojo_kernels

    @property
    def host_inputs(self) -> list[str]:
        """Return the names of the inputs that every graph takes last. compiler/kernel_rules.py explains them."""
        return []

    @abstractmethod
    def programs(self) -> list[Program]: ...

    def graphs(self, device: Any, scratch: Path) -> tuple[Any, Path | None]:
        from tenfold.backends.max.compiler.lowering import lower

        return lower(self.programs(), device, self.matmul, self.host_inputs), KERNELS if self.calls_mojo else None


@dataclass(frozen=True)
class _ModelBuild(ProgramBuild):
    config: Any
    mojo_attention: bool

    @property
    def calls_mojo(self) -> bool:
        return self.mojo_kernels or self.mojo_attention

    def settings(self) -> dict[str, Any]:
        """Every layer reuses one block's programs, so the depth is left out, and so is the number of value tables."""
        block = replace(self.config, name="", layers=1)
        if not isinstance(block, OpaqueConfig):
            block = replace(block, value_embeddings=block.value_tables)
        config = [block.as_json(), self.config.code_version()]
        return asdict(replace(self, config=None)) | {"config": config}


@dataclass(frozen=True)
class TrainingBuild(_ModelBuild):
    """Its programs also serve evaluation, and decoding without a KV cache."""

    rows: int | None = None  # if this is set, the programs take only this many rows of the whole context
    with_users_kernels: bool = False  # they can call a user's kernels, and the build is the same whichever those are

    work = "train"

    @property
    def host_inputs(self) -> list[str]:
        overwrites = self.mojo_kernels and not isinstance(self.config, OpaqueConfig)
        return [name for name, takes in (("overwrites", overwrites), ("users", self.with_users_kernels)) if takes]

    def programs(self) -> list[Program]:
        if isinstance(self.config, OpaqueConfig):
            return opaque_programs(self.config, self.precision, self.mojo_kernels)
        return training_programs(self.config, self.precision, self.mojo_attention, self.mojo_kernels, self.rows)


@dataclass(frozen=True)
class DecodingBuild(_ModelBuild):
    work = "decode"

    def programs(self) -> list[Program]:
        return decoding_programs(self.config, self.precision, self.mojo_attention, self.mojo_kernels)


@dataclass(frozen=True)
class MuonBuild(ProgramBuild):
    work = "muon"

    def programs(self) -> list[Program]:
        return (fused_muon_programs if self.mojo_kernels else muon_programs)(DTYPES[self.precision])


@dataclass(frozen=True)
class AttentionBuild(Build):
    """The Mojo attention alone, on PyTorch's tensors, whose addresses it gets in a list of words on the host."""

    head_dim: int
    drops: bool
    has_mask: bool

    work = "attention"

    def graphs(self, device: Any, scratch: Path) -> tuple[Any, Path | None]:
        from tenfold.backends.max.compiler.lowering import lower

        return lower([self._program("forward"), self._program("backward")], device, "graph"), KERNELS

    def _program(self, name: str) -> Program:
        inputs = [Input(("size",)), Input(("words",), torch.int64, on_host=True)]
        settings = DTYPES[self.precision], self.head_dim, self.drops, self.has_mask, name == "backward"
        return kernel_program(name, lambda *tensors: ours.attention_in_place(*tensors, *settings), inputs)

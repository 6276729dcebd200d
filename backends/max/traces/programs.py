"""Which programs a build holds."""

from tenfold.backends.hardware.device import DTYPES
from tenfold.backends.max.traces.decoding import decoding_programs
from tenfold.backends.max.traces.opaque import opaque_programs
from tenfold.backends.max.traces.operations import attention, attention_backward
from tenfold.backends.max.traces.tracing import Input, Program, Sizes, trace
from tenfold.backends.max.traces.training import muon_programs, training_programs
from tenfold.model.own.config import AnyConfig, OpaqueConfig


def attention_programs(precision: str) -> list[Program]:
    """The Mojo attention alone, for PyTorch to call."""
    query, key = (Input(("rows", "length", heads, "dim"), DTYPES[precision]) for heads in ("heads", "kv_heads"))
    backward_inputs = [query, query, key, key, query, Input(("rows", "heads", "length"))]
    programs = []
    for name, operation, inputs in (
        ("attention", attention, [query, key, key]),
        ("attention_backward", attention_backward, backward_inputs),
    ):
        sizes = Sizes([])
        (given,), (outputs,) = trace(lambda tensors, run=operation: [run(*tensors)], [inputs], sizes)
        programs.append(Program(name, sizes, given, outputs))
    return programs


def programs_for(
    config: AnyConfig | None, work: str, precision: str, fused: bool, gpu_kernels: bool = False
) -> list[Program]:
    """`fused` is the Mojo attention, and `gpu_kernels` the Mojo norm and loss."""
    if config is None:
        return muon_programs(DTYPES[precision]) if work == "muon" else attention_programs(precision)
    if isinstance(config, OpaqueConfig):
        return opaque_programs(config, precision)
    if work == "train":
        return training_programs(config, precision, fused, gpu_kernels)
    return decoding_programs(config, precision, fused)

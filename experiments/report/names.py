"""Names a record's backend, options and precision as a person would say them."""

from tenfold.backends.registry import backend_info
from tenfold.experiments.records import REMEDIED, Record

_PRECISIONS = {"fp8": "FP8", "tf32": "TF32"}
_PEERS = {"torchao": "torch.compile with torchao", "peft": "torch.compile with peft"}
_OPTIONS = {
    "attention=graph matmul=graph": "its own kernels alone",
    "attention=graph": "unfused attention",
    "attention=mojo": "Mojo attention",
    "matmul=mojo": "Mojo matmuls",
    "capture=False": "no CUDA graphs",
    "fused_optimizer=False": "unfused AdamW",
    "fuse_attention": "fused attention",
    "stream_bits=16": "a 16-bit residual stream",
    "moment_bits=16": "16-bit moments",
    "all_fp8=False": "the head in bf16",
    "fused_mlp=never": "a separate activation",
    "fused_mlp=always": "the MLP's fused matmuls",
    "matmul=vendor": "the vendor's matmuls",
    "opaque": "the model unrecognised",
    "int8": "int8 weights",
}


def backend_title(backend: str) -> str:
    return _PEERS.get(backend) or backend_info(backend).title or backend


def spoken_name(record: Record) -> str:
    name, variant = backend_title(record.backend), record.variant
    if record.precision and variant != "int8":
        name += f" in {_PRECISIONS.get(record.precision, record.precision)}"
    if variant.startswith(REMEDIED):
        return f"{name} with the doctor's fix"
    words = [variant] if variant in _OPTIONS else variant.split()
    if not all(word in _OPTIONS for word in words):  # a user's own label
        return f"{name} ({variant})"
    return f"{name} with {' and '.join(_OPTIONS[word] for word in words)}" if words else name


def sentence_case(text: str) -> str:
    """Capitalise the text for the start of a sentence or a cell. A name with a dot is code, and keeps its case."""
    return text if "." in text.partition(" ")[0] else text[:1].upper() + text[1:]


def display_name(record: Record) -> str:
    return sentence_case(spoken_name(record))

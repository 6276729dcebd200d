"""The Mojo attention inside PyTorch: importing this gives its two operations a kernel outside any MAX graph."""

from functools import partial

from torch import Tensor

from tenfold.backends.max.traces.operations import attention, attention_backward, traced_attention

mojo_attention = traced_attention


def _run_alone(name: str, *tensors: Tensor) -> tuple[Tensor, ...]:
    from tenfold.backends.max.running.runtime import attention_runtime

    run = attention_runtime(tensors[0].dtype, tensors[0].device)
    return tuple(run.for_torch(name, [tensor.detach().contiguous() for tensor in tensors]))


attention.register_kernel(("cpu", "cuda"), partial(_run_alone, "attention"))
attention_backward.register_kernel(("cpu", "cuda"), partial(_run_alone, "attention_backward"))

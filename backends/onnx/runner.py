"""The engine behind the backend interface: a decoder and an evaluator over torch tensors."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import torch
from torch import Tensor

from tenfold.backends.device import is_out_of_memory
from tenfold.backends.interface import Batch, count_targets
from tenfold.backends.onnx.engine import Engine, EngineError, ProviderError
from tenfold.errors import UnavailableError, UserError
from tenfold.model.operations import summed_cross_entropy


@contextmanager
def _explained() -> Iterator[None]:
    try:
        yield
    except EngineError as error:
        if is_out_of_memory(RuntimeError(error.__cause__)):
            raise MemoryError from None
        raise (UnavailableError if isinstance(error, ProviderError) else UserError)(str(error)) from None


class GraphRunner:
    def __init__(
        self,
        folder: Path,
        provider: str = "cpu",
        batch: int = 1,
        device_id: int = 0,
        static: bool = False,
        compiled_dir: Path | None = None,
    ) -> None:
        with _explained():
            self.engine = Engine(
                folder,
                provider,
                batch=batch,
                device_id=device_id,
                threads=torch.get_num_threads(),
                static=static,
                compiled_dir=compiled_dir,
            )

    def _append(self, tokens: Tensor, every: bool = False) -> Tensor:
        with _explained():
            return torch.from_numpy(self.engine.append(tokens.cpu().numpy(), every))

    def warm_up(self) -> None:
        """Compile prefill's shape now, so that it is not counted as the first token's time."""
        with _explained():
            self.engine.prepare(self.engine.chunk, 1)

    def prefill(self, tokens: Tensor) -> Tensor:
        self.engine.reset()
        return self._append(tokens)[:, 0]

    def decode(self, tokens: Tensor) -> Tensor:
        return self._append(tokens[:, None])[:, 0]

    def logits(self, inputs: Tensor) -> Tensor:
        rows = []
        for row in inputs:
            self.engine.reset()
            rows.append(self._append(row[None], every=True))
        return torch.cat(rows)

    def evaluate(self, batches: Sequence[Batch]) -> float:
        rows = (row for batch in batches for row in zip(batch.inputs[:, None], batch.targets[:, None], strict=True))
        total = sum(float(summed_cross_entropy(self.logits(inputs), targets)) for inputs, targets in rows)
        return total / max(1, count_targets(batches))

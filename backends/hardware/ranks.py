"""The processes of one job under torchrun, and how they agree. Alone, a process is the only rank."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta

import torch
import torch.distributed as dist

from tenfold.errors import UserError, require

_VARIABLES = ("RANK", "WORLD_SIZE", "LOCAL_RANK", "MASTER_ADDR", "MASTER_PORT")
_PATIENCE = timedelta(days=1)  # the others wait while the leader prepares a whole dump; a death is noticed at once


@dataclass(frozen=True)
class Ranks:
    rank: int = 0
    size: int = 1
    local_rank: int = 0  # among those on this machine

    @property
    def leads(self) -> bool:
        """The leader alone writes."""
        return self.rank == 0

    @property
    def share(self) -> slice:
        """Of a step's rows."""
        return slice(self.rank, None, self.size)

    def gather(self, value: float) -> list[float]:
        """Every rank's number. It travels between hosts, so no GPU waits for it."""
        if self.size == 1:
            return [value]
        values = torch.zeros(self.size, dtype=torch.float64)
        values[self.rank] = value
        with losses_explained():
            dist.all_reduce(values)
        return values.tolist()

    def wait_for_all(self) -> None:
        self.gather(0)

    @contextmanager
    def one_at_a_time(self) -> Iterator[None]:
        """For work under a lock. The leader goes first, and the others then find on disk what it has made."""
        for _ in range(self.rank):
            self.wait_for_all()
        yield
        for _ in range(self.size - self.rank):
            self.wait_for_all()


def launched_ranks() -> Ranks | None:
    """What torchrun has told this process, if it started it."""
    if not all(name in os.environ for name in _VARIABLES):
        return None
    numbers = [os.environ[name] for name in _VARIABLES[:3]]
    require(all(map(str.isdecimal, numbers)), "RANK, WORLD_SIZE and LOCAL_RANK must be numbers. Let torchrun set them.")
    return Ranks(*map(int, numbers))


def join(device: torch.device) -> None:
    """ROCm's RCCL goes by NCCL's name."""
    if not dist.is_initialized():
        with losses_explained():
            dist.init_process_group("cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo", timeout=_PATIENCE)


def leave() -> None:
    if dist.is_available() and dist.is_initialized():
        dist.destroy_process_group()


@contextmanager
def losses_explained() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        if not (isinstance(error, dist.DistError) or "gloo" in str(error)):
            raise
        raise UserError(
            f"The other ranks cannot be reached ({' '.join(str(error).split())[:160]}). Saved checkpoints are intact: "
            "mend what stopped one of them, and run the same command."
        ) from None

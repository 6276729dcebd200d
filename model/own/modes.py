"""The base of the modes that watch a user's module run."""

from torch.utils._python_dispatch import TorchDispatchMode


class _EagerMode(TorchDispatchMode):
    """It never runs under torch.compile. Guarding against that would import Dynamo, which takes seconds."""

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False

"""Gate passes, remembered in the workdir for as long as the code, libraries, device and settings stay the same."""

from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from tenfold import storage
from tenfold.backends.device import kernel_switches
from tenfold.backends.interface import Backend, Work
from tenfold.errors import UserError
from tenfold.experiments.gate import GateResult
from tenfold.experiments.gate.judge import Check
from tenfold.experiments.provenance import source_fingerprint, versions
from tenfold.model.config import ModelConfig

_FORMAT_VERSION = 1


@dataclass(frozen=True)
class GateMemo:
    path: Path

    @classmethod
    def locate(
        cls, workdir: Path, backend: Backend, config: ModelConfig, work: Work, options: dict[str, Any]
    ) -> "GateMemo":
        machine = [source_fingerprint(), versions(), backend.device.name, kernel_switches()]
        job = [backend.name, backend.precision, backend.provider(config, work), options, asdict(config), work]
        return cls(workdir / "gates" / f"{storage.digest([machine, job])}.json")

    def recall(self) -> GateResult | None:
        with suppress(UserError, KeyError, TypeError):  # missing or damaged: the gate just runs again
            content = storage.read_versioned(self.path, "gate", _FORMAT_VERSION, fix="")
            return GateResult(**{**content, "checks": [Check(**check) for check in content["checks"]]})
        return None

    def remember(self, result: GateResult) -> None:
        if result.passed:
            storage.write_versioned(self.path, "gate", _FORMAT_VERSION, asdict(result))
        else:
            self.path.unlink(missing_ok=True)

"""Gate passes, remembered in the workdir for as long as the code, libraries, device and settings stay the same."""

from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from tenfold import storage
from tenfold.backends.hardware.choices import _choices_made, _still_hold
from tenfold.backends.hardware.device import kernel_switches
from tenfold.backends.interface import Backend, Work
from tenfold.errors import UserError
from tenfold.experiments.gate import GateResult
from tenfold.experiments.gate.judge import Check
from tenfold.experiments.records.provenance import source_fingerprint, versions
from tenfold.model.own.config import AnyConfig

_FORMAT_VERSION = 1


@dataclass(frozen=True)
class GateMemo:
    path: Path

    @classmethod
    def locate(
        cls, workdir: Path, backend: Backend, config: AnyConfig, work: Work, options: dict[str, Any]
    ) -> "GateMemo":
        machine = [source_fingerprint(), versions(), backend.device.name, kernel_switches()]
        job = [backend.name, backend.precision, backend.provider(config, work), options, asdict(config), work]
        return cls(workdir / "gates" / f"{storage.digest([machine, job])}.json")

    def recall(self) -> GateResult | None:
        with suppress(
            UserError, OSError, KeyError, TypeError, AttributeError
        ):  # missing or damaged: the gate just runs again
            content = storage.read_versioned(self.path, "gate", _FORMAT_VERSION, fix="")
            if not _still_hold(content.pop("choices", {})):  # other kernels would run now
                return None
            return GateResult(**{**content, "checks": [Check(**check) for check in content["checks"]]})
        return None

    def remember(self, result: GateResult) -> None:
        with suppress(OSError):  # a workdir that is read-only or full only costs running the gate again
            if result.passed:
                storage.write_versioned(
                    self.path, "gate", _FORMAT_VERSION, asdict(result) | {"choices": _choices_made()}
                )
            else:
                self.path.unlink(missing_ok=True)

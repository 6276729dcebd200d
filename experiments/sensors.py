"""What the driver says about a GPU while it works: NVML on NVIDIA, and the kernel's hwmon files on AMD."""

import statistics
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import torch

from tenfold.backends.device import GIB, Device

Sensors = dict[str, Callable[[], float]]  # any of watts, celsius, bytes and percent_busy

_PERIOD_SECONDS = 0.1
_BUSY_PERCENT = 10


def find_sensors(device: Device) -> Sensors:
    if not device.is_gpu:
        return {}
    card: Any = torch.cuda.get_device_properties(device.torch)
    if not torch.version.hip:
        return _nvml_sensors(f"GPU-{card.uuid}")
    address = f"{card.pci_domain_id:04x}:{card.pci_bus_id:02x}:{card.pci_device_id:02x}.0"
    return amdgpu_sensors(Path("/sys/bus/pci/devices", address))


def amdgpu_sensors(folder: Path) -> Sensors:
    files = {
        "watts": ("hwmon/*/power1_average", "hwmon/*/power1_input", 1e-6),
        "celsius": ("hwmon/*/temp1_input", 1e-3),
        "bytes": ("mem_info_vram_used", 1),
        "percent_busy": ("gpu_busy_percent", 1),
    }

    def reader(path: Path, unit: Any) -> Callable[[], float]:
        return lambda: int(path.read_text()) * unit

    found = {
        name: [path for pattern in patterns for path in folder.glob(str(pattern))]
        for name, (*patterns, _) in files.items()
    }
    return {name: reader(paths[0], files[name][-1]) for name, paths in found.items() if paths}


def _nvml_sensors(uuid: str) -> Sensors:
    try:
        import pynvml
    except ImportError:
        return {}
    try:
        pynvml.nvmlInit()
        card = pynvml.nvmlDeviceGetHandleByUUID(uuid)
    except pynvml.NVMLError:
        return {}
    return {
        "watts": lambda: pynvml.nvmlDeviceGetPowerUsage(card) / 1e3,
        "celsius": lambda: pynvml.nvmlDeviceGetTemperature(card, pynvml.NVML_TEMPERATURE_GPU),
        "bytes": lambda: pynvml.nvmlDeviceGetMemoryInfo(card).used,
        "percent_busy": lambda: pynvml.nvmlDeviceGetUtilizationRates(card).gpu,
    }


class Meter:
    """Make it before the work starts: what the card does and holds then is someone else's."""

    def __init__(self, sensors: Sensors) -> None:
        self.sensors = sensors
        self.samples: list[tuple[float, dict[str, float]]] = []
        self.before = self._read()
        if self.before.get("percent_busy", 0) > _BUSY_PERCENT:  # the last cell's work may still be in the average
            time.sleep(1)
            self.before = self._read()

    def _read(self) -> dict[str, float]:
        values = {}
        for name, sensor in self.sensors.items():
            with suppress(Exception):  # each driver fails in its own way, and a sensor must never stop a run
                values[name] = sensor()
        return values

    @contextmanager
    def running(self) -> Iterator[None]:
        done = threading.Event()

        def sample() -> None:
            period = _PERIOD_SECONDS
            while self.sensors and not done.wait(period):
                self.samples.append((time.perf_counter(), self._read()))
                if len(self.samples) > 4096:  # a run of days keeps an even spread
                    self.samples, period = self.samples[::2], 2 * period

        thread = threading.Thread(target=sample, daemon=True)
        thread.start()
        try:
            yield
        finally:
            done.set()
            thread.join()

    def figures(self, start: float, stop: float, tokens_per_s: float | None) -> dict[str, float | bool]:
        """Of the samples between two readings of `time.perf_counter`. A sensor that the card lacks gives no figure."""

        def series(name: str) -> list[float]:
            return [values[name] for at, values in self.samples if start <= at <= stop and name in values]

        figures: dict[str, float | bool] = {}
        if "percent_busy" in self.before:
            figures["device_was_busy"] = self.before["percent_busy"] > _BUSY_PERCENT
        if watts := series("watts"):
            figures["watts"] = statistics.median(watts)
            if tokens_per_s:
                figures["joules_per_token"] = figures["watts"] / tokens_per_s
        if celsius := series("celsius"):
            figures["celsius"] = max(celsius)
        if (held := series("bytes")) and "bytes" in self.before:
            figures["device_peak_gib"] = (max(held) - self.before["bytes"]) / GIB
        return figures

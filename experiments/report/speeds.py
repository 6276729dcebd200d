"""Groups records into speeds that can be compared with one another."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

from tenfold import storage
from tenfold.backends.registry import backend_info
from tenfold.experiments.records import REPEAT_VARIANT, Record, conditions_of, with_muon
from tenfold.model.config import PRESETS

_WIDEST_TIE = 1.1  # A ratio beyond this with overlapping intervals is only noise.


def is_right(record: Record) -> bool:
    return (record.status, record.gate) == ("ok", "pass")


def counts(record: Record) -> bool:
    """Return whether the record's speed counts, which it does only if its result is correct."""
    return is_right(record) and speed(record) > 0


def speed(record: Record) -> float:
    return record.tokens_per_s or 0.0


def interval(record: Record) -> tuple[float, float]:
    return record.tokens_per_s_low or speed(record), record.tokens_per_s_high or speed(record)


def reply_rate(record: Record) -> float | None:
    """Return the tokens per second of a whole reply, with a warm prefill if one was timed, or else a cold one."""
    metrics = record.metrics
    if "reply_tokens_per_s" in metrics or not (
        speed(record) and metrics.get("new_tokens") and "first_token_ms" in metrics
    ):
        return metrics.get("reply_tokens_per_s")
    return metrics["new_tokens"] / (metrics["first_token_ms"] / 1e3 + (metrics["new_tokens"] - 1) / speed(record))


def label(record: Record) -> str:
    return " ".join(filter(None, (record.backend, record.variant, record.precision)))


def rung(record: Record) -> str:
    return str(record.config.get("rung") or "")


def flops_per_token(record: Record) -> float:
    """Return the model's FLOPs for each token, or zero if the record does not say."""
    return 1e12 * record.metrics.get("tflops", 0) / speed(record) if speed(record) else 0.0


def gemm_ceiling(records: Iterable[Record], precision: str) -> float:
    """Return the best TFLOPS that any kernel reached in this precision, or zero if none was timed."""
    return max((r.metrics.get("gemm_tflops") or 0 for r in records if r.precision == precision), default=0)


def is_cpu(device: str) -> bool:
    return device.startswith("CPU")


@dataclass(frozen=True)
class Ratio:
    of: Record
    to: Record

    @property
    def value(self) -> float:
        return speed(self.of) / speed(self.to)

    @property
    def low(self) -> float:
        return interval(self.of)[0] / interval(self.to)[1]

    @property
    def high(self) -> float:
        return 1 / Ratio(self.to, self.of).low

    @property
    def is_tie(self) -> bool:
        return self.low <= 1 <= self.high

    def __str__(self) -> str:
        return ratio_text(self.value, self.is_tie)


def ratio_text(value: float, is_tie: bool) -> str:
    if not is_tie:
        return f"{value:.2f}×"
    return f"a tie ({value:.2f}×)" if 1 / _WIDEST_TIE <= value <= _WIDEST_TIE else "too noisy to tell"


def _model_name(record: Record) -> str:
    """Return the model's name, and add its size if that differs from the preset of that name."""
    preset, model = PRESETS.get(record.model), record.config.get("model") or {}
    layers, width = model.get("layers"), model.get("width")
    if preset and layers and width and (layers, width) != (preset.layers, preset.width):
        return f"{record.model} resized to {layers} × {width:,}"
    return record.model


@dataclass(frozen=True)
class Race:
    """The same work, measured side by side on one device. A cell that ran twice has its later record here."""

    records: list[Record]

    @property
    def counted(self) -> list[Record]:
        return [record for record in self.records if counts(record)]

    @property
    def first(self) -> Record:
        return next(iter(self.counted), self.records[0])

    @property
    def cap(self) -> float | None:
        """Return the memory cap in GiB, if all the records ran under the same one."""
        caps = [record.config.get("memory_gib") for record in self.records]
        return caps[0] if caps.count(caps[0]) == len(caps) else None

    @property
    def work(self) -> str:
        first = self.first
        conditions = f", {conditions_of(first)}" if conditions_of(first) else ""
        if first.stage == "infer":
            return f"{_model_name(first)}, batch {first.tokens_per_step}{conditions}"
        model = _model_name(first) + (" with Muon" if with_muon(first) else "")
        ranks = f", {first.world_size} ranks" if first.world_size > 1 else ""
        return (
            f"{model}, context {first.context or 0:,}, {first.tokens_per_step or 0:,} tokens a step{ranks}{conditions}"
        )

    def default(self, backend: str, precision: str | None = None) -> Record | None:
        plain = (
            r for r in self.counted if (r.backend, r.variant) == (backend, "") and precision in (None, r.precision)
        )
        return max(plain, key=speed, default=None)

    @property
    def naive(self) -> Record | None:
        return self.default("naive", "fp32")

    @property
    def best(self) -> Record | None:
        return max(self.counted, key=speed, default=None)

    def best_pytorch(self, precision: str) -> Record | None:
        paths = (r for r in self.counted if backend_info(r.backend).is_pytorch and "attention=mojo" not in r.variant)
        return max((record for record in paths if record.precision == precision), key=speed, default=None)

    @property
    def ladder(self) -> list[Record]:
        return sorted((record for record in self.counted if rung(record)), key=lambda r: (_number(rung(r)), r.id))


def _number(text: str) -> int:
    first = text.partition(" ")[0]
    return int(first) if first.isdecimal() else 0


def rung_name(record: Record) -> str:
    return rung(record).partition(" ")[2] if _number(rung(record)) else rung(record)


def races(records: Iterable[Record], stage: str) -> list[Race]:
    """Group a stage's records into races, oldest first. Records that never reached their work are left out."""
    groups: dict[object, dict[str, Record]] = {}
    for record in sorted(records, key=lambda record: record.id):
        if record.stage == stage and record.tokens_per_step:
            work = (
                record.comparison,
                record.world_size,
                storage.digest(record.config.get("model")),
                record.tokens_per_step,
                with_muon(record),
                conditions_of(record),
            )
            groups.setdefault(work, {})[label(record)] = record
    return [Race(_widened_by_drift(group)) for group in groups.values()]


def _widened_by_drift(by_label: dict[str, Record]) -> list[Record]:
    """Widen the intervals by the drift between a cell and its repeat, so that a smaller difference becomes a tie."""
    pairs = [(r, by_label.get(label(replace(r, variant="")))) for r in by_label.values() if r.variant == REPEAT_VARIANT]
    repeats = [(again, first) for again, first in pairs if first]
    ratios = [speed(again) / speed(first) for again, first in repeats if counts(again) and counts(first)]
    factor = max((max(ratio, 1 / ratio) for ratio in ratios), default=1) ** 0.5  # each side of a ratio takes half
    return [
        replace(r, tokens_per_s_low=interval(r)[0] / factor, tokens_per_s_high=interval(r)[1] * factor) if ratios else r
        for r in by_label.values()
        if not any(r is again for again, _ in repeats)
    ]


def leading(candidates: Sequence[Race]) -> Race | None:
    """Return the race to quote, preferring one with a ladder, then the largest model, then the newest."""

    def weight(race: Race) -> tuple[bool, float, str]:
        return len(race.ladder) > 1, float(f"{flops_per_token(race.first):.3g}"), max(r.id for r in race.records)

    return max(candidates, key=weight, default=None)

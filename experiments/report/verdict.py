"""Rules that turn one device's records into the answer, in plain words."""

import itertools
import math
import shlex
from collections.abc import Callable, Sequence
from typing import NamedTuple

from tenfold.backends.registry import all_backends, backend_info
from tenfold.experiments.records import REMEDIED, Record
from tenfold.experiments.report import learning
from tenfold.experiments.report.speeds import (
    Race,
    Ratio,
    _reply_rate,
    flops_per_token,
    gemm_ceiling,
    is_cpu,
    is_right,
    label,
    leading,
    races,
    rung_name,
    speed,
    with_muon,
)

_GOAL = 10
_TUNED_ON = ("NVIDIA H200",)


class Finding(NamedTuple):
    topic: str
    text: str
    command: str = ""


def training_race(records: Sequence[Record]) -> Race | None:
    return leading([race for race in races(records, "pretrain") if race.naive and len(race.counted) > 1])


def longest_ladder(records: Sequence[Record]) -> Race | None:
    """For the model of the quoted race. A later, shorter ladder must not hide the causes that this one tells apart."""
    if (quoted := training_race(records)) is None:
        return None
    return max([quoted, *reversed(_of_same_model(quoted, records))], key=lambda race: len(race.ladder))


def _of_same_model(quoted: Race, records: Sequence[Record]) -> list[Race]:
    return [race for race in races(records, "pretrain") if race.naive and race.first.model == quoted.first.model]


def verdict(records: Sequence[Record]) -> list[Finding]:
    race = training_race(records)
    if race is None:
        findings = [
            Finding("Ten times?", "Unmeasured: no backend has trained beside naive here.", "tenfold experiment=verdict")
        ]
    else:
        findings = [_ten_times(race), *_capped(race, records), *_remedied(race)]
        findings += [_causes(race), _left_to_gain(race), *_longer(race, records)]
    findings += [
        _mojo(
            "Attention in Mojo", records, lambda record: "attention=mojo" in record.variant and record.backend != "max"
        ),
        _mojo("The whole model in MAX", records, lambda record: record.backend == "max"),
    ]
    if race:
        findings += [_ceiling(race, records), _payback(race, records), _command(race)]
    return [*findings, *_learning(records), _decoding(records), *_warnings(records)]


def _ends(race: Race) -> tuple[Record, Record]:
    assert race.naive and race.best
    return race.naive, race.best


def _ten_times(race: Race) -> Finding:
    naive, best = _ends(race)
    gain = Ratio(best, naive)
    answer = "Yes" if gain.low >= _GOAL else "No" if gain.high < _GOAL else "Too close to call"
    baseline = "naive, which is plain PyTorch in fp32 with unfused attention"
    if best is naive or gain.is_tie:
        return Finding("Ten times?", f"{answer}. For {race.work}, nothing is clearly faster than {baseline}.")
    return Finding(
        "Ten times?",
        f"{answer}. For {race.work}, {label(best)} trains at {speed(best):,.0f} tokens/s. That is {gain} "
        f"({gain.low:.2f} to {gain.high:.2f}) the speed of {baseline}.",
    )


def _capped(quoted: Race, records: Sequence[Record]) -> list[Finding]:
    """A large card's answer may need more memory than the reader's has."""
    race = leading([race for race in _of_same_model(quoted, records) if race.cap and len(race.counted) > 1])
    if quoted.cap or race is None:
        return []
    return [Finding("And with less memory?", _ten_times(race).text)]


def _remedied(race: Race) -> list[Finding]:
    naive, best = _ends(race)
    return [
        Finding(
            "A fault in fp32",
            f"A library fault slows naive here. Run {fixed.variant}, it is {Ratio(fixed, naive)} as fast. "
            f"So {label(best)} is {Ratio(best, fixed)} naive with the fix, and {Ratio(best, naive)} without.",
        )
        for fixed in race.counted
        if (fixed.backend, fixed.precision) == ("naive", "fp32") and fixed.variant.startswith(REMEDIED)
    ]


def _causes(race: Race) -> Finding:
    if len(race.ladder) < 2:
        return Finding("From which changes", "Unmeasured.", "tenfold experiment=ladder")
    steps = (f"{rung_name(upper)}: {Ratio(upper, lower)}" for lower, upper in itertools.pairwise(race.ladder))
    return Finding("From which changes", f"Each over the one before it: {'; '.join(steps)}.")


def _longer(quoted: Race, records: Sequence[Record]) -> list[Finding]:
    race = longest_ladder(records)
    if race is None or len(race.ladder) <= len(quoted.ladder):
        return []
    (naive, best), eager = _ends(race), race.default("eager")
    text = f"For {race.work}, {label(best)} is {Ratio(best, naive)} naive"
    text += f", and {Ratio(best, eager)} {label(eager)}" if eager else ""
    return [Finding("An earlier, longer ladder", f"{text}. {_causes(race).text}")]


def _left_to_gain(race: Race) -> Finding:
    (_, best), eager = _ends(race), race.default("eager")
    start = "naive is an assumed start."
    if eager is None:
        return Finding("What is left", f"{start} The gain over a script with fused attention is unmeasured.")
    gain = Ratio(best, eager)
    left = "nothing clear to gain" if gain.is_tie else f"{gain} to gain"
    return Finding("What is left", f"{start} A script in {eager.precision} with fused attention and AdamW has {left}.")


def _mojo(topic: str, records: Sequence[Record], chosen: Callable[[Record], bool]) -> Finding:
    def ratios(race: Race) -> list[Ratio]:
        pairs = ((record, race.best_pytorch(record.precision)) for record in race.counted if chosen(record))
        return [Ratio(record, rival) for record, rival in pairs if rival]

    race = leading([race for race in races(records, "pretrain") if ratios(race)])
    if race is None:
        tried = [record for record in records if record.stage == "pretrain" and chosen(record) and record.reason]
        return Finding(topic, f"Unmeasured. {tried[-1].reason}" if tried else "Unmeasured.")
    gain = max(ratios(race), key=lambda ratio: ratio.value)
    outcome = "Makes no clear difference" if gain.is_tie else "Wins" if gain.value > 1 else "Loses"
    text = f"{outcome}: for {race.work}, {label(gain.of)} against {label(gain.to)}, the best PyTorch path, is {gain}."
    own = race.default(gain.of.backend, gain.of.precision)
    if gain.of.backend != "max" and own and own is not gain.to:
        text += f" Against {label(own)}, where only attention differs, it is {Ratio(gain.of, own)}."
    if gain.low <= 1 and not (is_cpu(gain.of.device) or gain.of.device in _TUNED_ON):
        text += " Our MAX and Mojo code was never tuned on this device, so that is no evidence against the language."
    return Finding(topic, text)


def _ceiling(race: Race, records: Sequence[Record]) -> Finding:
    # FP8 has no measured ceiling, and can pass that of bf16.
    best, sentences = max((record for record in race.counted if record.precision != "fp8"), key=speed), []
    rate = gemm_ceiling(records, best.precision)
    if rate and flops_per_token(best):
        room = 1e12 * rate / flops_per_token(best) / speed(best)
        sentences.append(
            f"If a whole step ran at the measured {best.precision} GEMM rate of {rate:.3g} TFLOPS, a rewrite would add "
            + (f"{room:.2f}× to {label(best)}." if room > 1 else f"nothing to {label(best)}.")
        )
        sentences.append(f"Its MFU is {1 / room:.0%}.")
    else:
        sentences.append("The device's GEMM rate is unmeasured.")
    profiles = [
        r for r in records if "attention_bound" in r.metrics and r.config.get("model") == best.config.get("model")
    ]
    if profile := max(profiles, key=lambda record: (label(record) == label(best), record.id), default=None):
        bound = profile.metrics["attention_bound"]
        sentences.append(f"An infinitely fast attention would add {bound:.2f}× to {label(profile)}.")
    else:
        sentences.append("Attention's share of a step is unmeasured.")
    return Finding("The most that a rewrite could add", " ".join(sentences))


def _payback(quoted: Race, records: Sequence[Record]) -> Finding:
    topic = "When compiling pays back"
    if not backend_info(_ends(quoted)[1].backend).compiles:
        return Finding(topic, "The fastest path compiles nothing.")
    timed = [race for race in _of_same_model(quoted, records) if "cold_startup_seconds" in _ends(race)[1].metrics]
    race = leading([race for race in timed if race.work == quoted.work] or timed) or quoted
    (_, best), eager = _ends(race), race.default("eager")
    if eager is None or "cold_startup_seconds" not in best.metrics:
        return Finding(topic, "Unmeasured: it needs eager beside it, and sweep.cold_start=true.")
    cold, warm = best.metrics["cold_startup_seconds"], best.metrics.get("startup_seconds", 0)
    starts = f"{label(best)} starts in {cold:.0f} s with empty caches, and then in {warm:.0f} s."
    starts = starts if race.work == quoted.work else f"For {race.work}, {starts}"
    if Ratio(best, eager).is_tie:
        return Finding(topic, f"{starts} It ties with eager, so that may never pay back.")
    saved = (best.tokens_per_step or 0) * (1 / speed(eager) - 1 / speed(best))
    steps = max(1, math.ceil((cold - eager.metrics.get("startup_seconds", 0)) / saved))
    return Finding(topic, f"{starts} It is ahead of eager after {steps:,} steps.")


def _model_keys(record: Record) -> list[str]:
    own = record.config.get("own") or {}
    if not own.get("file"):
        return [f"model={record.model}"]
    typed = {key: value for key, value in own.items() if value is not None and (key, value) != ("recognize", True)}
    return [f"own.{key}={str(value).lower() if isinstance(value, bool) else value}" for key, value in typed.items()]


def _command(race: Race) -> Finding:
    """Of paths that tie, the one that needs least."""
    _, best = _ends(race)
    order = [info.name for info in sorted(all_backends(), key=lambda info: info.is_baseline)]
    tied = [record for record in race.counted if Ratio(best, record).is_tie and record.backend in order] or [best]
    choice = min(tied, key=lambda r: (bool(r.variant), order.index(r.backend) if r.backend in order else 0, -speed(r)))
    words = ["tenfold", "stage=pretrain", *_model_keys(choice), f"backend={choice.backend}"]
    words.append(f"precision={choice.precision}")
    words += [f"memory_gib={cap:g}"] if (cap := choice.config.get("memory_gib")) else []
    words += ["optimizer.matrices=muon"] * with_muon(choice)
    options = choice.config.get("backend_options", {})
    changed = [word.partition("=")[0] for word in choice.variant.split()]
    words += [f"backend.{key}={str(options[key]).lower()}" for key in changed if key in options]
    text = "The fastest." if choice is best else f"It ties with the fastest, {label(best)}, and needs less."
    return Finding("What to use", text, shlex.join(words))


def _learning(records: Sequence[Record]) -> list[Finding]:
    if (found := learning.trials(records)) is None:
        return [Finding("Time to a loss", "Unmeasured.", f"tenfold experiment={learning.EXPERIMENT}")]
    return [
        Finding("Time to a loss", learning.target_text(found)),
        Finding("The recipe's gain", learning.recipe_text(found)),
        Finding("The backend's gain, and both", learning.combined_text(found)),
    ]


def _decoding(records: Sequence[Record]) -> Finding:
    found = [race for race in races(records, "infer") if race.default("eager") and len(race.counted) > 1]
    race = max(
        found, key=lambda race: (race.first.config.get("model", {}).get("width", 0), race.first.id), default=None
    )
    if race is None:
        return Finding("Decoding", "Unmeasured beside eager.")
    best, eager = race.best, race.default("eager")
    assert best and eager
    against = "" if best is eager else f" Against {label(eager)} that is {Ratio(best, eager)}."
    text = f"For {race.work}, {label(best)} is fastest, at {speed(best):,.0f} tokens/s after the first.{against}"
    if whole := _reply_rate(best):
        prefill = "its prefill" if "warm_first_token_ms" in best.metrics else "a cold prefill"
        text += f" With {prefill}, the whole reply comes at {whole:,.0f} tokens/s."
    return Finding("Decoding", text)


def _cell(record: Record) -> tuple[object, ...]:
    return record.stage, label(record), record.config.get("model"), with_muon(record)


def _warnings(records: Sequence[Record]) -> list[Finding]:
    def named(chosen: Callable[[Record], bool]) -> str:
        return ", ".join(dict.fromkeys(f"{label(record)} in {record.stage}" for record in records if chosen(record)))

    def is_mended(failed: Record) -> bool:
        """A pass by the same source mends nothing: it shows a fault that comes and goes."""
        newer = (later for later in records if later.id > failed.id and later.source != failed.source)
        return any(is_right(later) and _cell(later) == _cell(failed) for later in newer)

    findings = []
    if wrong := named(lambda record: record.status == "incorrect" and not is_mended(record)):
        findings.append(Finding("Wrong results", f"These failed their check, and get no speedup: {wrong}."))
    if busy := named(lambda record: bool(record.metrics.get("device_was_busy"))):
        findings.append(Finding("Busy device", f"Other programs were using the device, so these may read low: {busy}."))
    return findings

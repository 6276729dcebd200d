"""Rules that turn one device's records into the answer, in plain words."""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

from tenfold.backends.registry import backend_info
from tenfold.experiments.records import REMEDIED, Record
from tenfold.experiments.report import fp8_safety, learning
from tenfold.experiments.report.advice import advised_record, training_command
from tenfold.experiments.report.names import display_name, sentence_case, spoken_name
from tenfold.experiments.report.speeds import (
    Race,
    Ratio,
    flops_per_token,
    gemm_ceiling,
    is_cpu,
    is_right,
    label,
    leading,
    races,
    reply_rate,
    rung_name,
    speed,
    with_muon,
)

GOAL = 10
_HEALTHY_GAINS = {"naive": 7, "eager": 15}  # over naive in fp32: about twice what the projection gives at most
_TUNED_ON = ("NVIDIA H100 80GB HBM3", "NVIDIA H200")


class Finding(NamedTuple):
    topic: str
    text: str
    command: str = ""

    @property
    def is_measured(self) -> bool:
        return not self.text.startswith("Unmeasured")


def training_race(records: Sequence[Record]) -> Race | None:
    return leading([race for race in races(records, "pretrain") if race.naive and len(race.counted) > 1])


def longest_ladder(records: Sequence[Record]) -> Race | None:
    """Return the longest ladder of the quoted model. A later, shorter one must not hide the steps that it separates."""
    if (quoted := training_race(records)) is None:
        return None
    return max([quoted, *reversed(_of_same_model(quoted, records))], key=lambda race: len(race.ladder))


def _of_same_model(quoted: Race, records: Sequence[Record]) -> list[Race]:
    return [race for race in races(records, "pretrain") if race.naive and race.first.model == quoted.first.model]


def verdict(records: Sequence[Record]) -> list[Finding]:
    race = training_race(records)
    if race is None:
        findings = [
            Finding(
                "Ten times?", "Unmeasured: nothing has trained beside plain PyTorch here.", "tenfold experiment=verdict"
            )
        ]
    else:
        findings = [ten_times(race), *_capped(race, records), *_remedied(race)]
        findings += [_causes(race), _left_to_gain(race), *_longer(race, records)]
    findings += [
        _mojo(
            "Attention in Mojo", records, lambda record: "attention=mojo" in record.variant and record.backend != "max"
        ),
        _mojo("The whole model in MAX", records, lambda record: record.backend == "max"),
    ]
    if race:
        findings += [_ceiling(race, records), _payback(race, records), command_line(race)]
    if safety := fp8_safety.safety_text(records):
        findings.append(Finding("Does FP8 learn as well as bf16?", safety))
    return [*findings, *_learning(records), _decoding(records), *_warnings(records)]


def _ends(race: Race) -> tuple[Record, Record]:
    assert race.naive and race.best
    return race.naive, race.best


def _in_fp32(race: Race) -> list[Record]:
    """Return the fp32 records of `naive`, with and without the doctor's fix."""
    plain = (record for record in race.counted if (record.backend, record.precision) == ("naive", "fp32"))
    return [record for record in plain if not record.variant or record.variant.startswith(REMEDIED)]


def _shows_fp32_slow(race: Race, naive: Record) -> Record | None:
    """Return a bf16 record on a Radeon whose speedup over `naive` is more than a healthy fp32 would allow, if any."""
    for backend, limit in _HEALTHY_GAINS.items():
        if "rocm" in naive.versions and (other := race.default(backend, "bf16")):
            return other if Ratio(other, naive).value > limit else None
    return None


def ten_times(race: Race) -> Finding:
    naive, best = max(_in_fp32(race), key=speed), _ends(race)[1]
    gain = Ratio(best, naive)
    answer = "Yes" if gain.low >= GOAL else "No" if gain.high < GOAL else "Too close to call"
    baseline = "plain PyTorch with the fix for its slow fp32" if naive.variant else "plain PyTorch"
    fastest = f"{display_name(best)} trains at {speed(best):,.0f} tokens/s"
    if healthy := _shows_fp32_slow(race, naive):
        return Finding(
            "Ten times?",
            f"Unknown. {fastest}, which is {gain} {baseline}. But fp32 stays slow here, as with a known fault in "
            f"hipBLASLt, and that inflates the ratio: {spoken_name(healthy)} is already "
            f"{Ratio(healthy, naive)}, and the "
            f"fastest is {Ratio(best, healthy)} against that.",
        )
    if best is naive or gain.is_tie:
        return Finding("Ten times?", f"{answer}. Nothing is clearly faster than {baseline}.")
    ratios = [f"{gain} against {baseline}"]
    for name in ("eager", "compile"):
        if (rival := race.default(name)) and rival is not best:
            ratios.append(f"{Ratio(best, rival)} against {backend_info(name).title}")
    return Finding("Ten times?", f"{answer}. {fastest}: {', '.join(ratios)}.")


def _capped(quoted: Race, records: Sequence[Record]) -> list[Finding]:
    """Return the answer under a memory cap, since a large card's may need more memory than the reader has."""
    race = leading([race for race in _of_same_model(quoted, records) if race.cap and len(race.counted) > 1])
    if quoted.cap or race is None:
        return []
    return [Finding("And with less memory?", f"{ten_times(race).text} That is within {race.cap:g} GiB.")]


def _remedied(race: Race) -> list[Finding]:
    naive, best = _ends(race)
    return [
        Finding(
            "A fault in fp32",
            f"A library fault slows plain PyTorch here. Run {fixed.variant}, it is {Ratio(fixed, naive)} as fast. "
            f"So {spoken_name(best)} is {Ratio(best, fixed)} against it with the fix, "
            f"and {Ratio(best, naive)} without.",
        )
        for fixed in _in_fp32(race)
        if fixed.variant
    ]


def _causes(race: Race) -> Finding:
    if len(race.ladder) < 2:
        return Finding("Where the gain comes from", "Unmeasured.", "tenfold experiment=ladder")
    steps = (f"{rung_name(upper)}: {Ratio(upper, lower)}" for lower, upper in itertools.pairwise(race.ladder))
    return Finding("Where the gain comes from", f"Against the change before it: {'; '.join(steps)}.")


def _longer(quoted: Race, records: Sequence[Record]) -> list[Finding]:
    race = longest_ladder(records)
    if race is None or len(race.ladder) <= len(quoted.ladder):
        return []
    (naive, best), eager = _ends(race), race.default("eager")
    text = f"For {race.work}, {spoken_name(best)} is {Ratio(best, naive)} against plain PyTorch"
    text += f", and {Ratio(best, eager)} against {spoken_name(eager)}" if eager else ""
    return [Finding("An earlier, longer ladder", f"{text}. {_causes(race).text}")]


def _left_to_gain(race: Race) -> Finding:
    (_, best), eager = _ends(race), race.default("eager")
    start = "Plain PyTorch is an assumed start."
    if eager is None:
        return Finding("What is left", f"{start} The gain over a script with fused attention is unmeasured.")
    gain = Ratio(best, eager)
    left = "nothing clear to gain" if gain.is_tie else f"{gain} to gain"
    return Finding("What is left", f"{start} A script in {eager.precision} with fused attention and AdamW has {left}.")


def mojo_gain(records: Sequence[Record], chosen: Callable[[Record], bool]) -> tuple[Race, Ratio] | None:
    """Return the race, and the best chosen row's ratio to the fastest PyTorch path at the same precision."""

    def ratios(race: Race) -> list[Ratio]:
        pairs = ((record, race.best_pytorch(record.precision)) for record in race.counted if chosen(record))
        return [Ratio(record, rival) for record, rival in pairs if rival]

    candidates, quoted = [race for race in races(records, "pretrain") if ratios(race)], training_race(records)
    same_work = [race for race in candidates if quoted and race.work == quoted.work] or candidates
    race = leading([race for race in same_work if any(not r.of.variant for r in ratios(race))] or same_work)
    return (race, max(ratios(race), key=lambda ratio: ratio.value)) if race else None


def _mojo(topic: str, records: Sequence[Record], chosen: Callable[[Record], bool]) -> Finding:
    if (result := mojo_gain(records, chosen)) is None:
        tried = [record for record in records if record.stage == "pretrain" and chosen(record) and record.reason]
        return Finding(topic, f"Unmeasured. {tried[-1].reason}" if tried else "Unmeasured.")
    (race, gain), quoted = result, training_race(records)
    outcome = "Makes no clear difference" if gain.is_tie else "Wins" if gain.value > 1 else "Loses"
    work = "" if quoted and quoted.work == race.work else f" ({race.work})"
    text = f"{outcome}{work}. {display_name(gain.of)} is {gain} against {spoken_name(gain.to)}, the best PyTorch path."
    same_backend = race.default(gain.of.backend, gain.of.precision)
    if gain.of.backend != "max" and same_backend and same_backend is not gain.to:
        text += (
            f" Against {spoken_name(same_backend)}, where only attention differs, it is {Ratio(gain.of, same_backend)}."
        )
    mojo_matmuls, vendors = (
        (r for r in race.counted if r.variant == "matmul=mojo"),
        race.default("max", gain.of.precision),
    )
    if gain.of.backend == "max" and vendors and (with_mojo := next(mojo_matmuls, None)):
        text += f" On our Mojo matmul, MAX is {Ratio(with_mojo, vendors)} against itself on the vendor's."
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
            + (f"{room:.2f}× to {spoken_name(best)}." if room > 1 else f"nothing to {spoken_name(best)}.")
        )
        sentences.append(f"Its MFU is {1 / room:.0%}.")
    else:
        sentences.append("The device's GEMM rate is unmeasured.")
    profiles = [
        r for r in records if "attention_bound" in r.metrics and r.config.get("model") == best.config.get("model")
    ]
    if profile := max(profiles, key=lambda record: (label(record) == label(best), record.id), default=None):
        bound = profile.metrics["attention_bound"]
        sentences.append(f"An infinitely fast attention would add {bound:.2f}× to {spoken_name(profile)}.")
    else:
        sentences.append("Attention's share of a step is unmeasured.")
    return Finding("The most that a rewrite could add", " ".join(sentences))


def _payback(quoted: Race, records: Sequence[Record]) -> Finding:
    topic = "When compiling pays back"
    if not backend_info(_ends(quoted)[1].backend).compiles:
        return Finding(topic, "The fastest path compiles nothing.")

    def fastest_timed(race: Race) -> Record | None:
        return max((r for r in race.counted if "cold_startup_seconds" in r.metrics), key=speed, default=None)

    timed = [race for race in _of_same_model(quoted, records) if fastest_timed(race)]
    race = leading([race for race in timed if race.work == quoted.work] or timed) or quoted
    best, eager = fastest_timed(race), race.default("eager")
    if eager is None or best is None:
        return Finding(topic, "Unmeasured: it needs eager beside it, and sweep.cold_start=true.")
    cold, warm = best.metrics["cold_startup_seconds"], best.metrics.get("startup_seconds", 0)
    starts = f"{spoken_name(best)} starts in {cold:.0f} s with empty caches, and then in {warm:.0f} s."
    starts = sentence_case(starts) if race.work == quoted.work else f"For {race.work}, {starts}"
    if Ratio(best, eager).is_tie:
        return Finding(topic, f"{starts} It ties with eager PyTorch, so that may never pay back.")
    saved = (best.tokens_per_step or 0) * (1 / speed(eager) - 1 / speed(best))
    steps = max(1, math.ceil((cold - eager.metrics.get("startup_seconds", 0)) / saved))
    return Finding(topic, f"{starts} It is ahead of eager PyTorch after {steps:,} steps.")


def command_line(race: Race) -> Finding:
    best, choice = _ends(race)[1], advised_record(race)
    text = f"On this device, {spoken_name(choice)}."
    if choice is not best and Ratio(best, choice).is_tie:
        text += f" It ties with {spoken_name(best)}, and needs less setting up."
    return Finding("What to use", text, training_command(choice))


def _learning(records: Sequence[Record]) -> list[Finding]:
    if (sweep := learning.trials(records)) is None:
        return [Finding("Time to a loss", "Unmeasured.", f"tenfold experiment={learning.EXPERIMENT}")]
    return [
        Finding("Time to a loss", learning.target_text(sweep)),
        Finding("The recipe's gain", learning.recipe_text(sweep)),
        Finding("The backend's gain, and both", learning.combined_text(sweep)),
        *(Finding("The gain by a run's length", text) for text in [learning.length_text(records)] if text),
    ]


def _decoding(records: Sequence[Record]) -> Finding:
    candidates = [race for race in races(records, "infer") if race.default("eager") and len(race.counted) > 1]
    race = max(
        candidates,
        key=lambda race: ((race.first.config.get("model") or {}).get("width", 0), race.first.id),
        default=None,
    )
    if race is None:
        return Finding("Decoding", "Unmeasured beside eager PyTorch.")
    best, eager = race.best, race.default("eager")
    assert best and eager
    against = "" if best is eager else f" Against {spoken_name(eager)} that is {Ratio(best, eager)}."
    text = f"For {race.work}, {spoken_name(best)} is fastest, at {speed(best):,.0f} tokens/s after the first.{against}"
    if whole := reply_rate(best):
        prefill = "its prefill" if "warm_first_token_ms" in best.metrics else "a cold prefill"
        text += f" With {prefill}, the whole reply comes at {whole:,.0f} tokens/s."
    return Finding("Decoding", text)


def _cell(record: Record) -> tuple[object, ...]:
    return record.stage, label(record), record.config.get("model"), with_muon(record)


def _warnings(records: Sequence[Record]) -> list[Finding]:
    def named(chosen: Callable[[Record], bool]) -> str:
        return ", ".join(dict.fromkeys(f"{spoken_name(r)} ({r.stage} of {r.model})" for r in records if chosen(r)))

    def is_fixed(failed: Record) -> bool:
        """Return whether newer code has passed. A pass by the same code only shows that the fault is intermittent."""
        newer = (later for later in records if later.id > failed.id and later.source != failed.source)
        return any(is_right(later) and _cell(later) == _cell(failed) for later in newer)

    findings = []
    if wrong := named(lambda record: record.status == "incorrect" and not is_fixed(record)):
        findings.append(Finding("Wrong results", f"These failed their check, and get no speedup: {wrong}."))
    # The report quotes only the losses of that experiment, so its runs may share a card.
    if busy := named(lambda r: bool(r.metrics.get("device_was_busy")) and not fp8_safety.is_part(r)):
        findings.append(Finding("Busy device", f"Other programs were using the device, so these may read low: {busy}."))
    return findings

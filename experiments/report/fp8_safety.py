"""Reports the fp8-safety experiment, which holds the final loss in FP8 against that in bf16."""

from collections.abc import Sequence

from tenfold.experiments.records import Record
from tenfold.experiments.report.learning import is_whole, loss, seed_of, tokens
from tenfold.experiments.report.names import display_name
from tenfold.experiments.report.speeds import is_right

_LIMIT = 0.01  # the most validation loss that a faster setting may cost


def is_part(record: Record) -> bool:
    return record.config.get("experiment") == "fp8-safety"


def safety_text(records: Sequence[Record]) -> str:
    """Describe the newest comparison. The text is empty unless an FP8 run has one in bf16 with the same seed."""
    runs = [r for r in records if is_part(r) and is_right(r) and is_whole(r)]
    runs = [run for run in runs if run.comparison == max(runs, key=lambda r: r.id).comparison]
    in_bf16 = {seed_of(run): loss(run) for run in runs if run.precision == "bf16"}
    in_fp8 = [run for run in runs if run.precision == "fp8" and seed_of(run) in in_bf16]
    if not in_fp8:
        return ""
    gaps = [loss(run) - in_bf16[seed_of(run)] for run in in_fp8]
    sentences = [
        f"Yes, to within {_LIMIT}." if max(gaps) <= _LIMIT else f"No, it costs more than {_LIMIT}.",
        f"After {tokens(in_fp8[0]):,} tokens, the validation loss in bf16 is "
        + ", and ".join(f"{value:.4f} with seed {seed}" for seed, value in sorted(in_bf16.items()))
        + ".",
        *(
            f"{display_name(run)} ends at {loss(run):.4f} with seed {seed_of(run)} ({gap:+.4f})."
            for run, gap in zip(in_fp8, gaps, strict=True)
        ),
    ]
    return " ".join(sentences)

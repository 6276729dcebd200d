import csv
import io
import json
import math

import pytest

from support import SMALL
from tenfold.experiments.records import Record
from tenfold.experiments.records.summary import summary_csv
from tenfold.experiments.records.timing import median_rate


def record(backend, speed, **changes):
    fields = {"device": "card", "precision": "fp32", "gate": "pass", "tokens_per_step": 8, "comparison": "one"}
    return Record(id="id", stage="pretrain", backend=backend, tokens_per_s=speed, **fields | changes)


def rows(*records):
    return list(csv.DictReader(io.StringIO(summary_csv(records))))


def test_ratios_are_against_naive_and_against_eager_at_the_same_precision():
    table = rows(record("naive", 10), record("eager", 60, precision="bf16"), record("compile", 120, precision="bf16"))
    assert [(row["vs_naive"], row["vs_eager"]) for row in table] == [("1", ""), ("6", "1"), ("12", "2")]


@pytest.mark.parametrize(
    "change",
    [
        {"gate": "fail", "status": "incorrect"},
        {"gate": "skipped"},
        {"device": "other"},
        {"comparison": "two"},
        {"tokens_per_step": 16},
        {"config": {"model": {"layers": 1}}},
    ],
)
def test_no_ratio_unless_the_result_is_right_and_the_work_the_same(change):
    assert rows(record("naive", 10), record("compile", 120, **change))[1]["vs_naive"] == ""


def test_text_stays_text_in_the_csv():
    (row,) = rows(record("naive", 1, variant="=1+1", reason='a, "b"\nc'))
    assert (row["variant"], row["reason"]) == ("'=1+1", 'a, "b"\nc')


def test_the_interval_covers_the_median_95_times_in_100_and_leaves_out_warm_up():
    rate = median_rate([1000, 1000, *range(1, 101)], [1.0] * 102)
    assert rate.median == 50.5 and rate.low + rate.high == 101
    assert 0.95 <= sum(math.comb(100, k) for k in range(int(rate.low), int(rate.high))) / 2**100 < 0.98


def test_a_run_leaves_a_record_and_a_row(cli, tmp_path):
    made = cli("stage=pretrain", *SMALL, "train.steps=6").record
    assert made.config["train"]["steps"] == 6 and made.config["model"]["width"] == 32
    assert len(made.raw["step_seconds"]) == 6 and made.versions["torch"] and made.device.startswith("CPU")
    assert made.tokens_per_s == pytest.approx(median_rate([192] * 6, made.raw["step_seconds"]).median, rel=1e-2)
    (row,) = csv.DictReader((tmp_path / "results/summary.csv").read_text().splitlines())
    expected = {"world_size": "1", "model": "tiny", "stage": "pretrain", "backend": "eager", "variant": ""}
    expected |= {"context": "48", "tokens_per_step": "192", "first_step": "1", "gate": "skipped", "status": "ok"}
    assert expected.items() <= row.items()


def test_a_failure_leaves_a_record_with_its_reason(cli):
    made = cli("stage=pretrain", "device=cuda:99", status=2).record
    assert made.status == "unavailable" and "cuda:99" in made.reason


def test_damaged_and_newer_records_are_named_and_skipped(cli, tmp_path):
    cli("stage=prepare")
    (good,) = (tmp_path / "results/records").iterdir()
    good.with_name("cut.json").write_text(good.read_text()[:50])
    good.with_name("typed.json").write_text(json.dumps(json.loads(good.read_text()) | {"metrics": 3}))
    good.with_name("newer.json").write_text(json.dumps(json.loads(good.read_text()) | {"version": 99}))
    err = cli("stage=report").err
    assert "cut.json is damaged" in err and "typed.json is damaged" in err and "Upgrade tenfold" in err
    assert len((tmp_path / "results/summary.csv").read_text().splitlines()) == 2

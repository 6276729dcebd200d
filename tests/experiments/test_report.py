"""The verdict follows the records: each test changes them and reads the sentence."""

import csv
import itertools
import json
import shlex
import subprocess
from dataclasses import asdict
from html.parser import HTMLParser
from xml.etree import ElementTree

import pytest

from support import ROOT
from tenfold.conf.arguments import parse_arguments
from tenfold.conf.compose import make_plan
from tenfold.experiments.records import Record, load_records
from tenfold.experiments.records.bundle import write_bundle
from tenfold.experiments.records.summary import summary_csv, summary_table
from tenfold.experiments.report import report_files, sections
from tenfold.experiments.report.tables import tables
from tenfold.experiments.report.verdict import verdict

NUMBERS = itertools.count()
MODEL = {"width": 1024}


def row(backend, speed, spread=0.01, rung=None, options=None, **changes):
    """Return a record for a model of 2 GFLOP a token, at 1,000 tokens a step."""
    fields = {"comparison": "one", "stage": "pretrain", "device": "Card", "model": "314m", "gate": "pass"}
    fields |= {"precision": "fp32" if backend == "naive" else "bf16", "context": 100, "tokens_per_step": 1000}
    fields |= {"config": {"model": MODEL, "rung": rung, "backend_options": options or {}}}
    fields |= {"variant": " ".join(f"{key}={value}" for key, value in (options or {}).items())}
    record = Record(f"{next(NUMBERS):06}", backend=backend, **fields | changes)
    record.set_rate((speed, speed * (1 - spread), speed * (1 + spread)))
    record.metrics = {"tflops": speed * 2e-3} | record.metrics
    return record


def said(topic, *records):
    (finding,) = (finding for finding in verdict(records) if finding.topic.startswith(topic))
    return f"{finding.text} {finding.command}".strip()


@pytest.mark.parametrize(
    ("speed", "answer"),
    [(1200, "Yes. "), (1010, "Too close to call. "), (990, "Too close to call. "), (600, "No. ")],
)
def test_ten_times_is_judged_with_the_noise(speed, answer):
    text = said("Ten times", row("naive", 100), row("compile", speed))
    assert text.startswith(answer) and f"{speed / 100:.2f}×" in text and "torch.compile in bf16" in text


@pytest.mark.parametrize(
    "change",
    [{"status": "incorrect", "gate": "fail"}, {"gate": "skipped"}, {"comparison": "two"}, {"tokens_per_step": 9}],
)
def test_a_wrong_or_unlike_row_gets_no_speedup(change):
    records = row("naive", 100), row("eager", 500), row("triton", 5000, **change)
    assert said("Ten times", *records).startswith("No. ") and "triton" not in said("What to use", *records).lower()
    assert any(finding.topic == "Wrong results" for finding in verdict(records)) == ("status" in change)


def test_each_rung_has_its_factor_and_noise_is_a_tie():
    ladder = [
        row("compile", 810, rung="10 Inductor"),
        row("naive", 100, rung="1 plain"),
        row("eager", 800, rung="2 fused"),
    ]
    assert "fused: 8.00×; Inductor: a tie (1.01×)." in said("Where the gain", *ladder)
    assert "nothing clear to gain" in said("What is left", *ladder)
    assert said("What to use", *ladder).endswith("model=314m backend=eager precision=bf16")
    faster = [*ladder[1:], row("compile", 1000, rung="10 Inductor", options={"capture": False})]
    assert "has 1.25× to gain" in said("What is left", *faster)
    assert said("What to use", *faster).endswith("backend=compile precision=bf16 backend.capture=false")


@pytest.mark.parametrize(("in_fp8", "advised"), [(1500, "fp8"), (1210, "bf16"), (1000, "bf16")])
def test_fp8_is_advised_only_where_it_is_clearly_faster(in_fp8, advised):
    rows = row("naive", 100), row("triton", 1200), row("triton", in_fp8, precision="fp8")
    rows += (row("torchao", 2000, precision="fp8"),)  # which is no backend of ours
    assert said("What to use", *rows).endswith(f"backend=triton precision={advised}")


def test_the_newest_ladder_is_quoted_with_its_cap_and_a_longer_one_stays_in_view():
    long = [row("naive", 100, rung="1 plain"), row("eager", 800, rung="2 fused"), row("triton", 1400, rung="3 ours")]
    short = [
        row(name, speed, rung=rung, comparison="two")
        for name, speed, rung in (("naive", 100, "1 a"), ("eager", 600, "2 b"))
    ]
    for record in short:
        record.config["memory_gib"] = 14.0
    assert "Eager PyTorch in bf16 trains at 600" in said("Ten times", *long, *short)
    assert "a step, Triton in bf16 is 14.00× against plain PyTorch, and 1.75×" in said("An earlier", *long, *short)
    assert not any(finding.topic.startswith("An earlier") for finding in verdict(long))


@pytest.mark.parametrize(("speed", "outcome"), [(1300, "Wins"), (1005, "Makes no clear"), (700, "Loses")])
def test_mojo_is_compared_with_the_best_pytorch_path_at_its_precision(speed, outcome):
    rivals = row("eager", 500), row("compile", 1000), row("triton", 2000, precision="fp8")
    for topic, mojo in (
        ("The whole", row("max", speed)),
        ("Attention", row("eager", speed, options={"attention": "mojo"})),
    ):
        text = said(topic, *rivals, mojo)
        assert text.startswith(outcome) and f"{speed / 1000:.2f}×" in text
        assert ("no evidence against the language" in text) == (outcome != "Wins")


@pytest.mark.parametrize(("again", "outcome"), [(100, "Wins"), (104, "Wins"), (80, "Makes no"), (125, "Makes no")])
def test_a_win_that_the_machines_drift_could_explain_is_a_tie(again, outcome):
    rows = row("naive", 100), row("compile", 1000), row("max", 1080), row("naive", again, variant="again")
    assert said("The whole", *rows).startswith(outcome)
    (speeds,) = (table.frame for table in tables(rows) if table.name == "speeds")
    assert list(speeds["Backend"]) == ["Plain PyTorch in fp32", "torch.compile in bf16", "MAX in bf16"]


def test_a_wide_tie_gives_no_ratio():
    text = said("The whole", row("compile", 1000, spread=0.3), row("max", 1580, spread=0.3))
    assert "too noisy to tell" in text and "1.58" not in text


@pytest.mark.parametrize(
    "keys",
    [
        "model=124m model.layers=6 model.qk_norm=true model.norm_eps=1e-6 memory_gib=7.5 train.micro_batch=2",
        "model=tiny 'model.name=my model' train.tokens_per_step=512 train.activation_checkpointing=true",
        "recipe=fast backend.stream_bits=16",
        "'own.file=my models/a.py' 'own.arguments=width=32, name=\"a b\"' own.recognize=false",
    ],
)
def test_the_advised_command_asks_for_what_was_measured(keys):
    def composed(words):
        return make_plan(parse_arguments(words)).cells[0]

    ran = composed(["stage=pretrain", "backend=triton", "precision=bf16", *shlex.split(keys)])
    same = {"config": asdict(ran), "model": ran.model.name if ran.model else "Theirs"}
    same["tokens_per_step"] = ran.train.tokens_per_step or 1000
    rows = row("naive", 100, **same), row("triton", 900, variant="stream_bits=16" if "bits" in keys else "", **same)
    advised = composed(shlex.split(said("What to use", *rows).partition(" tenfold ")[2]))
    for key in ("model", "own", "backend", "backend_options", "precision", "memory_gib", "optimizer"):
        assert getattr(advised, key) == getattr(ran, key), key
    for key in ("tokens_per_step", "micro_batch", "activation_checkpointing"):
        assert getattr(advised.train, key) == getattr(ran.train, key), key


def test_the_first_screen_has_both_answers_and_every_stage(tmp_path):
    rows = [row("naive", 100), row("eager", 500), row("compile", 800), row("triton", 1200), row("max", 600)]
    rows += [row("naive", 10, stage="sft"), row("compile", 40, stage="sft")]
    screen = report_files(sections(saved(tmp_path, *rows)))["README.md"].partition("## Details")[0]
    assert "12.00× against plain PyTorch, 2.40× against eager PyTorch, 1.50× against torch.compile" in screen
    assert "Not for speed. Training the whole model on MAX in bf16 is 0.50× against Triton in bf16" in screen
    assert "gets to 8.00×, with torch.compile in bf16. Our kernels add 1.50×, which makes 12.00×" in screen
    assert "| Fine-tuning | torch.compile in bf16 | 40 | 4.00× |" in screen and screen.count("context 100") == 1


def test_what_was_not_measured_is_said_to_be_unmeasured():
    missing = row("max", 1, status="unavailable", reason="MAX is not installed.", tokens_per_step=None)
    records = row("naive", 100), row("compile", 1000), missing
    assert said("The whole", *records) == "Unmeasured. MAX is not installed."
    for topic in ("Attention", "Where the gain", "The most", "When compiling", "Decoding"):
        assert "unmeasured" in said(topic, *records).lower()


def test_the_ceilings_bound_any_rewrite():
    records = [row("naive", 100), row("compile", 1000), row("eager", 1, stage="kernels", metrics={"gemm_tflops": 3})]
    records.append(row("compile", 1, stage="profile", metrics={"attention_bound": 1.17}))
    text = said("The most", *records)
    assert "would add 1.50× to torch.compile in bf16" in text and "attention would add 1.17×" in text
    assert said("The most", *records, row("triton", 1400, precision="fp8")) == text
    records[2].precision = "fp32"
    assert "GEMM rate is unmeasured" in said("The most", *records)


@pytest.mark.parametrize(("cold", "steps"), [(62, 60), (602, 600)])
def test_compiling_pays_back_once_its_saved_seconds_add_up(cold, steps):
    eager, fast = row("eager", 500, metrics={"startup_seconds": 2}), row("compile", 1000)
    fast.metrics["cold_startup_seconds"] = cold
    assert f"after {steps} steps" in said("When compiling", row("naive", 100), eager, fast, row("triton", 2000))


def test_a_run_under_a_cap_still_answers_beside_a_newer_one_without():
    capped = [row("naive", 100), row("eager", 500), row("compile", 800, metrics={"cold_startup_seconds": 30})]
    for record in capped:
        record.config["memory_gib"] = 14.0
    free = [row(name, speed, comparison="two") for name, speed in (("naive", 100), ("eager", 900), ("triton", 1400))]
    assert said("Ten times", *capped, *free).startswith("Yes. ")
    assert said("And with less", *capped, *free) == said("Ten times", *capped) + " That is within 14 GiB."
    assert not any(finding.topic.startswith("And with less") for finding in verdict(capped) + verdict(free))
    payback = said("When compiling", *capped, *free)
    assert "within 14 GiB, torch.compile in bf16 starts in 30 s" in payback and "after 40 steps" in payback
    assert said("When compiling", *free).startswith("Unmeasured")


def trial(steps, loss, speed=1000, lr=2.0, matrices="adamw", backend="triton", seed=0, data="wiki", **changes):
    config = {"experiment": "time-to-loss", "model": MODEL, "optimizer": {"matrices": matrices}, "seed": seed}
    metrics = {"validation_loss": loss, "lr": lr, "last_step": steps, "total_steps": steps, "data": data}
    metrics |= {"trained_tokens": 1000 * steps, "stepping_seconds": 1000 * steps / speed, "epochs": steps / 200}
    return row(backend, speed, config=config, metrics=metrics, first_step=1, **changes)


def test_the_recipes_gain_stands_apart_from_the_backends():
    known = [trial(100, loss, lr=lr) for lr, loss in ((1.0, 5.2), (2.0, 5.0), (4.0, 5.1))]
    known += [trial(10, None, 100, backend="naive"), trial(20, 5.05, 800, matrices="muon")]
    assert "loss of 5.000 in 100,000 tokens, which is 0.5 passes" in said("Time to a loss", *known)
    assert "untuned" not in said("Time to a loss", *known) and "untuned" in said("Time to a loss", *known[1:])
    assert said("The recipe", *known) == "None: 314m with Muon got no lower than 5.050."
    assert said("The backend's", *known).endswith("by 100 steps. The backend alone, Triton in bf16, gains 10.0×.")
    known += [trial(steps, 4.9, 800, matrices="muon") for steps in (40, 80)]
    known.append(trial(40, 4.95, 1000, matrices="muon", precision="fp8"))
    assert "40% as many. On Triton in bf16 it takes 50.0 s against 100.0 s: a gain of 2.00×" in said(
        "The recipe", *known
    )
    assert "Triton in FP8 takes 40.0 s, a gain of 25.0×" in said("The backend's", *known)


def test_a_run_with_other_heads_than_its_preset_says_so():
    run = trial(20, 4.9, matrices="muon")
    run.config["model"] = MODEL | {"heads": 8}
    assert said("The recipe", trial(100, 5.0), run).startswith("314m with 8 heads and Muon reaches")


def test_a_later_race_without_eager_does_not_empty_a_stages_row(tmp_path):
    speeds = {"naive": 10, "eager": 20, "triton": 80}
    records = [row(backend, speed, stage=stage) for stage in ("pretrain", "sft") for backend, speed in speeds.items()]
    records += [row(backend, speeds[backend] + 1, stage="sft", comparison="two") for backend in ("naive", "triton")]
    page = report_files(sections(saved(tmp_path, *records)))["README.md"]
    assert "| Fine-tuning | Triton in bf16 | 80 | 8.00× | 4.00× |" in page


def test_memory_that_another_program_freed_is_not_shown(tmp_path):
    records = row("naive", 100, peak_gib=1.5, metrics={"device_peak_gib": -2.1}), row("eager", 500, peak_gib=1.5)
    records[1].metrics["device_peak_gib"] = 1.9
    table = report_files(sections(saved(tmp_path, *records)))["tables/speeds.csv"]
    assert [line["GiB"] for line in csv.DictReader(table.splitlines())] == ["1.5", "1.9"]
    assert summary_table(records).device_peak_gib.fillna(0).tolist() == [0, 1.9]


def test_a_length_wins_only_with_every_seed():
    known = [trial(100, 5.0), trial(20, 4.9, matrices="muon"), trial(20, 5.1, matrices="muon", seed=1)]
    assert said("The recipe", *known).startswith("None that is reliable")
    known += [trial(40, 4.7, matrices="muon"), trial(40, 4.8, matrices="muon", seed=1)]
    assert "reaches 4.800 or less with each of 2 seeds, in 40,000 tokens, 40% as many" in said("The recipe", *known)


def test_the_gain_is_given_for_each_length_and_text():
    known = [trial(100, 6.0), trial(100, 5.0, lr=1.0), trial(10, 5.5, matrices="muon"), trial(25, 4.9, matrices="muon")]
    assert not any(finding.topic.startswith("The gain by") for finding in verdict(known))
    known += [trial(600, 3.0), trial(400, 2.9, matrices="muon")]
    known += [
        trial(200, 2.0, data="code", comparison="two"),
        trial(50, 2.1, matrices="muon", data="code", comparison="two"),
    ]
    assert said("The gain by", *known) == (
        "Against AdamW on 200,000 tokens of code, no shorter run did as well. "
        "Against AdamW on 100,000 tokens of wiki, the recipe did as well on 25%. "
        "Against AdamW on 600,000 tokens of wiki, the recipe did as well on 67%."
    )


def test_the_longest_target_is_quoted_though_a_shorter_one_is_newer():
    known = [trial(600, 3.0), trial(200, 2.0, data="code", comparison="two")]
    assert "in 600,000 tokens" in said("Time to a loss", *known)


@pytest.mark.parametrize("change", [{"gate": "skipped"}, {"comparison": "two"}, {"first_step": 5}, {"last_step": 39}])
def test_only_a_whole_checked_run_beside_the_target_reaches_it(change):
    run = trial(40, 4.0, matrices="muon")
    for key, value in change.items():
        (run.metrics if key == "last_step" else vars(run))[key] = value
    assert said("The recipe", trial(100, 5.0), run) == "Unmeasured."


@pytest.mark.parametrize(
    ("later", "warns"),
    [
        ({"source": "new"}, False),
        ({"source": "old"}, True),
        ({"source": "new", "gate": "skipped"}, True),
        ({"source": "new", "precision": "fp16"}, True),
        ({"source": "new", "config": {"model": {"width": 64}}}, True),
    ],
)
@pytest.mark.parametrize(("stage", "speed"), [("pretrain", 100), ("verify", 0)])
def test_a_wrong_result_is_named_until_newer_code_gets_the_same_work_right(later, warns, stage, speed):
    runs = {"source": "older"}, {"status": "incorrect", "gate": "fail", "source": "old"}, later
    records = [row("max", speed, stage=stage, **run) for run in runs]
    assert any(finding.topic == "Wrong results" for finding in verdict(records)) == warns


def test_each_speed_names_its_commit(tmp_path):
    records = row("naive", 100, commit="0123456789ab"), row("eager", 500, commit="abcdef012345-dirty")
    table = report_files(sections(saved(tmp_path, *records)))["tables/speeds.csv"]
    assert [line["Commit"] for line in csv.DictReader(table.splitlines())] == ["0123456", "abcdef0-dirty"]


def test_reusing_tokens_does_not_hide_the_time_that_preparing_took(tmp_path):
    made, reused = (
        row("", speed, stage="prepare", model="", metrics={"data": "wiki", "seconds": seconds})
        for speed, seconds in ((1000, 11.0), (0, 0.01))
    )
    table = report_files(sections(saved(tmp_path, made, reused)))["tables/once.csv"]
    assert [line["Seconds"] for line in csv.DictReader(table.splitlines())] == ["11.0"]


def test_a_busy_device_is_flagged():
    assert "eager PyTorch in bf16 (pretrain of 314m)" in said(
        "Busy", row("eager", 500, metrics={"device_was_busy": True})
    )


def saved(folder, *records):
    for record in records:
        record.save(folder)
    return folder


def test_devices_and_other_machines_stay_apart(tmp_path):
    cpu = saved(tmp_path / "results", row("naive", 10, device="CPU: x"), row("compile", 200, device="CPU: x"))
    assert "No GPU is measured here" in report_files(sections(cpu))["README.md"]
    saved(cpu, row("naive", 100))
    (saved(tmp_path / "theirs", row("compile", 5000)) / "records").rename(cpu / "records/theirs")
    found = {section.title: section.findings[0].text[:4] for section in sections(cpu)}
    assert list(found.items()) == [("Card", "Unme"), ("CPU: x", "Yes."), ("Card (from theirs)", "Unme")]


class Page(HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.tags, self.sources, self.links, self.anchors, self.text = set(), [], [], [], ""
        self.feed(text)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.sources += [value for name, value in attributes if name == "src"]
        self.links += [value for name, value in attributes if name == "href"]
        self.anchors += [value for name, value in attributes if name == "id"]

    def handle_data(self, data):
        self.text += data


def test_users_text_stays_text_and_the_page_stands_alone(cli, tmp_path):
    from markdown_it import MarkdownIt

    odd = "=<script>x</script> | [a](b) *c* `d` $\\e$ &amp;"
    losses = {"losses": [3, 2], "step_seconds": [1, 1]}
    ladder = row("naive", 100, rung="1 plain"), row("eager", 900, rung=f"2 {odd}", variant=odd, raw=losses)
    for record in ladder:
        record.device = record.model = odd
    results = saved(tmp_path / "results", *ladder, row("max", 1, device=odd, status="failed", reason=f"{odd}\n\n# x"))
    assert "results/report.html" in cli("stage=report").err
    page = Page((results / "report.html").read_text())
    rendered = Page(MarkdownIt("commonmark").enable("table").render((results / "README.md").read_text()))
    for shown in (page, rendered):
        assert not shown.tags & {"script", "em"} and shown.text.count(odd) > 10
        contents, *files = shown.links
        assert contents.removeprefix("#") in shown.anchors
        assert len(files) == 3 and all((results / name).exists() for name in files)
    assert len(page.sources) == 4 and all(source.startswith("data:image/svg") for source in page.sources)
    assert all(ElementTree.parse(results / source) for source in rendered.sources) and len(rendered.sources) == 4
    assert [line["Change"] for line in csv.DictReader((results / "tables/ladder.csv").open())] == ["plain", f"'{odd}"]


@pytest.mark.parametrize(
    "damage",
    [
        {"raw": {"kernels": [{"case": 1}]}},
        {"raw": {"losses": [1, 2], "step_seconds": [1]}},
        {"raw": {"parts": {"GEMM": 1}}},
        {"metrics": {"tflops": "fast"}},
        {"config": {"model": 3}},
        {"tokens_per_s_low": 1e9},
    ],
)
def test_a_record_that_is_damaged_inside_is_named_and_skipped(cli, tmp_path, damage):
    saved(tmp_path / "results", row("naive", 100), broken := row("eager", 5000))
    path = broken.path(tmp_path / "results")
    path.write_text(json.dumps(json.loads(path.read_text()) | damage))
    assert f"{path.name} is damaged" in cli("stage=report").err
    assert "5,000" not in (tmp_path / "results/README.md").read_text()


def test_kernels_are_compared_as_whole_calls_and_on_the_device_alone(tmp_path):
    same = {"case": "attention", "size": "1", "correct": True, "error": 0.0, "limit": 1.0, "flops": 5e15, "bytes": 1}
    timed = [("PyTorch", 4.0, 1.0), ("Mojo", 2.0, 1.25)]
    kernels = [same | {"kernel": name, "seconds": [call], "device_seconds": alone} for name, call, alone in timed]
    files = report_files(sections(saved(tmp_path, row("max", 1, stage="kernels", raw={"kernels": kernels}))))
    _, mojo = csv.DictReader(files["tables/kernels.csv"].splitlines())
    assert (mojo["Against PyTorch"], mojo["The same, in kernels alone"]) == ("2.00×", "0.80×")
    assert mojo["Rate"] == "2,500 TFLOPS"


def test_kernels_from_several_runs_share_a_ceiling_and_each_shows_its_own_baseline(tmp_path):
    def run(backend, **seconds):
        same = {"case": "matmul", "size": "1", "correct": True, "error": 0.0, "limit": 1.0, "flops": 1e12, "bytes": 1}
        kernels = [same | {"kernel": name, "seconds": [taken]} for name, taken in seconds.items()]
        best = {"gemm_tflops": 1 / min(seconds.values())}
        return row(backend, 1, stage="kernels", raw={"kernels": kernels}, metrics=best)

    files = report_files(sections(saved(tmp_path, run("max", PyTorch=0.8, Mojo=0.2), run("eager", PyTorch=0.4))))
    pytorch, mojo = csv.DictReader(files["tables/kernels.csv"].splitlines())
    assert (pytorch["Of the ceiling"], mojo["Of the ceiling"]) == ("50%", "100%")
    assert (mojo["PyTorch's ms in the same run"], mojo["Against PyTorch"]) == ("800.000", "4.00×")


def test_someone_elses_readme_is_kept(cli, tmp_path):
    (saved(tmp_path, row("naive", 100)) / "README.md").write_text("Mine")
    cli("stage=report", "results_dir=.")
    assert (tmp_path / "README.md").read_text() == "Mine"
    assert "Ten times" in (tmp_path / "README-tenfold.md").read_text()


def test_the_committed_tables_are_what_the_committed_records_give(tmp_path):
    """The files come from git's index, so that a record which was never added is missed."""
    listed = subprocess.run(["git", "ls-files", "-z", "results"], cwd=ROOT, capture_output=True)
    if not listed.stdout:
        pytest.skip("this is not a git checkout")
    subprocess.run(["git", "checkout-index", "-z", "--stdin", f"--prefix={tmp_path}/"], cwd=ROOT, input=listed.stdout)
    results = tmp_path / "results/published"
    records = load_records(results)
    assert len(records) == len(list((results / "records").rglob("*.json"))) > 0
    expected = report_files(sections(results)) | {"summary.csv": summary_csv(records)}
    for name, text in expected.items():
        # A plot's bytes depend on matplotlib's version.
        assert name.endswith((".svg", ".html")) or (results / name).read_text() == text, name
        assert (results / name).exists()
    assert len(expected["README.md"].split()) <= 5000
    table = next(block for block in expected["README.md"].split("\n\n") if block.startswith("| Backend"))
    assert table in (ROOT / "README.md").read_text()


def test_published_records_name_no_absolute_path():
    records = (ROOT / "results/published/records").rglob("*.json")
    assert [path.name for path in records if '": "/' in path.read_text()] == []


def test_a_fault_in_fp32_gives_the_ratio_with_and_without_its_fix():
    rows = row("naive", 100), row("naive", 500, variant="with TORCH_BLAS_PREFER_HIPBLASLT=0"), row("compile", 4000)
    assert "8.00× against it with the fix, and 40.00× without" in said("A fault in fp32", *rows)
    assert not any("fault" in finding.topic for finding in verdict([rows[0], rows[2]]))
    assert said("Ten times", *rows).startswith("No. ") and "8.00×" in said("Ten times", *rows)


@pytest.mark.parametrize(("fixed", "answer"), [(None, "Unknown. "), (150, "Unknown. "), (700, "No. ")])
def test_where_a_radeons_fp32_stays_slow_the_verdict_says_so(fixed, answer):
    rows = [row("naive", 100), row("naive", 2000, precision="bf16"), row("triton", 5000)]
    assert said("Ten times", *rows).startswith("Yes. ")
    rows += [row("naive", fixed, variant="with A=0")] if fixed else []
    for record in rows:
        record.versions = {"rocm": "7.1"}
    text = said("Ten times", *rows)
    assert text.startswith(answer) and ("fp32 stays slow" in text and "2.50×" in text) == (answer == "Unknown. ")


def test_the_mojo_matmul_is_compared_with_the_vendors():
    rows = row("compile", 1000), row("max", 1200), row("max", 900, options={"matmul": "mojo"})
    assert "On our Mojo matmul, MAX is 0.75× against itself" in said("The whole", *rows)


def profile(backend, card, gemm, elementwise, **changes):
    parts = {"GEMM": gemm, "attention": 0.0, "elementwise": elementwise, "idle": 0.001}
    same = {"stage": "profile", "context": 1024, "tokens_per_step": 16384, "device": f"NVIDIA {card}"}
    return row(backend, 1, raw={"parts": parts}, metrics={"step_seconds": sum(parts.values())}, **same | changes)


def test_the_radeon_is_projected_until_its_own_bundle_arrives(tmp_path):
    ours = [profile("naive", "H200", 0.7, 0.1), profile("triton", "H200", 0.04, 0.01)]
    ours.append(profile("triton", "H100 80GB HBM3", 0.04, 0.02))
    files = report_files(sections(saved(tmp_path, *ours)))
    faulty, healthy, fast = csv.DictReader(files["tables/projected.csv"].splitlines())
    # 31.9 TFLOP at 11 to 17 TFLOPS, and 432 GB at 70% to 90% of 640 GB/s.
    assert healthy["Projected tokens/s"] == "4,200 to 6,200" and faulty["Projected tokens/s"] == "620 to 710"
    assert healthy["Projected hours for a billion tokens"] == "45 to 65" and fast["Projected gain on a healthy fp32"]
    checked = csv.DictReader(files["tables/projection-check.csv"].splitlines())
    assert [line["Projected over measured"] for line in checked] == ["0.91", "1.08"]
    theirs = [row(name, rate, device="AMD Radeon RX 9070 XT") for name, rate in (("naive", 100), ("triton", 700))]
    write_bundle(theirs, tmp_path)
    page = report_files(sections(tmp_path))["README.md"]
    assert "rojected" not in page and "7.00×" in page and "RX 9070 XT, projected" in files["README.md"]


def test_a_bundle_names_no_place_and_no_user_and_is_not_counted_twice(tmp_path, monkeypatch):
    monkeypatch.setenv("LOGNAME", "kimberley")
    reason = "kimberley cannot open /home/kim b/My Models/a.pt (in ~/secret/x) or private/sweeps/1, at 3 GB/s."
    config = {"workdir": "private", "data": {"corpus": "diary.txt"}, "backend_options": {"compiled_dir": "secret"}}
    record = row("max", 1, reason=reason, config=config, metrics={"data": "diary.txt", "checkpoint": "/home/kim/a"})
    text = write_bundle([record], saved(tmp_path, record)).read_text()
    assert not any(word in text for word in ("kim", "secret", "private", "diary", "Models")) and "3 GB/s" in text
    assert len(load_records(tmp_path)) == 1
    (tmp_path / "verdict-cut.json").write_text(text[:-20])
    record.path(tmp_path).unlink()
    assert [found.tokens_per_s for found in load_records(tmp_path)] == [1]


@pytest.mark.parametrize(
    "other", [{"memory_gib": 8}, {"train": {"micro_batch": 2}}, {"train": {"activation_checkpointing": True}}]
)
def test_cells_under_other_conditions_keep_their_rows_and_their_own_baseline(other):
    changed = {"config": {"model": MODEL} | other}
    rows = [row("naive", 100), row("compile", 1000), row("naive", 50, **changed), row("compile", 400, **changed)]
    assert [line["vs_naive"] for line in csv.DictReader(summary_csv(rows).splitlines())] == ["1", "10", "1", "8"]
    (speeds,) = (table.frame for table in tables(rows) if table.name == "speeds")
    assert list(speeds["Against naive"]) == ["", "10.00×", "", "8.00×"] and speeds["Work"].nunique() == 2


def test_a_short_runs_energy_is_left_out_and_a_reply_counts_its_prefill():
    metrics = {"joules_per_token": 0.08, "first_token_ms": 355, "new_tokens": 101}
    same = {"stage": "infer", "tokens_per_step": 1, "metrics": metrics}
    rows = [
        row(name, rate, raw={"token_seconds": [1 / rate] * 100}, **same)
        for name, rate in (("eager", 10), ("triton", 2000))
    ]
    assert [line["joules_per_token"] for line in csv.DictReader(summary_csv(rows).splitlines())] == ["0.08", ""]
    assert "With a cold prefill, the whole reply comes at 249 tokens/s" in said("Decoding", *rows)


def test_a_kernel_that_is_right_in_both_languages_shows_what_each_took(tmp_path):
    def timed(case, language, micros, lines):
        code = {"language": language, "lines": lines, "shared_lines": 7, "cards": "some", "compile_seconds": lines / 8}
        sizes = {"case": case, "size": "2x2", "kernel": language, "flops": 0, "bytes": 8, "seconds": [1.0] * 3}
        return sizes | {"device_seconds": micros and micros / 1e6, "code": code}

    results = {
        "max": [timed("norm", "Mojo", 30, 200), timed("loss", "Mojo", None, 50)],
        "triton": [timed("norm", "Triton", 40, 100), timed("loss", "Triton", 9, 20)],
    }
    records = [row(name, 1, stage="kernels", raw={"kernels": own}) for name, own in results.items()]
    rows = list(csv.reader(report_files(sections(saved(tmp_path, *records)))["tables/languages.csv"].splitlines()))
    assert [found[1:] for found in rows[1:]] == [
        ["norm", "2x2", "bf16", "Mojo", "30.0", "200", "7", "25.0", "some"],
        ["norm", "2x2", "bf16", "Triton", "40.0", "100", "7", "12.5", "some"],
    ]

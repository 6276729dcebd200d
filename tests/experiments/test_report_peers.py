"""The report holds our figures against another program's only where both did the same work, and did it right."""

from xml.etree import ElementTree

import pytest

from tenfold.experiments.records import Record, new_id
from tenfold.experiments.report import peers, report_files, sections
from tenfold.experiments.report.fp8_safety import safety_text
from tenfold.experiments.report.plots import plots
from tenfold.experiments.report.speeds import Race


def row(backend, speed, **changes):
    fields = {"comparison": "one", "stage": "pretrain", "device": "Card", "model": "314m", "gate": "pass"}
    fields |= {"precision": "bf16", "context": 100, "tokens_per_step": 1000}
    return Record(new_id(), backend=backend, tokens_per_s=speed, **fields | changes)


def run(backend, steps, loss, seconds, seed=0, eval_steps=32, data="code", **changes):
    config = {"seed": seed, "optimizer": {"matrices": "muon"}, "train": {"eval_steps": eval_steps}}
    config["model"] = {"layers": 10, "width": 640}
    metrics = {"validation_loss": loss, "stepping_seconds": seconds, "trained_tokens": 1000 * steps, "data": data}
    metrics |= {"last_step": steps, "total_steps": steps, "epochs": 1, "lr": 1}
    return row(backend, 1000 * steps / seconds, config=config, metrics=metrics, first_step=1, **changes)


def test_accelerate_is_held_against_the_loop_as_written_and_the_best_stock_loop_that_was_right():
    speeds = {"plain": 100, "stock": 800, "accelerate": 1200}
    loops = [row(name, speed, stage="own_loop") for name, speed in speeds.items()]
    loops.append(row("stock-captured", 1100, stage="own_loop", status="incorrect", gate="fail"))
    assert "12.00× against the loop as it is written, and 1.50× against" in peers.own_loop(loops).text
    assert not peers.own_loop(loops[1:]).is_measured


def test_nanochats_loss_must_be_reached_with_every_seed():
    runs = [run("nanochat", 300, 1.5, 90), run("triton", 200, 1.49, 30), run("triton", 200, 1.51, 30, seed=1)]
    assert "loss not with every seed" in peers.nanochat(runs).text
    assert "loss in no run" in peers.nanochat([runs[0], runs[2]]).text
    assert "loss 2.00× later" in peers.nanochat([*runs, run("triton", 900, 1.4, 180)]).text
    runs += [run("triton", 400, 1.4, 60), run("triton", 400, 1.45, 61, seed=1)]
    assert "loss 1.50× sooner" in peers.nanochat(runs).text
    (table,) = peers.nanochat_table(runs)
    assert table.frame[["Tokens", "Validation loss", "Seconds"]].to_numpy().tolist() == [
        ["300,000", "1.500", "90.0"],
        ["400,000", "1.450 or less with each of 2 seeds", "60.0"],
    ]


@pytest.mark.parametrize("other", [{"eval_steps": 8}, {"data": "wiki"}, {"comparison": "two"}, {"gate": "skipped"}])
def test_a_loss_on_other_text_or_from_an_unchecked_run_is_not_held_against_nanochats(other):
    runs = [run("nanochat", 300, 1.5, 90), run("triton", 200, 1.0, 30, **other)]
    assert not peers.nanochat(runs).is_measured


def test_lora_is_held_against_peft_only_if_their_losses_agreed():
    same = {"stage": "sft", "config": {"model": {"lora_rank": 16}}, "peak_gib": 12.5}
    ours = row("triton", 900, **same)
    assert "3.00× against peft" in peers.lora([ours, row("peft", 300, **same)]).text
    alone = peers.lora([ours, row("peft", 300, status="incorrect", gate="fail", **same)])
    assert alone.text == "On the shape of 314m, Triton in bf16 trains at 900 tokens/s in 12.5 GiB."
    assert not peers.lora([row("triton", 900, stage="sft", config={"model": None})]).is_measured


def test_a_slow_run_of_peft_does_not_flatter_lora():
    same = {"stage": "sft", "config": {"model": {"lora_rank": 16}}}
    first = [row("triton", 900, comparison="a", **same), row("peft", 600, comparison="a", gate="fail", **same)]
    second = [row("triton", 800, comparison="b", **same), row("peft", 200, comparison="b", **same)]
    assert "900 tokens/s: 1.50× against peft" in peers.lora([*first, *second]).text


@pytest.mark.parametrize(("in_fp8", "answer"), [(1.509, "Yes"), (1.511, "No"), (1.48, "Yes")])
def test_fp8s_loss_is_held_against_bf16s_at_the_same_seed(in_fp8, answer):
    runs = [run("triton", 9, 1.5, 1), run("triton", 9, 1.52, 1, seed=1), run("max", 9, in_fp8, 1, precision="fp8")]
    assert safety_text(runs) == ""
    for record in runs:
        record.config["experiment"] = "fp8-safety"
    assert safety_text(runs).startswith(answer) and f"({in_fp8 - 1.5:+.4f})" in safety_text(runs)
    assert safety_text(runs[1:]) == ""


def test_the_first_plot_keeps_a_place_for_each_backend_in_both_precisions():
    rows = [row("naive", 100, precision="fp32"), row("compile", 800), row("max", 900)]
    rows += [row("torchao", 1000, precision="fp8"), row("triton", 5000, gate="skipped")]
    texts = [element.text for element in ElementTree.fromstring(plots(rows)[0].svg).iterfind(".//{*}text")]
    assert {"8.0×", "9.0×", "10.0×", "MAX in FP8", "torch.compile with torchao in FP8"} <= set(texts)
    assert texts.count("not measured") == 3


def test_a_device_that_only_prepared_data_gets_no_section_and_keeps_its_table(tmp_path):
    prepared = row("", 10, stage="prepare", device="CPU: x", model="", metrics={"seconds": 3.0, "data": "wiki"})
    for record in (row("naive", 100, precision="fp32"), row("eager", 800), prepared):
        record.save(tmp_path)
    files = report_files(sections(tmp_path))
    assert "CPU: x" not in files["README.md"]
    assert "CPU: x" in files["tables/once.csv"]


@pytest.mark.parametrize(("layers", "name"), [(20, "314m, "), (6, "314m resized to 6 × 1,024, ")])
def test_a_resized_preset_does_not_pass_for_the_preset(layers, name):
    assert Race([row("triton", 900, config={"model": {"layers": layers, "width": 1024}})]).work.startswith(name)

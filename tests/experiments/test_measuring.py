"""The profile, the kernel benchmark, benchmark runs and the sensors."""

import json
import time
from pathlib import Path
from types import SimpleNamespace

import pytest
from torch.autograd.profiler_util import FunctionEvent
from torch.profiler import DeviceType

from support import SMALL
from tenfold.backends.hardware.device import open_device
from tenfold.backends.hardware.sensors import amdgpu_sensors
from tenfold.backends.pytorch.decoder import TorchDecoder
from tenfold.errors import UserError
from tenfold.experiments.benchmarks.contenders import Contender
from tenfold.experiments.benchmarks.kernel_cases import Matmul
from tenfold.experiments.records.meter import Meter
from tenfold.experiments.stages.kernels import race
from tenfold.experiments.stages.profile import PARTS, busy_seconds, part_of
from tenfold.pipeline import infer
from tenfold.pipeline.data import DataConfig
from tenfold.pipeline.prepare import find_tokens
from tenfold.pipeline.pretrain import TextWindows


def test_the_profile_accounts_for_a_whole_step_and_leaves_a_trace(cli):
    made = cli("stage=profile", *SMALL).record
    parts, total = made.raw["parts"], made.metrics["step_seconds"]
    assert tuple(parts) == PARTS and all(parts[part] > 0 for part in PARTS[:-1])
    assert made.metrics["attention_bound"] == pytest.approx(1 / (1 - parts["attention"] / total))
    assert ["GEMM", "aten::mm"] in [entry[:2] for entry in made.raw["largest"]]
    events = json.loads(Path("results/traces", made.metrics["trace"]).read_text())["traceEvents"]
    assert any(event["name"] == "aten::addmm" for event in events)
    assert "attention_bound" not in cli("stage=profile", "backend=naive", *SMALL).record.metrics


@pytest.mark.parametrize(
    ("kernel", "part"),
    [
        ("nvjet_tst_256x128_64x4_1x2_h_bz_coopA_TNT", "GEMM"),
        ("Cijk_Alik_Bljk_BBS_BH_Bias_HA_S_SAV_UserArgs_MT128x128x32", "GEMM"),
        ("fmha_cutlassF_f32_aligned_64x64_rf_sm80", "attention"),
        ("_attention_keys", "attention"),
        ("at::native::multi_tensor_apply_kernel<FusedAdamMathFunctor>", "optimiser"),
        ("triton_poi_fused_addmm_gelu_view_3", "elementwise"),
        ("Memcpy HtoD (Pinned -> Device)", "data"),
    ],
)
def test_a_gpu_kernel_is_known_by_its_name(kernel, part):
    assert part_of(kernel) == part


def test_time_in_which_kernels_overlap_counts_once():
    spans = {"norm": (20, 130), "gemm": (0, 100), "adamw": (200, 250), "fill": (248, 249)}
    events = [FunctionEvent(0, name, 0, *span, device_type=DeviceType.CUDA) for name, span in spans.items()]
    microseconds = {name: round(seconds * 1e6) for (_, name), seconds in busy_seconds(events, on_gpu=True).items()}
    assert microseconds == {"gemm": 100, "norm": 30, "adamw": 50, "fill": 0}


def test_a_wrong_kernel_is_not_timed():
    case = Matmul("matmul", 33, 17, 65)
    contenders = [
        Contender.of("PyTorch", case.pytorch),
        Contender.of("right", lambda a, b: [(a[:, :, None] * b).sum(dim=1)]),
        Contender.of("drops the last term", lambda a, b: [a[:, :-1] @ b[:-1]]),
        Contender.of("rounds to 16 bits", lambda a, b: [(a @ b).half().float()]),
        Contender.of("transposed", lambda a, b: [(a @ b).T]),
    ]
    results = race(case, contenders, open_device("cpu"), "fp32", seconds=0.01)
    assert [(result.correct, bool(result.seconds)) for result in results] == [(True, True)] * 2 + [(False, False)] * 3


def test_the_kernels_stage_fills_the_reports_table(cli):
    made = cli("stage=kernels", *SMALL, "kernels.largest_square=64", "kernels.seconds=0.01").record
    assert made.gate == "pass" and made.metrics["gemm_tflops"] > 0 and made.metrics["bandwidth_gb_per_s"] > 0
    cli("stage=report")
    table = Path("results/tables/kernels.csv").read_text()
    assert "weight gradient,128x32x48,fp32,PyTorch" in table and "square matmul,16x16x16" in table


def test_a_benchmark_stops_early_repeats_short_text_and_saves_nothing(cli):
    settings = "train.steps=1000", "train.benchmark_seconds=1e-9", "train.tokens_per_step=14400"
    made = cli("stage=pretrain", *SMALL, "model.layers=1", *settings).record
    assert len(made.raw["losses"]) == 5 and made.tokens_per_s and not list(Path("runs").rglob("*.safetensors"))


def test_only_a_benchmark_repeats_text_that_is_shorter_than_one_sequence(tmp_path):
    tokens = find_tokens(DataConfig(), tmp_path)
    text = tokens.stream("train").read(0, 10**6).tolist()
    context = len(text) + 100
    (row,) = TextWindows(tokens, context, context, seed=0, may_repeat=True).step_rows(0).rows
    assert row.tokens.tolist() == text + text[:101]
    with pytest.raises(UserError, match="too small"):
        TextWindows(tokens, context, context, seed=0)


def test_a_radeons_sensors_are_read_in_their_own_units(tmp_path):
    def write(**values):
        for name, value in values.items():
            (tmp_path / ("hwmon/hwmon3" if "1_" in name else "") / name).write_text(f"{value}\n")

    (tmp_path / "hwmon/hwmon3").mkdir(parents=True)
    write(power1_input=20_000_000, temp1_input="", mem_info_vram_used=2**30, gpu_busy_percent=2)
    meter = Meter(amdgpu_sensors(tmp_path))
    write(power1_input=300_000_000, mem_info_vram_used=13 * 2**30, gpu_busy_percent=99)
    with meter.running():
        while not meter.samples:
            time.sleep(0.01)
    expected = {"device_was_busy": False, "watts": 300, "joules_per_token": 0.01, "device_peak_gib": 12}
    assert meter.metrics(0, time.perf_counter(), 30_000) == pytest.approx(expected)
    assert Meter(amdgpu_sensors(tmp_path)).metrics(0, 0, 1) == {"device_was_busy": True}


def test_power_is_not_read_before_the_sensor_has_caught_up():
    meter = Meter({})
    meter.samples = [(tenths / 10, {"watts": min(690, 100 + 59 * tenths)}) for tenths in range(40)]
    assert meter.metrics(0, 0.3, 1000) == {} and meter.metrics(0, 2.5, 1000) == {"watts": 690, "joules_per_token": 0.69}


def test_a_reply_is_timed_with_its_prefill_both_cold_and_warm(cli, pretrained, monkeypatch):
    """The clock is a fake one that only the decoder advances."""
    now, prefills = [0.0], iter([0.35, 0.02, 0.02, 0.02])

    def taking(name, seconds):
        real = getattr(TorchDecoder, name)
        monkeypatch.setattr(TorchDecoder, name, lambda *given: now.append(now[-1] + seconds()) or real(*given))

    taking("prefill", prefills.__next__)
    taking("decode", lambda: 0.01)
    monkeypatch.setattr(infer, "time", SimpleNamespace(perf_counter=lambda: now[-1]))
    made = cli("stage=infer", *SMALL, "infer.prompt=The", "infer.max_new_tokens=9", "infer.stop_at_end=false").record
    expected = {
        "first_token_ms": 350,
        "warm_first_token_ms": 20,
        "reply_tokens_per_s": 90,
        "cold_reply_tokens_per_s": 9 / 0.43,
    }
    assert {name: made.metrics[name] for name in expected} == pytest.approx(expected) and round(
        made.tokens_per_s
    ) == 100

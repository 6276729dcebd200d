"""The measuring scripts need a GPU or an hour, so here their commands are only composed."""

import os
import subprocess

import pytest

from support import ROOT
from tenfold.conf.arguments import parse_arguments
from tenfold.conf.compose import make_plan

NOTING = '#!/bin/sh\ncase $1 in *run.py) shift; printf "%s\\t" "$@" >> commands; echo >> commands;; esac\n'


def cells(folder, script, parts=""):
    (python := folder / "python").write_text(NOTING)
    python.chmod(0o755)
    settings = os.environ | {"PYTHON": str(python), "PARTS": parts}
    command = [ROOT / "scripts" / script, "articles.jsonl", "second"]
    subprocess.run(command, cwd=folder, env=settings, check=True, capture_output=True)
    lines = (folder / "commands").read_text().splitlines()
    return [cell for line in lines for cell in make_plan(parse_arguments(line.split("\t")[:-1])).cells]


@pytest.mark.slow
@pytest.mark.parametrize(("script", "device"), [("measure-gpu", "cuda"), ("measure-cpu", "cpu")])
def test_every_command_composes(tmp_path, script, device):
    assert {cell.device for cell in cells(tmp_path, script)} == {device}


def test_a_failure_is_named_at_the_end_and_costs_no_later_measurement(tmp_path):
    (python := tmp_path / "python").write_text(NOTING + 'case "$*" in *experiment=ladder*) exit 1;; esac\n')
    python.chmod(0o755)
    settings = os.environ | {"PYTHON": str(python), "PARTS": "ladder profile"}
    command = [ROOT / "scripts/measure-gpu", "articles.jsonl", "second"]
    done = subprocess.run(command, cwd=tmp_path, env=settings, capture_output=True, text=True)
    assert done.returncode == 1 and done.stderr.startswith("Failed: tenfold experiment=ladder")
    assert "experiment=profile" in (tmp_path / "commands").read_text() and done.stderr.count("\n") == 1


def test_the_headline_part_covers_the_first_screen(tmp_path):
    found = cells(tmp_path, "measure-gpu", "headline")
    work = {(cell.stage, cell.backend, cell.memory_gib, bool(cell.own.file)) for cell in found}
    stock = "naive", "eager", "compile", "triton"
    stages = ("pretrain", None), ("pretrain", 14), ("sft", 14), ("infer", None), ("profile", None)
    assert work >= {(stage, backend, cap, False) for stage, cap in stages for backend in (*stock, "max")}
    assert work >= {("pretrain", backend, 14, True) for backend in ("naive", "triton")}
    assert not any(cell.backend_options.get("matmul") == "graph" for cell in found), "it compiles for many minutes"

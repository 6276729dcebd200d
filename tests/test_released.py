"""Programs that were written against an earlier release. `scripts/list-api` made the lists under `stored/api`."""

import inspect
import pkgutil
import subprocess
import sys
from dataclasses import replace

import pytest
import torch

from support import GPT2_STYLE, ROOT, needs_max, needs_triton, random_weights
from tenfold.compat.table import MODULES, NAMES

RELEASED = [
    line.split() for path in (ROOT / "tests/stored/api").glob("*.txt") for line in path.read_text().splitlines()
]


def old_calls(words):
    """The fullest by position, the fullest by name, and the shortest."""
    positional, named = (words[: words.index("*")], words[words.index("*") + 1 :]) if "*" in words else (words, [])

    def by_name(chosen):
        return {word.rstrip("="): word for word in chosen}

    yield list(by_name(positional)), by_name(named)
    yield [], by_name([*positional, *named])
    yield [], by_name(word for word in (*positional, *named) if not word.endswith("="))


def breaks(thing, words):
    if words == ["?"]:
        return False
    signature = inspect.signature(thing)
    try:
        bound = [signature.bind(*given, **named).arguments for given, named in old_calls(words)]
    except TypeError:
        return True
    return any(name != value.rstrip("=") for name, value in bound[0].items())  # an argument has moved


def test_the_check_sees_a_changed_signature():
    changed = (lambda b, a, c=0: 0, lambda a, b, c: 0, lambda a, b: 0, lambda a, b, c=0, *, d: 0)
    assert all(breaks(function, ["a", "b", "c="]) for function in changed)
    assert not breaks(lambda a, b=0, c=0, d=0: 0, ["a", "b", "c="])


@pytest.mark.slow
@needs_max
@needs_triton
def test_every_released_name_takes_its_old_calls():
    assert len(RELEASED) > 900
    assert [name for name, *words in RELEASED if breaks(pkgutil.resolve_name(name), words)] == []


@pytest.mark.slow
@needs_max
@needs_triton
def test_every_entry_of_the_table_leads_somewhere():
    for old, new in MODULES.items():
        assert pkgutil.resolve_name(f"tenfold.{old}:__name__") == f"tenfold.{new}"
    for module, names in NAMES.items():
        assert all(pkgutil.resolve_name(f"tenfold.{module}:{name}") is not None for name in names)


def test_attention_that_is_set_in_an_old_way_is_used():
    from tenfold.backends.eager import checkpoint_blocks, set_attention
    from tenfold.model.operations import written_out_attention
    from tenfold.model.weights import build_model

    def attend(*given):
        calls.append(1)
        return written_out_attention(*given)

    calls, tokens = [], torch.arange(8)[None]
    first, second, plain = (build_model(GPT2_STYLE, random_weights(GPT2_STYLE)) for _ in range(3))
    set_attention(first, attend)
    checkpoint_blocks(first)
    first(tokens).sum().backward()
    second.blocks[1].attention.attend = attend
    torch.testing.assert_close(second(tokens), plain(tokens))
    assert len(calls) == 2 + 2 + 1 and second.blocks[1].attention.attend is attend
    block, x = plain.blocks[0], torch.randn(1, 8, 32)
    mixed = x + block.attention(block.attention_norm(x), tokens, None, None)
    torch.testing.assert_close(block(x, tokens, None, None), mixed + block.mlp(block.mlp_norm(mixed)))


def test_a_users_model_is_described_and_run_in_the_old_way():
    from tenfold.backends import create_backend
    from tenfold.backends.device import open_device
    from tenfold.backends.own import adapted
    from tenfold.experiments.settings import Settings
    from tenfold.model.own.config import OwnConfig, OwnSettings, describe
    from tenfold.model.weights import initial_weights

    own = OwnSettings(str(ROOT / "docs/examples/own_model.py"), "HomeGPT", "width=32, max_len=48")
    config, device = describe(own), open_device("cpu")
    assert config == Settings(own=own).new_model and isinstance(Settings(own=own).new_model, OwnConfig)
    assert config.dropout and not replace(config, dropout=False).with_dropout and config.head_dim == 32 // config.heads
    backend, tokens = create_backend("eager", device, device.choose_precision("auto")), torch.arange(8)[None]
    logits = [
        side.evaluator(config, initial_weights(config, 0)).logits(tokens)
        for side in (backend, adapted(backend, config))
    ]
    torch.testing.assert_close(*logits)


def test_a_script_runs_under_its_old_name():
    done = subprocess.run(
        [sys.executable, "-m", "tenfold.experiments.cleaning", ROOT / "pipeline/sample/wiki.xml"],
        capture_output=True,
        text=True,
    )
    assert "MB of XML" in done.stdout, done.stderr

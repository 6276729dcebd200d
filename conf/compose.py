"""Composes the command line with Hydra into one `Settings` for each cell."""

import functools
import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, cast

import yaml
from hydra import compose, initialize_config_module
from hydra.core.config_store import ConfigStore
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Override
from hydra.errors import HydraException
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from tenfold.conf.arguments import GROUPS, Arguments, group_options
from tenfold.conf.experiments import command_lines
from tenfold.conf.schema import default_sections, preset_keys, to_settings, unknown_key
from tenfold.errors import UserError, require, require_choice
from tenfold.experiments.settings import AUTO_MODEL, AUTO_SIZES, Settings

# Our recipes only give these keys defaults. A run that has begun keeps its own values, and model=auto may choose.
_OUR_RECIPES, _RECIPE_DEFAULTS = ("fast", "fastest"), {"optimizer.beta2", "optimizer.weight_decay"}
_AUTO_RECIPE = "recipe=fast"  # what model=auto takes if no recipe is named, since it exports everywhere


@dataclass(frozen=True)
class Plan:
    cells: list[Settings]
    sweep: bool
    shown: str  # the first cell's keys, as YAML


def _register_presets(config_dir: str | None) -> None:
    for name, keys in preset_keys().items():
        ConfigStore.instance().store(name, keys, group="model")
    for name in group_options("model"):
        # Hydra would merge such a file into the preset, and records would name a model that did not run.
        if config_dir and (path := Path(config_dir, "model", f"{name}.yaml")).expanduser().exists():
            raise UserError(f"{path} has the name of a preset. Rename the file, and choose it with model=NAME.")


def make_plan(arguments: Arguments) -> Plan:
    for name, sections in (("defaults", default_sections()), ("empty", {})):
        ConfigStore.instance().store(name, sections, group="schema", package="_global_")
    _register_presets(arguments.config_dir)
    if arguments.config_dir:  # the user's own files may have changed
        _cached_compose.cache_clear()
    try:
        with initialize_config_module("tenfold.conf", version_base="1.3"):
            return _plan_with_experiment(arguments)
    except (HydraException, OmegaConfBaseException, yaml.YAMLError) as error:
        cause = " ".join(str(error).strip().splitlines()[:2])
        raise UserError(f"The settings cannot be composed: {cause} See --help for the form.") from None


def _plan_with_experiment(arguments: Arguments) -> Plan:
    chosen = [_expand_sweep(o) for o in map(_parse, arguments.overrides) if o.key_or_group == "experiment"]
    require(all(len(names) == 1 for names in chosen), "Run one experiment at a time.")
    config = _compose([names[0] for names in chosen], arguments.config_dir)
    if "cells" not in config:
        return _plan(arguments)
    devices = [_expand_sweep(o)[0] for o in map(_parse, arguments.overrides) if o.key_or_group == "device"]
    device = devices[-1].partition("=")[2] if devices else config.device
    plans = [_plan(line) for line in command_lines(OmegaConf.to_object(config.cells), device, arguments)]
    cells = {repr(cell): cell for plan in plans for cell in plan.cells}
    return Plan(list(cells.values()), True, plans[0].shown)


def _plan(arguments: Arguments) -> Plan:
    from_command_line = [_parse(text) for text in arguments.overrides]
    keys = {override.key_or_group for override in from_command_line}
    for override in from_command_line:
        require(
            arguments.multirun or not override.is_sweep_override() or "experiment" in keys,
            f"{override.input_line} has several values. Add -m to sweep over them.",
        )
    # An experiment's file may name values to sweep over, unless the command line sets the same key.
    chosen = [_expand_sweep(override)[0] for override in from_command_line if override.key_or_group == "experiment"]
    swept = _compose(chosen, arguments.config_dir).hydra.sweeper.params or {}
    overrides = [*(_parse(f"{key}={values}") for key, values in swept.items() if key not in keys), *from_command_line]
    cells, trees = [], []
    for combination in itertools.product(*map(_expand_sweep, overrides)):
        by_hand, implied = keys | arguments.texts.keys(), set[str]()
        if _choice("model", combination) == AUTO_MODEL:
            composed, typed, implied = _with_auto_model(combination, by_hand, arguments)
        else:
            composed = _resolved(combination, arguments.config_dir)
            typed = by_hand | _keys_set_by_files(combination, arguments.config_dir)
        if _set_heads(composed, by_hand):
            typed, implied = typed - {"model.heads"}, {"model.heads"}
        if _choice("recipe", combination) in _OUR_RECIPES:
            others = [text for text in combination if not (_choice("recipe", [text]) or _choice("model", [text]))]
            defaults = _RECIPE_DEFAULTS - by_hand - _keys_set_by_files(others, arguments.config_dir)
            typed, implied = typed - defaults, implied | defaults
        chose_model = any(key.partition(".")[0] == "model" for key in by_hand)
        chose_model |= composed.get("model") != default_sections()["model"]
        for texts in itertools.product(*arguments.texts.values()):
            trees.append(_with_texts(composed, dict(zip(arguments.texts, texts, strict=True))))
            cells.append(to_settings(trees[-1], chose_model, typed, implied))
    shown = yaml.safe_dump(trees[0], sort_keys=False, allow_unicode=True)
    return Plan(cells, arguments.multirun or bool(swept) or len(cells) > 1, shown)


def _set_heads(tree: dict[str, Any], by_hand: set[str]) -> bool:
    """Take a recipe's `heads_of` out of the tree, and apply it unless the user has a say. Return whether it applied."""
    size, model = tree.pop("heads_of", None), tree.get("model")
    if not size or by_hand & {"model", "model.heads", "model.kv_heads", "model.head_size"}:
        return False
    if not (isinstance(model, dict) and isinstance(model["width"], int) and model["width"] % size == 0):
        return False
    model["heads"] = model["width"] // size
    return True


def _resolved(overrides: Sequence[str], config_dir: str | None) -> dict[str, Any]:
    config = _compose(list(overrides), config_dir)
    without_hydra = config if "hydra" not in config else OmegaConf.create(_tree(config))
    return cast(dict[str, Any], OmegaConf.to_container(without_hydra, resolve=True))


def _choice(group: str, overrides: Sequence[str]) -> str | None:
    pairs = [text.lstrip("+").partition("=") for text in overrides]
    return {key: value.strip("'\"") for key, _, value in pairs}.get(group)


def _with_auto_model(
    overrides: Sequence[str], by_hand: set[str], arguments: Arguments
) -> tuple[dict[str, Any], set[str], set[str]]:
    """Return the tree with the recipe's model as the block, the keys that count as typed, and those that do not."""
    require("model.name" not in by_hand, "model=auto names its own choice. Leave model.name out; run=NAME names a run.")
    named = [text for text in overrides if text.lstrip("+").partition("=")[0] != "model"]
    with_recipe = named if _choice("recipe", named) else [_AUTO_RECIPE, *named]
    tree = _resolved(with_recipe, arguments.config_dir)
    model = tree["model"] | {key[6:]: values[0] for key, values in arguments.texts.items() if key.startswith("model.")}
    # The recipe's own sizes will be replaced, and until then must not clash with one that is typed.
    if "model.heads" not in by_hand:
        tree["model"]["heads"] = model["heads"] = model["kv_heads"] or 1
    if "model.width" not in by_hand and isinstance(model["heads"], int):
        tree["model"]["width"] = 128 * max(1, model["heads"])
    tree["model"]["name"] = AUTO_MODEL
    chosen = {f"model.{name}" for name in ("name", *AUTO_SIZES, "vocab_size")}
    typed = (by_hand - {"model"}) | (_keys_set_by_files(named, arguments.config_dir) - chosen)
    return tree, typed, (chosen | _keys_set_by_files(with_recipe, arguments.config_dir)) - typed


def _keys_set_by_files(overrides: Sequence[str], config_dir: str | None) -> set[str]:
    """Return the keys that a chosen recipe, data or experiment file sets, which count as typed."""
    groups = [text.lstrip("+") for text in overrides if text.lstrip("+").partition("=")[0] in GROUPS]
    if not any(text.startswith(("recipe=", "data=", "experiment=")) for text in groups):
        return set()
    tree = _tree(_cached_compose(*_search_path(config_dir), *groups, "schema=empty"))
    default = _tree(_cached_compose("schema=empty"))
    keys = set(_dotted_keys(tree)) - set(_dotted_keys(default))
    return keys | {group for group in ("model", "backend") if tree[group] != default[group]}


def _search_path(config_dir: str | None) -> list[str]:
    return [f"hydra.searchpath=['file://{Path(config_dir).expanduser().resolve()}']"] if config_dir else []


_parser = functools.cache(OverridesParser.create)


@functools.lru_cache(maxsize=1024)
def _parse(text: str) -> Override:
    try:
        return _parser().parse_overrides([text])[0]
    except HydraException:
        raise UserError(f"Hydra cannot read {text}. Check it, or put its value in quotes: KEY='\"VALUE\"'.") from None


def _expand_sweep(override: Override) -> list[str]:
    if override.is_sweep_override():
        return [f"{override.get_key_element()}={value}" for value in override.sweep_string_iterator()]
    return [str(override.input_line)]


def _setting_keys(config: DictConfig) -> list[str]:
    return [str(key) for key in config if key not in ("hydra", "cells")]


@functools.cache
def _cached_compose(*overrides: str) -> DictConfig:
    """Compose the config and cache it. Each call takes a tenth of a second, and an experiment repeats many."""
    return compose("config", list(overrides), return_hydra_config=True)


def _compose(overrides: list[str], config_dir: str | None) -> DictConfig:
    """Compose the groups first and then the keys, so that an error can name a mistake in either."""
    extra = _search_path(config_dir)
    groups = []
    for text in overrides:
        key, _, value = text.lstrip("+").partition("=")
        if key in GROUPS:
            require_choice(key, value.strip("'\""), group_options(key, config_dir))
            groups.append(f"{key}={value}")
    config = _cached_compose(*extra, *groups)
    if not (values := [text for text in overrides if text.lstrip("+").partition("=")[0] not in GROUPS]):
        return config
    tree = _tree(config)
    known = list(_dotted_keys(tree))
    for text in values:
        key = text.lstrip("+~").partition("=")[0]
        if key not in known and not key.startswith("hydra"):
            if key.startswith("backend."):
                options = ", ".join(name for name in known if name.startswith("backend.") and name != "backend.name")
                raise UserError(f"backend={config.backend.name} has no key {key}. Its keys: {options or 'none'}.")
            raise unknown_key(key, known)
    if any(text.startswith(("~", "hydra", "+hydra")) for text in values):
        return _cached_compose(*extra, *groups, *(text.lstrip("+") for text in values))
    # Set the values as Hydra would, without reading every file again.
    config = OmegaConf.create(tree)
    for override in map(_parse, values):
        OmegaConf.update(config, override.key_or_group, override.value(), merge=True)
    return config


def _tree(config: DictConfig) -> dict[str, Any]:
    """Return tenfold's keys without Hydra's, and with interpolations unresolved."""
    whole = cast(dict[str, Any], OmegaConf.to_container(config))
    return {key: whole[key] for key in _setting_keys(config)}


def _dotted_keys(tree: Any, prefix: str = "") -> Iterator[str]:
    for key, value in tree.items():
        yield f"{prefix}{key}"
        if isinstance(value, Mapping):
            yield from _dotted_keys(value, f"{prefix}{key}.")


def _with_texts(tree: dict[str, Any], texts: dict[str, Any]) -> dict[str, Any]:
    tree = dict(tree)
    for key, text in texts.items():
        section, _, name = key.rpartition(".")
        if (section and not isinstance(tree.get(section), Mapping)) or (not section and name not in tree):
            raise unknown_key(key, list(_dotted_keys(tree)))
        tree |= {section: {**tree[section], name: text}} if section else {name: text}
    return tree

"""Adapters in the folder that Hugging Face's PEFT reads and writes."""

import json
import math
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from plait._base import Array, describe
from plait.adapters._adapt import (
    Model,
    Target,
    adapted_layers,
    ends_with,
    head_parameters,
    read_trained,
    targets_of,
    with_adapters,
)
from plait.engine import Parameter
from plait.io import write_arrays
from plait.io.internal import ArrayFile, open_arrays
from plait.nn import Module
from plait.nn.internal import Adapter, unwrapped
from plait.pretrained import Decoder
from plait.pretrained.internal import Config, fetch, plain_name, replacing_model

_CONFIG, _WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
_ARRAY = re.compile(r"base_model\.model\.(.*)\.lora_[AB]\.weight")
_READ = (
    "peft_type r lora_alpha lora_dropout use_rslora rank_pattern alpha_pattern target_modules "
    "exclude_modules layers_to_transform layers_pattern init_lora_weights bias modules_to_save "
)
# These say where an adapter came from or how it began, or serve only a setting that is refused.
_NO_EFFECT = (
    "peft_version base_model_name_or_path revision auto_mapping task_type inference_mode "
    "fan_in_fan_out eva_config megatron_core qalora_group_size ensure_weight_tying runtime_config"
)
# Other ways to begin, such as PiSSA's, change the base model's weights too.
_BEGINNINGS = (True, False, "gaussian", "eva", "orthogonal", "nora")


def save_adapters(model: Module, folder: str | os.PathLike[str]) -> None:
    """Write a model's adapters and any head for labels, for `load_adapters` and for PEFT.

    Adapters that are in the folder already are replaced, and it never holds a mix of the two.
    """
    layers, heads = adapted_layers("save_adapters", model), head_parameters(model)
    values, held = read_trained(model, layers), {one for layer in layers for one in layer.adapters}
    if not isinstance(folder, str | os.PathLike) or not os.fspath(folder):
        raise TypeError(f"[save_adapters] expected the path of a folder, got {describe(folder)}")
    for name, parameter in model.named_parameters():
        if parameter.requires_grad and parameter not in values:
            raise ValueError(
                f"[save_adapters] expected only adapters to be trained, got {name}, which would be "
                "lost; plait.save writes all the weights"
            )
    targets = targets_of("save_adapters", model)
    adapters = {
        name: one
        for name, target in targets.items()
        for one in getattr(target.layer, "adapters", ())
        if one._first == target.first
    }
    if len(rates := {one.dropout for one in held}) > 1 or len(adapters) < len(held):
        raise ValueError(
            "[save_adapters] expected adapters with one dropout rate, as plait.adapt made them; "
            "plait.save writes any module"
        )
    arrays = {
        f"base_model.model.{name}.lora_{letter}.weight": values[matrix].T
        for name, one in adapters.items()
        for letter, matrix in zip("AB", (one.down, one.up), strict=True)
    } | {f"base_model.model.{name}": values[one].T for name, one in heads.items()}
    ranks = {name: len(one.up) for name, one in adapters.items()}
    alphas = {name: one._scale * len(one.up) for name, one in adapters.items()}
    config: dict[str, Any] = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM" if isinstance(unwrapped(model), Decoder) else None,
        "target_modules": list(adapters),
        # PEFT takes a name for the end of others too.
        "exclude_modules": _longer_names(targets, adapters),
        "fan_in_fan_out": not any(targets[name].transposed for name in adapters),
        "lora_dropout": rates.pop(),
        "modules_to_save": sorted({name.rpartition(".")[0] for name in heads}) or None,
    }
    for key, pattern, given in (
        ("r", "rank_pattern", ranks),
        ("lora_alpha", "alpha_pattern", alphas),
    ):
        config[key] = usual = next(iter(given.values()))
        config[pattern] = {f"^{re.escape(name)}": x for name, x in given.items() if x != usual}
    with replacing_model(Path(folder).expanduser(), of_adapters=True) as draft:
        (draft / _CONFIG).write_text(json.dumps(config, indent=2), encoding="utf-8")
        write_arrays(draft / _WEIGHTS, arrays, {"format": "pt"})


def load_adapters(
    model: Model, name: str | os.PathLike[str], *, revision: str | None = None
) -> Model:
    """As `adapt`, with the adapters that `save_adapters` or PEFT wrote for this base model.

    Any setting beyond plain LoRA and a head for labels, such as `use_dora`, raises `ValueError`.

    Args:
        name: A folder, or a name on Hugging Face's hub.
        revision: A branch, a tag or a commit on the hub.
    """
    targets, folder = targets_of("load_adapters", model), fetch(name, revision, [_CONFIG, _WEIGHTS])
    for file_name in _CONFIG, _WEIGHTS:
        if not (folder / file_name).is_file():
            raise FileNotFoundError(f"[load_adapters] expected an {file_name} in {folder}")
    heads = {f"base_model.model.{name}": one for name, one in head_parameters(model).items()}
    config = _checked_config(folder / _CONFIG, bool(heads))
    # A checkpoint with a head has a prefix on its names, and one without has none.
    known, adapters = {plain_name(one): one for one in targets}, {}
    with open_arrays(folder / _WEIGHTS) as file:
        trained = {
            array: _read(file, array, heads[array].shape) for array in heads if array in file.arrays
        }
        for array in (array for array in file.arrays if array not in heads):
            theirs = found[1] if (found := _ARRAY.fullmatch(array)) else ""
            ours = theirs if theirs in targets else known.get(plain_name(theirs))
            if not found or ours is None or not _is_targeted(config, theirs):
                raise ValueError(
                    f"[load_adapters] expected adapters of linear layers that the model has and "
                    f"{_CONFIG} targets, got {array} in {file.path}"
                )
            if ours not in adapters:
                adapters[ours] = _read_adapter(config, file, theirs, targets[ours])
    for ours in targets.keys() - adapters.keys():
        if _is_targeted(config, ours):
            raise ValueError(
                f"[load_adapters] expected an adapter for {ours}, as {_CONFIG} implies, in {folder}"
            )
    adapted = with_adapters("load_adapters", model, targets, adapters)
    for array, parameter in zip(heads, head_parameters(adapted).values(), strict=True):
        if array in trained:
            parameter.assign(trained[array])
    return adapted


def _longer_names(targets: Mapping[str, Target], chosen: Mapping[str, Adapter]) -> str | None:
    longer = [n for n in targets if n not in chosen and any(ends_with(n, end) for end in chosen)]
    return "|".join(map(re.escape, longer)) or None


def _checked_config(path: Path, has_head: bool) -> Config:
    config = Config(path)
    config.choice("peft_type", ..., ["LORA"])
    config.choice("bias", "none", ["none"])
    wanted = "one that leaves the base weights as they are"
    config.get("init_lora_weights", True, wanted, _BEGINNINGS.__contains__)
    if config.values.get("modules_to_save") and not has_head:
        config.refuse("modules_to_save", "empty, unless the model is an encoder with labels=[...]")
    # Every other setting, even one that PEFT adds later, is off when it is empty or false.
    others = sorted(config.values.keys() - (_READ + _NO_EFFECT).split())
    config.require_usual(dict.fromkeys(others), "merge it there, with merge_and_unload")
    return config


def _matches(config: Config, key: str, pattern: str, name: str) -> re.Match[str] | None:
    try:
        return re.fullmatch(pattern, name)
    except re.error:
        config.refuse(key, "made of regular expressions")


def _is_targeted(config: Config, name: str) -> bool:
    def is_among(key: str) -> bool:
        if type(pattern := config.values.get(key)) is str:
            return pattern == "all-linear" or bool(_matches(config, key, pattern, name))
        return any(ends_with(name, end) for end in config.list(key, str))

    if is_among("exclude_modules") or not is_among("target_modules"):
        return False
    numbers = config.list("layers_to_transform", int)
    if not numbers or name in config.list("target_modules", str):
        return True
    patterns = [rf"(?:^|.*?\.){one}" for one in config.list("layers_pattern", str)]
    for start in patterns or [r".*?\.[^.]*"]:
        if found := _matches(config, "layers_pattern", rf"{start}\.(?P<number>\d+)\..*", name):
            return int(found["number"]) in numbers
    return False


def _read(file: ArrayFile, array: str, shape: tuple[int, ...]) -> Array:
    """Values of that shape, which PyTorch stores transposed."""
    found = file.arrays.get(array)
    if found is None or found.shape != shape[::-1] or found.dtype.kind != "f":
        got = "none" if found is None else f"{found.dtype_name} of shape {found.shape}"
        raise ValueError(
            f"[load_adapters] expected {array} to be floats of shape {shape[::-1]}, as the model "
            f"and {_CONFIG} imply, got {got} in {file.path}"
        )
    return file.read(array).T


def _read_adapter(config: Config, file: ArrayFile, name: str, target: Target) -> Adapter:
    def setting(key: str, patterns: str) -> tuple[Config, str, Any]:
        """Where it is, and its default. PEFT has none for a null."""
        own = config.section(patterns)
        found = (one for one in own.values if _matches(config, patterns, rf"(.*\.)?({one})", name))
        holder, key = next(((own, one) for one in found), (config, key))
        return holder, key, ... if key in holder.values else 8

    def matrix(letter: str, *shape: int) -> Parameter:
        return Parameter(_read(file, f"base_model.model.{name}.lora_{letter}.weight", shape))

    rank = Config.count(*setting("r", "rank_pattern"))
    alpha = Config.number(*setting("lora_alpha", "alpha_pattern"), least=0, most=1e30)
    scale = alpha / (math.sqrt(rank) if config.flag("use_rslora") else rank)
    down, up = matrix("A", len(target.layer.weight), rank), matrix("B", rank, target.outputs)
    return Adapter(down, up, scale, config.number("lora_dropout", 0.0), target.first)

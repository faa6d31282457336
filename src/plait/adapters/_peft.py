"""Adapters in the folder that Hugging Face's PEFT reads and writes."""

import json
import math
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from plait._base import describe
from plait.adapters._adapt import (
    Model,
    Target,
    adapted_layers,
    ends_with,
    read_adapters,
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
_ARRAY = re.compile(r"base_model\.model\.(.+)\.lora_[AB]\.weight")
_READ = (
    "peft_type r lora_alpha lora_dropout use_rslora rank_pattern alpha_pattern target_modules "
    "exclude_modules layers_to_transform layers_pattern init_lora_weights bias "
)
# These say where an adapter came from or how it began, or serve only a setting that is refused.
_NO_EFFECT = (
    "peft_version base_model_name_or_path revision auto_mapping task_type inference_mode "
    "fan_in_fan_out eva_config megatron_core qalora_group_size ensure_weight_tying runtime_config"
)
# Other ways to begin, such as PiSSA's, change the base model's weights too.
_BEGINNINGS = (True, False, "gaussian", "eva", "orthogonal", "nora")


def save_adapters(model: Module, folder: str | os.PathLike[str]) -> None:
    """Write a model's adapters, and none of its other weights, for `load_adapters` and for PEFT.

    Adapters that are in the folder already are replaced, and it never holds a mix of the two.
    """
    values = read_adapters(adapted_layers("save_adapters", model))
    if not isinstance(folder, str | os.PathLike) or not os.fspath(folder):
        raise TypeError(f"[save_adapters] expected the path of a folder, got {describe(folder)}")
    own = {matrix for one in values for matrix in (one.down, one.up)}
    for name, parameter in model.named_parameters():
        if parameter.requires_grad and parameter not in own:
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
    if len(rates := {one.dropout for one in values}) > 1 or len(adapters) < len(values):
        raise ValueError(
            "[save_adapters] expected adapters with one dropout rate, as plait.adapt made them; "
            "plait.save writes any module"
        )
    arrays = {
        f"base_model.model.{name}.lora_{letter}.weight": matrix.T
        for name, one in adapters.items()
        for letter, matrix in zip("AB", values[one], strict=True)
    }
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

    Any setting beyond plain LoRA, such as `use_dora` or `modules_to_save`, raises `ValueError`.

    Args:
        name: A folder, or a name on Hugging Face's hub.
        revision: A branch, a tag or a commit on the hub.
    """
    targets, folder = targets_of("load_adapters", model), fetch(name, revision, [_CONFIG, _WEIGHTS])
    for file_name in _CONFIG, _WEIGHTS:
        if not (folder / file_name).is_file():
            raise FileNotFoundError(f"[load_adapters] expected an {file_name} in {folder}")
    config = _checked_config(folder / _CONFIG)
    # A checkpoint with a head has a prefix on its names, and one without has none.
    known, adapters = {plain_name(one): one for one in targets}, {}
    with open_arrays(folder / _WEIGHTS) as file:
        for array in file.arrays:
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
    return with_adapters("load_adapters", model, targets, adapters)


def _longer_names(targets: Mapping[str, Target], chosen: Mapping[str, Adapter]) -> str | None:
    longer = [n for n in targets if n not in chosen and any(ends_with(n, end) for end in chosen)]
    return "|".join(map(re.escape, longer)) or None


def _checked_config(path: Path) -> Config:
    config = Config(path)
    config.choice("peft_type", ..., ["LORA"])
    config.choice("bias", "none", ["none"])
    wanted = "one that leaves the base weights as they are"
    config.get("init_lora_weights", True, wanted, _BEGINNINGS.__contains__)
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


def _read_adapter(config: Config, file: ArrayFile, name: str, target: Target) -> Adapter:
    def setting(key: str, patterns: str) -> tuple[Config, str]:
        own = config.section(patterns)
        found = (one for one in own.values if _matches(config, patterns, rf"(.*\.)?({one})", name))
        return next(((own, one) for one in found), (config, key))

    def matrix(letter: str, *shape: int) -> Parameter:
        found = file.arrays.get(array := f"base_model.model.{name}.lora_{letter}.weight")
        if found is None or found.shape != shape or found.dtype.kind != "f":
            got = "none" if found is None else f"{found.dtype_name} of shape {found.shape}"
            raise ValueError(
                f"[load_adapters] expected {array} to be floats of shape {shape}, as the model and "
                f"{_CONFIG} imply, got {got} in {file.path}"
            )
        return Parameter(file.read(array).T)

    rank = Config.count(*setting("r", "rank_pattern"), 8)
    alpha = Config.number(*setting("lora_alpha", "alpha_pattern"), 8, 0, 1e30)
    scale = alpha / (math.sqrt(rank) if config.flag("use_rslora") else rank)
    down, up = matrix("A", rank, len(target.layer.weight)), matrix("B", target.outputs, rank)
    return Adapter(down, up, scale, config.number("lora_dropout", 0.0), target.first)

"""A model's files, in a folder of the user's or in the cache of Hugging Face's hub."""

import json
import os
from pathlib import Path
from typing import Any

from plait._base import describe
from plait.pretrained._extra import require

# A sentence-transformers model keeps its parts in folders with names such as 1_Pooling.
SETTINGS_FILES = ["config*.json", "*_config.json", "modules.json", "[0-9]_*/config.json"]
DATA_FILES = [
    folder + name
    for folder in ("", "[0-9]_*/")
    for name in ("tokenizer.json", "vocab.txt", "model.safetensors*", "model-*.safetensors")
]


def fetch(name: str | os.PathLike[str], revision: str | None, files: list[str]) -> Path:
    """The folder of that name, or else the one into which the hub's files have been downloaded."""
    if not isinstance(name, str | os.PathLike):
        raise TypeError(f"[pretrained] expected a model's name or a folder, got {describe(name)}")
    path = Path(name).expanduser()
    if path.exists() or not isinstance(name, str) or name.startswith((".", "/", "~")):
        if not path.is_dir():
            raise FileNotFoundError(f"[pretrained] expected a model's folder, got {path}")
        if revision is not None:
            raise ValueError(f"[pretrained] expected no revision for the folder {path}")
        return path
    hub = require("huggingface_hub")
    try:
        return Path(hub.snapshot_download(name, revision=revision, allow_patterns=files))
    except (OSError, ValueError) as error:
        raise OSError(
            f"[pretrained] {name!r} is no folder, and could not be downloaded: {error}"
        ) from error


def read_text(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise ValueError(f"[pretrained] expected UTF-8 in {path}: {error}") from None


def read_json(path: Path, kind: type = dict) -> Any:
    """What the file holds, which is a `kind`. It is an empty one if there is no such file."""
    try:
        value = json.loads(read_text(path)) if path.exists() else kind()
    except (json.JSONDecodeError, RecursionError) as error:
        raise ValueError(f"[pretrained] expected JSON in {path}: {error}") from None
    if not isinstance(value, kind):
        raise ValueError(
            f"[pretrained] expected a {kind.__name__} in {path}, got {describe(value)}"
        )
    return value

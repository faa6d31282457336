"""A model's files, in a folder of the user's or in the cache of Hugging Face's hub."""

import json
import os
import reprlib
from collections.abc import Callable, Collection, Mapping, Sequence
from pathlib import Path, PurePosixPath
from typing import Any, NoReturn

from plait._base import describe
from plait.pretrained._extra import require

# A sentence-transformers model keeps its parts in folders with names such as 1_Pooling.
SETTINGS_FILES = ["config*.json", "*_config.json", "modules.json", "[0-9]_*/config.json"]
TOKENIZER_EXTRAS = [
    "added_tokens.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    "additional_chat_templates/*.jinja",
]
TOKENIZER_FILES = ["tokenizer.json", "vocab.txt", *TOKENIZER_EXTRAS]
WEIGHT_FILES = ["model.safetensors*", "model-*.safetensors"]
# Settings are worked out for each layer and each element of a head before any weights are read.
MOST_LAYERS, WIDEST_HEAD = 10_000, 65_536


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
    hub, patterns = require("huggingface_hub"), [*files, *(f"[0-9]_*/{file}" for file in files)]
    try:
        return Path(hub.snapshot_download(name, revision=revision, allow_patterns=patterns))
    except (OSError, ValueError) as error:
        raise OSError(
            f"[pretrained] {name!r} is no folder, and could not be downloaded: {error}"
        ) from error


def is_inside(name: object) -> bool:
    """Whether a path that a model's file gives stays in the model's folder."""
    if not isinstance(name, str) or "\0" in name:
        return False
    return not name.startswith("/") and ".." not in PurePosixPath(name).parts


def read_text(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise ValueError(f"[pretrained] expected UTF-8 in {path}: {error}") from None


def read_json(path: Path, kind: type = dict) -> Any:
    """What the file holds, which is a `kind`. It is an empty one if there is no such file."""
    text = read_text(path) if path.exists() else json.dumps(kind())
    try:
        value = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"[pretrained] expected JSON in {path}: {error}") from None
    if not isinstance(value, kind):
        raise ValueError(
            f"[pretrained] expected a {kind.__name__} in {path}, got {describe(value)}"
        )
    return value


class Config:
    """The settings of one file. Each is checked as it is read, and null counts as absent."""

    def __init__(self, path: Path, values: Mapping[str, Any] | None = None) -> None:
        self.path = path
        self.values: dict[str, Any] = read_json(path) if values is None else dict(values)

    def __or__(self, changes: Mapping[str, Any]) -> "Config":
        return Config(self.path, {**self.values, **changes})

    def get(self, key: str, default: Any, wanted: str, fits: Callable[[Any], object]) -> Any:
        """A default of `...` makes the key a required one."""
        value = self.values.get(key)
        if value is None and default is not ...:
            return default
        return value if fits(value) else self.refuse(key, wanted)

    def count(self, key: str, default: Any = None, least: int = 1, most: int = 2**31 - 1) -> Any:
        wanted = f"a whole number from {least} to {most:,}"
        return self.get(key, default, wanted, lambda n: type(n) is int and least <= n <= most)

    def number(self, key: str, default: Any = None, least: float = 0, most: float = 1) -> Any:
        wanted = f"a number from {least:g} to {most:g}"
        return self.get(
            key, default, wanted, lambda x: type(x) in (int, float) and least <= x <= most
        )

    def flag(self, key: str, default: Any = False) -> Any:
        return self.get(key, default, "true or false", lambda value: type(value) is bool)

    def text(self, key: str, default: Any = None) -> Any:
        return self.get(key, default, "a string", lambda value: type(value) is str)

    def choice(self, key: str, default: Any, choices: Collection[str]) -> Any:
        wanted = f"one of {', '.join(choices)}"
        return self.get(key, default, wanted, lambda name: type(name) is str and name in choices)

    def list(self, key: str, kind: type, default: Any = ()) -> Any:
        """One value alone stands for a list of it."""
        if type(value := self.values.get(key)) is kind:
            return [value]
        wanted = f"a list of {kind.__name__}"
        return self.get(
            key, default, wanted, lambda v: type(v) is list and all(type(x) is kind for x in v)
        )

    def section(self, key: str) -> "Config":
        return Config(self.path, self.get(key, {}, "a dict", lambda value: type(value) is dict))

    def table(
        self, rows: Mapping[str, tuple[str | None, Any]], names: Collection[str]
    ) -> dict[str, Any]:
        """Each row has a key, or None for a constant, and a default of the kind that it takes.

        A string must be one of `names`.
        """

        def read(key: str, default: Any) -> Any:
            if isinstance(default, str):
                return self.choice(key, default, names)
            readers: dict[type, Any] = {bool: self.flag, float: self.number}
            return readers.get(type(default), self.count)(key, default)

        return {name: read(key, usual) if key else usual for name, (key, usual) in rows.items()}

    def sliding_layers(self, usual: Sequence[bool]) -> Sequence[bool]:
        """Whether each layer attends within a window."""
        if not (kinds := self.list("layer_types", str)):
            return usual
        if len(kinds) != len(usual) or set(kinds) - {"full_attention", "sliding_attention"}:
            self.refuse("layer_types", "full_attention or sliding_attention for each layer")
        return [kind == "sliding_attention" for kind in kinds]

    def refuse(self, key: str, wanted: str) -> NoReturn:
        got = reprlib.repr(self.values.get(key))
        raise ValueError(f"[pretrained] expected {key} to be {wanted}, got {got} in {self.path}")

    def require_usual(self, usual: Mapping[str, Any], fix: str = "") -> None:
        """Any other value of one of these keys asks for something that plait does not do."""
        for key, value in usual.items():
            given = self.values.get(key)
            if given is not None and given != value and (given or value):
                raise ValueError(
                    f"[pretrained] got {key} = {reprlib.repr(given)} in {self.path}, "
                    f"which plait lacks{fix and '; '}{fix}"
                )


def read_config(folder: Path, families: Collection[str], changes: Mapping[str, Any]) -> Config:
    """The config.json with some changes, if it is of one of the families."""
    if (adapter := folder / "adapter_config.json").exists():
        raise ValueError(
            f"[pretrained] got an adapter, {adapter}, in the place of a whole model; load its "
            "base model, and pass that to plait.load_adapters"
        )
    if not (path := folder / "config.json").is_file():
        raise FileNotFoundError(f"[pretrained] expected a config.json in {folder}")
    config = Config(path) | changes
    config.choice("model_type", ..., families)
    config.require_usual(
        {
            "add_cross_attention": False,
            "auto_map": None,  # The model brings code of its own.
            "quantization_config": None,
            "per_layer_config": None,
            "pruned_heads": None,
            "transformers_weights": "model.safetensors",
        }
    )
    return config

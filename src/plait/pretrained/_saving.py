"""Writes a model's folder, as `transformers` and sentence-transformers read it."""

import json
import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from plait._base import Array, between_commits, describe
from plait.engine import Parameter
from plait.engine.internal import read_weights
from plait.io.internal import write_in_pieces
from plait.nn.internal import Unfilled, unwrapped
from plait.pretrained._decoder import Decoder
from plait.pretrained._encoder import Encoder
from plait.pretrained._hub import decoders, encoders
from plait.pretrained._hub.folder import is_inside, read_json
from plait.pretrained._hub.pooling import read_pipeline
from plait.pretrained._hub.replacing import replacing_model
from plait.pretrained._hub.weights import WHOLE, Stored

_NAME = "pretrained.save"


def save(model: Encoder | Decoder, folder: str | os.PathLike[str]) -> None:
    """Write a model with its head, tokenizer and pooling, for `load` and for their own libraries.

    The weights are written in float32, all from between the same two steps. A model that is in the
    folder already is replaced, and other files are left. The folder never holds a mix of the two.

    It raises if you have added a part to the model or resized one, since those files cannot say so.
    """
    if not isinstance(inner := unwrapped(model), Encoder | Decoder):
        raise TypeError(
            f"[{_NAME}] expected a model from plait.pretrained.load, got {describe(model)}; "
            "plait.save writes any module"
        )
    if not isinstance(folder, str | os.PathLike) or not os.fspath(folder):
        raise TypeError(f"[{_NAME}] expected the path of a folder, got {describe(folder)}")
    if not (files := inner._settings.files) or not all(map(is_inside, files)):
        raise ValueError(
            f"[{_NAME}] expected a model that knows its folder's files, got one from older "
            "settings; load its original again, and give that this one's state_dict()"
        )
    parameters = _checked_parameters(inner)
    floats = {name: one for name, one in parameters.items() if type(one) is Parameter}
    values = dict(zip(floats, between_commits(lambda: read_weights(floats.values())), strict=True))

    def read(name: str) -> Array:
        return values[name] if name in values else parameters[name].numpy()

    with replacing_model(Path(folder).expanduser()) as draft:
        for name, text in files.items():
            (draft / name).parent.mkdir(parents=True, exist_ok=True)
            (draft / name).write_text(text, encoding="utf-8")
        pipeline = read_pipeline(draft)
        known = {
            "Transformer",
            "Pooling",
            "Normalize",
            *["Dense"] * bool(getattr(inner, "dense", 0)),
        }
        if lost := [kind for kind, _ in pipeline.modules if kind not in known]:
            raise ValueError(f"[{_NAME}] got a model whose {lost[0]} module plait did not load")
        own = pipeline.transformer
        config = _config(inner, read_json(own / "config.json"))
        (own / "config.json").write_text(json.dumps(config, indent=2), encoding="utf-8")
        (own / "tokenizer.json").write_text(inner._settings.tokenizer, encoding="utf-8")

        places: dict[Path, dict[str, Stored]] = {}
        for name in parameters:
            match name.split("."):
                case ["dense", number, end]:
                    at, stored = pipeline.dense[int(number)], Stored([f"linear.{end}"], True)
                case _:
                    at, stored = own, stored_in(inner, name)
            places.setdefault(at, {})[name] = stored
        for at, listed in places.items():
            _write_weights(at / WHOLE, listed, parameters, read)


def _checked_parameters(model: Encoder | Decoder) -> dict[str, Parameter]:
    """Its files could not describe a part that has been added, removed or resized since."""
    expected: dict[str, tuple[int, ...]] = {}

    def note(name: str, unfilled: Unfilled) -> Array:
        expected[name] = unfilled.shape
        return np.zeros(1)

    blank: Any = object.__new__(Encoder if isinstance(model, Encoder) else Decoder)
    blank._build(model._settings, note, "float32")
    parameters = dict(model.named_parameters())
    if changed := expected.items() ^ {name: one.shape for name, one in parameters.items()}.items():
        raise ValueError(
            f"[{_NAME}] expected the parameters that the model was loaded with, got a change at "
            f"{min(changed)[0]}; plait.merge_adapters removes adapters, and plait.save writes any "
            "module"
        )
    return parameters


def _config(model: Encoder | Decoder, config: dict[str, Any]) -> dict[str, Any]:
    config = config | {key: "float32" for key in ("dtype", "torch_dtype") if key in config}
    if isinstance(model, Decoder):
        return config | {"tie_word_embeddings": model.head is None}
    family = encoders.FAMILIES[config["model_type"]].name
    if model.head is None:
        return config | {"architectures": [f"{family}Model"]}
    head = model.head.settings
    config["architectures"] = [family + encoders.HEADS[head.kind]]
    if head.kind == "masked":
        return config | {"tie_word_embeddings": head.tied}
    names = {str(number): label for number, label in enumerate(head.labels)}
    if names != config.get("id2label"):  # These describe the head that the checkpoint had.
        for key in "num_labels", "_num_labels", "problem_type":
            config.pop(key, None)
    return config | {"id2label": names, "label2id": {label: int(n) for n, label in names.items()}}


def stored_in(model: Encoder | Decoder, name: str) -> Stored:
    """Where the model's checkpoint has a parameter. Older settings know of no checkpoint."""
    configs = (text for path, text in model._settings.files.items() if path.endswith("config.json"))
    families = (json.loads(text).get("model_type") for text in configs)
    known = decoders.FAMILIES | encoders.FAMILIES
    if not (family := next((one for one in families if one in known), None)):
        return Stored([name], transposed=True)
    if isinstance(model, Decoder):
        return decoders.stored_as(family, model._settings.network, name)
    return encoders.stored_as(family, model.head.settings.kind if model.head else None, name)


def _write_weights(
    path: Path,
    places: dict[str, Stored],
    parameters: dict[str, Parameter],
    read: Callable[[str], Array],
) -> None:
    """Narrow weights are widened one matrix at a time."""
    shapes: dict[str, Array] = {}
    owners: dict[str, str] = {}
    for name, stored in places.items():
        shapes |= stored.split(np.broadcast_to(np.float32(0), parameters[name].shape))
        owners |= dict.fromkeys(stored.names, name)

    def pieces(theirs: str) -> Iterator[Array]:
        yield np.ascontiguousarray(places[owners[theirs]].split(read(owners[theirs]))[theirs])

    write_in_pieces(path, shapes, pieces, {"format": "pt"})

"""The model's file, and the checkpoint. Each is safetensors: arrays and some JSON, and no code."""

import hashlib
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from plait.io import read_arrays, write_arrays
from plait.recipes._tagger.model import Tagger
from plait.recipes._tagger.training import Epoch, Training
from plait.recipes._tagger.vocabulary import Vocabulary

# Saved weights only fit the code that trained them. So a change to the network, or to how a word's
# letters or features are computed, needs a new version.
_VERSION = "1"

_Arrays = Mapping[str, NDArray[Any]]


def save_model(model: Tagger, path: Path) -> None:
    words = model.vocabulary
    about = {"tags": words.tags, "alphabet": words.alphabet, "counts": words.counts}
    _write(path, "model", {"model": model.state_dict()}, about)


def load_model(path: Path) -> Tagger:
    parts, about = _read(path, "model")
    model = Tagger(Vocabulary(**about), width=len(parts["model"]["reader.cells.0.state_weight"]))
    model.load_state_dict(parts["model"])
    return model


def save_checkpoint(training: Training, path: Path) -> None:
    parts = {
        "model": training.model.state_dict(),
        "optimizer": training.optimizer.state_dict(),
        "best": training.best_weights,
    }
    about = {
        "settings": training.settings._asdict(),
        "sentences": _fingerprint(training),
        "history": training.history,
    }
    _write(path, "checkpoint", parts, about)


def load_checkpoint(training: Training, path: Path) -> None:
    """Restore a run's progress. The sentences and settings must be those of the saved run."""
    parts, about = _read(path, "checkpoint")
    if about["sentences"] != _fingerprint(training):
        raise ValueError(f"{path}: expected the TRAIN and DEV that it was made from, got others")
    for name, value in training.settings._asdict().items():
        if (saved := about["settings"][name]) != value:
            raise ValueError(f"{path}: expected --{name} {saved}, as before, got {value}")
    training.model.load_state_dict(parts["model"])
    training.optimizer.load_state_dict(parts["optimizer"])
    training.best_weights = parts["best"]
    training.history = [Epoch(*epoch) for epoch in about["history"]]


def _fingerprint(training: Training) -> str:
    return hashlib.sha256(json.dumps([training.examples, training.held_out]).encode()).hexdigest()


def _write(path: Path, kind: str, parts: Mapping[str, _Arrays], about: object) -> None:
    arrays = {f"{part}.{name}": parts[part][name] for part in parts for name in parts[part]}
    # The JSON is stored as an array, not as metadata, so that the file's checksum covers it.
    arrays["about"] = np.frombuffer(json.dumps(about).encode(), np.uint8)
    write_arrays(path, arrays, {f"plait_tagger_{kind}": _VERSION})


def _read(path: Path, kind: str) -> tuple[dict[str, dict[str, NDArray[Any]]], Any]:
    arrays, metadata = read_arrays(path)
    version = metadata.get(f"plait_tagger_{kind}")
    if version is None or "about" not in arrays:
        raise ValueError(f"{path}: expected a {kind} from `plait tagger train`, got other arrays")
    if version != _VERSION:
        raise ValueError(f"{path}: expected version {_VERSION}, got {version!r}; upgrade plait")
    about = json.loads(arrays.pop("about").tobytes())
    parts: dict[str, dict[str, NDArray[Any]]] = {}
    for key, array in arrays.items():
        part, _, name = key.partition(".")
        parts.setdefault(part, {})[name] = array
    return parts, about

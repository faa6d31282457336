"""The model's file, and the checkpoint. Each is safetensors: arrays and some JSON, and no code."""

import hashlib
import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from plait.io import read_arrays, write_arrays
from plait.pretrained import Encoder
from plait.recipes._tagger.model import Network
from plait.recipes._tagger.multiword import MultiwordTokens
from plait.recipes._tagger.training import Epoch, Training
from plait.recipes._tagger.vocabulary import Vocabulary

# Saved weights only fit the code that trained them. So a change to the network, or to how a word's
# letters or features are computed, needs a new version.
_VERSIONS = {"model": ["1", "2"], "checkpoint": ["1"]}  # The last of each is written.
_NETWORK, _WITH_ENCODER = "bilstm", "bilstm+encoder"

_Arrays = Mapping[str, NDArray[Any]]


def save_model(model: Network, multiword: MultiwordTokens, path: Path) -> None:
    words = model.vocabulary
    network = {"kind": _NETWORK, "width": model.width}
    if model.context:
        network |= {"kind": _WITH_ENCODER, "encoder": model.context.encoder.settings}
    about = {
        "network": network,
        "vocabulary": {"tags": words.tags, "alphabet": words.alphabet, "counts": words.counts},
        "multiword_tokens": {"expansions": multiword.expansions, "clitics": multiword.clitics},
    }
    _write(path, "model", {"model": model.state_dict()}, about)


def load_model(path: str | os.PathLike[str]) -> tuple[Network, MultiwordTokens | None]:
    """A model of version 1 knows nothing of multiword tokens."""
    parts, about = _read(path, "model")
    if (kind := about["network"]["kind"]) not in (_NETWORK, _WITH_ENCODER):
        raise ValueError(f"{path}: expected a {_NETWORK} network, got {kind!r}; upgrade plait")
    encoder = Encoder(about["network"]["encoder"]) if kind == _WITH_ENCODER else None
    model = Network(Vocabulary(**about["vocabulary"]), about["network"]["width"], encoder)
    model.load_state_dict(parts["model"])
    multiword = about.get("multiword_tokens")
    return model, None if multiword is None else MultiwordTokens(**multiword)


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
        if (saved := about["settings"].get(name)) != value:
            before = f"no --{name}" if saved is None else f"--{name} {saved}"
            raise ValueError(f"{path}: expected {before}, as before, got {value}")
    training.model.load_state_dict(parts["model"])
    training.optimizer.load_state_dict(parts["optimizer"])
    training.best_weights = parts["best"]
    training.history = [Epoch(*epoch) for epoch in about["history"]]


def _fingerprint(training: Training) -> str:
    parts = training.examples, training.held_out
    text = json.dumps([[(example.words, example.tags) for example in part] for part in parts])
    return hashlib.sha256(text.encode()).hexdigest()


def _write(path: Path, kind: str, parts: Mapping[str, _Arrays], about: object) -> None:
    arrays = {f"{part}.{name}": parts[part][name] for part in parts for name in parts[part]}
    # The JSON is stored as an array, not as metadata, so that the file's checksum covers it.
    arrays["about"] = np.frombuffer(json.dumps(about).encode(), np.uint8)
    write_arrays(path, arrays, {f"plait_tagger_{kind}": _VERSIONS[kind][-1]})


def _read(
    path: str | os.PathLike[str], kind: str
) -> tuple[dict[str, dict[str, NDArray[Any]]], Any]:
    arrays, metadata = read_arrays(path)
    version = metadata.get(f"plait_tagger_{kind}")
    if version is None or "about" not in arrays:
        raise ValueError(f"{path}: expected a {kind} from `plait tagger train`, got other arrays")
    if version not in _VERSIONS[kind]:
        known = " or ".join(_VERSIONS[kind])
        raise ValueError(f"{path}: expected version {known}, got {version!r}; upgrade plait")
    about = json.loads(arrays.pop("about").tobytes())
    parts: dict[str, dict[str, NDArray[Any]]] = {}
    for key, array in arrays.items():
        part, _, name = key.partition(".")
        parts.setdefault(part, {})[name] = array
    if (kind, version) == ("model", "1"):  # It held only the vocabulary.
        network = {"kind": _NETWORK, "width": len(parts["model"]["reader.cells.0.state_weight"])}
        about = {"network": network, "vocabulary": about}
    return parts, about

import contextlib
import os
import re
from collections.abc import Iterator
from pathlib import Path

from plait.engine import Parameter
from plait.io.internal import ArrayFile, open_arrays
from plait.pretrained._encoder import Encoder
from plait.pretrained._families import read_config, stored_name
from plait.pretrained._folder import DATA_FILES, SETTINGS_FILES, fetch, read_json, read_text
from plait.pretrained._pooling import read_pipeline
from plait.pretrained._tokenizer import word_piece_definition


def load(name: str | os.PathLike[str], *, revision: str | None = None) -> Encoder:
    """Read a BERT, DistilBERT, RoBERTa or XLM-R encoder. No code that comes with it runs.

    A head for some task, such as a classifier, is left out. Other architectures raise `ValueError`.

    Args:
        name: A folder that `transformers` or `sentence-transformers` saved, or else the name of a
            model on Hugging Face's hub, which is downloaded into the hub's usual cache.
        revision: A branch, a tag or a commit on the hub.
    """
    # The small files come first, so that a model is refused before its weights are downloaded.
    read_config(read_pipeline(fetch(name, revision, SETTINGS_FILES)).transformer)
    pipeline = read_pipeline(fetch(name, revision, SETTINGS_FILES + DATA_FILES))
    family, config = read_config(pipeline.transformer)
    settings = {"tokenizer": _read_tokenizer(pipeline.transformer), **config, **pipeline.settings}
    with _open_weights(pipeline.transformer) as weights:
        # A wrong number of layers must fail before they are all made.
        weights.find(stored_name(family, f"layers.{config['layers'] - 1}.expand.weight"))
        encoder = Encoder(settings)
        for ours, parameter in encoder.named_parameters():
            if not ours.startswith("dense."):
                weights.fill(parameter, stored_name(family, ours), ours.startswith("layers."))
    for layer, folder in zip(encoder.dense, pipeline.dense, strict=True):
        with _open_weights(folder) as weights:
            for ours, parameter in layer.named_parameters():
                weights.fill(parameter, f"linear.{ours}", transposed=True)
    return encoder


def _read_tokenizer(folder: Path) -> str:
    if (folder / "tokenizer.json").is_file():
        return read_text(folder / "tokenizer.json")
    options = read_json(folder / "tokenizer_config.json")
    plain = re.fullmatch("(Distil)?BertTokenizer(Fast)?", options.get("tokenizer_class") or "")
    if (folder / "vocab.txt").is_file() and (plain or not options.get("tokenizer_class")):
        lines = read_text(folder / "vocab.txt").removesuffix("\n").split("\n")
        return word_piece_definition([line.rstrip(" \t") for line in lines], options)
    raise FileNotFoundError(
        f"[pretrained] expected a tokenizer.json in {folder}; "
        "in transformers, a tokenizer's save_pretrained writes one"
    )


class _Weights:
    """The arrays of a folder's safetensors files, under the names that a bare encoder has."""

    def __init__(self, folder: Path, files: list[ArrayFile]) -> None:
        self._folder = folder
        self._places = {_plain_name(name): (file, name) for file in files for name in file.arrays}

    def find(self, name: str) -> tuple[ArrayFile, str]:
        if name not in self._places:
            raise ValueError(
                f"[pretrained] expected the weights {name}, as config.json implies, "
                f"in {self._folder}"
            )
        return self._places[name]

    def fill(self, parameter: Parameter, name: str, transposed: bool) -> None:
        file, name = self.find(name)
        stored, shape = file.arrays[name], parameter.shape[::-1] if transposed else parameter.shape
        if stored.shape != shape or stored.dtype.kind != "f":
            raise ValueError(
                f"[pretrained] expected {name} to be floats of shape {shape}, as config.json "
                f"implies, got {stored.dtype_name} of shape {stored.shape} in {file.path}"
            )
        parameter.assign(file.read(name).T if transposed else file.read(name))


def _plain_name(name: str) -> str:
    """A model with a head has a prefix on its encoder, and the first BERTs had other names."""
    name = re.sub(r"^(bert|distilbert|roberta)\.", "", name)
    return name.replace("LayerNorm.gamma", "LayerNorm.weight").replace(".beta", ".bias")


@contextlib.contextmanager
def _open_weights(folder: Path) -> Iterator[_Weights]:
    whole = folder / "model.safetensors"
    paths = [whole] if whole.is_file() else sorted(folder.glob("model-*-of-*.safetensors"))
    if not paths:
        raise FileNotFoundError(
            f"[pretrained] expected a model.safetensors in {folder}; plait reads no other "
            "weights, since a pickle such as pytorch_model.bin can run code"
        )
    with contextlib.ExitStack() as stack:
        yield _Weights(folder, [stack.enter_context(open_arrays(path)) for path in paths])

"""Small models with random weights, in folders like those of Hugging Face's hub."""

import json
import string

import numpy as np
import pytest

import plait
from plait.io import write_arrays

PIECES = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "the", "cat", "sat", ".", ","]
PIECES += [start + letter for start in ("", "##") for letter in string.ascii_lowercase]
WIDTH, POSITIONS = 8, 24
MINILM = "sentence-transformers/all-MiniLM-L6-v2"  # The one real model that the tests download.


def from_the_hub(name):
    """The real encoder. The test skips if it is not in the cache and the hub cannot be reached."""
    from huggingface_hub.errors import LocalEntryNotFoundError

    try:
        return plait.pretrained.load(name)
    except OSError as error:
        if isinstance(error.__cause__, LocalEntryNotFoundError):
            pytest.skip("needs the model hub")
        raise


def write_json(path, value):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(value))


def write_bert(folder, positions=POSITIONS, **changes):
    """It needs no `transformers`. `changes` go into its config.json."""
    config = {
        "model_type": "bert",
        "vocab_size": len(PIECES),
        "hidden_size": WIDTH,
        "num_hidden_layers": 1,
        "num_attention_heads": 2,
        "intermediate_size": 12,
        "max_position_embeddings": positions,
    }
    write_json(folder / "config.json", config | changes)
    (folder / "vocab.txt").write_text("\n".join(PIECES) + "\n")
    tables = {"word": len(PIECES), "position": positions, "token_type": 2}
    shapes = {f"embeddings.{name}_embeddings.weight": (n, WIDTH) for name, n in tables.items()}
    square = ["self.query", "self.key", "self.value", "output.dense"]
    parts = {f"attention.{name}": (WIDTH, WIDTH) for name in square}
    parts |= {"intermediate.dense": (12, WIDTH), "output.dense": (WIDTH, 12)}
    parts |= {"attention.output.LayerNorm": (WIDTH,), "output.LayerNorm": (WIDTH,)}
    parts = {f"encoder.layer.0.{name}": shape for name, shape in parts.items()}
    for name, shape in (parts | {"embeddings.LayerNorm": (WIDTH,)}).items():
        shapes |= {f"{name}.weight": shape, f"{name}.bias": shape[:1]}
    numbers = np.random.default_rng(0)
    arrays = {
        name: numbers.normal("LayerNorm.weight" in name, 0.3, shape).astype(np.float32)
        for name, shape in shapes.items()
    }
    write_arrays(folder / "model.safetensors", arrays)
    return folder

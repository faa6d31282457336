"""What users of this release stored, and what they do with it afterwards.

`write` ran once, on the release. Each of `CASES` opens a file and returns plain values, which
every later plait must reproduce. The release also wrote each kind of file that the one before did.
"""

import functools
import importlib.util
import json
import pickle
import tempfile
from pathlib import Path

import numpy as np
from tiny_encoders import write_bert

import plait
from plait import nn, optim

FOLDER = Path(__file__).parent / "stored"
TEXT = "the cat sat ."

_spec = importlib.util.spec_from_file_location("earlier", FOLDER.parents[1] / "dd06037/stored.py")
earlier = importlib.util.module_from_spec(_spec)
_spec.loader.exec_module(earlier)
earlier.FOLDER = FOLDER


def grouped():
    model = nn.Module()
    model.embed, model.look = nn.Embedding(16, 8), nn.Conv2d(1, 2, 2)
    model.pool, model.drop = nn.MaxPool2d(2), nn.SequenceDropout()
    model.layer, model.head = nn.TransformerEncoderLayer(8, 2), nn.Bilinear(8, 4, 3)
    model.tied = model.embed
    own = {"params": model.embed.parameters(), "lr": 0.02, "weight_decay": 0}
    return model, optim.AdamW([own, *model.parameters()[1:]], lr=0.005)


def grouped_loss(model):
    states = model.layer(model.drop(model.embed([5, 2])))
    seen = model.pool(model.look(model.tied([1, 2]).reshape(2, 8, 1)[:, :4]))
    return plait.cross_entropy(model.head(states[0], seen.reshape(-1)), 1)


train_grouped = functools.partial(earlier.train, grouped_loss)


def resume_checkpoint():
    """Its head was frozen. A script that resumes it freezes that too."""
    model, optimizer = grouped()
    model.head.freeze()
    state = {"model": model, "optimizer": optimizer, "plain": None, "array": None}
    plait.load(state, FOLDER / "checkpoint.safetensors")
    return [train_grouped(model, optimizer), repr(state["plain"]), state["array"].tolist()]


def wide():
    model = nn.Module()
    model.embed, model.head = nn.Embedding(9, 8), nn.Linear(8, 8)
    return model


def weights_of(model):
    """An int8 product may come to round in another way, but the weights must mean the same."""
    return [parameter.numpy()[:2].tolist() for parameter in model.parameters()]


def load_int8(model):
    plait.load(model, FOLDER / "int8.safetensors")
    return weights_of(model)


def load_tables():
    with plait.pserver.start() as server, plait.pserver.connect(server.addresses) as client:
        tables = client.load(FOLDER / "tables.safetensors")
        return [tables["words"].pull([3, 2**40]).tolist(), tables["w"].pull().tolist()]


def embedding(encoder):
    with plait.Graph(train=False):
        return encoder.embed(TEXT).tolist()


def load_encoder():
    encoder = plait.pretrained.Encoder(json.loads((FOLDER / "encoder.json").read_text()))
    plait.load(encoder, FOLDER / "encoder.safetensors")
    return embedding(encoder)


def unpickled(name):
    return pickle.loads((FOLDER / f"{name}.pickle").read_bytes())


def tag_with_encoder():
    return earlier.command("tagger", "tag", FOLDER / "encoder.tagger", text="Dogs chase .\n")


CASES = earlier.CASES | {
    "checkpoint with groups": resume_checkpoint,
    "pickle with groups": lambda: train_grouped(*unpickled("grouped")),
    "int8": lambda: load_int8(plait.quantize(wide())),
    "int8 as float32": lambda: load_int8(wide()),
    "pickle of int8": lambda: weights_of(unpickled("int8")),
    "exported tables": load_tables,
    "encoder": load_encoder,
    "pickle of an encoder": lambda: embedding(unpickled("encoder")),
    "tagger with an encoder": tag_with_encoder,
}


def write():
    earlier.write()

    model, optimizer = grouped()
    model.head.freeze()
    train_grouped(model, optimizer)
    values = {"plain": {"epoch": 3, 7: (1.5, None, {"a"})}, "array": np.arange(3)}
    plait.save({"model": model, "optimizer": optimizer} | values, FOLDER / "checkpoint.safetensors")
    (FOLDER / "grouped.pickle").write_bytes(pickle.dumps((model, optimizer)))

    small = plait.quantize(wide())
    plait.save(small, FOLDER / "int8.safetensors")
    (FOLDER / "int8.pickle").write_bytes(pickle.dumps(small))

    with plait.pserver.start() as server, plait.pserver.connect(server.addresses) as client:
        client.sparse("words", width=2).assign([3, 2**40], [[1, 0], [2, 5]])
        client.dense("w", np.arange(3.0))
        plait.pserver.export(client, FOLDER / "tables.safetensors")

    with tempfile.TemporaryDirectory() as scratch:
        encoder = plait.pretrained.load(write_bert(Path(scratch)))
        plait.save(encoder, FOLDER / "encoder.safetensors")
        (FOLDER / "encoder.json").write_text(json.dumps(encoder.settings))
        (FOLDER / "encoder.pickle").write_bytes(pickle.dumps(encoder))
        (treebank := Path(scratch, "train.conllu")).write_text(earlier.TREEBANK * 5)
        options = ["--out", FOLDER / "encoder.tagger", "--width", 8, "--epochs", 20]
        earlier.command("tagger", "train", treebank, "--encoder", scratch, *options)

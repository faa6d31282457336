"""What users of this release stored, and what they do with it afterwards.

`write` ran once, on the release. Each of `CASES` opens a file and returns plain values, which
every later plait must reproduce.
"""

import functools
import pickle
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

import plait
import plait.dynet as dy
from plait import nn, optim

FOLDER = Path(__file__).parent / "stored"
TREEBANK = "".join(
    f"1\t{noun}\t_\tNOUN\t_\t_\t2\tnsubj\t_\t_\n2\t{verb}\t_\tVERB\t_\t_\t0\troot\t_\t_\n"
    "3\t.\t_\tPUNCT\t_\t_\t2\tpunct\t_\t_\n\n"
    for noun in ("Dogs", "Cats", "Birds", "People")
    for verb in ("chase", "sleep", "sing", "run", "wait")
)


# The native API.


def network():
    model = nn.Module()
    model.embed, model.lstm = nn.Embedding(9, 4), nn.LSTM(4, 2, bidirectional=True)
    model.gru, model.convolve = nn.GRU(4, 4), nn.Conv1d(4, 4, 3)
    model.attend, model.norm = nn.MultiHeadAttention(4, 2), nn.LayerNorm(4)
    model.tree, model.head, model.crf = nn.TreeLSTM(4, 4), nn.Linear(4, 3), nn.CRF(3)
    return model, optim.Adam(model.parameters(), lr=0.05)


def network_loss(model):
    words = [model.embed(word) for word in (1, 5, 8)]
    states = model.attend(model.convolve(model.gru(model.lstm(words)[0])[0]))
    scores = [model.head(model.tree(model.norm(state))[0]) for state in states]
    return model.crf.loss(scores, [0, 2, 1])


def small_network(rule, **settings):
    model = nn.Module()
    model.embed, model.drop = plait.cluster.Embedding(5, 3, name="words"), nn.Dropout()
    model.frozen = nn.Embedding.from_vectors(np.eye(3), freeze=True)
    model.cells, model.activation = {"lstm": nn.LSTMCell(3, 3), "gru": nn.GRUCell(3, 3)}, plait.tanh
    model.custom = plait.custom_op(np.negative)
    return model, rule(model.parameters(), **settings)


def small_loss(model):
    x = model.drop(model.activation(model.embed(2))) + model.custom(model.frozen(1))
    return plait.cross_entropy(model.cells["lstm"](x)[0] + model.cells["gru"](x), 1)


def train(loss_of, model, optimizer):
    """Three losses, of which the last two depend on the optimizer's state."""
    losses = []
    for _ in range(3):
        with plait.Graph(train=False):
            loss = loss_of(model)
            losses.append(loss.item())
            optimizer.step(plait.grad(loss))
    return losses


def gradients():
    layer = nn.Linear(2, 2)
    with plait.Graph():
        return layer, plait.grad(plait.square(layer([1.0, 2.0])).sum())


def schedule(kind, *settings):
    return [kind(0.5, *settings, warmup=2)]


def rates_of(schedule):
    return [schedule(step) for step in range(6)]


def plateau():
    return optim.ReduceOnPlateau(optim.SGD(nn.Linear(1, 1).parameters(), lr=1), patience=1)


def stall(reducer):
    rates = []
    for _ in range(3):
        reducer.step(1.0)
        rates.append(reducer.optimizer.lr)
    return rates


# The DyNet drop-in.


def dynet_network(builder=dy.LSTMBuilder, trainer=dy.AdamTrainer):
    model = dy.ParameterCollection()
    return model, model.add_lookup_parameters((9, 4)), builder(1, 4, 3, model), trainer(model)


def train_dynet(model, words, builder, trainer, steps=3):
    losses = []
    for _ in range(steps):
        dy.renew_cg()
        outputs = builder.initial_state().transduce([words[1], words[5]])
        loss = dy.pickneglogsoftmax(outputs[-1], 2)
        losses.append(loss.value())
        loss.backward()
        trainer.update()
    return losses


def dynet_tagger():
    model = dy.ParameterCollection()
    inner = model.add_subcollection("inner")
    reader = dy.BiRNNBuilder(1, 2, 4, inner, dy.LSTMBuilder)
    return model.add_parameters(2), reader, dy.StandardSoftmaxBuilder(4, 3, model)


def dynet_tagger_loss(start, reader, softmax):
    dy.renew_cg()
    return softmax.neg_log_softmax(reader.transduce([start, start * 2])[0], 1).value()


def initial_weights(*initializers):
    model = dy.ParameterCollection()
    return [model.add_parameters((2, 2), init=it).as_array().shape for it in initializers]


# Pickles: for each name, how to make the objects, and how to use them.

train_small = functools.partial(train, small_loss)
OPTIMIZERS = {
    "SGD": {"momentum": 0.9, "weight_decay": 0.1},
    "Adagrad": {"clip": 0.1},
    "Adam": {"hogwild": True},
    "AdamW": {},
    "RMSProp": {},
}
SCHEDULES = {
    "CosineDecay": [9],
    "ExponentialDecay": [0.5],
    "InverseSqrtDecay": [],
    "LinearDecay": [9],
    "StepDecay": [0.5, 2],
}
BUILDERS = "CompactVanillaLSTM CoupledLSTM FastLSTM GRU SimpleRNN SparseLSTM VanillaLSTM"
TRAINERS = "Adadelta Adagrad Adam Amsgrad CyclicalSGD MomentumSGD RMSProp SimpleSGD"
PICKLES = {
    "every layer": (network, functools.partial(train, network_loss)),
    "tensors": (
        lambda: (plait.tensor([[1, 2]]), plait.tensor([True]), plait.Parameter([0.5])),
        lambda *tensors: [x.numpy().tolist() for x in tensors],
    ),
    "gradients": (gradients, lambda layer, found: found[layer.weight].numpy().tolist()),
    "plateau": (lambda: [plateau()], stall),
    "sentences": (
        lambda: list(plait.io.parse_conllu(TREEBANK.splitlines(), "text"))[:1],
        lambda sentence: [word.form for word in sentence.words],
    ),
    "pool snapshot": (
        lambda: [plait.memory.Pool().snapshot()],
        lambda snapshot: [snapshot.stats.used, snapshot.to_svg()[:4]],
    ),
    "dynet tagger": (dynet_tagger, dynet_tagger_loss),
    "dynet initializers": (
        lambda: (dy.GlorotInitializer(), dy.ConstInitializer(2), dy.NumpyInitializer(np.eye(2))),
        initial_weights,
    ),
}
for name, settings in OPTIMIZERS.items():
    make = functools.partial(small_network, getattr(optim, name), lr=0.05, **settings)
    PICKLES[name] = make, train_small
for name, settings in SCHEDULES.items():
    PICKLES[name] = functools.partial(schedule, getattr(optim, name), *settings), rates_of
for name in (f"{kind}Builder" for kind in BUILDERS.split()):
    PICKLES[name] = functools.partial(dynet_network, builder=getattr(dy, name)), train_dynet
for name in (f"{kind}Trainer" for kind in TRAINERS.split()):
    PICKLES[name] = functools.partial(dynet_network, trainer=getattr(dy, name)), train_dynet


def use_pickle(name):
    pickles = pickle.loads((FOLDER / "objects.pickle").read_bytes())
    return PICKLES[name][1](*pickle.loads(pickles[name]))


# Files.


def command(*words, text=None):
    words = [sys.executable, "-m", "plait", *map(str, words)]
    return subprocess.run(words, input=text, text=True, stdout=subprocess.PIPE, check=True).stdout


def push_to_servers(checkpoints):
    with (
        plait.pserver.start(ports_num=2, checkpoint_dir=checkpoints) as server,
        plait.pserver.connect(server.addresses, rank=0) as client,
    ):
        dense = client.dense("w", np.zeros(3), optimizer="adam", lr=0.1)
        sparse = client.sparse("rows", width=2, optimizer="adagrad", lr=0.1)
        return [
            dense.push_pull(np.arange(3.0) - client.step).tolist(),
            sparse.push_pull([7, 2**40], np.ones((2, 2)), [7, 2**40, 8]).tolist(),
        ]


def resume_network():
    model, optimizer = network()
    plait.load({"model": model, "optimizer": optimizer}, FOLDER / "native.safetensors")
    return train(network_loss, model, optimizer)


def populate_dynet():
    parts = dynet_network()
    parts[0].populate(FOLDER / "dynet.model")
    return train_dynet(*parts, steps=1)


def load_dynet():
    model = dy.ParameterCollection()
    words, builder = dy.load(FOLDER / "dynet", model)
    return train_dynet(model, words, builder, dy.SimpleSGDTrainer(model))


def read_converted_dynet():
    arrays, _ = plait.io.read_arrays(FOLDER / "dynet.safetensors")
    return [[name, float(np.abs(array).sum())] for name, array in sorted(arrays.items())]


def resume_servers():
    with tempfile.TemporaryDirectory() as scratch:
        return push_to_servers(shutil.copytree(FOLDER / "server", Path(scratch, "server")))


def tag():
    return command("tagger", "tag", FOLDER / "tiny.tagger", text="Dogs chase small cats .\n")


CASES = {
    "model and optimizer": resume_network,
    "dynet text model": populate_dynet,
    "dynet save": load_dynet,
    "converted dynet model": read_converted_dynet,
    "server checkpoint": resume_servers,
    "tagger": tag,
} | {f"pickle of {name}": functools.partial(use_pickle, name) for name in PICKLES}


def write():
    """Each object is used before it is stored, so that it has some state to lose."""
    pickles = {}
    for name, (make, use) in PICKLES.items():
        objects = make()
        use(*objects)
        pickles[name] = pickle.dumps(objects)
    (FOLDER / "objects.pickle").write_bytes(pickle.dumps(pickles))

    model, optimizer = network()
    train(network_loss, model, optimizer)
    plait.save({"model": model, "optimizer": optimizer}, FOLDER / "native.safetensors")

    model, words, builder, _ = dynet_network()
    model.save(FOLDER / "dynet.model")
    dy.save(FOLDER / "dynet", [words, builder])
    command("convert", FOLDER / "dynet.model", FOLDER / "dynet.safetensors")

    push_to_servers(FOLDER / "server")

    with tempfile.TemporaryDirectory() as scratch:
        (treebank := Path(scratch, "train.conllu")).write_text(TREEBANK * 5)
        options = ["--out", FOLDER / "tiny.tagger", "--width", 8, "--epochs", 20]
        command("tagger", "train", treebank, *options)

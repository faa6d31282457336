"""Trains each layer of dynn, a library built on DyNet, and pickles what it saw to a file.

It runs unchanged on DyNet and on plait. dynn's masks are left out, since they fail on DyNet 2.2.
"""

import collections
import collections.abc
import pickle
import sys

import dynet as dy
import numpy as np

collections.Iterable = collections.abc.Iterable  # dynn imports it from where Python once had it.

from dynn import activations, operations, util  # noqa: E402
from dynn.layers import combination_layers as combination  # noqa: E402
from dynn.layers import convolution_layers as convolution  # noqa: E402
from dynn.layers import dense_layers as dense  # noqa: E402
from dynn.layers import normalization_layers as normalization  # noqa: E402
from dynn.layers import pooling_layers as pooling  # noqa: E402
from dynn.layers import recurrent_layers as recurrent  # noqa: E402
from dynn.layers import transduction_layers as transduction  # noqa: E402


def both_ways(pc):
    return transduction.BidirectionalLayer(recurrent.LSTM(pc, 4, 3), recurrent.ElmanRNN(pc, 4, 3))


def two_layers(pc):
    return [dense.DenseLayer(pc, 4, 4, activations.relu), dense.GatedLayer(pc, 4, 4)]


def call(layer, x):
    return layer(x)


def on_columns(layer, x):
    return layer([dy.pick(x, at, 1) for at in range(x.dim()[0][1])])


# Each case has what makes its layer, the shape of an input, and what applies the one to the other.
CASES = {
    "dense": (lambda pc: dense.DenseLayer(pc, 4, 3, activations.sigmoid), (4,), call),
    "dense with no bias": (lambda pc: dense.DenseLayer(pc, 4, 3, nobias=True), (4, 2), call),
    "gated": (lambda pc: dense.GatedLayer(pc, 4, 3), (4,), call),
    "layer norm": (lambda pc: normalization.LayerNormalization(4, pc), (4,), call),
    "stacked": (lambda pc: combination.StackedLayers(two_layers(pc), False), (4,), call),
    "joined": (lambda pc: combination.ConcatenatedLayers(two_layers(pc)), (4,), call),
    "joined on a new axis": (
        lambda pc: combination.ConcatenatedLayers(two_layers(pc), -1, True),
        (4,),
        call,
    ),
    "conv1d": (lambda pc: convolution.Conv1DLayer(pc, 4, 3, 2), (7, 4), call),
    "conv1d, padded": (
        lambda pc: convolution.Conv1DLayer(pc, 4, 3, 4, nobias=True),
        (7, 4),
        lambda layer, x: layer(x, stride=2, zero_padded=True),
    ),
    "conv2d": (lambda pc: convolution.Conv2DLayer(pc, 2, 3, [3, 2]), (6, 5, 2), call),
    "conv2d, strided": (
        lambda pc: convolution.Conv2DLayer(pc, 2, 3, [2, 3], activations.tanh, nobias=True),
        (6, 5, 2),
        lambda layer, x: layer(x, strides=[2, 3], zero_padded=False),
    ),
    "pool1d": (lambda pc: pooling.MaxPooling1DLayer(), (7, 4), call),
    "pool1d, strided": (lambda pc: pooling.MaxPooling1DLayer(3, 2), (7, 4), on_columns),
    "pool2d": (lambda pc: pooling.MaxPooling2DLayer([2, 3], [2, 1]), (6, 5, 2), call),
    "pool2d of a matrix": (lambda pc: pooling.MaxPooling2DLayer([2, None]), (6, 5), call),
    "max_pool_dim": (None, (4, 4), lambda _, x: pooling.max_pool_dim(x, 1)),
    "feed forward": (
        lambda pc: transduction.FeedForwardTransductionLayer(dense.DenseLayer(pc, 4, 3)),
        (4, 5),
        on_columns,
    ),
    "recurrent": (both_ways, (4, 5), on_columns),
    "squeeze": (None, (4, 1, 2), lambda _, x: operations.squeeze(x, -2)),
    "unsqueeze": (None, (4, 2), lambda _, x: [operations.unsqueeze(x, d) for d in (0, 1, -1)]),
    "images": (None, (4, 2), lambda _, x: util.image_to_matrix(util.matrix_to_image(x))),
}


def flattened(outputs):
    if isinstance(outputs, dy.Expression):
        return [outputs]
    return [each for part in outputs for each in flattened(part)]


def train(make, shape, run, batch):
    pc, random = dy.ParameterCollection(), np.random.default_rng(0)
    layer = make and make(pc)
    for parameter in pc.parameters_list():
        parameter.set_value(random.normal(0, 0.5, parameter.shape()))
    inputs = pc.lookup_parameters_from_numpy(np.zeros((batch, np.prod(shape))))
    inputs.init_from_array(random.normal(size=inputs.shape()))
    trainer, seen = dy.SimpleSGDTrainer(pc), []
    for _ in range(2):
        dy.renew_cg()
        if layer:
            layer.init()
        x = dy.reshape(inputs.batch(list(range(batch))), shape, batch_size=batch)
        outputs = flattened(run(layer, x))
        seen += [(output.dim(), output.npvalue()) for output in outputs]
        dy.esum([dy.sum_batches(dy.sum_elems(dy.sin(output))) for output in outputs]).backward()
        trainer.update()
    return seen, inputs.as_array(), {p.name(): p.as_array() for p in pc.parameters_list()}


if __name__ == "__main__":
    results = {
        (name, batch): train(*case, batch) for name, case in CASES.items() for batch in (1, 3)
    }
    with open(sys.argv[1], "wb") as file:
        pickle.dump(results, file)

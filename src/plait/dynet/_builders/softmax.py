"""Output layers over many classes. With `update=False`, their weights get no gradient."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from plait import _core
from plait.dynet._expressions.errors import ModelError
from plait.dynet._expressions.expression import Expression
from plait.dynet._expressions.layout import expect_axes
from plait.dynet._files.text_files import FileName
from plait.dynet._model.collection import ParameterCollection, expect_collection
from plait.dynet._model.parameters import Parameters
from plait.dynet._model.subclasses import Subclassable
from plait.dynet._operations.elementwise import nobackprop
from plait.dynet._operations.inputs import zeros
from plait.dynet._operations.linear_algebra import affine_transform
from plait.dynet._operations.losses import pickneglogsoftmax, pickneglogsoftmax_batch
from plait.dynet._operations.selection import pick, pick_batch_elem, select_rows
from plait.dynet._operations.shapes import concatenate, concatenate_to_batch
from plait.dynet._operations.softmax import log_softmax

# The log probability that DyNet gives a word in no cluster.
_IMPOSSIBLE = -10000.0


def _add_layer(pc: ParameterCollection, outputs: int, inputs: int, bias: bool) -> list[Parameters]:
    return [
        pc.add_parameters((outputs, inputs)),
        *([pc.add_parameters(outputs, 0)] if bias else []),
    ]


def _scores(layer: Sequence[Parameters], x: Expression, update: bool) -> Expression:
    weight, *bias = layer if update else [nobackprop(p) for p in layer]
    return affine_transform([bias[0], weight, x]) if bias else weight * x


def _draw(log_probabilities: Expression) -> int:
    if log_probabilities._shape[0] != 1:
        raise ValueError(f"[sample] expected a batch of 1, got {log_probabilities.dim()}")
    return int(log_probabilities.tensor_value().categorical_sample_log_prob().as_numpy().item())


class SoftmaxBuilder(Subclassable):
    """The base of the output layers. A subclass defines `full_logits`."""

    _collection: ParameterCollection

    def param_collection(self) -> ParameterCollection:
        return self._collection

    def full_logits(self, x: Expression, update: bool = True) -> Expression:
        raise NotImplementedError("[SoftmaxBuilder] expected one of its subclasses")

    def full_log_distribution(self, x: Expression, update: bool = True) -> Expression:
        return log_softmax(self.full_logits(x, update))

    def neg_log_softmax(self, x: Expression, c: int, update: bool = True) -> Expression:
        return pickneglogsoftmax(self.full_logits(x, update), c)

    def neg_log_softmax_batch(
        self, x: Expression, c: Sequence[int], update: bool = True
    ) -> Expression:
        return pickneglogsoftmax_batch(self.full_logits(x, update), c)

    def sample(self, x: Expression) -> int:
        return _draw(self.full_log_distribution(x))


class StandardSoftmaxBuilder(SoftmaxBuilder):
    def __init__(
        self, input_dim: int, num_classes: int, pc: ParameterCollection, bias: bool = True
    ) -> None:
        parent = expect_collection("StandardSoftmaxBuilder", pc)
        self._collection = parent.add_subcollection("standard-softmax-builder")
        self._layer = _add_layer(self._collection, num_classes, input_dim, bias)

    def full_logits(self, x: Expression, update: bool = True) -> Expression:
        return _scores(self._layer, x, update)


def _read_clusters(path: FileName, numbers: Mapping[str, int]) -> list[list[int]]:
    """Each line has a cluster's name and then a word. Clusters count in order of appearance."""
    clusters: dict[bytes, list[int]] = {}
    text = Path(os.fsdecode(path)).read_text("utf-8-sig")
    # As bytes, so that only ASCII spaces divide words.
    for at, line in enumerate(text.encode().splitlines(), 1):
        match line.split():
            case []:
                continue
            case [cluster, word, *_] if word.decode() in numbers:
                clusters.setdefault(cluster, []).append(numbers[word.decode()])
            case _:
                raise ModelError(
                    f"[ClassFactoredSoftmaxBuilder] expected a cluster and then a word of the "
                    f"dictionary, got {line.decode()[:80]!r} ({os.fsdecode(path)}, line {at})"
                )
    if not clusters:
        raise ModelError(f"[ClassFactoredSoftmaxBuilder] expected clusters in {os.fsdecode(path)}")
    return list(clusters.values())


class ClassFactoredSoftmaxBuilder(SoftmaxBuilder):
    """Chooses a cluster, and then a word within it. `dic` gives each word's number."""

    def __init__(
        self,
        input_dim: int,
        cluster_file: FileName,
        dic: Mapping[str, int],
        pc: ParameterCollection,
        bias: bool = True,
    ) -> None:
        parent = expect_collection("ClassFactoredSoftmaxBuilder", pc)
        self._clusters = _read_clusters(cluster_file, dic)
        self._word_count = max(dic.values()) + 1
        self._places = {
            word: (cluster, position)
            for cluster, words in enumerate(self._clusters)
            for position, word in enumerate(words)
        }
        own = self._collection = parent.add_subcollection("class-factored-softmax-builder")
        self._class_layer = _add_layer(own, len(self._clusters), input_dim, bias)
        self._word_layers = [
            _add_layer(own, len(words), input_dim, bias) if len(words) > 1 else []
            for words in self._clusters
        ]

    def class_logits(self, x: Expression, update: bool = True) -> Expression:
        return _scores(self._class_layer, expect_axes("class_logits", x, 1), update)

    def class_log_distribution(self, x: Expression, update: bool = True) -> Expression:
        return log_softmax(self.class_logits(x, update))

    def subclass_logits(self, x: Expression, classid: int, update: bool = True) -> Expression:
        if not 0 <= classid < len(self._clusters):
            raise _core.OutOfRangeError(
                f"[subclass_logits] expected a cluster below {len(self._clusters)}, got {classid}"
            )
        x, layer = expect_axes("subclass_logits", x, 1), self._word_layers[classid]
        return _scores(layer, x, update) if layer else zeros(1, x._shape[0])

    def subclass_log_distribution(
        self, x: Expression, classid: int, update: bool = True
    ) -> Expression:
        return log_softmax(self.subclass_logits(x, classid, update))

    def full_log_distribution(self, x: Expression, update: bool = True) -> Expression:
        classes = self.class_log_distribution(x, update)
        parts = [
            self.subclass_log_distribution(x, cluster, update) + pick(classes, cluster)
            for cluster in range(len(self._clusters))
        ]
        listed = [word for words in self._clusters for word in words]
        rows = np.full(self._word_count, len(listed))
        rows[listed] = np.arange(len(listed))
        return select_rows(concatenate([*parts, zeros(1) + _IMPOSSIBLE]), rows.tolist())

    def full_logits(self, x: Expression, update: bool = True) -> Expression:
        return self.full_log_distribution(x, update)

    def neg_log_softmax(self, x: Expression, c: int, update: bool = True) -> Expression:
        if c not in self._places:
            raise _core.OutOfRangeError(f"[neg_log_softmax] expected a word of a cluster, got {c}")
        cluster, position = self._places[c]
        loss = pickneglogsoftmax(self.class_logits(x, update), cluster)
        if not self._word_layers[cluster]:
            return loss
        return loss + pickneglogsoftmax(self.subclass_logits(x, cluster, update), position)

    def neg_log_softmax_batch(
        self, x: Expression, c: Sequence[int], update: bool = True
    ) -> Expression:
        if len(c) != expect_axes("neg_log_softmax_batch", x, 1)._shape[0]:
            raise ValueError(f"[neg_log_softmax_batch] expected a batch of {len(c)}, got {x.dim()}")
        return concatenate_to_batch(
            [
                self.neg_log_softmax(pick_batch_elem(x, at), word, update)
                for at, word in enumerate(c)
            ]
        )

    def sample(self, x: Expression) -> int:
        cluster = _draw(self.class_log_distribution(x))
        return self._clusters[cluster][_draw(self.subclass_log_distribution(x, cluster))]

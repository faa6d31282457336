"""Three models that the kernels were not tuned on, at odd sizes, against DyNet's API as `dy`.

Each builder gives (examples, the loss of one example). The data are made up, with Zipf's law.
"""

import itertools
from collections.abc import Callable
from typing import Any

import numpy as np
from dynet_models import Model

WORDS = 3001


def _sentences(random: np.random.Generator, vocabulary: int, count: int = 2000) -> list[list[int]]:
    weights = 1 / np.arange(1, vocabulary + 1)
    words = iter(random.choice(vocabulary, 32 * count, p=weights / weights.sum()).tolist())
    return [[next(words) for _ in range(length)] for length in random.integers(5, 32, count)]


def _encoder(dy: Any, model: Any, width: int, hidden: int) -> Callable[[list[int]], list[Any]]:
    words = model.add_lookup_parameters((WORDS, width))
    ahead, back = (dy.VanillaLSTMBuilder(1, width, hidden, model) for _ in range(2))

    def encode(sentence: list[int]) -> list[Any]:
        inputs = [words[word] for word in sentence]
        forward = ahead.initial_state().transduce(inputs)
        backward = back.initial_state().transduce(inputs[::-1])
        return [dy.concatenate([a, b]) for a, b in zip(forward, backward[::-1], strict=True)]

    return encode


def attention(dy: Any, model: Any) -> Model:
    """An encoder and a decoder with additive attention (Bahdanau, Cho and Bengio, 2015)."""
    random, targets = np.random.default_rng(0), 811
    encode, words = _encoder(dy, model, 57, 45), model.add_lookup_parameters((targets, 43))
    decoder = dy.VanillaLSTMBuilder(1, 43 + 90, 107, model)
    key, query = model.add_parameters((61, 90)), model.add_parameters((61, 107))
    scorer = model.add_parameters((1, 61))
    output, bias = model.add_parameters((targets, 107 + 90)), model.add_parameters(targets)

    def loss(pair: tuple[list[int], list[int]]) -> Any:
        encoded = encode(pair[0])
        memory = dy.concatenate_cols(encoded)
        keys, context = key * memory, encoded[-1]
        state, losses = decoder.initial_state(), []
        for before, word in zip([0, *pair[1]], pair[1], strict=False):
            state = state.add_input(dy.concatenate([words[before], context]))
            scores = scorer * dy.tanh(dy.colwise_add(keys, query * state.output()))
            context = memory * dy.softmax(dy.transpose(scores))
            context = dy.reshape(context, (90,))
            features = dy.concatenate([state.output(), context])
            losses.append(dy.pickneglogsoftmax(dy.affine_transform([bias, output, features]), word))
        return dy.esum(losses)

    return list(zip(_sentences(random, WORDS), _sentences(random, targets), strict=True)), loss


def parser(dy: Any, model: Any) -> Model:
    """Scores every pair of words as head and dependent (Kiperwasser and Goldberg, 2016)."""
    random, encode = np.random.default_rng(0), _encoder(dy, model, 75, 63)
    as_head, as_dependent = (model.add_parameters((83, 126)) for _ in range(2))
    bias, scorer = model.add_parameters(83), model.add_parameters((1, 83))

    def loss(example: tuple[list[int], list[int]]) -> Any:
        encoded, losses = encode(example[0]), []
        heads = [as_head * word for word in encoded]
        for word, gold in zip(encoded, example[1], strict=True):
            dependent = dy.affine_transform([bias, as_dependent, word])
            scores = [scorer * dy.tanh(head + dependent) for head in heads]
            losses.append(dy.pickneglogsoftmax(dy.concatenate(scores), gold))
        return dy.esum(losses)

    sentences = _sentences(random, WORDS)
    return [(s, random.integers(len(s), size=len(s)).tolist()) for s in sentences], loss


def crf(dy: Any, model: Any) -> Model:
    """A tagger whose loss is a linear-chain CRF's (Lample et al., 2016)."""
    random, tags, encode = np.random.default_rng(0), 13, _encoder(dy, model, 91, 71)
    output, bias = model.add_parameters((tags, 142)), model.add_parameters(tags)
    arriving = model.add_lookup_parameters((tags, tags))

    def loss(example: tuple[list[int], list[int]]) -> Any:
        emitted = [dy.affine_transform([bias, output, word]) for word in encode(example[0])]
        moves, gold = [arriving[tag] for tag in range(tags)], example[1]
        table = dy.concatenate_cols(moves)
        terms = [dy.pick(scores, tag) for scores, tag in zip(emitted, gold, strict=True)]
        terms += [dy.pick(moves[tag], before) for before, tag in itertools.pairwise(gold)]
        paths = emitted[0]
        for scores in emitted[1:]:
            paths = dy.logsumexp_dim(dy.colwise_add(table, paths), 0) + scores
        return dy.logsumexp_dim(paths, 0) - dy.esum(terms)

    sentences = _sentences(random, WORDS)
    return [(s, random.integers(tags, size=len(s)).tolist()) for s in sentences], loss


MODELS = {"attention": attention, "parser": parser, "crf": crf}

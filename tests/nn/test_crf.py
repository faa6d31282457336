"""The CRF against a list of all paths."""

import itertools

import numpy as np
import pytest
from closeness import assert_close
from layer_checks import kernel_calls, randomised, vectors

import plait
from plait import nn
from plait.testing import check_gradients

TAGS = 3
OUTSIDE, BEGIN, INSIDE = range(TAGS)


def chunks(previous, following):
    """As BIO, and a chunk has at least two words."""
    return following == INSIDE if previous == BEGIN else following != INSIDE or previous == INSIDE


def probabilities(crf, scores, allowed):
    w, found = crf.state_dict(), {}
    for path in itertools.product(range(TAGS), repeat=len(scores)):
        if allowed is None or all(allowed(*p) for p in itertools.pairwise([None, *path, None])):
            score = w["start"][path[0]] + w["end"][path[-1]]
            score += sum(row[tag] for row, tag in zip(scores, path, strict=True))
            score += sum(w["transitions"][pair] for pair in itertools.pairwise(path))
            found[path] = np.exp(float(score))
    return {path: weight / sum(found.values()) for path, weight in found.items() if weight}


@pytest.mark.parametrize("length", [1, 2, 5])
@pytest.mark.parametrize("allowed", [None, chunks])
@pytest.mark.parametrize("masked", [False, True])
def test_against_all_paths(length, allowed, masked):
    crf, scores = randomised(nn.CRF(TAGS, allowed)), vectors(length, TAGS, seed=length)
    if masked:  # With `chunks`, this leaves no way into INSIDE at the next position.
        scores[0, BEGIN] = -np.inf
    paths = probabilities(crf, scores, allowed)
    marginals = sum(chance * np.eye(TAGS)[list(path)] for path, chance in paths.items())
    with plait.Graph():
        assert_close([crf.loss(scores, path) for path in paths], -np.log(list(paths.values())))
        assert tuple(crf.decode(scores).tolist()) == max(paths, key=paths.get)
        assert_close(crf.marginals(list(scores)), marginals)

    gold, inputs = min(paths, key=paths.get), plait.Parameter(scores)
    with plait.Graph():
        gradients = plait.grad(crf.loss(inputs, gold))
    assert_close(gradients[inputs], marginals - np.eye(TAGS)[list(gold)])
    assert np.isfinite(gradients.norm())


@pytest.mark.parametrize("allowed", [None, chunks])
def test_gradients(allowed):
    crf, scores = randomised(nn.CRF(TAGS, allowed)), vectors(4, TAGS)
    check_gradients(crf.loss, scores, [OUTSIDE, BEGIN, INSIDE, OUTSIDE])
    check_gradients(lambda scores: plait.stack(crf.marginals(scores)), scores)


def test_a_long_sequence_keeps_its_precision():
    """With no transitions, each position is on its own."""
    scores = 50 + 5 * vectors(2000, TAGS)
    crf, inputs, best = nn.CRF(TAGS), plait.Parameter(scores), scores.argmax(1)
    with plait.Graph():
        loss, alone = crf.loss(inputs, best), plait.cross_entropy(inputs, best).sum()
        assert_close(loss, alone, 1e-4)
        assert_close(plait.grad(loss)[inputs], plait.grad(alone)[inputs], 1e-3)
        assert_close(plait.stack(crf.marginals(scores)), plait.softmax(scores), 1e-4)
        assert crf.decode(scores).tolist() == best.tolist()


def test_it_joins_the_graph_of_its_scores():
    crf = nn.CRF(TAGS, chunks)
    with plait.Graph():
        scores = plait.Parameter(vectors(3, TAGS)) * 1
    assert plait.grad(crf.loss(scores, [BEGIN, INSIDE, INSIDE]))[crf.transitions].numpy().any()


@pytest.mark.parametrize("allowed", [None, chunks])
@pytest.mark.parametrize("method", ["loss", "decode", "marginals"])
def test_examples_of_any_length_batch(method, allowed):
    crf = nn.CRF(TAGS, allowed)

    def call(scores):
        return getattr(crf, method)(scores, *[[OUTSIDE] * len(scores)] * (method == "loss"))

    lengths = list(range(1, 21))
    assert kernel_calls(call, TAGS, lengths * 3) <= 1.5 * kernel_calls(call, TAGS, [20])


@pytest.mark.parametrize(
    ("call", "complaint"),
    [
        (lambda crf: crf.decode([]), "scores for at least one position"),
        (lambda crf: crf.decode(np.ones((2, 4))), r"vectors of shape \(3,\), got \(4,\)"),
        (lambda crf: crf.decode(np.ones((1, 2, 3))), "one example"),
        (lambda crf: crf.decode(None), "a sequence of vectors"),
        (lambda crf: crf.loss(np.ones((2, 3)), [0]), "2 tags, one a position, got 1"),
        (lambda crf: crf.loss(np.ones((2, 3)), [0, -1]), "a tag from 0 to 2, got -1 at position 1"),
        (lambda crf: crf.loss(np.ones((1, 3)), ["O"]), "a tag that is an integer"),
        (lambda crf: crf.loss(np.ones((2, 3)), [0, 2]), r".* allowed\(0, 2\) is false"),
        (lambda crf: nn.CRF(3, [(0, 1)]), "a function of two tags"),
    ],
)
def test_mistakes(call, complaint):
    with pytest.raises((TypeError, ValueError, IndexError), match=rf"\[CRF\] expected {complaint}"):
        call(nn.CRF(TAGS, chunks))

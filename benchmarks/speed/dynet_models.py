"""The four models of the DyNet paper's benchmark (Neubig et al., 2017), at the paper's sizes.

They are written for one example, against DyNet's API as `dy`, so DyNet and plait run the same code.
Each builder gives the examples, and a function from one example to its loss.
"""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import corpora
from corpora import BOUNDARY

Model = tuple[list[Any], Callable[[Any], Any]]


def tree(dy: Any, model: Any, data: Path | None, width: int = 128) -> Model:
    """A Tree-LSTM (Tai, Socher and Manning, 2015) with a loss at every node."""

    def layers(count: int, inputs: int) -> list[tuple[Any, Any]]:
        return [
            (model.add_parameters(width), model.add_parameters((width, inputs)))
            for _ in range(count)
        ]

    corpus = corpora.trees(data)
    words = model.add_lookup_parameters((corpus.words, width))
    leaf, branch, forget = layers(3, width), layers(3, 2 * width), layers(2, width)
    output = model.add_parameters((5, width))

    def encode(node: corpora.Tree, losses: list[Any]) -> tuple[Any, Any]:
        if len(node) == 2:
            x, gates, children = words[node[1]], leaf, ()
        else:
            children = encode(node[1], losses), encode(node[2], losses)
            x, gates = dy.concatenate([children[0][0], children[1][0]]), branch
        input_gate, output_gate, candidate = [dy.affine_transform([b, w, x]) for b, w in gates]
        cell = dy.cmult(dy.logistic(input_gate), dy.tanh(candidate))
        for (b, w), (child, child_cell) in zip(forget, children):  # noqa: B905
            cell = cell + dy.cmult(dy.logistic(dy.affine_transform([b, w, child])), child_cell)
        state = dy.cmult(dy.logistic(output_gate), dy.tanh(cell))
        losses.append(dy.pickneglogsoftmax(output * state, node[0]))
        return state, cell

    def loss(example: corpora.Tree) -> Any:
        losses: list[Any] = []
        encode(example, losses)
        return dy.esum(losses)

    return corpus.examples, loss


def tagger(dy: Any, model: Any, data: Path | None, spell: bool = False) -> Model:
    """A bidirectional LSTM. With `spell`, a second one reads each rare word's characters."""
    corpus = corpora.tagged(data)
    words = model.add_lookup_parameters((corpus.words, 128))
    sentence_lstms = [dy.VanillaLSTMBuilder(1, 128, 50, model) for _ in range(2)]
    hidden, output = model.add_parameters((32, 100)), model.add_parameters((corpus.tags, 32))
    if spell:
        characters = model.add_lookup_parameters((corpus.characters, 20))
        word_lstms = [dy.VanillaLSTMBuilder(1, 20, 64, model) for _ in range(2)]

    def both_ways(lstms: list[Any], inputs: list[Any]) -> tuple[list[Any], list[Any]]:
        forward = lstms[0].initial_state().transduce(inputs)
        return forward, lstms[1].initial_state().transduce(inputs[::-1])

    def embed(word: int, spelling: list[int] | None) -> Any:
        if not (spell and spelling):
            return words[word]
        forward, backward = both_ways(word_lstms, [characters[c] for c in spelling])
        return dy.concatenate([forward[-1], backward[-1]])

    def loss(sentence: list[corpora.Token]) -> Any:
        inputs = [embed(word, spelling) for word, spelling, _ in sentence]
        forward, backward = both_ways(sentence_lstms, inputs)
        return dy.esum(
            [
                dy.pickneglogsoftmax(output * dy.tanh(hidden * dy.concatenate([a, b])), tag)
                for a, b, (_, _, tag) in zip(forward, backward[::-1], sentence, strict=True)
            ]
        )

    return corpus.examples, loss


def char_tagger(dy: Any, model: Any, data: Path | None) -> Model:
    return tagger(dy, model, data, spell=True)


def lm(dy: Any, model: Any, data: Path | None) -> Model:
    """An LSTM language model."""
    corpus = corpora.text(data)
    words = model.add_lookup_parameters((corpus.words, 128))
    lstm = dy.VanillaLSTMBuilder(1, 128, 256, model)
    weight, bias = model.add_parameters((corpus.words, 256)), model.add_parameters(corpus.words)

    def loss(sentence: list[int]) -> Any:
        states = lstm.initial_state().transduce([words[word] for word in [BOUNDARY, *sentence]])
        return dy.esum(
            [
                dy.pickneglogsoftmax(dy.affine_transform([bias, weight, state]), word)
                for state, word in zip(states, [*sentence, BOUNDARY], strict=True)
            ]
        )

    return corpus.examples, loss


MODELS = {"tree": tree, "tagger": tagger, "char_tagger": char_tagger, "lm": lm}

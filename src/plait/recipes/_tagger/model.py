"""The network: a character BiLSTM encodes each word, and two BiLSTM layers read the sentence.

A pretrained encoder, if there is one, adds its view of each word in its context.
"""

from collections.abc import Sequence
from random import Random

import numpy as np

import plait
from plait import nn
from plait.pretrained import Encoder
from plait.recipes._tagger.corpus import Example
from plait.recipes._tagger.vocabulary import Vocabulary

WORDS_AT_ONCE = 1000  # When tagging. More would take memory and save no time.
_DROPOUT = 0.2
_SMOOTHING = 0.1  # This share of each label is spread over all the tags.


class Context(nn.Module):
    """A pretrained encoder's state for each word of a sentence, projected to `width`."""

    def __init__(self, encoder: Encoder, width: int) -> None:
        self.encoder, self.project = encoder, nn.Linear(encoder.width, width)

    def __call__(self, words: list[str]) -> plait.Tensor:
        """A sentence that is too long for the encoder is read a part at a time."""
        encoder, parts, done = self.encoder, [], 0
        while done < len(words):
            part = encoder.encode_words(words[done : done + encoder.max_tokens], truncate=True)
            if not len(part):  # The next word is too long by itself.
                part = encoder(encoder.tokenize(words[done], truncate=True))[1:2]
            parts.append(part)
            done += len(part)
        return self.project(plait.concat(parts, axis=0))


class Network(nn.Module):
    """Written for one word and one sentence at a time. The graph does the batching."""

    def __init__(self, vocabulary: Vocabulary, width: int, encoder: Encoder | None = None) -> None:
        letter_width, spelling_width = width // 4, 3 * width // 8
        word_width = 2 * spelling_width
        self.vocabulary, self.width = vocabulary, width
        self.embed_letter = nn.Embedding(len(vocabulary.alphabet) + 1, letter_width)
        # "Clue" means feature. Saved models have this name in them.
        self.embed_clue = nn.Embedding(len(vocabulary.counts), word_width)
        # These start at zero: most features are too rare for training to undo a random start.
        self.embed_clue.weight.assign(np.zeros(self.embed_clue.weight.shape))
        self.speller = nn.LSTM(letter_width, spelling_width, bidirectional=True)
        self.context = Context(encoder, 2 * width) if encoder else None
        self.reader = nn.LSTM(word_width + (2 * width if encoder else 0), width, bidirectional=True)
        self.rereader = nn.LSTM(2 * width, width, bidirectional=True)
        self.head = nn.Linear(2 * width, len(vocabulary.tags))

    def encode(self, word: str, dropout_rng: Random | None) -> plait.Tensor:
        """A word's vector: its letters, read in both directions, plus its features' embeddings."""
        _, last_states = self.speller(map(self.embed_letter, self.vocabulary.letter_rows(word)))
        spelling = plait.concat([state[0] for state in last_states if state])
        features = map(self.embed_clue, self.vocabulary.feature_rows(word, dropout_rng))
        return plait.add_n([spelling, *features])

    def score(self, words: list[str], vectors: list[plait.Tensor]) -> plait.Tensor:
        """For one sentence, a row for each word with a score for each tag."""
        rows = plait.dropout(plait.stack(vectors), _DROPOUT)
        context = [self.context(words)] if self.context else []
        first = _read(self.reader, plait.concat([rows, *context], axis=1) if context else rows)
        return self.head(sum(context, first + _read(self.rereader, first)))

    def __call__(
        self, sentences: Sequence[list[str]], dropout_rng: Random | None = None
    ) -> list[plait.Tensor]:
        """Each sentence's scores. A word that recurs is encoded once, and its tensor shared."""
        distinct = dict.fromkeys(word for words in sentences for word in words)
        vectors = {word: self.encode(word, dropout_rng) for word in distinct}
        return [self.score(words, [vectors[word] for word in words]) for words in sentences]

    def loss(self, examples: list[Example], dropout_rng: Random) -> plait.Tensor:
        """The cross-entropy, summed over the words that have a tag."""
        scores = plait.concat(self([example.words for example in examples], dropout_rng), axis=0)
        tags = [tag for example in examples for tag in example.tags]
        if None in tags:
            scores = scores[[row for row, tag in enumerate(tags) if tag]]
        labels = self.vocabulary.tag_rows(filter(None, tags))
        against_label = plait.cross_entropy(scores, labels).sum()
        against_all = -plait.log_softmax(scores).mean(-1).sum()
        return (1 - _SMOOTHING) * against_label + _SMOOTHING * against_all

    def tag(self, sentences: Sequence[list[str]]) -> list[list[str]]:
        with plait.Graph(train=False, grad=False):
            # Record every sentence before reading any, so that they are computed together.
            best = [scores.argmax(-1) for scores in self(sentences)]
            return [[self.vocabulary.tags[row] for row in rows.tolist()] for rows in best]


def _read(reader: nn.LSTM, rows: plait.Tensor) -> plait.Tensor:
    states, _ = reader(rows)
    return plait.dropout(plait.stack(states), _DROPOUT)

import numpy as np
import plait
from plait import nn

letters, convolve = nn.Embedding(128, 16), nn.Conv1d(16, 32, window=3)
with plait.Graph():
    windows = convolve([letters(ord(letter)) for letter in "plait"])
    spelling = plait.stack(windows).max(0)  # Pooled over the positions.
assert len(windows) == 5 and spelling.shape == (32,)

attention = nn.MultiHeadAttention(16, heads=4)
xs, source = np.ones((3, 16)), np.ones((7, 16))
with plait.Graph():
    outputs = attention(xs, causal=True)  # Each sees itself and those before it.
    outputs = attention(xs, source, mask=[True] * 6 + [False])
    assert attention.weights(xs, source).shape == (4, 3, 7)  # Heads, queries, keys.

    memory = None
    for x in xs:  # A step at a time, with each key and value projected once.
        memory = attention.remember([x], memory)
        (output,) = attention([x], memory)

TAGS = ["O", "B", "I"]


def allowed(previous, following):  # None lies before the first tag, and after the last.
    return following != TAGS.index("I") or previous in (TAGS.index("B"), TAGS.index("I"))


crf = nn.CRF(len(TAGS), allowed)
scores = np.array([[0, 1, 2], [0, 1, 2], [2, 1, 0]], float)  # A row for each word.
with plait.Graph():
    loss = crf.loss(scores, [1, 2, 0])  # The negative log-probability of these tags.
    assert [TAGS[tag] for tag in crf.decode(scores).tolist()] == ["B", "I", "O"]
    assert crf.marginals(scores)[0][2].item() == 0

from pathlib import Path

Path("vectors.txt").write_text("the 0.1 0.2\ncat 0.3 0.4\ndog 0.5 0.6\n")

words = ["<unknown>", "cat", "the"]
vectors = nn.read_vectors("vectors.txt", words)  # A dict, of those words that the file has.
embed = nn.Embedding.from_vectors([vectors.get(word) for word in words])
assert np.allclose(embed(1), [0.3, 0.4])

import numpy as np
import plait
from plait import nn

letters, convolve = nn.Embedding(128, 16), nn.Conv1d(16, 32, window=3)
with plait.Graph():
    windows = convolve([letters(ord(letter)) for letter in "plait"])
    spelling = plait.stack(windows).max(0)  # Pooled over the positions.
assert len(windows) == 5 and spelling.shape == (32,)

class Autoencoder(nn.Module):
    def __init__(self):
        self.look, self.pool = nn.Conv2d(1, 8, window=3), nn.MaxPool2d(2)
        self.encode, self.decode = nn.Linear(4 * 4 * 8, 2 * 6), nn.Linear(6, 4 * 4 * 8)
        self.paint = nn.Conv2d(8, 1, window=3)

    def loss(self, image):  # Of shape (8, 8, 1).
        seen = self.pool(plait.relu(self.look(image)))
        mean, log_variance = plait.split(self.encode(seen.reshape(-1)), 2)
        code = mean + plait.exp(log_variance / 2) * plait.normal(6)
        small = plait.relu(self.decode(code)).reshape(4, 4, 8)
        scores = self.paint(plait.repeat(plait.repeat(small, 2, axis=0), 2, axis=1))
        divergence = (plait.exp(log_variance) + mean**2 - 1 - log_variance).sum() / 2
        return plait.binary_cross_entropy(scores, image).sum() + divergence


plait.seed(0)
model, bars = Autoencoder(), [np.tile(row[:, None, None], (1, 8, 1)) for row in np.eye(8)]
optimizer = plait.optim.Adam(model.parameters(), lr=0.01)
for _ in range(300):
    with plait.Graph():
        loss = plait.add_n([model.loss(image) for image in bars]) / len(bars)
        optimizer.step(plait.grad(loss))
assert loss.item() < 12  # Ignoring the code would cost 24.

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

layers = [nn.TransformerEncoderLayer(16, heads=4) for _ in range(2)]
with plait.Graph():
    states = np.ones((5, 16))
    for layer in layers:
        states = layer(states)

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

import plait
from plait import nn


class Tagger(nn.Module):
    def __init__(self, words, tags, width=16):
        self.embed = nn.Embedding(words, width)
        self.lstm = nn.LSTM(width, width, bidirectional=True)
        self.head = nn.Linear(2 * width, tags)

    def __call__(self, sentence):
        outputs, _ = self.lstm([self.embed(word) for word in sentence])
        return [self.head(output) for output in outputs]

    def loss(self, sentence, tags):
        return plait.add_n(map(plait.cross_entropy, self(sentence), tags))


plait.seed(0)
model = Tagger(words=10, tags=3)
optimizer = plait.optim.Adam(model.parameters(), lr=0.02, clip=5)
batch = [([1, 2, 3], [0, 1, 2]), ([4, 2], [0, 2])]
for _ in range(50):
    with plait.Graph():
        loss = plait.add_n([model.loss(sentence, tags) for sentence, tags in batch])
        optimizer.step(plait.grad(loss))

with plait.Graph(train=False, grad=False):
    assert plait.stack(model([4, 2])).argmax(-1).tolist() == [0, 2]

model.embed.freeze()  # A whole module.
model.head.bias.requires_grad = False  # One parameter.
model.unfreeze()

grouped = plait.optim.AdamW(
    [
        {"params": model.embed.parameters(), "weight_decay": 0},
        {"params": model.lstm.parameters(), "lr": 1e-4},
        {"params": model.head.parameters()},
    ],
    lr=1e-3,
)
grouped.lr = 5e-4
assert grouped.groups[1].lr == 5e-5

schedule = plait.optim.CosineDecay(0.02, steps=1000, warmup=100)
optimizer.lr = schedule(optimizer.steps)  # Before each step.

plait.save(model, "tagger.safetensors")
plait.load(Tagger(words=10, tags=3), "tagger.safetensors")

checkpoint = {"model": model, "optimizer": optimizer, "epoch": 3, "words": ["the", "cat"]}
plait.save(checkpoint, "checkpoint.safetensors")

resumed = {"model": model, "optimizer": optimizer, "epoch": None}
plait.load(resumed, "checkpoint.safetensors")
assert resumed["epoch"] == 3

report = plait.load(Tagger(words=10, tags=5), "tagger.safetensors", strict=False)
assert report.mismatched == ["head.weight", "head.bias"]
assert report.missing == report.unused == []

import signal
import sys


def save_and_exit(number, frame):
    plait.save({"model": model, "optimizer": optimizer}, "checkpoint.safetensors")
    sys.exit(1)


signal.signal(signal.SIGTERM, save_and_exit)

plait.testing.check_gradients(model.loss, [1, 2, 3], [0, 1, 2])

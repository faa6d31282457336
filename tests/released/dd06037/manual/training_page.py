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

schedule = plait.optim.CosineDecay(0.02, steps=1000, warmup=100)
optimizer.lr = schedule(optimizer.steps)  # Before each step.

plait.save(model, "tagger.safetensors")
plait.load(Tagger(words=10, tags=3), "tagger.safetensors")

plait.save({"model": model, "optimizer": optimizer}, "checkpoint.safetensors")
plait.load({"model": model, "optimizer": optimizer}, "checkpoint.safetensors")
plait.load({"model": model}, "checkpoint.safetensors")  # A dict may ask for only a part.

plait.testing.check_gradients(model.loss, [1, 2, 3], [0, 1, 2])

import plait
from plait import nn


class TreeNet(nn.Module):
    def __init__(self, words, width):
        self.embed = nn.Embedding(words, width)
        self.join = nn.Linear(2 * width, width)
        self.head = nn.Linear(width, 2)

    def encode(self, tree):  # One example, plain recursion.
        if isinstance(tree, int):
            return self.embed(tree)
        return plait.tanh(self.join(plait.concat([self.encode(child) for child in tree])))

    def __call__(self, tree):
        return self.head(self.encode(tree))


examples = [((1, (2, 3)), 0), (((4, 5), (6, 7)), 1), (8, 1)]
model = TreeNet(words=10, width=32)
optimizer = plait.optim.Adam(model.parameters(), lr=0.01)
for _ in range(20):
    with plait.Graph():  # Nothing runs until a value is needed, and then it runs in batches.
        loss = plait.add_n([plait.cross_entropy(model(tree), label) for tree, label in examples])
        optimizer.step(plait.grad(loss))

trees = [tree for tree, _ in examples]
print(plait.map(lambda tree: model(tree).argmax().item(), trees, threads=2))  # [0, 1, 1]
plait.save(model, "model.safetensors")

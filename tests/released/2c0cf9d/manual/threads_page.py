from concurrent.futures import ThreadPoolExecutor

import plait
from plait import nn

model = nn.Linear(3, 2)


def predict(batch):
    with plait.Graph(train=False, grad=False):
        return plait.stack([model(x) for x in batch]).argmax(-1).tolist()


batches = [[[1, 0, 0], [0, 1, 0]], [[0, 0, 1], [1, 1, 0]]]
with ThreadPoolExecutor(2) as threads:
    labels = list(threads.map(predict, batches))

optimizer = plait.optim.SGD(model.parameters(), lr=0.1)  # Or hogwild=True.


def gradients(batch):
    with plait.Graph():
        return plait.grad(plait.add_n([plait.cross_entropy(model(x), 0) for x in batch]))


with ThreadPoolExecutor(2) as threads:
    list(threads.map(lambda batch: optimizer.step(gradients(batch)), batches))

with ThreadPoolExecutor(2) as threads:
    optimizer.step(sum(threads.map(gradients, batches)))

def steps_to_shrink(start):
    x, steps = plait.tensor(start), 0
    while x.item() > 1:
        x, steps = x / 2, steps + 1
    return steps


assert plait.map(steps_to_shrink, [8.0, 1.0, 100.0], batch=64, threads=2) == [3, 0, 7]

import itertools

for steps in plait.imap(steps_to_shrink, itertools.count(1.0)):
    if steps == 10:
        break

def loss_of(x):
    scores = model(x)
    return plait.cross_entropy(scores, scores.argmax().item())


examples = [[n, 1, 0] for n in range(100)]
losses = plait.map(loss_of, examples, batch=len(examples), grad=True)
optimizer.step(plait.grad(plait.add_n(losses)))

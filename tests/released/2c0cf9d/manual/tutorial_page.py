import operator
import random

import plait
from plait import nn

GATES = {"and": operator.and_, "or": operator.or_, "xor": operator.xor}
random.seed(0)
plait.seed(0)


def make_formula(depth):
    if depth == 0 or random.random() < 0.2:
        return random.randint(0, 1)
    return random.choice(list(GATES)), make_formula(depth - 1), make_formula(depth - 1)


def truth(formula):
    if isinstance(formula, int):
        return formula
    gate, left, right = formula
    return GATES[gate](truth(left), truth(right))

class Evaluator(nn.Module):
    def __init__(self, width=32):
        self.bits = nn.Embedding(2, width)
        self.gates = {gate: nn.Linear(2 * width, width) for gate in GATES}
        self.head = nn.Linear(width, 2)

    def encode(self, formula):
        if isinstance(formula, int):
            return self.bits(formula)
        gate, left, right = formula
        return plait.tanh(self.gates[gate](plait.concat([self.encode(left), self.encode(right)])))

    def __call__(self, formula):
        return self.head(self.encode(formula))


model = Evaluator()
print(model(("and", 1, 0)))  # Two scores: for false, and for true.

formulas = [make_formula(4) for _ in range(100)]
with plait.Graph() as graph:
    scores = [model(formula) for formula in formulas]
print(scores[0].numpy())
nodes, calls = graph.stats()
assert calls < nodes / 20

def gradients_for(batch):
    with plait.Graph():
        losses = [plait.cross_entropy(model(formula), truth(formula)) for formula in batch]
        return plait.grad(plait.add_n(losses) / len(batch))


optimizer = plait.optim.Adam(model.parameters(), lr=0.01, clip=1)
batches = [[make_formula(3) for _ in range(32)] for _ in range(600)]
for batch in batches:
    optimizer.step(gradients_for(batch))

def predict(formula):
    return model(formula).argmax().item()


deeper = [make_formula(5) for _ in range(500)]
guesses = plait.map(predict, deeper, threads=2)
right = sum(guess == truth(formula) for guess, formula in zip(guesses, deeper, strict=True))
print(f"{right} of 500 right, on deeper formulas than it was trained on")
assert right > 450

plait.save(model, "evaluator.safetensors")
plait.load(Evaluator(), "evaluator.safetensors")

from concurrent.futures import ThreadPoolExecutor

with ThreadPoolExecutor(2) as threads:
    optimizer.step(sum(threads.map(gradients_for, batches[:2])) / 2)

optimizer = plait.distribute(optimizer)
for batch in plait.cluster.shard(batches[:10]):
    optimizer.step(gradients_for(batch))

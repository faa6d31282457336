import numpy as np
import plait
from plait import cluster

model = plait.nn.Linear(3, 1)
optimizer = plait.distribute(plait.optim.SGD(model.parameters(), lr=0.1))
batches = np.random.default_rng(0).normal(size=(100, 8, 3))
for batch in cluster.shard(batches):
    with plait.Graph():
        errors = [model(x) - x.sum() for x in batch]
        optimizer.step(plait.grad(plait.add_n([(e * e).sum() for e in errors]) / len(batch)))
if cluster.rank() == 0:
    plait.save(model, "model.safetensors")

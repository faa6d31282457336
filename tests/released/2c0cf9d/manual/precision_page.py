import numpy as np
import plait

model = plait.nn.Linear(256, 256)
small = plait.quantize(model)

x = np.ones(256)
print(model(x)[:3], small(x)[:3])  # Close, but not equal.

plait.save(small, "small.safetensors")

loaded = plait.quantize(plait.nn.Linear(256, 256))
plait.load(loaded, "small.safetensors")

optimizer = plait.optim.Adam(model.parameters())
with plait.Graph(precision="bfloat16"):
    optimizer.step(plait.grad(model(x).sum()))

outputs = plait.map(lambda x: model(x).numpy(), [x, -x], precision="bfloat16")

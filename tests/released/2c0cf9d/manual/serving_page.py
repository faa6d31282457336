import asyncio

import plait
from plait import nn

model = nn.Linear(3, 2)


def predict(features):
    return model(features).argmax().item()


with plait.Batcher(predict, max_batch=64, max_queue=1024) as batcher:
    label = batcher([1, 0, 0])  # From any thread.


async def main():
    async with plait.Batcher(predict) as batcher:
        return await asyncio.gather(*(batcher.acall([n, 0, 0]) for n in range(100)))


labels = asyncio.run(main())

stats = batcher.stats()
assert (stats.queued, stats.completed, stats.largest_batch) == (0, 1, 1)

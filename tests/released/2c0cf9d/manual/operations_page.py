import numpy as np
import plait

experts = plait.nn.Embedding(4, 8)
with plait.Graph() as graph:
    scores = plait.tensor([0.1, 2.0, -1.0, 1.5]) + 0.1 * plait.normal(4)
    values, indices = plait.topk(scores, 2)
    mixture = plait.softmax(values) @ experts(indices)
    action = plait.categorical(scores)  # Drawn with the probabilities softmax(scores).
    surprise = plait.cross_entropy(scores, action)
assert graph.stats().nodes == 0

states = plait.tensor(np.eye(3))  # A row for each node.
senders, receivers = [0, 1, 2, 2], [1, 0, 0, 1]

scores = (states[senders] * states[receivers]).sum(axis=1, keepdims=True)
weights = plait.segment_softmax(scores, receivers, 3)  # They sum to 1 for each receiver.
received = plait.segment_sum(weights * states[senders], receivers, 3)
assert received.tolist() == [[0, 0.5, 0.5], [0.5, 0, 0.5], [0, 0, 0]]

scores = plait.tensor([[2.0, 0.0, -np.inf], [0.0, 1.0, 0.0]])

plait.cross_entropy(scores, [0, 1], label_smoothing=0.1)
plait.cross_entropy(scores, [[0.9, 0.1, 0.0], [0.2, 0.6, 0.2]])  # Soft targets are floats.
assert plait.cross_entropy(scores, [0, -100], ignore_index=-100)[1].item() == 0

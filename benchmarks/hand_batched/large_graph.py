"""Classifying the nodes of one large random graph: `segment_sum` against PyTorch's `index_add`."""

import numpy as np
import torch
from turns import Side, linear, new_parser, race, torch_step, torch_weights

import plait
from plait import nn

WIDTH, CLASSES, STEPS = 64, 7, 20


def main() -> None:
    parser = new_parser(__doc__)
    parser.add_argument("--nodes", type=int, default=3000)
    parser.add_argument("--edges", type=int, default=15_000)
    args = parser.parse_args()
    random = np.random.default_rng(0)
    features = random.standard_normal((args.nodes, WIDTH), np.float32)
    arrays = [features, *random.integers(args.nodes, size=(2, args.edges))]
    arrays.append(random.integers(CLASSES, size=args.nodes))

    plait.seed(0)
    model = nn.Module()
    model.layers = [nn.Linear(WIDTH, WIDTH) for _ in range(3)]
    model.output = nn.Linear(WIDTH, CLASSES)
    weights = torch_weights(model)
    ours, theirs = (
        plait.optim.Adam(model.parameters()),
        torch.optim.Adam(weights.values(), fused=True),
    )

    def plait_train(graph: list[plait.Tensor]) -> float:
        states, senders, receivers, labels = graph
        with plait.Graph():
            for layer in model.layers:
                received = plait.segment_sum(states[senders], receivers, len(states))
                states = plait.relu(layer(states + received))
            loss = plait.cross_entropy(model.output(states), labels).mean()
            ours.step(plait.grad(loss))
        return loss.item()

    def torch_train(graph: list[torch.Tensor]) -> float:
        states, senders, receivers, labels = graph
        for number in range(len(model.layers)):
            total = states.index_add(0, receivers, states.index_select(0, senders))
            states = linear(weights, f"layers.{number}", total).relu()
        scores = linear(weights, "output", states)
        return torch_step(theirs, torch.nn.functional.cross_entropy(scores, labels))

    sides = {
        "plait": Side(plait_train, [list(map(plait.tensor, arrays))] * STEPS),
        "torch": Side(torch_train, [list(map(torch.from_numpy, arrays))] * STEPS),
    }
    race(sides, STEPS, "Steps", args)


if __name__ == "__main__":
    main()

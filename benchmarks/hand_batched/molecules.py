"""examples/molecules.py, against the same network in PyTorch on each batch joined into one graph.

Training shuffles the molecules, so a batch is joined anew for each step. PyTorch is also timed
with every batch joined beforehand.
"""

import random
from pathlib import Path

import numpy as np
import torch
from turns import Side, linear, load_example, new_parser, race, torch_step, torch_weights

import plait

example = load_example("molecules.py")


def joined(batch: list[tuple]) -> tuple[torch.Tensor, ...]:
    """One graph of all the atoms, with the number of each atom's molecule, and the targets."""
    atoms, bonds, senders, receivers, targets = zip(*batch, strict=True)
    sizes = [len(each) for each in atoms]
    shifts = np.repeat(np.cumsum([0, *sizes[:-1]]), [len(each) for each in bonds])
    arrays = [np.concatenate(atoms), np.concatenate(bonds)]
    arrays += [np.concatenate(senders) + shifts, np.concatenate(receivers) + shifts]
    arrays += [np.repeat(np.arange(len(batch)), sizes), np.float32(targets)]
    return tuple(map(torch.from_numpy, arrays))


def torch_trainer(model):
    weights = torch_weights(model)
    optimizer = torch.optim.Adam(weights.values(), fused=True)

    def step(graph: tuple[torch.Tensor, ...]) -> float:
        atoms, bonds, senders, receivers, owners, targets = graph
        states, bonds = linear(weights, "atoms", atoms), linear(weights, "bonds", bonds)
        for number in range(len(model.rounds)):
            sent = linear(weights, f"rounds.{number}.message", states).index_select(0, senders)
            received = torch.zeros_like(states).index_add_(0, receivers, (sent + bonds).relu())
            both = torch.cat([states, received], 1)
            states = states + linear(weights, f"rounds.{number}.update", both).tanh()
        pooled = torch.zeros(len(targets), states.shape[1]).index_add_(0, owners, states)
        guesses = linear(weights, "output", linear(weights, "hidden", 0.1 * pooled).relu())
        return torch_step(optimizer, torch.nn.functional.mse_loss(guesses[:, 0], targets))

    return step


def main() -> None:
    parser = new_parser(__doc__)
    parser.add_argument("file", type=Path, help="ESOL's delaney-processed.csv")
    args = parser.parse_args()
    molecules = example.read_molecules(args.file)
    random.Random(0).shuffle(molecules)
    batches = [molecules[start : start + 32] for start in range(0, len(molecules), 32)]
    arrays = [[(*map(np.array, each[:-1]), each.target) for each in batch] for batch in batches]

    plait.seed(0)
    model = example.Network(features=molecules[0].atoms.shape[1])
    with plait.Graph() as graph:
        plait.add_n([model.loss(molecule) for molecule in batches[0]]).item()
    print(f"A batch's forward pass takes {graph.stats().kernel_calls} kernel calls.\n")

    optimizer, torch_train = plait.optim.Adam(model.parameters()), torch_trainer(model)
    sides = {
        "plait": Side(lambda batch: example.train_step(model, optimizer, batch), batches),
        "torch": Side(lambda batch: torch_train(joined(batch)), arrays),
        "torch, joined beforehand": Side(torch_trainer(model), list(map(joined, arrays))),
    }
    race(sides, len(molecules), "Molecules", args)


if __name__ == "__main__":
    main()

"""Learn the energy of small molecules from the forces on their atoms.

A force is minus the energy's gradient at an atom's position, so the loss holds a gradient, and
training needs the gradient of that. The data come from Morse potentials between two kinds of atoms.
The network is written for one molecule, in the manner of SchNet (Schütt and others, 2017).
"""

import argparse
import math
import statistics
from typing import NamedTuple

import numpy as np

import plait
from plait import nn

# By the kinds of two atoms: the depth of their well, and the distance at which it lies.
DEPTHS, LENGTHS = np.array([[1.0, 0.7], [0.7, 0.4]]), np.array([[1.3, 1.15], [1.15, 1.0]])
STIFFNESS = 1.5
CENTRES = plait.tensor(np.linspace(0.6, 4.0, 24))  # Of the Gaussians that describe a distance.


class Molecule(NamedTuple):
    kinds: np.ndarray
    positions: np.ndarray
    senders: np.ndarray  # The two atoms of each pair, in each direction.
    receivers: np.ndarray
    energy: float
    forces: np.ndarray


def random_molecule(draw: np.random.Generator) -> Molecule:
    """It has 3 to 10 atoms. Each is put beside an earlier one, and not too near any."""
    kinds, placed = draw.integers(2, size=draw.integers(3, 11)), [np.zeros(3)]
    while len(placed) < len(kinds):
        direction = draw.normal(size=3)
        step = draw.uniform(0.95, 1.5) * direction / np.linalg.norm(direction)
        candidate = placed[draw.integers(len(placed))] + step
        if np.linalg.norm(candidate - placed, axis=1).min() > 0.95:
            placed.append(candidate)
    positions = np.array(placed)
    senders, receivers = np.nonzero(~np.eye(len(kinds), dtype=bool))
    pairs, gaps = (kinds[senders], kinds[receivers]), positions[receivers] - positions[senders]
    distances = np.linalg.norm(gaps, axis=1)
    decay = np.exp(-STIFFNESS * (distances - LENGTHS[pairs]))
    energy = (DEPTHS[pairs] * (decay**2 - 2 * decay)).sum() / 2
    pushes = 2 * STIFFNESS * DEPTHS[pairs] * (decay**2 - decay) / distances
    forces = np.zeros_like(positions)
    np.add.at(forces, receivers, pushes[:, None] * gaps)
    return Molecule(kinds, positions, senders, receivers, float(energy), forces)


class Interaction(nn.Module):
    """Each atom hears from the others, through a filter that depends on their distance."""

    def __init__(self, width: int) -> None:
        self.filter = nn.Linear(len(CENTRES), width)
        self.message, self.update = nn.Linear(width, width), nn.Linear(width, width)

    def __call__(
        self, molecule: Molecule, states: plait.Tensor, nearness: plait.Tensor
    ) -> plait.Tensor:
        messages = self.message(states)[molecule.senders] * self.filter(nearness)
        received = plait.segment_sum(messages, molecule.receivers, len(states))
        return states + self.update(plait.silu(0.3 * received * states))


class ForceField(nn.Module):
    def __init__(self, width: int = 32, rounds: int = 2) -> None:
        self.embed = nn.Embedding(len(DEPTHS), width)
        self.rounds = [Interaction(width) for _ in range(rounds)]
        self.output = nn.Linear(width, 1)

    def energy(self, molecule: Molecule, positions: plait.Tensor) -> plait.Tensor:
        gaps = positions[molecule.receivers] - positions[molecule.senders]
        distances = plait.norm(gaps, axis=1, keepdims=True)
        nearness = plait.exp(-12.0 * plait.square(distances - CENTRES))
        states = self.embed(molecule.kinds)
        for interaction in self.rounds:
            states = interaction(molecule, states, nearness)
        return self.output(states).sum()

    def __call__(self, molecule: Molecule) -> tuple[plait.Tensor, plait.Tensor]:
        """The energy, and the force on each atom."""
        positions = plait.tensor(molecule.positions)
        energy = self.energy(molecule, positions)
        return energy, -plait.grad(energy, wrt=[positions], create_graph=True)[positions]

    def loss(self, molecule: Molecule) -> plait.Tensor:
        energy, forces = self(molecule)
        error_per_atom = (energy - molecule.energy) / len(forces)
        return plait.square(forces - molecule.forces).mean() + 0.1 * plait.square(error_per_atom)


def train_step(model: ForceField, optimizer: plait.optim.Optimizer, batch: list[Molecule]) -> float:
    with plait.Graph():
        loss = plait.add_n([model.loss(molecule) for molecule in batch]) / len(batch)
        optimizer.step(plait.grad(loss))
    return loss.item()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=600)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()

    plait.seed(args.seed)
    draw = np.random.default_rng(args.seed)
    held_out = [random_molecule(draw) for _ in range(100)]
    model = ForceField()
    optimizer = plait.optim.Adam(model.parameters(), clip=1)
    schedule = plait.optim.CosineDecay(1e-2, steps=args.steps)
    while optimizer.steps < args.steps:
        optimizer.lr = schedule(optimizer.steps)
        train_step(model, optimizer, [random_molecule(draw) for _ in range(8)])

    def squared_error(molecule: Molecule) -> float:
        return float(plait.square(model(molecule)[1] - molecule.forces).mean())

    error = math.sqrt(statistics.fmean(plait.map(squared_error, held_out, grad=True)))
    size = math.sqrt(statistics.fmean((molecule.forces**2).mean() for molecule in held_out))
    print(
        f"root mean square error of the forces on {len(held_out)} held-out molecules: "
        f"{error:.3f}, against {size:.3f} for always guessing zero"
    )


if __name__ == "__main__":
    main()

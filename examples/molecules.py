"""Train a message-passing network to predict a property of molecules, such as their solubility.

It reads a CSV file with a column of SMILES and a column of numbers, and needs RDKit
(`pip install rdkit`). The network is written for one molecule, with a row for each atom.
"""

import argparse
import csv
import math
import random
import statistics
import sys
from pathlib import Path
from typing import NamedTuple

import numpy as np
from rdkit import Chem

import plait
from plait import nn

ELEMENTS = ["C", "N", "O", "F", "P", "S", "Cl", "Br", "I"]
BONDS = ["SINGLE", "DOUBLE", "TRIPLE", "AROMATIC"]
SOLUBILITY = "measured log solubility in mols per litre"  # The column's name in ESOL.


class Molecule(NamedTuple):
    atoms: plait.Tensor  # A row of features for each atom.
    bonds: plait.Tensor  # A row for each bond, in each direction.
    senders: plait.Tensor  # The atoms at the two ends of each of those.
    receivers: plait.Tensor
    target: float


def as_molecule(smiles: str, target: float) -> Molecule:
    parsed = Chem.MolFromSmiles(smiles)
    if parsed is None or not parsed.GetNumAtoms() or not math.isfinite(target):
        raise ValueError(f"expected SMILES and a finite number, got {smiles[:40]!r} and {target}")
    atoms = [
        [atom.GetSymbol() == element for element in ELEMENTS]
        + [atom.GetDegree() / 2, atom.GetTotalNumHs() / 2, atom.GetFormalCharge()]
        + [atom.GetIsAromatic(), atom.IsInRing()]
        for atom in parsed.GetAtoms()
    ]
    kinds = [[bond.GetBondType().name == kind for kind in BONDS] for bond in parsed.GetBonds()]
    starts = [bond.GetBeginAtomIdx() for bond in parsed.GetBonds()]
    ends = [bond.GetEndAtomIdx() for bond in parsed.GetBonds()]
    return Molecule(
        plait.tensor(atoms, float),
        plait.tensor(np.reshape(kinds + kinds, (-1, len(BONDS))), float),
        plait.tensor(starts + ends, int),
        plait.tensor(ends + starts, int),
        target,
    )


def read_molecules(path: Path, column: str = SOLUBILITY) -> list[Molecule]:
    lines = path.read_text(encoding="utf-8-sig").split("\n")
    rows = csv.reader(lines, delimiter=max(",;\t", key=lines[0].count), skipinitialspace=True)
    names = [name.strip().lower() for name in next(rows)]
    if names.count("smiles") != 1 or names.count(column.lower()) != 1:
        raise ValueError(f"expected a first line that names 'smiles' and {column!r}, once each")
    molecules = []
    for row in filter(any, rows):
        try:
            if len(row) != len(names):
                raise ValueError(f"expected {len(names)} columns, got {len(row)}")
            fields = dict(zip(names, row, strict=True))
            molecules.append(as_molecule(fields["smiles"].strip(), float(fields[column.lower()])))
        except ValueError as error:
            raise ValueError(f"line {rows.line_num}: {error}") from None
    return molecules


class Round(nn.Module):
    """Each atom hears from its neighbours once, in the manner of Gilmer and others (2017)."""

    def __init__(self, width: int) -> None:
        self.message = nn.Linear(width, width)
        self.update = nn.Linear(2 * width, width)

    def __call__(
        self, molecule: Molecule, states: plait.Tensor, bonds: plait.Tensor
    ) -> plait.Tensor:
        messages = plait.relu(self.message(states)[molecule.senders] + bonds)
        received = plait.segment_sum(messages, molecule.receivers, len(states))
        return states + plait.tanh(self.update(plait.concat([states, received], axis=1)))


class Network(nn.Module):
    def __init__(self, features: int, width: int = 64, rounds: int = 3) -> None:
        self.atoms, self.bonds = nn.Linear(features, width), nn.Linear(len(BONDS), width)
        self.rounds = [Round(width) for _ in range(rounds)]
        self.hidden, self.output = nn.Linear(width, width), nn.Linear(width, 1)

    def __call__(self, molecule: Molecule) -> plait.Tensor:
        states, bonds = self.atoms(molecule.atoms), self.bonds(molecule.bonds)
        for one_round in self.rounds:
            states = one_round(molecule, states, bonds)
        # The factor keeps the sum over a typical molecule's atoms near the size of one state.
        return self.output(plait.relu(self.hidden(0.1 * states.sum(axis=0))))

    def loss(self, molecule: Molecule) -> plait.Tensor:
        return plait.square(self(molecule) - molecule.target)


def train_step(model: Network, optimizer: plait.optim.Optimizer, batch: list[Molecule]) -> float:
    with plait.Graph():
        loss = plait.add_n([model.loss(molecule) for molecule in batch]) / len(batch)
        optimizer.step(plait.grad(loss))
    return loss.item()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", type=Path)
    parser.add_argument("--column", default=SOLUBILITY, help="the column to predict")
    parser.add_argument("--epochs", type=int, default=60)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    try:
        molecules = read_molecules(args.file, args.column)
    except UnicodeDecodeError as error:
        sys.exit(f"{args.file}: expected UTF-8 text: {error}")
    except (OSError, ValueError, csv.Error) as error:
        sys.exit(f"{args.file}: {getattr(error, 'strerror', error)}")
    if len(molecules) < 2:
        sys.exit(f"{args.file}: expected at least two molecules, got {len(molecules)}")

    plait.seed(args.seed)
    random.seed(args.seed)
    random.shuffle(molecules)
    cut = math.ceil(len(molecules) / 10)
    held_out, training = molecules[:cut], molecules[cut:]
    model = Network(features=training[0].atoms.shape[1])
    optimizer = plait.optim.Adam(model.parameters())
    for epoch in range(args.epochs):
        optimizer.lr = 2e-3 * (1 - epoch / args.epochs)
        random.shuffle(training)
        for start in range(0, len(training), 32):
            train_step(model, optimizer, training[start : start + 32])

    errors = plait.map(lambda molecule: model.loss(molecule).item(), held_out)
    mean = statistics.fmean(molecule.target for molecule in training)
    guesses = [(molecule.target - mean) ** 2 for molecule in held_out]
    print(
        f"root mean square error on {cut} held-out molecules: "
        f"{statistics.fmean(errors) ** 0.5:.2f}, "
        f"against {statistics.fmean(guesses) ** 0.5:.2f} for always guessing the mean"
    )


if __name__ == "__main__":
    main()

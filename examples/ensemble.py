"""Train several models at once on threads, then query them in turns, each in a graph of its own."""

import argparse
from concurrent.futures import ThreadPoolExecutor

import numpy as np
from speller import ALPHABET, END, Speller, library_names

import plait


class Member:
    """One model's progress through one name. Its graph stays alive between turns."""

    def __init__(self, model: Speller) -> None:
        self.model, self.state = model, None
        self.graph = plait.Graph(train=False, grad=False)

    def read(self, letter: str) -> np.ndarray:
        """The probabilities of the next letter."""
        with self.graph:
            scores, self.state = self.model.step(letter, self.state)
            return plait.softmax(scores).numpy()


def chances(models: list[Speller], name: str) -> list[list[float]]:
    """For each letter, the probability that each model gave it."""
    members = [Member(model) for model in models]
    return [
        [member.read(letter)[ALPHABET.index(following)] for member in members]
        for letter, following in zip(END + name, name + END, strict=True)
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=100, help="how long to train each model")
    args = parser.parse_args()

    plait.seed(0)
    names = library_names()
    held_out, training = names[:100], names[100:]
    models = [Speller() for _ in range(4)]
    with ThreadPoolExecutor() as threads:
        list(threads.map(lambda model: model.learn(training, args.steps), models))

    given = np.concatenate([chances(models, name) for name in held_out])
    for number, column in enumerate(given.T, start=1):
        print(f"model {number}: {-np.log2(column).mean():.2f} bits a letter")
    print(f"ensemble: {-np.log2(given.mean(axis=1)).mean():.2f} bits a letter")


if __name__ == "__main__":
    main()

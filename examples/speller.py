"""A language model: an LSTM learns the lines of a text letter by letter, and then writes its own.

Without a file, it learns the names in Python's library. serve.py and ensemble.py use it too.
"""

import argparse
import importlib
import math
import random
import string
import sys
import textwrap

import plait
from plait import nn

END = "\n"  # It stands before a line, and after it.
ALPHABET = END + "_" + string.ascii_lowercase
LONGEST = 200  # Longer lines are wrapped.
State = tuple[plait.Tensor, plait.Tensor]


def library_names() -> list[str]:
    modules = ["builtins", "os", "math", "itertools", "operator", "socket", "sys", "time"]
    names = {name.lower() for module in modules for name in dir(importlib.import_module(module))}
    usable = sorted(name for name in names if set(name) <= set(ALPHABET[1:]))
    return random.Random(0).sample(usable, len(usable))


def lines_of(path: str) -> list[str]:
    with open(path, "rb") as file:
        parts = [textwrap.wrap(line.strip(), LONGEST) for line in plait.io.read_lines(file)]
    lines = [line for part in parts for line in part]
    if len(lines) < 2:
        raise ValueError(f"{path}: expected at least two lines of text, got {len(lines)}")
    return random.Random(0).sample(lines, len(lines))


class Speller(nn.Module):
    def __init__(self, alphabet: str = ALPHABET, width: int = 96) -> None:
        self.alphabet = alphabet
        self.embed = nn.Embedding(len(alphabet), width)
        self.cell = nn.LSTMCell(width, width)
        self.head = nn.Linear(width, len(alphabet))

    def step(self, letter: str, state: State | None) -> tuple[plait.Tensor, State]:
        """The scores of the letter after this one, and the next state."""
        state = self.cell(self.embed(self.alphabet.index(letter)), state)
        return self.head(state[0]), state

    def loss(self, line: str) -> plait.Tensor:
        state, losses = None, []
        for letter, following in zip(END + line, line + END, strict=True):
            scores, state = self.step(letter, state)
            losses.append(plait.cross_entropy(scores, self.alphabet.index(following)))
        return plait.add_n(losses)

    def learn(self, lines: list[str], steps: int) -> None:
        optimizer = plait.optim.Adam(self.parameters(), lr=0.01)
        for _ in range(steps):
            with plait.Graph():
                batch = random.choices(lines, k=32)
                optimizer.step(plait.grad(plait.add_n([self.loss(line) for line in batch])))

    def write(self) -> str:
        """A random line. With this noise added, the best score is a draw from the softmax."""
        line, (scores, state) = "", self.step(END, None)
        while len(line) < LONGEST:
            noise = -plait.log(-plait.log(plait.uniform(scores.shape)))
            if (letter := self.alphabet[(scores + noise).argmax().item()]) == END:
                break
            line += letter
            scores, state = self.step(letter, state)
        return line


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", nargs="?", help="UTF-8 text, perhaps gzipped")
    parser.add_argument("--steps", type=int, default=150, help="how long to train")
    args = parser.parse_args()
    try:
        lines = library_names() if args.file is None else lines_of(args.file)
    except (OSError, ValueError) as error:
        sys.exit(str(error))

    plait.seed(0)
    random.seed(0)
    count = min(math.ceil(len(lines) / 10), 1000)
    held_out, training = lines[:count], lines[count:]
    model = Speller(END + "".join(sorted(set("".join(lines)))))
    model.learn(training, args.steps)

    loss = sum(plait.map(lambda line: model.loss(line).item(), held_out))
    bits = loss / math.log(2) / sum(len(line + END) for line in held_out)
    print(f"{bits:.2f} bits a letter on {count} held-out lines")
    sys.stdout.reconfigure(errors="replace")  # For a terminal that lacks some of the letters.
    print(*plait.map(lambda _: model.write(), range(10)), sep="\n")


if __name__ == "__main__":
    main()

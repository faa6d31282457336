"""An attention decoder learns to turn dates such as "3 March 1997" into 1997-03-03.

Its beam search is written for one date, and reads scores at each step. `plait.map` batches it.
"""

import argparse
import calendar
import datetime
import random
import string
from typing import NamedTuple

import numpy as np

import plait
from plait import nn

END = "\n"
SOURCE, TARGET = string.printable, END + "-" + string.digits
LONGEST, BATCH = 20, 16
State = tuple[plait.Tensor, plait.Tensor]


def random_pair() -> tuple[str, str]:
    date = datetime.date(1950, 1, 1) + datetime.timedelta(random.randrange(36500))
    day, month, year = date.day, calendar.month_name[date.month], date.year
    forms = [f"{day} {month} {year}", f"{month[:3]} {day}, {year}", f"{day}.{date.month}.{year}"]
    return random.choice(forms), date.isoformat()


class Guess(NamedTuple):
    log_chance: float
    text: str
    state: State | None


class Translator(nn.Module):
    def __init__(self, width: int = 64) -> None:
        self.embed_source = nn.Embedding(len(SOURCE), width)
        self.embed_target = nn.Embedding(len(TARGET), width)
        self.encoder = nn.LSTM(width, width // 2, bidirectional=True)
        self.decoder = nn.LSTMCell(width, width)
        self.attention = nn.MultiHeadAttention(width, heads=4)
        self.head = nn.Linear(2 * width, len(TARGET))

    def encode(self, source: str) -> nn.AttentionMemory:
        outputs, _ = self.encoder([self.embed_source(SOURCE.index(letter)) for letter in source])
        return self.attention.remember(outputs)

    def step(self, letter: str, state: State | None) -> State:
        return self.decoder(self.embed_target(TARGET.index(letter)), state)

    def scores(self, states: list[State], memory: nn.AttentionMemory) -> list[plait.Tensor]:
        """For each state of the decoder, the scores of the next letter."""
        queries = [h for h, _ in states]
        found = self.attention(queries, memory)
        return [self.head(plait.concat(pair)) for pair in zip(queries, found, strict=True)]

    def loss(self, source: str, target: str) -> plait.Tensor:
        state = None
        states = [state := self.step(letter, state) for letter in END + target]
        scores = self.scores(states, self.encode(source))
        return plait.add_n(map(plait.cross_entropy, scores, map(TARGET.index, target + END)))

    def search(self, source: str, beam: int) -> str:
        """The likeliest translation that a beam of this width finds."""
        memory = self.encode(source)
        alive, best = [Guess(0, END, None)], Guess(-np.inf, "", None)
        for _ in range(LONGEST):
            states = [self.step(guess.text[-1], guess.state) for guess in alive]
            chances = plait.log_softmax(plait.stack(self.scores(states, memory))).numpy()
            chances += [[guess.log_chance] for guess in alive]
            extended = []
            for place in np.argsort(-chances, axis=None)[:beam].tolist():
                row, letter = divmod(place, len(TARGET))
                guess = Guess(chances[row, letter], alive[row].text + TARGET[letter], states[row])
                if guess.log_chance <= best.log_chance:  # It could only become less likely.
                    break
                if TARGET[letter] == END:
                    best = guess
                else:
                    extended.append(guess)
            if not (alive := extended):
                break
        return (best.text or alive[0].text).strip(END)


def train(model: Translator, steps: int) -> None:
    optimizer = plait.optim.Adam(model.parameters(), clip=5)
    schedule = plait.optim.CosineDecay(0.02, steps, warmup=steps // 10)
    for step in range(steps):
        optimizer.lr = schedule(step)
        with plait.Graph():
            loss = plait.add_n([model.loss(*random_pair()) for _ in range(BATCH)])
            optimizer.step(plait.grad(loss))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=500, help="how long to train")
    parser.add_argument("--beam", type=int, default=4, help="how many guesses to keep")
    args = parser.parse_args()
    if min(args.steps, args.beam) < 1:
        parser.error("--steps and --beam must be at least 1")

    plait.seed(0)
    random.seed(0)
    model = Translator()
    train(model, args.steps)

    sources, targets = zip(*(random_pair() for _ in range(200)), strict=True)
    found = plait.map(lambda source: model.search(source, args.beam), sources)
    for source, translation in zip(sources[:5], found, strict=False):
        print(f"{source:>18} -> {translation}")
    print(f"{np.mean(np.equal(found, targets)):.1%} of {len(found)} random dates are right")


if __name__ == "__main__":
    main()

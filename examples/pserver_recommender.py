"""Predict film ratings, with embeddings that live only on the parameter server.

The file is a table with the columns userId, movieId and rating, such as MovieLens's ratings.csv
(GroupLens; Harper and Konstan, 2015). Commas, semicolons, tabs, bars, colons or spaces may separate
them, and the header may be in any case.
"""

import argparse
import csv
import itertools
import re
import sys
from collections.abc import Iterable, Iterator
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path

import numpy as np

import plait
from plait import nn, pserver

RATING = np.dtype([("userId", np.int64), ("movieId", np.int64), ("rating", np.float32)])
WIDTH, BATCH, DECAY = 16, 1024, 0.1


def read_rows(lines: Iterable[str], separator: str) -> Iterator[list[str]]:
    if separator == " ":
        lines = (" ".join(line.split()) for line in lines)
    lines = (line.replace("::", ":") for line in lines)  # The older MovieLens sets use "::".
    return csv.reader(lines, delimiter=separator, skipinitialspace=True)


def find_header(lines: Iterator[str]) -> tuple[int, str, list[str]]:
    """The header's line number, its separator and its names. A title may come before it."""
    for number, line in enumerate(itertools.islice(lines, 20), start=1):
        for separator in " " if "\t\t" in line.strip() else ",;\t|: ":
            cells = next(read_rows([line], separator))
            names = [re.sub(r"[\W_]", "", cell).lower() for cell in cells]  # "User ID" is userId.
            if all(names.count(name.lower()) == 1 for name in RATING.names):
                return number, separator, names
    raise ValueError(f"expected a header that names each of {', '.join(RATING.names)} once")


def as_rating(row: list[str], names: list[str]) -> tuple[np.int64, np.int64, float]:
    if "".join(row[len(names) :]).strip():
        raise ValueError("more cells than the header has")
    # A spreadsheet may write 4.5 as "4,5", and the id 7 as "7.0".
    cells = (row[names.index(name.lower())].strip().replace(",", ".") for name in RATING.names)
    user, film, rating = (cell.removesuffix(".0") for cell in cells)
    if not 0 <= float(rating) <= 100:
        raise ValueError("out of range")
    return np.int64(user), np.int64(film), float(rating)


def read_ratings(path: Path) -> np.ndarray:
    with path.open(encoding="utf-8-sig") as file:
        header, separator, names = find_header(file)
        rows = read_rows(file, separator)
        ratings = []
        for row in filter(lambda row: "".join(row).strip(), rows):
            try:
                ratings.append(as_rating(row, names))
            except (ValueError, OverflowError, IndexError):
                expected = f"expected {len(names)} cells, with two ids and a rating from 0 to 100"
                raise ValueError(f"line {header + rows.line_num}: {expected}, got {row}") from None
    if len(ratings) < 10:
        raise ValueError(f"expected at least 10 ratings, got {len(ratings)}")
    return np.array(ratings, RATING)


class Recommender(nn.Module):
    """A row is a bias and then a vector of tastes. A trainer holds only its batch's rows."""

    def __init__(self, client: pserver.Client, mean: float) -> None:
        self.mean = plait.Parameter(mean)
        self.tables = {
            column: client.sparse(column, 1 + WIDTH, "adagrad", lr=0.1)
            for column in ("userId", "movieId")
        }

    def __call__(self, ratings: np.ndarray) -> tuple[plait.Tensor, plait.Tensor]:
        """The predictions, and the squared size of the rows that made them."""
        user, film = (
            pserver.Rows(table, ratings[column])(ratings[column])
            for column, table in self.tables.items()
        )
        predicted = self.mean + user[:, 0] + film[:, 0] + (user[:, 1:] * film[:, 1:]).sum(-1)
        return predicted, plait.square(user).sum() + plait.square(film).sum()


def train(addresses: list[str], rank: int, ratings: np.ndarray, epochs: int) -> None:
    with pserver.connect(addresses, rank) as client:
        model = Recommender(client, ratings["rating"].mean())
        optimizer = pserver.Optimizer(client, model, "adagrad", lr=0.01)
        for epoch in range(epochs):
            mine = np.random.default_rng(epoch).permutation(ratings)[rank :: client.trainers]
            for start in range(0, len(mine), BATCH):
                batch = mine[start : start + BATCH]
                with plait.Graph():
                    predicted, size = model(batch)
                    loss = plait.square(predicted - batch["rating"]).sum() + DECAY * size
                    optimizer.step(plait.grad(loss))


def film_means(training: np.ndarray, films: np.ndarray) -> np.ndarray:
    known, places = np.unique(training["movieId"], return_inverse=True)
    means = np.bincount(places, training["rating"]) / np.bincount(places)
    by_film, overall = dict(zip(known, means, strict=True)), training["rating"].mean()
    return np.array([by_film.get(film, overall) for film in films])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("ratings", type=Path)
    parser.add_argument("--trainers", type=int, default=2)
    parser.add_argument("--epochs", type=int, default=5)
    options = parser.parse_args()
    try:
        ratings = np.random.default_rng(0).permutation(read_ratings(options.ratings))
    except (OSError, ValueError, csv.Error) as error:
        sys.exit(f"{options.ratings}: {error}")
    held_out, training = np.split(ratings, [len(ratings) // 10])

    with pserver.start(ports_num=2, num_gradient_servers=options.trainers) as server:
        with ProcessPoolExecutor(options.trainers, get_context("spawn")) as pool:
            for job in [
                pool.submit(train, server.addresses, rank, training, options.epochs)
                for rank in range(options.trainers)
            ]:
                job.result()
        with pserver.connect(server.addresses, rank=None) as client:
            model = Recommender(client, client.table("mean").pull())
            predicted = model(held_out)[0].numpy()
    baseline = film_means(training, held_out["movieId"])
    for name, guesses in [("the recommender", predicted), ("each film's mean", baseline)]:
        error = np.sqrt(np.mean((guesses - held_out["rating"]) ** 2))
        print(f"Held-out RMSE of {name}: {error:.3f}")


if __name__ == "__main__":
    main()

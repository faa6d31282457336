"""Race plait against DyNet, hand-batched PyTorch, compiled JAX or another plait, on one core.

It exits with 1 if plait's losses differ from DyNet's or from the other plait's.
"""

import argparse
import statistics
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import corpora
import dynet_models
import other_models
from lap import Result, run_lap, same_losses

PEERS = ["dynet", "dynet-autobatch", "torch", "jax"]
IN_JAX = ["tagger", "lm"]  # The others change shape too much to be compiled.
IN_BFLOAT16 = {"torch autocast": "torch", "plait bfloat16": "plait"}  # Each side's engine.


@dataclass
class Row:
    """One model at one batch size: each side's result in each round."""

    name: str
    results: dict[str, list[Result]]

    def rate(self, side: str) -> float:
        return max((result["rate"] for result in self.results[side]), default=0)

    def ratios(self) -> dict[str, float]:
        """plait's rate over others', and the gains from bfloat16, by the title of their column."""
        rates = {}
        if "dynet" in self.results:
            rates["x fastest peer"] = max(map(self.rate, PEERS))
        if "baseline" in self.results:
            rates["x baseline"] = self.rate("baseline")
        ratios = {title: self.rate("plait") / rate for title, rate in rates.items()}
        for side, engine in IN_BFLOAT16.items():
            if side in self.results:
                ratios[f"{side} x float32"] = self.rate(side) / self.rate(engine)
        return ratios

    def spread(self, title: str) -> tuple[float, float]:
        """The lowest and the highest of that ratio in any one round."""
        rounds = [
            Row(self.name, {side: laps[at : at + 1] for side, laps in self.results.items()})
            for at in range(len(self.results["plait"]))
        ]
        ratios = [each.ratios()[title] for each in rounds]
        return min(ratios), max(ratios)

    def losses_agree(self) -> bool:
        others = self.results.get("dynet", []) + self.results.get("baseline", [])
        return all(same_losses(ours, theirs) for ours in self.results["plait"] for theirs in others)

    def cells(self) -> dict[str, str]:
        cells = {"examples/s": self.name}
        cells |= {side: rounded(self.rate(side)) if r else "" for side, r in self.results.items()}
        for title, ratio in self.ratios().items():
            cells[title] = with_spread(ratio, *self.spread(title))
        if "limit" in self.results:
            cells["of limit"] = f"{self.rate('plait') / self.rate('limit'):.0%}"
        sides = [side for side in ("plait", "baseline", "torch") if side in self.results]
        peaks = [str(self.results[side][0]["peak_mb"]) for side in sides]
        cells[f"peak MB, {' / '.join(sides)}"] = " / ".join(peaks)
        return cells | {"losses": "same" if self.losses_agree() else "DIFFER"}


def race(
    peers: str | None,
    data: Path | None,
    rounds: int,
    baseline: str | None = None,
    models: Iterable[str] = dynet_models.MODELS,
    batches: Sequence[int] = (1, 32),
    examples: int | None = None,
    seconds: float = 2,
    variables: Mapping[str, str] = {},
    bfloat16: bool = False,
) -> Iterator[Row]:
    """The sides take turns, so that a slow spell of the machine falls on all of them."""
    pythons = dict.fromkeys(["torch"] if bfloat16 else [*PEERS, "limit"], peers) if peers else {}
    pythons |= {"baseline": baseline} if baseline else {}
    pythons["plait"] = sys.executable
    if bfloat16:
        pythons |= {side: pythons[name] for side, name in IN_BFLOAT16.items() if name in pythons}
    for model in models:
        for batch in batches:
            usual = (32 if batch == 1 else 128) if model == "lm" else (256 if batch == 1 else 640)
            flags: dict[str, object] = {
                "batch": batch,
                "examples": examples or usual,
                "seconds": seconds,
            }
            row = Row(f"{model}, batch {batch}", {side: [] for side in pythons})
            for side in [side for side in pythons if side != "jax" or model in IN_JAX] * rounds:
                engine = "plait" if side == "baseline" else IN_BFLOAT16.get(side, side)
                engine = "native" if model == "compiled_tree" else engine
                flags["mode"] = "bfloat16" if side in IN_BFLOAT16 else "train"
                result = run_lap(pythons[side], engine, model, variables, data=data, **flags)
                row.results[side].append(result)
            yield row


def rounded(rate: float) -> str:
    """Runs differ by several percent, so a third digit would be noise."""
    return f"{float(f'{rate:.2g}'):,.0f}" if rate >= 10 else f"{rate:.1f}"


def with_spread(ratio: float, low: float, high: float) -> str:
    digits = 1 if ratio >= 1.5 else 2
    return f"{ratio:.{digits}f} ({low:.{digits}f} to {high:.{digits}f})"


def table_lines(rows: Iterable[dict[str, str]]) -> Iterator[str]:
    """Markdown, from each row's cells by the title of their column."""
    for number, cells in enumerate(rows):
        lines = [cells.keys(), ["---"] * len(cells)] if number == 0 else []
        yield from (f"| {' | '.join(line)} |" for line in [*lines, cells.values()])


def summary(rows: list[Row], data: Path | None) -> str:
    sentences = []
    for title in rows[0].ratios():
        ratios = [row.ratios()[title] for row in rows]
        mean = statistics.geometric_mean(ratios)
        sentences.append(f"{title}: geometric mean {mean:.2f}, lowest {min(ratios):.2f}.")
    return " ".join([*sentences, f"Trained on {corpora.describe(data)}."])


def main() -> None:
    models = list(dynet_models.MODELS)
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peers", help="a Python that has DyNet, PyTorch and JAX")
    parser.add_argument("--baseline", help="a Python that has another release of plait")
    parser.add_argument("--bfloat16", action="store_true", help="race bfloat16 against float32")
    corpora.add_data_option(parser)
    others = [*other_models.MODELS, "compiled_tree"]
    parser.add_argument("--models", nargs="+", default=models, choices=models + others)
    parser.add_argument("--batches", nargs="+", type=int, default=[1, 32])
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--examples", type=int, help="how many a pass has; it suits each row")
    parser.add_argument("--seconds", type=float, default=2, help="how long a lap repeats its pass")
    args = parser.parse_args()
    if not (args.peers or args.baseline or args.bfloat16):
        parser.error("expected at least one of --peers, --baseline and --bfloat16")
    if (args.peers or args.bfloat16) and not set(args.models).isdisjoint(others):
        parser.error(f"expected only --baseline with any of {', '.join(others)}")

    rows: list[Row] = []

    def cells_as_measured() -> Iterator[dict[str, str]]:
        for row in race(**vars(args)):
            rows.append(row)
            yield row.cells()

    for line in table_lines(cells_as_measured()):
        print(line, flush=True)
    print(f"\n{summary(rows, args.data)}")
    sys.exit(not all(row.losses_agree() for row in rows))


if __name__ == "__main__":
    main()

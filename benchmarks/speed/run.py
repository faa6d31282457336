"""Measure the training tables of docs/performance.md, and write them and the chart into it."""

import argparse
import itertools
import platform
import re
import subprocess
import sys
from pathlib import Path
from typing import Any

import corpora
import dynet_models
import other_models
from chart import PAGE, redraw
from lap import Result, run_lap, same_losses
from race import race, rounded, summary, table_lines, with_spread

import plait

HERE = Path(__file__).resolve().parent
DYNETS = ["dynet", "dynet-autobatch"]


def table(titles: list[str], rows: list[list[str]]) -> str:
    return "\n".join(table_lines(dict(zip(titles, cells, strict=True)) for cells in rows))


class Sections:
    """Each public method measures the part of the page that has its name."""

    def __init__(self, peers: str, data: Path | None, rounds: int) -> None:
        self._peers, self._data, self._rounds = peers, data, rounds

    def hardware(self) -> str:
        name = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
        return (
            f"{name[1] if name else platform.machine()}, {plait.get_num_threads()} cores, "
            f"{plait.instruction_set()} kernels, Python {platform.python_version()}. "
            f"The tables of training are from {self._rounds} rounds."
        )

    def race(self) -> str:
        rows = list(race(self._peers, self._data, self._rounds))
        return "\n".join([*table_lines(row.cells() for row in rows), "", summary(rows, self._data)])

    def other(self) -> str:
        sides = [{"engine": engine, "mode": "clip"} for engine in [*DYNETS, "plait"]]
        rows = []
        for model, batch in itertools.product(other_models.MODELS, (1, 32)):
            laps = self._laps(sides, model=model, batch=batch, examples=96)
            losses = "same" if same_losses(laps[0][-1], laps[0][0]) else "DIFFER"
            rows.append([f"{model}, batch {batch}", *_cells(laps), losses])
        return table(["examples/s", *DYNETS, "plait", "x better DyNet", "losses"], rows)

    def compiled(self) -> str:
        rows = []
        for (model, width), batch in itertools.product(
            [("tree", 128), ("small_tree", 32)], (1, 32)
        ):
            sides = [{"model": model}, {"model": f"compiled_{model}"}]
            laps = self._laps(sides, engine="native", batch=batch, examples=256)
            rows.append([f"width {width}, batch {batch}", *_cells(laps)])
        return table(["examples/s", "plain", "compiled", "x plain"], rows)

    def cores(self) -> str:
        rows = []
        for model in dynet_models.MODELS:
            sides = [{"cores": 1}, {"cores": 2}]
            rows.append(
                [model, *_cells(self._laps(sides, engine="plait", model=model, examples=128))]
            )
        return table(["examples/s", "1 core", "2 cores", "x 1 core"], rows)

    def latency(self) -> str:
        engines = [*DYNETS, "torch", "plait"]
        sides, flags = (
            [{"engine": e} for e in engines],
            {"mode": "infer", "batch": 1, "examples": 256},
        )
        rows = [[m, *_cells(self._laps(sides, model=m, **flags))] for m in ("tree", "tagger")]
        return table(["sentences/s", *engines, "x fastest peer"], rows)

    def dense(self) -> str:
        sides, rows = [{"engine": "torch"}, {"engine": "plait"}], []
        for cores in range(1, min(2, plait.get_num_threads()) + 1):
            laps = self._laps(sides, model="dense", batch=256, examples=12 * 256, cores=cores)
            rows.append([f"{cores} core{'s' * (cores > 1)}", *_cells(laps)])
        return table(["examples/s", "torch", "plait", "x torch"], rows)

    def scaling(self) -> str:
        command = [sys.executable, HERE.parent / "scaling.py"]
        return subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout.strip()

    def _laps(self, sides: list[dict[str, Any]], **common: Any) -> list[list[Result]]:
        """Each side's result in each round. A side is some flags of lap.py. They take turns."""

        def lap(engine: str, model: str, **flags: Any) -> Result:
            python = sys.executable if engine in ("plait", "native") else self._peers
            return run_lap(python, engine, model, data=self._data, seconds=0.5, **flags)

        return [[lap(**common, **side) for side in sides] for _ in range(self._rounds)]


def _cells(rounds: list[list[Result]]) -> list[str]:
    """Each side's best rate, and the last side's ratio to the fastest of the others."""
    rates = [[lap["rate"] for lap in laps] for laps in rounds]
    best = [max(side) for side in zip(*rates, strict=True)]
    ratio, *ratios = [ours / max(others) for *others, ours in [best, *rates]]
    return [*map(rounded, best), with_spread(ratio, min(ratios), max(ratios))]


def main() -> None:
    names = [name for name in vars(Sections) if not name.startswith("_")]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peers", required=True, help="a Python with DyNet, PyTorch and JAX")
    corpora.add_data_option(parser)
    parser.add_argument("--sections", nargs="+", default=names, choices=names)
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    sections = Sections(args.peers, args.data, args.rounds)
    for name in args.sections:
        text = getattr(sections, name)()
        print(f"{text}\n", flush=True)
        start, end = f"<!-- {name} -->\n", f"<!-- /{name} -->"
        before, _, rest = PAGE.read_text(encoding="utf-8").partition(start)
        after = rest.partition(end)[2]
        PAGE.write_text(f"{before}{start}{text}\n\n{end}{after}", encoding="utf-8")
    redraw()


if __name__ == "__main__":
    main()

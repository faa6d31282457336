"""Measure the tables of docs/performance.md, and write them and the chart into it."""

import argparse
import platform
import re
import statistics
import subprocess
import sys
from pathlib import Path
from typing import Any

import chart
import corpora
import other_models
from lap import Result, run_lap, same_losses
from race import Row, race, summary, table_lines

import plait

HERE = Path(__file__).resolve().parent
PAGE = HERE.parent.parent / "docs/performance.md"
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
            f"Each figure is from {self._rounds} rounds, unless its section says otherwise."
        )

    def race(self) -> str:
        rows = list(race(self._peers, self._data, self._rounds))
        ratios = {row.name: row.ratios()["x fastest peer"] for row in rows}
        PAGE.with_suffix(".svg").write_text(chart.draw(ratios))
        return self._race_table(rows)

    def avx2(self) -> str:
        if plait.instruction_set() != "avx512":
            return "This processor has no AVX-512, so `PLAIT_ISA=avx2` changes nothing above."
        rows = race(self._peers, self._data, self._rounds, variables={"PLAIT_ISA": "avx2"})
        return self._race_table(list(rows))

    def other(self) -> str:
        sides, rows = [(engine, "clip") for engine in [*DYNETS, "plait"]], []
        for model in other_models.MODELS:
            for batch in (1, 32):
                *peers, ours = self._laps(sides, model, batch=batch, examples=192)
                losses = "same" if same_losses(ours, peers[0]) else "DIFFER"
                rows.append([f"{model}, batch {batch}", *_cells(peers, ours), losses])
        return table(["examples/s", *DYNETS, "plait", "x better DyNet", "losses"], rows)

    def native(self) -> str:
        sides, rows = [("plait", "train"), ("native", "train"), ("plait", "clip")], []
        for model in ("tree", "tagger"):
            for batch in (1, 32):
                laps = self._laps(sides, model, repeats=3, batch=batch)
                plain, *others = [lap["rate"] for lap in laps]
                cells = [f"{rate:.0f} ({rate / plain:.2f})" for rate in others]
                rows.append([f"{model}, batch {batch}", f"{plain:.0f}", *cells])
        return table(["examples/s", "plait.dynet", "native API", "plait.dynet, clipping"], rows)

    def latency(self) -> str:
        engines, rows = [*DYNETS, "torch", "plait"], []
        for model in ("tree", "tagger"):
            laps = self._laps([(engine, "infer") for engine in engines], model, batch=1)
            rates = [lap["rate"] for lap in laps]
            times = [f"{1e6 / rate:.0f}" for rate in rates]
            rows.append([model, *times, f"{rates[-1] / max(rates[:-1]):.2f}"])
        return table(["µs a sentence", *engines, "x fastest peer"], rows)

    def dense(self) -> str:
        sides, rows = [("torch", "train"), ("plait", "train")], []
        for cores in range(1, min(2, plait.get_num_threads()) + 1):
            theirs, ours = self._laps(sides, "dense", batch=256, examples=23 * 256, cores=cores)
            rows.append([f"{cores} core{'s' * (cores > 1)}", *_cells([theirs], ours)])
        return table(["examples/s", "torch", "plait", "x torch"], rows)

    def scaling(self) -> str:
        command = [sys.executable, HERE.parent / "scaling.py"]
        return subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout.strip()

    def _race_table(self, rows: list[Row]) -> str:
        lines = table_lines(row.cells() for row in rows)
        return "\n".join([*lines, "", summary(rows, self._data)])

    def _laps(
        self, sides: list[tuple[str, str]], model: str, repeats: int = 1, **flags: Any
    ) -> list[Result]:
        """The median result of each (engine, mode). They take turns, as in the race."""

        def lap(engine: str, mode: str) -> Result:
            python = sys.executable if engine in ("plait", "native") else self._peers
            return run_lap(python, engine, model, mode=mode, data=self._data, **flags)

        rounds = [[lap(*side) for side in sides] for _ in range(repeats * self._rounds)]
        return [
            {key: statistics.median(run[key] for run in runs) for key in runs[0]}
            for runs in zip(*rounds, strict=True)
        ]


def _cells(peers: list[Result], ours: Result) -> list[str]:
    ratio = ours["rate"] / max(peer["rate"] for peer in peers)
    return [*(f"{side['rate']:.0f}" for side in [*peers, ours]), f"{ratio:.2f}"]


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


if __name__ == "__main__":
    main()

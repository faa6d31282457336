"""Measure the tables of docs/performance.md, and write them and the chart into it."""

import argparse
import json
import os
import platform
import re
import statistics
import subprocess
import sys
from pathlib import Path

import chart

import plait

HERE = Path(__file__).resolve().parent
PAGE = HERE.parent.parent / "docs/performance.md"
YARDSTICK = HERE.parent.parent.parent / "shared/yardstick"
DYNETS = ["dynet", "dynet-autobatch"]


def table(heads: list[str], rows: list[list[str]]) -> str:
    lines = [heads, ["---"] * len(heads), *rows]
    return "\n".join(f"| {' | '.join(cells)} |" for cells in lines)


class Sections:
    """Each public method measures the part of the page that has its name."""

    def __init__(self, peers: str, rounds: int) -> None:
        self._peers, self._rounds = peers, rounds

    def hardware(self) -> str:
        name = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
        return (
            f"{name[1] if name else platform.machine()}, {plait.get_num_threads()} cores, "
            f"{plait.instruction_set()} kernels, Python {platform.python_version()}. "
            f"Each figure is the median of {self._rounds} runs, unless its section says otherwise."
        )

    def yardstick(self) -> str:
        text = self._race()
        rows = [line.split(" | ") for line in text.splitlines() if ", batch" in line]
        ratios = {cells[0].removeprefix("| "): float(cells[6]) for cells in rows}
        PAGE.with_suffix(".svg").write_text(chart.draw(ratios))
        return text

    def avx2(self) -> str:
        if plait.instruction_set() != "avx512":
            return "This processor has no AVX-512, so `PLAIT_ISA=avx2` changes nothing above."
        return self._race(PLAIT_ISA="avx2")

    def other(self) -> str:
        rows = []
        for model in ("attention", "parser", "crf"):
            for batch in (1, 32):
                laps = self._laps(
                    [("other", engine) for engine in [*DYNETS, "plait"]], model, batch
                )
                *peers, ours = [lap["rate"] for lap in laps]
                same = abs(laps[-1]["loss"] / laps[0]["loss"] - 1) < 3e-3
                cells = _cells(peers, ours)
                rows.append([f"{model}, batch {batch}", *cells, "same" if same else "DIFFER"])
        return table(["examples/s", *DYNETS, "plait", "x better DyNet", "losses"], rows)

    def native(self) -> str:
        jobs = [("unclipped", "plait"), ("unclipped", "native"), ("clipped", "plait")]
        rows = []
        for model in ("tree", "tagger"):
            for batch in (1, 32):
                laps = self._laps(jobs, model, batch, repeats=3)
                plain, *others = [lap["rate"] for lap in laps]
                cells = [f"{rate:.0f} ({rate / plain:.2f})" for rate in others]
                rows.append([f"{model}, batch {batch}", f"{plain:.0f}", *cells])
        return table(["examples/s", "plait.dynet", "native API", "plait.dynet, clipping"], rows)

    def latency(self) -> str:
        engines, rows = [*DYNETS, "torch", "plait"], []
        for model in ("tree", "tagger"):
            rates = [lap["rate"] for lap in self._laps([("infer", e) for e in engines], model, 1)]
            times = [f"{1e6 / rate:.0f}" for rate in rates]
            rows.append([model, *times, f"{rates[-1] / max(rates[:-1]):.2f}"])
        return table(["µs a sentence", *engines, "x fastest peer"], rows)

    def dense(self) -> str:
        rows = []
        for cores in range(1, min(2, plait.get_num_threads()) + 1):
            theirs, ours = self._laps([("dense", "torch"), ("dense", "plait")], "", 256, cores)
            rows.append(
                [f"{cores} core{'s' * (cores > 1)}", *_cells([theirs["rate"]], ours["rate"])]
            )
        return table(["examples/s", "torch", "plait", "x torch"], rows)

    def scaling(self) -> str:
        command = [sys.executable, HERE.parent / "scaling.py"]
        return subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout.strip()

    def _race(self, **variables: str) -> str:
        command = [sys.executable, YARDSTICK / "race.py", "--peers", self._peers]
        command += ["--plait", sys.executable, "--rounds", str(self._rounds)]
        done = subprocess.run(
            command, env=os.environ | variables, stdout=subprocess.PIPE, text=True
        )
        *rows, summary = done.stdout.splitlines()
        if "geometric mean" not in summary:
            sys.exit("The race did not finish.")
        return "\n".join([*rows, "", summary])

    def _laps(
        self, jobs: list[tuple[str, str]], model: str, batch: int, cores: int = 1, repeats: int = 1
    ) -> list[dict[str, float]]:
        """The engines take turns, so that a slow spell of the machine falls on all of them."""
        variables = {key: v for key, v in os.environ.items() if not key.startswith("OPENBLAS_")}

        def lap(job: str, engine: str) -> dict[str, float]:
            python = sys.executable if engine in ("plait", "native") else self._peers
            arguments = [HERE / "one_lap.py", YARDSTICK, cores, job, engine, model, batch]
            command = [python, "-B", *map(str, arguments)]
            done = subprocess.run(command, env=variables, capture_output=True, text=True)
            if done.returncode:
                sys.exit(f"{done.stderr}\n{engine} failed on {job} {model}")
            return json.loads(done.stdout.splitlines()[-1])

        rounds = [[lap(*job) for job in jobs] for _ in range(repeats * self._rounds)]
        return [
            {key: statistics.median(run[key] for run in runs) for key in runs[0]}
            for runs in zip(*rounds, strict=True)
        ]


def _cells(peers: list[float], ours: float) -> list[str]:
    return [*(f"{rate:.0f}" for rate in [*peers, ours]), f"{ours / max(peers):.2f}"]


def main() -> None:
    names = [name for name in vars(Sections) if not name.startswith("_")]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peers", required=True, help="a Python with dynet38 and torch installed")
    parser.add_argument("--sections", nargs="+", default=names, choices=names)
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    if not YARDSTICK.exists():
        sys.exit(f"The benchmarks need the yardstick and its data, in {YARDSTICK}")
    sections = Sections(args.peers, args.rounds)
    for name in args.sections:
        text = getattr(sections, name)()
        print(f"{text}\n", flush=True)
        start, end = f"<!-- {name} -->\n", f"<!-- /{name} -->"
        before, _, rest = PAGE.read_text(encoding="utf-8").partition(start)
        after = rest.partition(end)[2]
        PAGE.write_text(f"{before}{start}{text}\n\n{end}{after}", encoding="utf-8")


if __name__ == "__main__":
    main()

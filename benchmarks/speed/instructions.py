"""Count the instructions of a training step, by where they run. It needs valgrind.

Counts repeat from run to run, so they show gains that a timing's noise hides. Valgrind has no
AVX-512, so the kernels' own count is that of the AVX2 ones, and says little about their speed.
"""

import argparse
import functools
import os
import re
import subprocess
import sys
import tempfile
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import Any

import corpora
import engines

# The engine, the model, the batch size and the number of steps that are counted.
ROWS = {
    "tree": ("plait", "tree", 32, 1),
    "tagger": ("plait", "tagger", 32, 1),
    "char_tagger": ("plait", "char_tagger", 32, 1),
    "lm": ("plait", "lm", 2, 1),
    "tree/1": ("plait", "tree", 1, 32),
    "tagger/1": ("plait", "tagger", 1, 32),
    "char_tagger/1": ("plait", "char_tagger", 1, 32),
    "lm/1": ("plait", "lm", 1, 1),
    "compiled_tree": ("native", "compiled_tree", 32, 1),
    "smallest": ("plait", "smallest", 1, 500),
}
PARTS = ["Python", "core", "C library", "kernels"]


def smallest_step() -> engines.Setup:
    import plait.dynet as dy

    model = dy.ParameterCollection()
    weight, trainer = model.add_parameters(2), dy.SimpleSGDTrainer(model)

    def step(_: list[Any]) -> float:
        dy.renew_cg()
        loss = dy.dot_product(weight, dy.inputVector([1.0, -1.0]))
        value = loss.value()
        loss.backward()
        trainer.update()
        return value

    return [None] * 1000, step


def run_steps(row: str, data: Path | None) -> None:
    """Under callgrind, which watches for two calls of the C library."""
    engine, model, size, count = ROWS[row]
    os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})
    step: Callable[[list[Any]], float]
    if model == "smallest":
        examples, step = smallest_step()
    elif engine == "native":
        examples, step = engines.on_native_api(model, data)
    else:
        examples, step = engines.on_dynet_api(engine, model, data, "train")
    batches = [examples[at : at + size] for at in range(0, size * count, size)]
    for batch in batches:  # Functions are traced, and Python specialises its bytecode.
        step(batch)
    command = ["callgrind_control", "--instr=on", str(os.getpid())]
    subprocess.run(command, check=True, capture_output=True)
    os.getppid()  # Callgrind starts from zero here.
    for batch in batches:
        step(batch)
    os.getpgrp()  # And here it writes its counts.
    os._exit(0)


@functools.cache
def kernels_in(library: str) -> set[str]:
    """The functions from the kernels' source. A file's own symbols follow its name in the table."""
    command = ["readelf", "--syms", "--wide", "--demangle", library]
    table = subprocess.run(command, check=True, capture_output=True, text=True).stdout
    found, file = set(), ""
    for kind, name in re.findall(r"^ *\d+: \S+ +\S+ (\w+) +LOCAL +\w+ +\w+ ?(.*)$", table, re.M):
        if kind == "FILE":
            file = name
        elif file == "compiled.cpp":
            found.add(name)
    return found


def part_of(library: str, function: str) -> str:
    if Path(library).name.startswith("_core."):
        return "kernels" if function.partition("'")[0] in kernels_in(library) else "core"
    return "C library" if re.search(r"lib(c|m|stdc\+\+|gcc_s)\.|ld-linux", library) else "Python"


def count(python: str, row: str, data: Path | None) -> Counter[tuple[str, str]]:
    """Instructions in one step, by part and function."""
    with tempfile.TemporaryDirectory() as folder:
        out = Path(folder, "counts")
        flags = ["--instr-atstart=no", "--zero-before=getppid", "--dump-before=getpgrp"]
        flags += ["--compress-strings=no", "--compress-pos=no", f"--callgrind-out-file={out}"]
        program = [python, "-B", __file__, "--run", row, *([f"--data={data}"] if data else [])]
        variables = os.environ | {"PYTHONHASHSEED": "0", "OPENBLAS_NUM_THREADS": "1"}
        command = ["valgrind", "--quiet", "--tool=callgrind", *flags, *program]
        subprocess.run(command, check=True, env=variables)
        lines = iter(Path(f"{out}.1").read_text(errors="replace").splitlines())
    totals: Counter[tuple[str, str]] = Counter()
    library = function = ""
    for line in lines:
        key, _, value = line.partition("=")
        if key == "ob":
            library = value
        elif key == "fn":
            function = value
        elif key == "calls":
            next(lines)  # The cost of the callee, which has lines of its own.
        elif line[:1].isdigit():
            totals[part_of(library, function), function] += int(line.split()[1])
    return Counter({key: total // ROWS[row][3] for key, total in totals.items()})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rows", nargs="*", default=list(ROWS), help=f"among {', '.join(ROWS)}")
    parser.add_argument("--python", default=sys.executable, help="one that has plait installed")
    parser.add_argument("--functions", type=int, default=0, help="list this many of the costliest")
    parser.add_argument("--run", help=argparse.SUPPRESS)
    corpora.add_data_option(parser)
    args = parser.parse_args()
    if args.run:
        run_steps(args.run, args.data)
    print(
        f"| Thousands of instructions a step | {' | '.join(PARTS)} |\n|---|{'---:|' * len(PARTS)}"
    )
    for row in args.rows:
        counts = count(args.python, row, args.data)
        sums = [sum(n for (part, _), n in counts.items() if part == each) for each in PARTS]
        print(f"| {row} | {' | '.join(f'{n / 1000:,.1f}' for n in sums)} |", flush=True)
        for (part, function), n in counts.most_common(args.functions):
            print(f"{n / 1000:12,.1f}  {part:9}  {function[:130]}")


if __name__ == "__main__":
    main()

"""What dynamic memory costs against static, on the race's four models at batch 32.

It needs Linux and a C++ compiler, and compares mimalloc and jemalloc where they are installed.
"""

import argparse
import ctypes.util
import os
import statistics
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

import plait
import plait.dynet as dy
from plait.memory import Pool, default_pool

ROOT = Path(__file__).resolve().parent.parent
sys.path.insert(0, str(ROOT / "benchmarks/speed"))
import corpora  # noqa: E402
from dynet_models import MODELS  # noqa: E402

BATCH, STEPS = 32, 12


class Training:
    def __init__(self, build):
        self.model = dy.ParameterCollection()
        examples, self.loss = build(dy, self.model)
        self.trainer = dy.AdamTrainer(self.model)
        self.batches = [examples[BATCH * step :][:BATCH] for step in range(STEPS)]

    def step(self, batch, pool=None, after_each_phase=lambda: None):
        """Takes one step, and gives its seconds."""
        start = time.perf_counter()
        with plait.Graph(pool=pool) as graph:
            loss = dy.esum([self.loss(example) for example in batch])
            after_each_phase()
            for phase in (loss.forward, loss.backward, self.trainer.update):
                phase()
                after_each_phase()
        graph.close()
        after_each_phase()
        return time.perf_counter() - start


def blocks_in_use():
    chunks = default_pool().snapshot().chunks
    return {piece for chunk in chunks for piece in chunk.pieces if piece.used}


def record(build):
    """A new model's (block, bytes, step) events, weights and all, and the most bytes in use.

    They come from snapshots of the pool, so a block that lives within one phase is not among them.
    """
    earlier, live, events, sizes = blocks_in_use(), {}, [], []

    def note_changes(step):
        current = blocks_in_use()
        earlier.intersection_update(current)
        current -= earlier
        for piece in sorted(live.keys() - current):
            events.append((live.pop(piece), 0, step))
        for piece in sorted(current - live.keys()):
            live[piece] = len(events)
            events.append((len(events), piece.size, step))
        sizes.append(sum(piece.size for piece in live))

    training = Training(build)
    for step, batch in enumerate(training.batches):
        training.step(batch, after_each_phase=partial(note_changes, step))
    return training, events, max(sizes)


def compile_replay(folder):
    program, core = folder / "replay", ROOT / "core"
    unit = folder / "unit.cpp"
    unit.write_text(
        "".join(f"#include <{name}.cpp>\n" for name in ("memory/pool", "memory/system", "replay"))
    )
    flags = ["-std=c++20", "-O2", "-I", core, "-I", ROOT / "benchmarks"]
    subprocess.run([os.environ.get("CXX", "c++"), *flags, unit, "-o", program], check=True)
    return program


def replay_row(program, allocators, events, peak):
    trace, cells = "".join(f"{block} {size} {step}\n" for block, size, step in events), []
    for kind, library in allocators.values():
        seconds, held = subprocess.check_output(
            [program, kind, str(peak // 16)],
            input=trace,
            text=True,
            env={**os.environ, "LD_PRELOAD": library},
        ).split()
        cells.append(f"{1000 * float(seconds) / (STEPS - 1):.2f} ms, {int(held) / peak:.2f}")
    return [f"{peak / 1e6:.0f} MB", *cells]


def training_row(training, seconds=3):
    def stats_after_training(pool):
        for batch in training.batches:
            training.step(batch, pool)
        return pool.stats()

    peak = stats_after_training(Pool()).peak
    dynamic, static = Pool(max_chunk=peak // 16), Pool(max_chunk=2 * peak)
    stats = stats_after_training(dynamic)
    assert stats_after_training(static).system_allocations == 1, "the one chunk was too small"
    # The two take each batch in turn, in both orders, so that they meet the same noise.
    ratios, end = [], time.perf_counter() + seconds
    while time.perf_counter() < end:
        for batch in training.batches:
            a, b, c, d = (training.step(batch, p) for p in (static, dynamic, dynamic, static))
            ratios.append((a + d) / (b + c))
    return [
        f"{statistics.median(ratios):.3f}",
        f"{stats.peak / 1e6:.0f} MB",
        f"{stats.peak_reserved / stats.peak:.2f}",
    ]


def import_cost():
    source = """if True:
        import mmap, numpy, time
        resident = lambda: int(open("/proc/self/statm").read().split()[1]) * mmap.PAGESIZE
        before, start = resident(), time.process_time()
        import plait
        print(time.process_time() - start, resident() - before)
    """
    with tempfile.TemporaryDirectory() as cache:  # An installed package has its bytecode.
        command = [sys.executable, "-E", "-X", f"pycache_prefix={cache}", "-c", source]
        runs = [subprocess.check_output(command).split() for _ in range(7)]
    seconds, size = (statistics.median(map(float, column)) for column in zip(*runs, strict=True))
    return f"`import plait` adds {1000 * seconds:.0f} ms and {size / 1e6:.1f} MB to NumPy's."


def print_table(title, columns, rows):
    print(f"{title}\n\n| Model | {' | '.join(columns)} |\n|---|{'---:|' * len(columns)}")
    for name, cells in rows.items():
        print(f"| {name} | {' | '.join(cells)} |")
    print()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    corpora.add_data_option(parser)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=MODELS)
    args = parser.parse_args()
    os.sched_setaffinity(0, [max(os.sched_getaffinity(0))])

    allocators = {"bump arena": ("bump", ""), "pool": ("pool", ""), "glibc": ("malloc", "")}
    for name in ("mimalloc", "jemalloc"):
        if library := ctypes.util.find_library(name):
            allocators[name] = "malloc", library
    replays, trainings = {}, {}
    with tempfile.TemporaryDirectory() as folder:
        program = compile_replay(Path(folder))
        for name in args.models:
            training, events, peak = record(partial(MODELS[name], data=args.data))
            replays[name] = replay_row(program, allocators, events, peak)
            trainings[name] = training_row(training)
    print_table(
        "Replay: time a step, and peak held over peak used", ["Peak used", *allocators], replays
    )
    print_table(
        "Training, with the graph in a pool of its own",
        ["Speed over one chunk's", "Peak used", "Peak reserved over used"],
        trainings,
    )
    print(import_cost())


if __name__ == "__main__":
    main()

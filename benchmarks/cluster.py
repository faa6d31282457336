"""Jobs: two ranks against one, sparse exchange at 1 Gbit/s, and an estimate for more hosts.

The link is between two hosts in network namespaces, which need root.
"""

import argparse
import itertools
import json
import os
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path
from random import Random

import numpy as np

HERE = Path(__file__).resolve()
RUN = [sys.executable, "-m", "plait", "run"]
BATCH, TAGGER_WIDTH = 64, 128
TABLE_ROWS, LOOKUPS, WIDTH = 250_000, 2048, 64
LARGE_BYTES = 16 << 20

Figures = dict[str, float]


def own_core() -> None:
    cores = sorted(os.sched_getaffinity(0))
    os.sched_setaffinity(0, [cores[int(os.environ["RANK"]) % len(cores)]])


def tagger_on(treebank: str):
    import plait
    from plait.recipes._tagger.corpus import read_examples
    from plait.recipes._tagger.model import Network
    from plait.recipes._tagger.vocabulary import Vocabulary

    examples = list(read_examples(Path(treebank)))
    vocabulary = Vocabulary.of(examples)

    def new():
        plait.seed(0)
        model = Network(vocabulary, TAGGER_WIDTH)
        return model, plait.optim.Adam(model.parameters(), clip=5)

    return examples, new


def tagger_rank(treebank: str, rounds: str) -> dict[str, list[float]]:
    """Words a second. The ways take turns on the same sentences, so drift affects all alike."""
    import plait
    from plait import cluster
    from plait.recipes._tagger.corpus import count_words, deal

    examples, new = tagger_on(treebank)
    rank, random = cluster.rank(), Random(0)
    alone, together = new(), new()
    plait.distribute(together[1])
    ways = {
        "one": (alone, lambda both: [] if rank else [both[:BATCH], both[BATCH:]]),
        "apart": (alone, lambda both: [deal(both, 2)[rank]]),
        "dealt": (together, lambda both: [deal(both, 2)[rank]]),
        "sharded": (together, lambda both: [both[rank * BATCH :][:BATCH]]),
    }
    rates = {name: [] for name in ways}
    for _ in range(int(rounds) + 1):
        pairs = [random.sample(examples, 2 * BATCH) for _ in range(8)]
        for name, ((model, optimizer), share_of) in ways.items():
            cluster.barrier()
            start = time.perf_counter()
            for batch in itertools.chain.from_iterable(map(share_of, pairs)):
                with plait.Graph():
                    optimizer.step(plait.grad(model.loss(batch, Random(0))))
            seconds = max(cluster.gather(time.perf_counter() - start))
            rates[name].append(sum(map(count_words, pairs)) / seconds)
    return {name: values[1:] for name, values in rates.items()}


def checks_rank(treebank: str, steps: str) -> Figures:
    """The seconds of a step of the tagger, and of all that the ranks do in it to stay alike."""
    import plait
    from plait import cluster
    from plait.cluster._training import batches, weights, world
    from plait.cluster._training.communicator import Communicator

    # The ranks exchanged a request before there were any checks, and it is mostly a wait.
    spent, depth = {"checks": 0.0, "request": 0.0}, []

    def time_calls(owner: object, name: str, account: str = "checks") -> None:
        function = getattr(owner, name)

        def timed(*arguments, **options):
            counts = depth == (["_exchange"] if account == "request" else [])
            depth.append(name)
            start = time.perf_counter()
            try:
                return function(*arguments, **options)
            finally:
                spent[account] += counts * (time.perf_counter() - start)
                depth.pop()

        setattr(owner, name, timed)

    examples, new = tagger_on(treebank)
    (model, optimizer), random = new(), Random(0)
    plait.distribute(optimizer)
    time_calls(Communicator, "gather_rows", "request")
    time_calls(weights.SharedWeights, "note_step")
    for name in ("_exchange", "_reconcile"):
        time_calls(world.World, name)
    time_calls(batches, "digest_of")
    work = [random.sample(examples, BATCH) for _ in range(int(steps) * cluster.size())]
    start = time.perf_counter()
    for batch in cluster.shard(work):
        with plait.Graph():
            optimizer.step(plait.grad(model.loss(batch, Random(0))))
    seconds = {"step": time.perf_counter() - start, "checks": spent["checks"] - spent["request"]}
    return {name: total / int(steps) for name, total in seconds.items()}


def step_cost(step: Callable[[np.ndarray], object], steps: int) -> Figures:
    """The median seconds of a step, and the bytes that this host sends for one."""
    sent = Path("/sys/class/net/eth0/statistics/tx_bytes")
    random, seconds = np.random.default_rng(int(os.environ["RANK"])), []
    for number in range(-2, steps):
        if number == 0:
            before = int(sent.read_text())
        ids, start = random.integers(TABLE_ROWS, size=LOOKUPS), time.perf_counter()
        step(ids)
        seconds.append(time.perf_counter() - start)
    size = (int(sent.read_text()) - before) / steps
    return {"seconds": statistics.median(seconds[2:]), "bytes": size}


def plait_rank(via: str) -> Figures:
    import plait
    from plait import cluster, nn

    embed, head = cluster.Embedding(TABLE_ROWS, WIDTH, name="table"), nn.Linear(WIDTH, WIDTH)
    optimizer = plait.optim.SGD([*embed.parameters(), *head.parameters()], lr=0.01)
    plait.distribute(optimizer, via=via)

    def step(ids: np.ndarray) -> None:
        with plait.Graph():
            optimizer.step(plait.grad(plait.tanh(head(embed(ids))).mean()))

    return step_cost(step, 200)


def link_rank() -> Figures:
    """A step with next to no bytes, and one with many."""
    import plait

    def cost(floats: int, steps: int) -> float:
        weights = plait.Parameter(np.zeros(floats))
        optimizer = plait.distribute(plait.optim.SGD([weights]))
        gradients = plait.Gradients({weights: np.ones(floats)})
        return step_cost(lambda ids: optimizer.step(gradients), steps)["seconds"]

    return {"small": cost(1, 500), "large": cost(LARGE_BYTES // 4, 10)}


def torch_rank(gradient: str) -> Figures:
    import torch
    from torch import distributed, nn

    distributed.init_process_group("gloo")
    embed = nn.Embedding(TABLE_ROWS, WIDTH, sparse=gradient == "sparse")
    model = nn.parallel.DistributedDataParallel(nn.Sequential(embed, nn.Linear(WIDTH, WIDTH)))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)

    def step(ids: np.ndarray) -> None:
        optimizer.zero_grad()
        model(torch.from_numpy(ids)).tanh().mean().backward()
        optimizer.step()

    figures = step_cost(step, 200 if gradient == "sparse" else 5)
    distributed.destroy_process_group()
    return figures


def be_a_rank(python: str, function: str, *arguments: str) -> None:
    if python != sys.executable:  # PyTorch has its own, which finds the job by its variables.
        subprocess.run([python, HERE, "rank", python, function, *arguments], check=True)
        return
    own_core()
    figures = globals()[function](*arguments)
    if os.environ["RANK"] == "0":
        print(json.dumps(figures))


def result_of(job: subprocess.CompletedProcess[str]):
    if job.returncode:
        sys.exit(job.stderr)
    return json.loads(job.stdout.splitlines()[-1].removeprefix("[0] "))


def report_tagger(rates: dict[str, list[float]]) -> None:
    print("| The tagger | Words a second | Against one rank |\n|---|---|---|")
    for name, label in [
        ("one", "One rank"),
        ("sharded", "Two ranks, batches as they come"),
        ("dealt", "Two ranks, with the words dealt evenly"),
        ("apart", "Two processes that exchange nothing"),
    ]:
        ratios = [two / one for two, one in zip(rates[name], rates["one"], strict=True)]
        low, middle, high = statistics.quantiles(ratios)
        ratio = "" if name == "one" else f"{middle:.2f}× ({low:.2f} to {high:.2f})"  # noqa: RUF001
        print(f"| {label} | {statistics.median(rates[name]):,.0f} | {ratio} |")


def measure_link(peers: str | None, treebank: str) -> tuple[Figures, float]:
    """Prints the sparse table. Gives `link_rank`'s figures, and the tagger's speed-up there."""
    sys.path.insert(0, str(HERE.parents[1] / "tests" / "cluster"))
    from namespace_hosts import Lab, what_is_missing

    if reason := what_is_missing():
        sys.exit(f"The link {reason}.")
    with Lab(["h1", "h2"]) as lab:
        lab.shape("1gbit")
        options = ["--cluster", lab.cluster_file(), "--env", "GLOO_SOCKET_IFNAME=eth0"]
        options += ["--env", "OMP_NUM_THREADS=1"]

        def measure(*task: str, python: str = sys.executable, servers: int = 0):
            command = [*RUN, *options, f"--servers={servers}", str(HERE), "rank", python, *task]
            return result_of(lab.h1.run(command, timeout=600))

        costs = {
            "plait, MPI": measure("plait_rank", "mpi"),
            "plait, a server on each host": measure("plait_rank", "pserver", servers=2),
        }
        for gradient in ("sparse", "dense") if peers else ():
            costs[f"PyTorch DDP, {gradient}"] = measure("torch_rank", gradient, python=peers)
        print("\n| At 1 Gbit/s | ms a step | MB sent by a host |\n|---|---|---|")
        for label, cost in costs.items():
            print(f"| {label} | {cost['seconds'] * 1e3:.1f} | {cost['bytes'] / 1e6:.2f} |")
        copy = lab.shared / Path(treebank).name
        copy.write_bytes(Path(treebank).read_bytes())
        rates = measure("tagger_rank", copy.name, "5")
        ratios = [two / one for two, one in zip(rates["dealt"], rates["one"], strict=True)]
        return measure("link_rank"), statistics.median(ratios)


def report_estimate(treebank: str, rates: dict[str, list[float]], link: Figures) -> None:
    """One rank a host. The rows that batches touch are counted, and the times extrapolated."""
    import plait
    from plait.recipes._tagger.corpus import count_words

    examples, new = tagger_on(treebank)
    (model, _), random = new(), Random(0)
    tables = [model.embed_letter.weight, model.embed_clue.weight]
    dense = 4 * (sum(p.size for p in model.parameters()) - sum(table.size for table in tables))
    touched = []
    for _ in range(256):
        with plait.Graph():
            gradients = plait.grad(model.loss(random.sample(examples, BATCH), random))
        touched.append([gradients.rows(table)[0] for table in tables])

    def row_bytes(hosts: int) -> tuple[float, float, float]:
        """Of all hosts' rows, of the distinct ones, and of the ids."""
        each = distinct = ids = 0
        for table, rows in zip(tables, zip(*touched[:hosts], strict=True), strict=True):
            rows = np.concatenate(rows)
            each, ids = each + 4 * table.shape[1] * len(rows), ids + 8 * len(rows)
            distinct += 4 * table.shape[1] * len(np.unique(rows))
        return each, distinct, ids

    def moved(hosts: int) -> float:
        each, distinct, ids = row_bytes(hosts)
        return (2 * dense + min(each, 2 * distinct) + ids) * (hosts - 1) / hosts

    words = BATCH * count_words(examples) / len(examples)
    one, apart, dealt = (statistics.median(rates[name]) for name in ("one", "apart", "dealt"))
    compute, message = words / one, link["small"] / 3
    work_a_byte = max(2 * words / dealt - 2 * words / apart, 0) / moved(2)
    wire_a_byte = (link["large"] - link["small"]) / LARGE_BYTES
    print(
        f"\nA step computes for {compute * 1e3:.0f} ms, and has {dense / 1e6:.1f} MB of dense "
        f"gradients and {row_bytes(256)[0] / 256e6:.1f} MB of rows. A message takes "
        f"{message * 1e6:.0f} µs, the link carries {1e-6 / wire_a_byte:.0f} MB/s, and the "
        f"exchange's own work is {work_a_byte * 1e9:.1f} ms a MB."
    )
    print("\n| Hosts | MB sent | 1 Gbit/s | 10 Gbit/s | By servers: MB | 1 Gbit/s | 10 Gbit/s |")
    print("|---" * 7 + "|")
    for hosts in (2, 8, 32, 256):
        each, _, ids = row_bytes(hosts)
        served = 2 * (dense + (each + ids) / hosts) * (hosts - 1) / hosts
        cells = []
        for size, messages in [  # In each exchange of a step, a rank sends to every other.
            (moved(hosts), 6 * (hosts - 1)),
            (served, 6 * hosts + 2 * (hosts - 1)),
        ]:
            fixed = compute + messages * message + size * work_a_byte
            speedups = [hosts * compute / (fixed + size * wire_a_byte / n) for n in (1, 10)]
            cells += [f"{size / 1e6:.1f}", *(f"{speedup:.1f}×" for speedup in speedups)]  # noqa: RUF001
        print(f"| {hosts} | {' | '.join(cells)} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("treebank", help="a CoNLL-U file, such as UD English EWT's training set")
    parser.add_argument("--peers", type=os.path.abspath, help="a Python with PyTorch, in the clone")
    parser.add_argument("--rounds", type=int, default=15)
    parser.add_argument("--no-link", action="store_true", help="only two ranks against one")
    parser.add_argument("--checks", action="store_true", help="only the checks between ranks")
    options = parser.parse_args()

    def on_two_ranks(function: str, count: int):
        task = ["rank", sys.executable, function, options.treebank, str(count)]
        return result_of(subprocess.run([*RUN, "-n2", HERE, *task], capture_output=True, text=True))

    step, checks = on_two_ranks("checks_rank", 100).values()
    print(f"The checks take {checks * 1e3:.2f} ms of {step * 1e3:.0f}: {checks / step:.2%}.\n")
    if options.checks:
        return
    rates = on_two_ranks("tagger_rank", options.rounds)
    report_tagger(rates)
    if not options.no_link:
        link, speedup = measure_link(options.peers, options.treebank)
        print(f"\nOver that link, the tagger on two hosts has {speedup:.2f} times one's speed.")
        report_estimate(options.treebank, rates, link)


if __name__ == "__main__":
    be_a_rank(*sys.argv[2:]) if sys.argv[1:2] == ["rank"] else main()

"""The tagger as a job on many test hosts: its weights, its traffic, and its end after a cut link.

The hosts are network namespaces, which need root. They share this machine's cores, so the time of a
step would say nothing about a real cluster, and is not measured.
"""

import argparse
import itertools
import json
import shutil
import subprocess
import sys
import time
from collections.abc import Iterable
from pathlib import Path
from random import Random

import numpy as np
from cluster import BATCH, RUN, tagger_on

import plait
from plait import cluster

HERE = Path(__file__).resolve()
STEPS = 4
WEIGHTS_TOLERANCE, SECONDS_TO_END = 1e-5, 30


class Training:
    """Batch number `n` is the same in every process. There is no dropout, so results compare."""

    def __init__(self, treebank: str) -> None:
        self.examples, new = tagger_on(treebank)
        self.model, _ = new()
        for name in ("embed_letter", "embed_clue"):  # Servers then exchange only the rows in use.
            count, width = getattr(self.model, name).weight.shape
            setattr(self.model, name, cluster.Embedding(count, width, name=name))
        # Adam would magnify the rounding of a gradient near zero into a whole step.
        self.optimizer = plait.optim.SGD(self.model.parameters(), lr=1e-3)

    def step(self, numbers: Iterable[int]) -> None:
        """One step on the mean loss of these batches."""
        gradients = []
        for number in numbers:
            random = Random(number)
            with plait.Graph(train=False):
                loss = self.model.loss(random.sample(self.examples, BATCH), random)
                gradients.append(plait.grad(loss))
        self.optimizer.step(sum(gradients[1:], gradients[0]) / len(gradients))

    def weights(self) -> np.ndarray:
        return np.concatenate(list(self.model.state_dict().values()), axis=None)


def be_a_rank(treebank: str, via: str) -> None:
    """Train, report, and then go on training until the job is ended."""

    def sent() -> int:
        cluster.barrier()
        return int(Path("/sys/class/net/eth0/statistics/tx_bytes").read_text())

    training = Training(treebank)
    plait.distribute(training.optimizer, via=via)
    batches = cluster.shard(itertools.count())
    training.step([next(batches)])  # The first step also opens connections.
    before = sent()
    for number in itertools.islice(batches, STEPS - 1):
        training.step([number])
    sizes = cluster.gather((sent() - before) / (STEPS - 1))
    if cluster.rank() == 0:
        np.save("weights.npy", training.weights())
        print(json.dumps(sizes))
    cluster.barrier()
    for number in batches:
        training.step([number])


def train_alone(treebank: str, hosts: int) -> tuple[np.ndarray, float]:
    """The final weights, and the most that any has moved."""
    training = Training(treebank)
    first = training.weights()
    for step in range(STEPS):
        training.step(range(step * hosts, (step + 1) * hosts))
    return training.weights(), np.abs(training.weights() - first).max()


def run_job(lab, treebank: str, via: str) -> tuple[list[float], np.ndarray, float]:
    """Each host's bytes a step, the weights, and the seconds from a cut until nothing runs."""
    servers = len(lab.hosts) if via == "pserver" else 0
    command = [*RUN, "--cluster", lab.cluster_file(), f"--servers={servers}"]
    command += [str(HERE), "rank", treebank, via]
    job = lab.h1.start(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)
    if not (report := job.stdout.readline()):
        sys.exit(job.stderr.read())
    victim = lab.hosts[len(lab.hosts) // 2]
    victim.cut()
    start = time.monotonic()
    errors = job.communicate(timeout=300)[1]
    while any(host.processes() for host in lab.hosts) and time.monotonic() < start + 300:
        time.sleep(0.2)
    seconds = time.monotonic() - start
    victim.reconnect()
    if f"lost the link to {victim.name} " not in errors:
        sys.exit(f"The job did not name {victim.name} as lost:\n{errors}")
    return json.loads(report.removeprefix("[0] ")), np.load(lab.shared / "weights.npy"), seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("treebank", help="a CoNLL-U file, such as UD English EWT's training set")
    parser.add_argument("--hosts", type=int, nargs="+", default=[2, 8, 32])
    parser.add_argument("--via", choices=["mpi", "pserver"], nargs="+", default=["mpi", "pserver"])
    options = parser.parse_args()
    sys.path.insert(0, str(HERE.parents[1] / "tests" / "cluster"))
    from namespace_hosts import Lab, what_is_missing

    if reason := what_is_missing():
        sys.exit(f"This benchmark {reason}.")
    print("| Hosts | Via | MB a step: mean | most | Weights differ by | moved by | Ends in |")
    print("|---" * 7 + "|")
    held = True
    for hosts in options.hosts:
        expected, moved = train_alone(options.treebank, hosts)
        with Lab([f"h{number + 1}" for number in range(hosts)]) as lab:
            treebank = Path(shutil.copy(options.treebank, lab.shared)).name
            for via in options.via:
                sizes, weights, seconds = run_job(lab, treebank, via)
                error = np.abs(weights - expected).max()
                held &= error < WEIGHTS_TOLERANCE and seconds < SECONDS_TO_END
                print(
                    f"| {hosts} | {via} | {np.mean(sizes) / 1e6:.1f} | {max(sizes) / 1e6:.1f} "
                    f"| {error:.0e} | {moved:.2f} | {seconds:.0f} s |",
                    flush=True,
                )
    if not held:
        sys.exit(f"Expected weights within {WEIGHTS_TOLERANCE:g} and an end in {SECONDS_TO_END} s.")


if __name__ == "__main__":
    be_a_rank(*sys.argv[2:]) if sys.argv[1:2] == ["rank"] else main()

"""Running jobs on this machine, and judging them."""

import json
import os
import subprocess
import sys
import time
from pathlib import Path

from closeness import assert_close

from plait.io import read_arrays

SCRIPTS = Path(__file__).resolve().parent / "scripts"
RUN = [sys.executable, "-m", "plait", "run"]
AWKWARD = ["", "two words", "it's", '"q"', "-n", "--", ":", "$(touch x); `id`", "a\\b\nc", "é*"]


def start(*arguments, **options):
    environment = {name: value for name, value in os.environ.items() if "SLURM" not in name}
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "errors": "replace"}
    return subprocess.Popen([*RUN, *map(str, arguments)], env=environment, **pipes, **options)


def run(*arguments, **options):
    with start(*arguments, **options) as job:
        try:
            output, errors = job.communicate(timeout=120)
        finally:
            job.kill()
    return subprocess.CompletedProcess(job.args, job.returncode, output, errors)


def lines_of(rank, output):
    label = f"[{rank}] "
    return [line.removeprefix(label) for line in output.splitlines() if line.startswith(label)]


def reports(job, count):
    """What `report.py` has printed on each rank."""
    assert job.returncode == 0, job.stderr
    return [json.loads(*lines_of(rank, job.stdout)) for rank in range(count)]


def left_behind(lab):
    return {host.name: found for host in lab.hosts if (found := host.processes())}


def await_ranks(job, count):
    """The process ids that `fail.py` or `interrupted.py` prints once all its ranks are ready."""
    lines = [job.stdout.readline() for _ in range(count)]
    assert all(lines), job.communicate()
    return [int(pid) for line in sorted(lines) for pid in line.split()[1:]]


def await_nothing(find, seconds=30):
    deadline = time.monotonic() + seconds
    while (found := find()) and time.monotonic() < deadline:
        time.sleep(0.1)
    assert not found


def assert_same_weights(path, expected_path, tolerance=1e-5):
    got, expected = read_arrays(path)[0], read_arrays(expected_path)[0]
    assert got.keys() == expected.keys()
    for name in expected:
        assert_close(got[name], expected[name], tolerance, name)


def train_alone(path, ranks):
    script = SCRIPTS / "train.py"
    subprocess.run([sys.executable, script, path, f"--as-ranks={ranks}"], check=True)
    return path

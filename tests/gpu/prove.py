"""A first run on a GPU, with no network: it builds, tests, checks memory and benchmarks.

Each step has a share of the time, and one that fails or runs out does not stop the next. All output
goes to build/gpu/report.md as it comes. This script needs only Python and pip.
"""

import argparse
import contextlib
import os
import shutil
import signal
import subprocess
import sys
import time
import tomllib
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
OUT = ROOT / "build/gpu"
PACKAGES, REPORT = OUT / "packages", OUT / "report.md"
PIP = [sys.executable, "-m", "pip", "--quiet", "--disable-pip-version-check"]
PYTEST = [sys.executable, "-m", "pytest", "-p", "gpu.on_card", "-q", "--tb=short"]
SANITIZED_TESTS = ["tests/gpu/test_kernels.py", "tests/gpu/test_models.py"]


def requirements() -> list[str]:
    file = tomllib.loads((ROOT / "pyproject.toml").read_text())
    project, groups = file["project"], file["dependency-groups"]
    own = [*project["dependencies"], *project["optional-dependencies"]["cuda"]]
    return [*file["build-system"]["requires"], *own, *groups["cuda-headers"], *groups["prove-gpu"]]


class Proof:
    def __init__(self, minutes: float) -> None:
        self.deadline = time.monotonic() + 60 * minutes
        self.outcomes: list[str] = []
        self.failed = False
        REPORT.write_text("# plait on a GPU\n")

    def write(self, text: str) -> None:
        with REPORT.open("a") as report:
            print(text, file=report)

    def record(self, name: str, outcome: str) -> None:
        self.outcomes.append(f"- {name}: {outcome}")
        print(self.outcomes[-1], flush=True)

    def run(self, name: str, share: float, command: list[str | Path], **variables: str) -> None:
        """The step may take `share` of the time that is left."""
        start = time.monotonic()
        self.write(f"\n## {name}\n\n```")
        try:
            status = exit_status(command, variables, share * (self.deadline - start))
            outcome = f"FAILED with status {status}" if status else "passed"
        except subprocess.TimeoutExpired:
            outcome = "RAN OUT OF TIME"
        except OSError as error:
            outcome = f"FAILED to start ({error})"
        self.failed |= outcome != "passed"
        self.write("```")
        self.record(name, f"{outcome}, in {time.monotonic() - start:.0f} s")


def exit_status(command: list[str | Path], variables: dict[str, str], seconds: float) -> int:
    with REPORT.open("a") as report:
        streams = {"stdin": subprocess.DEVNULL, "stdout": report, "stderr": report}
        step = subprocess.Popen(command, env=os.environ | variables, process_group=0, **streams)
    try:
        return step.wait(seconds)
    finally:
        # An interrupt comes first, at which pytest still prints the failures that it has found.
        for ending in (signal.SIGINT, signal.SIGKILL):
            with contextlib.suppress(ProcessLookupError, subprocess.TimeoutExpired):
                os.killpg(step.pid, ending)
                step.wait(5)


def prepend(variable: str, *folders: Path) -> None:
    earlier = filter(None, [os.environ.get(variable)])
    os.environ[variable] = os.pathsep.join([*map(str, folders), *earlier])


def prove(args: argparse.Namespace) -> bool:
    shutil.rmtree(OUT, ignore_errors=True)
    OUT.mkdir(parents=True)
    proof = Proof(args.minutes)
    prepend("PYTHONPATH", OUT / "plait", PACKAGES, ROOT / "tests")
    prepend("PATH", PACKAGES / "bin", PACKAGES / "nvidia/cu13/bin")
    os.environ |= {"PLAIT_TEST_GPU": "card", "PYTHONUNBUFFERED": "1"}

    install = [*PIP, "install", "--no-index", "--no-compile", "--target"]
    proof.run("Packages", 0.3, [*install, PACKAGES, "--find-links", args.wheels, *requirements()])
    building = ["--no-deps", "--no-build-isolation", "--config-settings=build-dir=build/gpu-core"]
    proof.run("Build", 0.7, [*install, OUT / "plait", *building, "."])
    if args.stand_in:
        folders = [f"OUT={OUT}/stand-in", f"CUDA_INCLUDE={PACKAGES}/nvidia/cu13/include"]
        proof.run("Stand-in", 0.2, ["make", "-f", "tests/gpu/stand_in/Makefile", *folders])
        prepend("LD_LIBRARY_PATH", OUT / "stand-in/driver", OUT / "stand-in/toolkit")
    else:
        proof.run("Card", 0.1, ["nvidia-smi"])

    workers = ["-n", "auto", "--maxprocesses", "8", "--maxfail", "40"]
    proof.run("Tests", 0.5, [*PYTEST, *workers, *args.tests])
    if args.stand_in:
        proof.record("Sanitizer", "skipped, since it needs a card")
    else:
        # The tests provoke errors of the driver's on purpose.
        options = ["--error-exitcode", "1", "--report-api-errors", "no"]
        proof.run("Sanitizer", 0.35, ["compute-sanitizer", *options, *PYTEST, *SANITIZED_TESTS])
    benchmark = [sys.executable, "benchmarks/speed/gpu.py", "--seconds", "0.3", "--models"]
    # The stand-in would take hours over these kernels, so only the host's part is timed there.
    models = ["tree", "encoder", "decoder", "tagger"]
    proof.run("Benchmark", 0.95, [*benchmark, *models], STAND_IN_FREE_KERNELS="1")
    proof.write("\n## Summary\n\n" + "\n".join(proof.outcomes))
    print(f"The report is {REPORT}.")
    return not proof.failed


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tests", nargs="*")
    parser.add_argument("--wheels", type=Path, required=True, help="the folder to install from")
    parser.add_argument("--download", action="store_true", help="only fill that folder")
    parser.add_argument("--minutes", type=float, default=8.75, help="the limit on the whole run")
    parser.add_argument("--stand-in", action="store_true", help="rehearse with no card")
    args = parser.parse_args()
    args.wheels = args.wheels.resolve()
    os.chdir(ROOT)
    if args.download:
        sys.exit(subprocess.call([*PIP, "download", "--dest", args.wheels, *requirements()]))
    if not any(args.wheels.glob("*.whl")):
        parser.error(f"expected wheels in {args.wheels}, got none; run `make gpu-wheels` first")
    sys.exit(not prove(args))


if __name__ == "__main__":
    main()

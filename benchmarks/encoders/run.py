"""Pretrained encoders on one core: plait, against the best peer in the same precision.

    python -m venv PEERS
    PEERS/bin/pip install ctranslate2 nncf onnxruntime openvino optimum-onnx
    python benchmarks/encoders/run.py en_ewt-dev.conllu --peers PEERS/bin/python

lap.py describes the workloads. The engines take turns, and each figure is the best of the rounds.
A cosine is the mean over the texts, to ONNX Runtime's float32. The first run converts the models
into --cache.
"""

import argparse
import json
import subprocess
import sys
from pathlib import Path

import numpy as np
from engines import ENGINES

WORKLOADS = {"sentences": "MiniLM-L6, sentences", "passages": "BERT-base, 256 tokens"}


def lap(options, workload, engine, precision):
    python = sys.executable if engine == "plait" else options.peers
    command = [python, Path(__file__).with_name("lap.py"), engine, precision, options.treebank]
    command += ["--workload", workload, "--cache", options.cache]
    done = subprocess.run(command, capture_output=True, text=True)
    if done.returncode:
        sys.exit(f"{engine} failed in {precision}:\n{done.stderr}")
    return json.loads(done.stdout.splitlines()[-1])


def mean_cosine(a, b):
    return np.mean(np.vecdot(a, b) / np.linalg.norm(a, axis=1) / np.linalg.norm(b, axis=1))


def print_rows(options, workload):
    exact = None
    for precision in ENGINES["plait"].precisions:
        sides = [
            (engine, own)
            for engine, kind in ENGINES.items()
            for own in kind.precisions
            if own.startswith(precision)
        ]
        laps = [(side, lap(options, workload, *side)) for side in sides * options.rounds]
        best = dict(sorted(laps, key=lambda pair: pair[1]["rate"]))
        exact = exact or best["onnxruntime", "float32"]["vectors"]
        ours = best.pop(("plait", precision))
        (peer, _), theirs = max(best.items(), key=lambda pair: pair[1]["rate"])
        cosines = (f"{mean_cosine(side['vectors'], exact):.4f}" for side in (ours, theirs))
        print(
            f"| {WORKLOADS[workload]}, {precision} | {ours['rate']:,.0f} "
            f"| {theirs['rate']:,.0f} ({peer}) | {ours['rate'] / theirs['rate']:.2f} "
            f"| {' / '.join(cosines)} |",
            flush=True,
        )


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("treebank", type=Path, help="a CoNLL-U file with `# text` lines")
    parser.add_argument("--peers", type=Path, required=True, help="a Python with the peers")
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--rounds", type=int, default=2)
    parser.add_argument("--cache", type=Path, default=Path("build/peer-models"))
    options = parser.parse_args()
    print("| Tokens a second | plait | Best peer | Ratio | Cosine, plait / peer |")
    print("|---|--:|--:|--:|--:|")
    for workload in options.workloads:
        print_rows(options, workload)


if __name__ == "__main__":
    main()

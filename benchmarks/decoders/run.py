"""Greedy generation: a user's own loop in plait, against the best peer of the same number of bits.

    python -m venv PEERS
    PEERS/bin/pip install gguf llama-cpp-python openvino-genai "optimum-intel>=2.4"
    python benchmarks/decoders/run.py --peers PEERS/bin/python
    python benchmarks/decoders/run.py --peers PEERS/bin/python --treebank en_ewt-dev.conllu

The second prints perplexities in the place of speeds. lap.py describes the workloads, and also has
CTranslate2 and transformers, which are slower. llama.cpp must be compiled for this processor, as
pip does. The first run converts the models into --cache, which then takes about 16 GB.
"""

import argparse
import json
import subprocess
import sys
from pathlib import Path

from huggingface_hub import snapshot_download

FORMATS = {
    16: {"plait": "bfloat16", "llama.cpp": "F16", "openvino": "bfloat16"},
    8: {"plait": "int8", "llama.cpp": "Q8_0", "openvino": "int8"},
    4: {"plait": "int4", "llama.cpp": "Q4_0", "openvino": "int4"},
}
USUAL = ["--workloads", "one", "many", "prompt"]
TABLES = {
    "one-core": ("SmolLM2-135M on one core", USUAL),
    "two-cores": ("SmolLM2-135M on two cores", [*USUAL, "--threads", 2]),
    "long": ("SmolLM2-135M on one core", ["--workloads", "long", "--passes", 1]),
    "billion": (
        "A billion random weights on one core",
        [*USUAL, "--model", "billion", "--passes", 1],
    ),
}
COLUMNS = {
    "one": "1 stream",
    "many": "32 streams",
    "prompt": "A prompt of 512",
    "long": "A prompt of 4,096",
    "after_long": "1 stream after it",
}


def lap(options, engine, weights, *arguments):
    python = sys.executable if engine == "plait" else options.peers
    command = [python, Path(__file__).with_name("lap.py"), engine, weights, *arguments]
    command += ["--cache", options.cache]
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True)
    if done.returncode:
        sys.exit(f"{engine} failed in {weights}:\n{done.stderr}")
    return json.loads(done.stdout.splitlines()[-1])


def print_row(*cells):
    print("|", " | ".join(cells), "|", flush=True)


def cell(column, own, peers):
    if not peers:
        return f"{own[column]:,.0f}"
    best = max(peers, key=lambda name: peers[name][column])
    ours, theirs = own[column], peers[best][column]
    return f"**{ours / theirs:.2f}** ({ours:,.0f}/{theirs:,.0f}, {best})"


def print_speeds(options, title, arguments):
    for bits in options.bits:
        engines = FORMATS[bits] if options.peers else ["plait"]
        peers = {name: lap(options, name, FORMATS[bits][name], *arguments) for name in engines}
        own = peers.pop("plait")
        columns = [column for column in COLUMNS if column in own]
        if bits == options.bits[0]:
            print_row(f"{title}, tokens a second", *map(COLUMNS.get, columns))
            print_row("---", *["---"] * len(columns))
        print_row(f"{bits} bits", *(cell(column, own, peers) for column in columns))
    print()


def print_perplexities(options):
    """Each rise is over plait's float32."""
    files = ["config.json", "tokenizer.json", "model.safetensors"]
    gpt2 = snapshot_download("distilbert/distilgpt2", allow_patterns=files)
    rows = [("plait", "float32"), *(("plait", FORMATS[bits]["plait"]) for bits in options.bits)]
    peers = [("llama.cpp", FORMATS[bits]["llama.cpp"]) for bits in options.bits if options.peers]
    arguments = ["--treebank", options.treebank, "--windows", options.windows]
    print("| Model | Weights | Perplexity | Rise |\n|---|---|--:|--:|")
    for title, model, own_rows in (
        ("SmolLM2-135M", "smollm2", rows + peers),
        ("distilgpt2", gpt2, rows),
    ):
        exact = None
        for engine, weights in own_rows:
            found = lap(options, engine, weights, "--model", model, *arguments)["perplexity"]
            exact = exact or found
            print_row(title, f"{engine}, {weights}", f"{found:.2f}", f"{found / exact - 1:.2%}")


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument(
        "--peers", type=Path, help="a Python with the peers; by default plait runs alone"
    )
    parser.add_argument("--tables", nargs="+", choices=TABLES, default=list(TABLES))
    parser.add_argument("--bits", nargs="+", type=int, choices=FORMATS, default=list(FORMATS))
    parser.add_argument("--treebank", type=Path, help="a CoNLL-U file with `# text` lines")
    parser.add_argument("--windows", type=int, default=16, help="of 512 tokens, for the perplexity")
    parser.add_argument("--cache", type=Path, default=Path("build/peer-models"))
    options = parser.parse_args()
    if options.treebank:
        print_perplexities(options)
    for name in [] if options.treebank else options.tables:
        print_speeds(options, *TABLES[name])


if __name__ == "__main__":
    main()

"""Measures one engine in one format, and prints a line of JSON.

    python benchmarks/decoders/lap.py plait int8 --workloads one many prompt

| Workload | The figure, in tokens a second |
|---|---|
| one | 64 new tokens after a prompt of 70, over the whole time, prompt included |
| many | The same for 32 streams, whose prompts have 20 to 120 tokens and share no prefix |
| prompt | The tokens of a prompt of 512, up to the first new token |
| long | The same for a prompt of 4,096, and as `after_long` the 64 new tokens after it |

Each is the best of the passes: by processor time on one thread, and otherwise by the clock.
`--treebank` adds the perplexity of a CoNLL-U file's text, in windows of 512 tokens.
"""

import argparse
import json
import os
import pydoc_data.topics
import resource
import sys
import time
from pathlib import Path

# Each engine is told its number of threads, so the libraries beside it get one.
os.environ.update({f"{name}_NUM_THREADS": "1" for name in ("OMP", "MKL", "OPENBLAS", "RAYON")})
os.environ.update(HF_HUB_DISABLE_PROGRESS_BARS="1", HF_HUB_DISABLE_TELEMETRY="1")

import models
import numpy as np
from engines import ENGINES
from tokenizers import Tokenizer

sys.modules["openvino_telemetry"] = None  # OpenVINO and NNCF then use stubs, which send nothing.

NEW, WINDOW = 64, 512
WORKLOADS = {  # The lengths of the prompts, and how many tokens each gets.
    "one": ([70], NEW),
    "many": (np.linspace(20, 120, 32).round().astype(int), NEW),
    "prompt": ([512], 1),
    "long": ([4096], 1 + NEW),
}


def time_pass(engine, prompts, count, clock):
    """The seconds until every stream has begun and until all have ended, and the first's tokens."""
    ticks, start = [[] for _ in prompts], clock()
    engine.generate(prompts, count, lambda stream, token: ticks[stream].append((clock(), token)))
    end = clock()
    assert all(len(own) == count for own in ticks), f"expected {count} tokens in each stream"
    return max(own[0][0] for own in ticks) - start, end - start, [token for _, token in ticks[0]]


def measure(engine, name, ids, passes, clock):
    """The workload's figures, and the first stream's tokens."""
    lengths, count = WORKLOADS[name]
    prompts = [ids[end - n : end] for n, end in zip(lengths, np.cumsum(lengths), strict=True)]
    time_pass(engine, [prompt[:4] for prompt in prompts], 2, clock)  # Weights are paged in.
    begun, ended, tokens = zip(
        *(time_pass(engine, prompts, count, clock) for _ in range(passes)), strict=True
    )
    if name in ("one", "many"):
        return {name: count * len(prompts) / min(ended)}, tokens[0]
    after = {"after_long": NEW / min(np.subtract(ended, begun))} if name == "long" else {}
    return {name: lengths[0] / min(begun), **after}, tokens[0]


def perplexity(engine, ids, windows):
    """Of so many windows, which are spread evenly over the text."""
    losses = []
    for start in np.linspace(0, len(ids) - WINDOW, windows).astype(int):
        window = ids[start : start + WINDOW]
        scores = engine.scores(window)[:-1]
        scores = scores - scores.max(1, keepdims=True)
        losses += list(np.log(np.exp(scores).sum(1)) - scores[range(WINDOW - 1), window[1:]])
    return float(np.exp(np.mean(losses, dtype=float)))


def treebank_text(path):
    lines = path.read_text(encoding="utf-8").splitlines()
    return " ".join(
        line.removeprefix("# text = ") for line in lines if line.startswith("# text = ")
    )


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("engine", choices=ENGINES)
    parser.add_argument("weights", help="one of the engine's formats")
    parser.add_argument("--model", default="smollm2", help="smollm2, billion, or a folder")
    parser.add_argument("--workloads", nargs="*", choices=WORKLOADS, default=[])
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--passes", type=int, default=3)
    parser.add_argument("--treebank", type=Path, help="a CoNLL-U file with `# text` lines")
    parser.add_argument("--windows", type=int, default=16, help="for the perplexity")
    parser.add_argument("--cache", type=Path, default=Path("build/peer-models"))
    options = parser.parse_args()
    kind = ENGINES[options.engine]
    if options.weights not in kind.formats:
        parser.error(f"expected one of {', '.join(kind.formats)}, got {options.weights}")
    if options.treebank and not hasattr(kind, "scores"):
        parser.error("expected plait or llama.cpp for a perplexity")

    model, start = models.find(options.model, options.cache), time.process_time()
    engine = kind(model, options.weights, options.threads)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss >> (
        20 if sys.platform == "darwin" else 10
    )
    result = {"load_seconds": time.process_time() - start, "load_megabytes": peak}
    tokenizer = Tokenizer.from_file(str(model.folder / "tokenizer.json"))
    tokenizer = tokenizer.compile() if hasattr(tokenizer, "compile") else tokenizer  # From 1.0 on.
    # English that every Python has.
    ids = tokenizer.encode(" ".join(pydoc_data.topics.topics["specialnames"].split())).ids
    clock = time.process_time if options.threads == 1 else time.perf_counter
    for name in options.workloads:
        figures, tokens = measure(engine, name, ids, options.passes, clock)
        result |= figures
        result.setdefault("text", tokenizer.decode(tokens[:12]))  # It shows that the model is sane.
    if options.treebank:
        if len(ids := tokenizer.encode(treebank_text(options.treebank)).ids) < WINDOW:
            parser.error(f"expected {WINDOW} tokens in `# text` lines, got {len(ids)}")
        result["perplexity"] = perplexity(engine, ids, options.windows)
    print(json.dumps(result))


if __name__ == "__main__":
    main()

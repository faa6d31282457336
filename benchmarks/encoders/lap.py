"""Measures one engine in one precision on one thread, and prints a line of JSON.

    python benchmarks/encoders/lap.py plait int8 en_ewt-dev.conllu --workload passages

`sentences` is MiniLM-L6 on 256 of a treebank's sentences, and `passages` is BERT-base on 8
stretches of 256 tokens of its text. The figure is the best pass by processor time, in the best size
of batch. Padding and pooling are timed, and tokenizing is not.
"""

import argparse
import json
import os
import random
import sys
import time
from pathlib import Path

os.environ.update({f"{name}_NUM_THREADS": "1" for name in ("OMP", "MKL", "OPENBLAS", "RAYON")})
os.environ.update(HF_HUB_DISABLE_PROGRESS_BARS="1", HF_HUB_DISABLE_TELEMETRY="1")

from engines import ENGINES
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

sys.modules["openvino_telemetry"] = None  # OpenVINO and NNCF then use stubs, which send nothing.

MODELS = {
    "sentences": "sentence-transformers/all-MiniLM-L6-v2",
    "passages": "google-bert/bert-base-uncased",
}
SENTENCES, PASSAGES, LENGTH = 256, 8, 256


def read_texts(treebank, workload):
    """The ids of the texts to time, and of as many others to calibrate on."""
    path = Path(hf_hub_download(MODELS[workload], "tokenizer.json"))
    settings = json.loads(path.read_text(encoding="utf-8")) | {"padding": None, "truncation": None}
    tokenizer = Tokenizer.from_str(json.dumps(settings))
    tokenizer = tokenizer.compile() if hasattr(tokenizer, "compile") else tokenizer  # From 1.0 on.
    lines = treebank.read_text(encoding="utf-8").splitlines()
    sentences = [line.removeprefix("# text = ") for line in lines if line.startswith("# text = ")]
    if workload == "sentences":
        count, texts = SENTENCES, [list(tokenizer.encode(text).ids) for text in sentences]
    else:
        first, *ids, last = tokenizer.encode(" ".join(sentences)).ids
        count, ends = PASSAGES, range(LENGTH - 2, len(ids), LENGTH - 2)
        texts = [[first, *ids[end - LENGTH + 2 : end], last] for end in ends]
    if len(texts) < 2 * count:
        sys.exit(f"{treebank}: expected `# text` lines for {2 * count} texts, got {len(texts)}")
    chosen = random.Random(0).sample(texts, 2 * count)
    return chosen[:count], chosen[count:]


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("engine", choices=ENGINES)
    parser.add_argument("precision")
    parser.add_argument("treebank", type=Path, help="a CoNLL-U file with `# text` lines")
    parser.add_argument("--workload", choices=MODELS, default="sentences")
    parser.add_argument("--passes", type=int, default=2)
    parser.add_argument("--cache", type=Path, default=Path("build/peer-models"))
    options = parser.parse_args()
    kind = ENGINES[options.engine]
    if options.precision not in kind.precisions:
        parser.error(f"expected one of {', '.join(kind.precisions)}, got {options.precision}")

    texts, calibration = read_texts(options.treebank, options.workload)
    engine = kind(MODELS[options.workload], options.precision, options.cache, calibration)
    times = []
    for batch in kind.batches * options.passes:
        start = time.process_time()
        vectors = engine.embed(texts, batch)
        times.append(time.process_time() - start)
    print(json.dumps({"rate": sum(map(len, texts)) / min(times), "vectors": vectors.tolist()}))


if __name__ == "__main__":
    main()

"""nagisa, untouched, on DyNet and on plait: `nagisa.fit`, and loading its shipped model.

usage: python benchmarks/dynet_nagisa.py [SENTENCES]      (needs `pip install nagisa`)

nagisa's sample data has a handful of sentences, so the corpus is made from it: each sentence joins
three of them, with some words swapped for made-up ones. Each engine runs in a process of its own.
"""

import json
import logging
import os
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path

ROUNDS = 2
TEXT = "Pythonで簡単に使えるツールです"


def write_corpus(samples: Path, target: Path, count: int) -> None:
    chance = random.Random(0)
    blocks = (samples / "sample.train").read_text("utf-8").split("EOS")
    sentences = [[line.split("\t") for line in b.strip().splitlines()] for b in blocks if b.strip()]
    made_up = ["".join(chr(0x4E00 + chance.randrange(500)) for _ in range(2)) for _ in range(500)]
    with target.open("w", encoding="utf-8") as file:
        for _ in range(count):
            for sentence in chance.choices(sentences, k=3):
                for word, tag in sentence:
                    file.write(
                        f"{chance.choice(made_up) if chance.random() < 0.2 else word}\t{tag}\n"
                    )
            file.write("EOS\n")


def measure(count: int) -> dict:
    import nagisa
    import nagisa.model

    logging.disable()
    data = Path(nagisa.__file__).parent / "data"
    samples = data / "sample_datasets"
    with tempfile.TemporaryDirectory() as folder:
        corpus = Path(folder, "train")
        write_corpus(samples, corpus, count)
        files = [str(path) for path in (corpus, samples / "sample.dev", samples / "sample.test")]
        start = time.perf_counter()
        nagisa.fit(*files, f"{folder}/model", epoch=1)
        fit = time.perf_counter() - start

    start = time.perf_counter()
    model = nagisa.model.Model(nagisa.tagger._hp, str(data / "nagisa_v001.model"))
    load = time.perf_counter() - start
    tagger = nagisa.tagger
    features = nagisa.utils.feature_extraction(
        TEXT, tagger._uni2id, tagger._bi2id, tagger._word2id, tagger._hp["WINDOW_SIZE"]
    )
    scores = [number for scores in model.encode_ws(features) for number in scores.value()]
    return {"fit": fit, "load": load, "scores": scores}


def run(launcher: list[str], count: int) -> dict:
    command = [sys.executable, *launcher, __file__, "--measure", str(count)]
    output = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    return json.loads(output.splitlines()[-1])


def main(count: int) -> None:
    if hasattr(os, "sched_setaffinity"):
        os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})
    rounds = [(run([], count), run(["-m", "plait.dynet"], count)) for _ in range(ROUNDS)]
    print("| Seconds | DyNet | plait | DyNet / plait |\n|---|---|---|---|")
    for key, title in [("fit", f"`nagisa.fit`, {count} sentences"), ("load", "The 40 MB model")]:
        theirs, ours = (min(result[key] for result in side) for side in zip(*rounds, strict=True))
        print(f"| {title} | {theirs:.2f} | {ours:.2f} | {theirs / ours:.1f} |")
    pairs = zip(*(result["scores"] for result in rounds[0]), strict=True)
    print(
        f"\nThe shipped model's scores differ by at most {max(abs(a - b) for a, b in pairs):.1e}."
    )


if __name__ == "__main__":
    if sys.argv[1:2] == ["--measure"]:
        print(json.dumps(measure(int(sys.argv[2]))))
    else:
        main(int(sys.argv[1]) if sys.argv[1:] else 800)

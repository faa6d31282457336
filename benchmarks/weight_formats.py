"""The products of SmolLM2-135M alone, in each format of weights, and how fast each is encoded.

    python benchmarks/weight_formats.py [--threads 2]

Every layer has weights of its own, so one row reads them all from memory. As in a real prompt, only
the last of 512 rows meets the head.
"""

import argparse
import time

import numpy as np

import plait
from plait.engine.internal import WEIGHT_FORMATS, encoded_parameter

LAYER = (576, 960), (576, 576), (576, 3072), (1536, 576)
LAYERS, HEAD, ROWS = 30, (49152, 576), (1, 32, 512)


def tokens_per_second(matrices, head, rows, seconds):
    random = np.random.default_rng(0)
    inputs = {width: plait.tensor(random.normal(size=(rows, width))) for width in (576, 1536)}
    states = inputs[576][-1:] if rows == max(ROWS) else inputs[576]

    def step(_):
        start = time.perf_counter()
        for first in range(0, len(matrices), len(LAYER)):
            results = [inputs[len(w)] @ w for w in matrices[first : first + len(LAYER)]]
            results[-1][0, 0].item()
        (states @ head.T)[0, 0].item()
        return time.perf_counter() - start

    times = []
    while len(times) < 2 or sum(times) < seconds:
        times += plait.map(step, [None])
    return rows / min(times)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--weights", nargs="+", choices=WEIGHT_FORMATS, default=WEIGHT_FORMATS)
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--seconds", type=float, default=1, help="for each figure")
    options = parser.parse_args()
    plait.set_num_threads(options.threads)
    random = np.random.default_rng(0)
    *floats, table = (random.standard_normal(shape, np.float32) for shape in (*LAYER, HEAD))
    count = LAYERS * sum(one.size for one in floats) + table.size

    columns = [f"{rows} row{'s' * (rows > 1)}" for rows in ROWS]
    print("| Tokens a second |", " | ".join(columns), "| Seconds to encode a billion weights |")
    print("|---" * (len(ROWS) + 2) + "|")
    for weights in options.weights:
        start = time.process_time()
        matrices = [encoded_parameter(one, weights, "a layer") for one in floats * LAYERS]
        head = encoded_parameter(table, weights, "the head", is_table=True)
        encoding = (time.process_time() - start) * 1e9 / count
        for parameter in (*matrices, head):
            parameter.requires_grad = False
        rates = [tokens_per_second(matrices, head, rows, options.seconds) for rows in ROWS]
        print(f"| {weights} |", *(f"{rate:,.0f} |" for rate in rates), f"{encoding:.1f} |")


if __name__ == "__main__":
    main()

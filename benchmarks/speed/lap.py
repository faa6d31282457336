"""Time one model on one engine, and print the result as a line of JSON.

The race runs each lap in a process of its own. Run one by hand to profile it.
"""

import argparse
import json
import os
import resource
import subprocess
import sys
import time
from collections.abc import Mapping
from typing import Any

import corpora
import engines

# The modes of each engine. "clip" is training with DyNet's default clipping of gradients.
# "bfloat16" is training with products in that format, which PyTorch calls autocast.
MODES = {
    "plait": ("train", "clip", "infer", "bfloat16"),
    **dict.fromkeys(["dynet", "dynet-autobatch"], ("train", "clip", "infer")),
    **dict.fromkeys(["native", "jax", "limit"], ("train",)),
    "torch": ("train", "infer", "bfloat16"),
}

Result = dict[str, float]


def run_lap(
    python: str, engine: str, model: str, variables: Mapping[str, str] = {}, **options: Any
) -> Result:
    """Runs this file under another Python. `options` are its flags."""
    flags = [f"--{name}={value}" for name, value in options.items() if value is not None]
    # Some machines hold OpenBLAS to an older instruction set, which would lower the limit.
    inherited = {name: v for name, v in os.environ.items() if not name.startswith("OPENBLAS_")}
    command = [python, "-B", __file__, engine, model, *flags]
    done = subprocess.run(command, env={**inherited, **variables}, capture_output=True, text=True)
    if done.returncode:
        sys.exit(f"{done.stderr}\n{engine} failed on {model}, under {python}")
    return json.loads(done.stdout.splitlines()[-1])


def same_losses(ours: Result, theirs: Result) -> bool:
    """The first loss checks the forward pass, and the later ones check gradients and Adam."""
    tolerances = {"first_loss": 1e-4, "loss": 3e-3}
    return all(abs(ours[key] / theirs[key] - 1) < most for key, most in tolerances.items())


def set_up(args: argparse.Namespace) -> engines.Setup:
    if args.model == "dense":
        return engines.dense_network(args.engine, args.batch, args.cores)
    if args.engine == "torch":
        return engines.on_torch(args.model, args.data, args.mode)
    if args.engine == "jax":
        return engines.on_jax(args.model, args.data)
    if args.engine == "native":
        return engines.on_native_api(args.model, args.data)
    return engines.on_dynet_api(args.engine, args.model, args.data, args.mode)


def measure(args: argparse.Namespace) -> Result:
    size, end = args.batch, args.batch + args.examples
    if args.engine == "limit":
        import limit

        return {"rate": limit.rate(args.model, args.data, slice(size, end))}
    examples, step = set_up(args)
    examples = examples[:end]
    batches = [examples[start : start + size] for start in range(size, len(examples), size)]

    def one_pass() -> tuple[float, float]:
        start = time.perf_counter()
        loss = sum(step(batch) for batch in batches)
        return time.perf_counter() - start, loss

    first_loss = step(examples[:size])  # The first batch is not timed.
    seconds, loss = one_pass()
    passes = [] if args.engine == "jax" else [seconds]  # JAX spends its first pass compiling.
    while not passes or sum(passes) < args.seconds:
        passes.append(one_pass()[0])
    return {
        # Other load on the machine can only slow a pass, so the best one is the steadiest figure.
        "rate": (len(examples) - size) / min(passes),
        "first_loss": first_loss,
        "loss": loss,
        "peak_mb": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss // 1024,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("engine", choices=MODES)
    parser.add_argument("model", help="dense, or one from dynet_models.py or other_models.py")
    parser.add_argument("--mode", choices=MODES["plait"], default="train")
    parser.add_argument("--batch", type=int, default=32)
    parser.add_argument("--examples", type=int, default=640, help="how many a pass has")
    parser.add_argument("--seconds", type=float, default=0, help="repeat the pass for this long")
    parser.add_argument("--cores", type=int, default=1)
    corpora.add_data_option(parser)
    args = parser.parse_args()
    if args.mode not in MODES[args.engine]:
        parser.error(f"expected a mode among {MODES[args.engine]} for {args.engine}")
    if args.model == "dense" and args.mode != "train":
        parser.error("expected the mode train for the dense network")
    # Before any engine is imported, since they size their thread pools then.
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[-args.cores :])
    print(json.dumps(measure(args)))


if __name__ == "__main__":
    main()

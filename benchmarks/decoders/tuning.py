"""Tuning SmolLM2-135M in float32 on one core, beside transformers with PEFT.

    python benchmarks/decoders/tuning.py

| Workload | One step, with Adam |
|---|---|
| whole | All weights learn from 8 texts of 32 to 160 tokens |
| adapters | The same with adapters of rank 8 on every linear layer |
| grpo | With those adapters, 4 prompts get 8 answers each, of 8 to 40 tokens, to learn from |
| long | The adapters learn from one text of 4,096 tokens, and each layer is recomputed |

The peer gets its texts sorted by length and padded, in batches of `--peer-batch`, whose gradients
it adds up. It samples all 32 answers in one call of `generate`, and scores only their tokens.
plait runs examples/grpo.py's code, in which a group's answers share their prompt.

The two take turns in one process. Each figure is the best of the passes after a first, by processor
time. `long` runs once, in a process of each one's own, and also gives that process's peak memory.
"""

import argparse
import os
import pydoc_data.topics
import resource
import runpy
import subprocess
import sys
import time
from pathlib import Path

os.environ.update({f"{name}_NUM_THREADS": "1" for name in ("OMP", "MKL", "OPENBLAS", "RAYON")})
os.environ.update(HF_HUB_DISABLE_PROGRESS_BARS="1", HF_HUB_DISABLE_TELEMETRY="1")

import numpy as np

import plait

GRPO = runpy.run_path(Path(__file__).parents[2] / "examples/grpo.py")
TEXTS = np.linspace(32, 160, 8).astype(int)
PROMPTS, GROUP = [40, 46, 52, 58], 8
ANSWERS = np.random.default_rng(0).integers(8, 41, (len(PROMPTS), GROUP))
REWARDS = np.random.default_rng(1).random(ANSWERS.shape)
RATE, RANK = 1e-5, 8


class Plait:
    def __init__(self, workload, options):
        plait.set_num_threads(1)
        lm = plait.pretrained.load(options.model, weights=options.weights)
        self.lm = lm = lm if workload == "whole" else plait.adapt(lm, rank=RANK)
        if workload == "long":
            lm.layers = [plait.recompute(layer) for layer in lm.layers]
        lm.end_tokens = ()  # Both sides write answers of the same lengths.
        self.optimizer = plait.optim.Adam(lm.parameters(), lr=RATE)

    def tune(self, texts):
        with plait.Graph():
            total = plait.add_n([self.lm.log_probs(text).sum() for text in texts])
            self.optimizer.step(plait.grad(loss := -total / sum(len(t) - 1 for t in texts)))
            return loss.item()

    def grpo(self, prompts):
        lm, caches = self.lm, plait.map(lambda ids: GRPO["read_prompt"](self.lm, ids), prompts)
        jobs = [(prompts[at], caches[at], most) for (at, _), most in np.ndenumerate(ANSWERS)]
        answers = plait.map(lambda job: GRPO["write_answer"](lm, *job), jobs)
        with plait.Graph():
            losses = [
                GRPO["group_loss"](lm, prompt, answers[at * GROUP :][:GROUP], REWARDS[at].tolist())
                for at, prompt in enumerate(prompts)
            ]
            self.optimizer.step(plait.grad(plait.add_n(losses) / len(losses)))


class Transformers:
    def __init__(self, workload, options):
        import peft
        import torch
        import transformers

        torch.set_num_threads(1)
        model = transformers.AutoModelForCausalLM.from_pretrained(options.model, dtype="float32")
        if workload == "long":
            model.gradient_checkpointing_enable()
        if workload != "whole":
            config = peft.LoraConfig(r=RANK, target_modules="all-linear", task_type="CAUSAL_LM")
            model = peft.get_peft_model(model, config)
        trained = [one for one in model.parameters() if one.requires_grad]
        self.optimizer = torch.optim.Adam(trained, lr=RATE, fused=True)
        self.torch, self.model, self.batch = torch, model.train(), options.peer_batch

    def padded(self, rows, side):
        pad, tensors = self.torch.nn.utils.rnn.pad_sequence, [*map(self.torch.tensor, rows)]
        ids = pad(tensors, batch_first=True, padding_value=-100, padding_side=side)
        return ids.clamp(min=0), ids >= 0

    def batches(self, items, length):
        items = sorted(items, key=length)
        return [items[at : at + self.batch] for at in range(0, len(items), self.batch)]

    def step(self):
        self.optimizer.step()
        self.optimizer.zero_grad()

    def tune(self, texts):
        total, count = 0.0, sum(len(text) - 1 for text in texts)
        for batch in self.batches(texts, len):
            # Attention is causal, so padding on the right needs no mask.
            ids, real = self.padded(batch, "right")
            labels = ids.masked_fill(~real, -100)
            loss = self.model(ids, labels=labels, num_items_in_batch=count, use_cache=False).loss
            loss.backward()
            total += loss.item()
        self.step()
        return total

    def grpo(self, prompts):
        torch, lengths = self.torch, self.torch.tensor(ANSWERS).flatten()
        prompts = [prompt for prompt in prompts for _ in range(GROUP)]
        ids, real = self.padded(prompts, "left")
        written = self.model.generate(
            input_ids=ids,
            attention_mask=real.long(),
            do_sample=True,
            top_k=0,
            max_new_tokens=int(lengths.max()),
            eos_token_id=None,
            pad_token_id=0,
        )[:, ids.shape[1] :]
        answers = [row[:length].tolist() for row, length in zip(written, lengths, strict=True)]
        spread = REWARDS.std(1, ddof=1, keepdims=True) + 1e-4
        advantages = ((REWARDS - REWARDS.mean(1, keepdims=True)) / spread).flatten().tolist()
        rollouts = zip(prompts, answers, advantages, strict=True)
        for batch in self.batches(rollouts, lambda one: (len(one[0]), len(one[1]))):
            ids, _ = self.padded([prompt + answer for prompt, answer, _ in batch], "right")
            first = len(batch[0][0]) - 1
            kept = ids.shape[1] - 1 - first
            scores = self.model(ids[:, :-1], logits_to_keep=kept, use_cache=False).logits
            labels = ids[:, -kept:].flatten()
            losses = torch.nn.functional.cross_entropy(
                scores.flatten(0, 1), labels, reduction="none"
            )
            rows = zip(losses.view(len(batch), -1), batch, strict=True)
            total = sum(row[len(p) - 1 - first :][: len(a)].mean() * by for row, (p, a, by) in rows)
            (total / len(answers)).backward()
        self.step()


SIDES = {"plait": Plait, "transformers": Transformers}


def cut(lm, lengths):
    """From English that every Python has."""
    ids = lm.tokenize(" ".join(pydoc_data.topics.topics["specialnames"].split()))
    return [ids[end - n : end] for n, end in zip(lengths, np.cumsum(lengths), strict=True)]


def race(workload, options):
    sides = {name: SIDES[name](workload, options) for name in options.sides}
    texts = cut(
        plait.pretrained.load(options.model, weights="int8"),
        PROMPTS if workload == "grpo" else TEXTS,
    )
    times, losses = {name: [] for name in sides}, {}
    for _ in range(1 + options.passes):
        for name, side in sides.items():
            start = time.process_time()
            losses.setdefault(name, (side.grpo if workload == "grpo" else side.tune)(texts))
            times[name].append(time.process_time() - start)
    best = [min(own[1:]) for own in times.values()]
    cells = [f"{name} {seconds:.2f} s" for name, seconds in zip(sides, best, strict=True)]
    print(f"{workload}: {', '.join(cells)}; {best[-1] / best[0]:.2f} times", flush=True)
    if workload != "grpo":
        print("  first losses:", *(f"{loss:.4f}" for loss in losses.values()))


def train_on_a_long_text(name, options):
    texts = cut(plait.pretrained.load(options.model, weights="int8"), [options.length])
    side, start = SIDES[name]("long", options), time.process_time()
    loss, seconds = side.tune(texts), time.process_time() - start
    unit = 1 if sys.platform == "darwin" else 1024
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit / 1e9
    print(f"long: {name} {seconds:.1f} s, {peak:.2f} GB; loss {loss:.4f}", flush=True)


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    workloads = ["long", "whole", "adapters", "grpo"]  # A child starts with its parent's peak.
    parser.add_argument("--workloads", nargs="+", choices=workloads, default=workloads)
    parser.add_argument("--sides", nargs="+", choices=SIDES, default=list(SIDES))
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--weights", default="float32", help="of plait's base model")
    parser.add_argument("--passes", type=int, default=2)
    parser.add_argument("--peer-batch", type=int, default=4)
    parser.add_argument("--length", type=int, default=4096, help="of the long text")
    options = parser.parse_args()
    if options.workloads == ["long"] and len(options.sides) == 1:
        return train_on_a_long_text(*options.sides, options)
    for workload in sorted(options.workloads, key=workloads.index):
        for name in options.sides if workload == "long" else ():
            command = [sys.executable, *sys.argv, "--workloads", "long", "--sides", name]
            subprocess.run(command, check=True)
        if workload != "long":
            race(workload, options)


if __name__ == "__main__":
    main()

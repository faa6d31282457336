"""Tune a language model on its own answers, with adapters, by GRPO (Shao and others, 2024).

The task is to write a sentence of a given number of words about a given thing, and a program checks
each answer. For each prompt the model writes a group of answers, and then learns to prefer those
that beat their group's mean. One model both samples and trains, and each batch is used once, so no
ratio of probabilities has to be clipped. There is no penalty for leaving the base model.
"""

import argparse
import random
import statistics
from pathlib import Path
from typing import NamedTuple

import plait
from plait.nn import AttentionMemory
from plait.pretrained import Decoder

THINGS = "river cat moon garden train teacher storm piano city apple horse ocean book fire doctor"
HELD_OUT = "forest dog bridge candle farmer island clock snow"
LENGTHS = range(4, 10)


class Task(NamedTuple):
    thing: str
    words: int

    def prompt(self, lm: Decoder) -> list[int]:
        request = f"Write a sentence of {self.words} words about the {self.thing}."
        return lm.tokenize_chat([{"role": "user", "content": request}])

    def reward(self, lm: Decoder, answer: list[int]) -> float:
        """Half is for naming the thing, and half for a finished answer of the right length."""
        text = lm.decode(answer, special=False).lower()
        miss = abs(len(text.split()) - self.words) if answer[-1] in lm.end_tokens else 100
        return (self.thing in text) / 2 + 0.5 / (1 + miss / 2)


def tasks_about(things: str) -> list[Task]:
    return [Task(thing, words) for thing in things.split() for words in LENGTHS]


def read_prompt(lm: Decoder, prompt: list[int]) -> AttentionMemory:
    """All of a group's answers continue this cache, from the prompt's last token."""
    return lm.step(prompt[:-1])[1]


def write_answer(lm: Decoder, prompt: list[int], cache: AttentionMemory, most: int) -> list[int]:
    ids = prompt[-1:]
    while len(ids) <= most and (len(ids) == 1 or ids[-1] not in lm.end_tokens):
        scores, cache = lm.step(ids[-1:], cache)
        ids.append(plait.pretrained.sample(scores))
    return ids[1:]


def write_groups(
    lm: Decoder, prompts: list[list[int]], size: int, most: int
) -> list[list[list[int]]]:
    caches = plait.map(lambda prompt: read_prompt(lm, prompt), prompts)
    starts = [start for start in zip(prompts, caches, strict=True) for _ in range(size)]
    answers = plait.map(lambda start: write_answer(lm, *start, most), starts)
    return [answers[at : at + size] for at in range(0, len(answers), size)]


def group_loss(
    lm: Decoder, prompt: list[int], answers: list[list[int]], rewards: list[float]
) -> plait.Tensor:
    mean, spread = statistics.fmean(rewards), statistics.stdev(rewards) + 1e-4
    cache = read_prompt(lm, prompt)  # Gradients flow through it, since it is made in this graph.
    losses = [
        (mean - reward) / spread * lm.log_probs(prompt[-1:] + answer, cache).mean()
        for answer, reward in zip(answers, rewards, strict=True)
    ]
    return plait.add_n(losses) / len(losses)


def train_step(
    lm: Decoder, optimizer: plait.optim.Optimizer, tasks: list[Task], size: int, most: int
) -> float:
    """Gives the mean reward."""
    prompts, losses, all_rewards = [task.prompt(lm) for task in tasks], [], []
    groups = write_groups(lm, prompts, size, most)
    with plait.Graph():
        for task, prompt, answers in zip(tasks, prompts, groups, strict=True):
            all_rewards += (rewards := [task.reward(lm, answer) for answer in answers])
            losses.append(group_loss(lm, prompt, answers, rewards))
        optimizer.step(plait.grad(plait.add_n(losses) / len(losses)))
    return statistics.fmean(all_rewards)


def evaluate(lm: Decoder, most: int) -> str:
    tasks = tasks_about(HELD_OUT)
    groups = write_groups(lm, [task.prompt(lm) for task in tasks], 2, most)
    pairs = zip(tasks, groups, strict=True)
    reward = statistics.fmean(task.reward(lm, one) for task, group in pairs for one in group)
    shown = lm.decode(groups[0][0], special=False)
    return f"reward on {len(tasks)} held-out prompts: {reward:.3f}; {tasks[0]} gets {shown!r}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--weights", default="float32", help="the base model's format")
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--prompts", type=int, default=4, help="in each step")
    parser.add_argument("--group", type=int, default=8, help="answers to each prompt")
    parser.add_argument("--tokens", type=int, default=24, help="the most in an answer")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--out", type=Path, default=Path("grpo"), help="a run there is resumed")
    args = parser.parse_args()

    plait.seed(args.seed)
    draw = random.Random(args.seed)
    lm = plait.adapt(plait.pretrained.load(args.model, weights=args.weights), rank=8, alpha=16)
    trained = {name: one for name, one in lm.named_parameters() if one.requires_grad}
    optimizer = plait.optim.Adam(trained.values(), lr=5e-4, clip=1)
    state = trained | {"optimizer": optimizer, "tasks": draw, "samples": plait.RandomState()}
    args.out.mkdir(parents=True, exist_ok=True)
    if (checkpoint := args.out / "checkpoint.safetensors").exists():
        plait.load(state, checkpoint)
    else:
        print("before,", evaluate(lm, args.tokens), flush=True)

    while optimizer.steps < args.steps:
        tasks = draw.sample(tasks_about(THINGS), args.prompts)
        reward = train_step(lm, optimizer, tasks, args.group, args.tokens)
        plait.save(state, checkpoint)
        print(f"step {optimizer.steps}: reward {reward:.3f}", flush=True)
    print("after,", evaluate(lm, args.tokens))
    plait.save_adapters(lm, args.out / "adapters")


if __name__ == "__main__":
    main()

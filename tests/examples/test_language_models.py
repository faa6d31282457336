"""The examples, on a tiny model in the place of the real one."""

import json
import runpy
import sys

import pytest
from shared_folder import ROOT
from tiny_decoders import write_llama

import plait

pytest.importorskip("tokenizers")


@pytest.fixture
def folder(tmp_path):
    return write_llama(tmp_path / "llama", max_position_embeddings=512)


def example(name):
    return runpy.run_path(ROOT / "examples" / name)


def test_the_search_scores_its_branches_as_whole_texts_are_scored(folder):
    lm, search = plait.pretrained.load(folder), example("sentence_search.py")["search"]
    plait.seed(0)
    drafts = search(lm, prompt := lm.tokenize("the cat"), rounds=2, kept=2, branches=2)
    assert len({tuple(draft.ids) for draft in drafts}) == 2
    for draft in drafts:
        whole = lm.log_probs(prompt + draft.ids)[len(prompt) - 1 :].sum().item()
        assert draft.log_chance == pytest.approx(whole, rel=1e-4)


def test_even_a_random_model_follows_the_schema(folder, monkeypatch, capsys):
    pytest.importorskip("llguidance")
    monkeypatch.setattr(sys, "argv", ["follow_schema.py", "--model", str(folder)])
    example("follow_schema.py")["main"]()
    people = list(map(json.loads, capsys.readouterr().out.splitlines()))
    assert [list(person) for person in people] == [["name", "age", "city"]] * 2
    assert all(0 <= person["age"] <= 120 and len(person["name"]) <= 30 for person in people)


def test_grpo_makes_the_rewarded_answer_likelier(folder):
    lm, group_loss = plait.adapt(plait.pretrained.load(folder)), example("grpo.py")["group_loss"]
    prompt, answers = lm.tokenize("the cat"), [lm.tokenize(text) for text in (" sat", " ran off")]

    def chances():
        return [lm.log_probs(prompt + one, start=len(prompt)).mean().item() for one in answers]

    before = chances()
    with plait.Graph():
        gradients = plait.grad(group_loss(lm, prompt, answers, [1, 0]))
    plait.optim.SGD(lm.parameters(), lr=0.01).step(gradients)
    assert chances()[0] > before[0] and chances()[1] < before[1]


def test_a_resumed_run_of_grpo_gives_the_same_weights(folder, tmp_path, monkeypatch):
    def run(out, steps):
        options = ["--model", folder, "--out", tmp_path / out, "--steps", steps, "--tokens", 4]
        monkeypatch.setattr(sys, "argv", ["grpo.py", *map(str, options)])
        main = example("grpo.py")["main"]
        # A random model earns none of the usual reward.
        main.__globals__["Task"].reward = lambda task, lm, answer: answer[0] % task.words
        main.__globals__["HELD_OUT"] = "dog"
        main()
        return (tmp_path / out / "adapters/adapter_model.safetensors").read_bytes()

    halfway = run("resumed", 1)
    assert run("resumed", 2) == run("whole", 2) != halfway


def test_speculative_decoding_gives_the_greedy_tokens(folder):
    """It is built only from what the manual says."""
    target, drafter = plait.pretrained.load(folder), plait.pretrained.load(folder, weights="int8")

    def greedy(lm, ids, cache, count):
        new = []
        for _ in range(count):
            scores, cache = lm.step(new[-1:] or ids[len(cache or ()) :], cache)
            new.append(scores.argmax().item())
        return new, cache

    def speculate(ids):
        start, checked, drafted = len(ids), None, None
        while len(ids) < start + 24:
            guesses, drafted = greedy(drafter, ids, drafted, 4)
            scores, checked = target.step(ids[len(checked or ()) :] + guesses, checked, every=True)
            best = scores[-5:].argmax(-1).tolist()
            agreed = next((n for n in range(4) if guesses[n] != best[n]), 4)
            ids = ids + best[: agreed + 1]
            checked, drafted = checked[: len(ids) - 1], drafted[: len(ids) - 1]
        return ids[start : start + 24]

    prompts = [target.tokenize(text) for text in ("the cat", "A", "Once upon a time")]
    assert plait.map(speculate, prompts) == [greedy(target, ids, None, 24)[0] for ids in prompts]

"""MiniLM-L6 on one core: plait against ONNX Runtime and PyTorch, on a treebank's sentences.

    pip install ".[pretrained]" onnxruntime torch transformers
    python benchmarks/pretrained.py en_ewt-dev.conllu

The peers get their best case: the sentences are sorted by length, so that their batches have little
padding. plait gets them in the file's order. All sides start from ids. They take turns, and each
figure comes from the median of a side's processor time over the rounds.
"""

import argparse
import statistics
import time
from functools import partial
from pathlib import Path

import numpy as np
import onnxruntime
import torch
import transformers
from huggingface_hub import hf_hub_download

import plait

MODEL, ONNX_MODEL = "sentence-transformers/all-MiniLM-L6-v2", "Xenova/all-MiniLM-L6-v2"
ONNX_BATCH, TORCH_BATCH, PLAIT_BATCH = 8, 16, 16


def batches(texts, size):
    return [texts[start : start + size] for start in range(0, len(texts), size)]


def padded_batches(texts, size):
    """The inputs of a peer, from texts that have been sorted."""
    made = []
    for batch in batches(texts, size):
        mask = np.arange(max(map(len, batch))) < np.array([[len(ids)] for ids in batch])
        ids = np.zeros(mask.shape, np.int64)
        ids[mask] = np.concatenate(batch)
        made.append({"input_ids": ids, "attention_mask": 1 * mask, "token_type_ids": 0 * ids})
    return made


def mean_states(states, batch):
    mask = batch["attention_mask"][..., None]
    return (states * mask).sum(1) / mask.sum(1)


def onnx_session(file):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = options.inter_op_num_threads = 1
    return onnxruntime.InferenceSession(hf_hub_download(ONNX_MODEL, f"onnx/{file}"), options)


def onnx_embed(session, inputs):
    return np.concatenate([mean_states(session.run(None, one)[0], one) for one in inputs])


def torch_batches(texts):
    inputs = padded_batches(texts, TORCH_BATCH)
    return [{name: torch.from_numpy(array) for name, array in one.items()} for one in inputs]


@torch.inference_mode()
def torch_embed(model, inputs):
    model.eval()
    return torch.cat([mean_states(model(**one).last_hidden_state, one) for one in inputs]).numpy()


def torch_tune(model, optimizer, inputs):
    model.train()
    for batch in inputs:
        optimizer.zero_grad()
        mean_states(model(**batch).last_hidden_state, batch).square().sum().backward()
        optimizer.step()


def plait_embed(encoder, texts, size=PLAIT_BATCH):
    return np.stack(plait.map(lambda ids: encoder(ids).mean(0).numpy(), texts, batch=size))


def plait_tune(encoder, optimizer, texts):
    for batch in batches(texts, TORCH_BATCH):
        with plait.Graph():
            losses = [(encoder(ids).mean(0) ** 2).sum() for ids in batch]
            optimizer.step(plait.grad(plait.add_n(losses)))


def race(title, texts, ours, theirs, rounds):
    """Prints a row of the table, and gives what each side computed."""
    results, times = [ours(), theirs()], [[], []]  # This round also warms both up.
    for _ in range(rounds):
        for side, taken in zip((ours, theirs), times, strict=True):
            start = time.process_time()
            side()
            taken.append(time.process_time() - start)
    own, other = (sum(map(len, texts)) / statistics.median(taken) for taken in times)
    print(f"| {title} | {own:,.0f} | {other:,.0f} | {own / other:.2f} |", flush=True)
    return results


def mean_cosine(a, b):
    return np.mean((a * b).sum(1) / np.linalg.norm(a, axis=1) / np.linalg.norm(b, axis=1))


def read_texts(encoder, path, count):
    """The ids of some sentences, and the same ids cut into texts of 256."""
    lines = path.read_text(encoding="utf-8").splitlines()
    sentences = [line.removeprefix("# text = ") for line in lines if line.startswith("# text = ")]
    if len(sentences) < count:
        raise SystemExit(f"{path}: expected {count} `# text` lines, got {len(sentences)}")
    chosen = [sentences[number * len(sentences) // count] for number in range(count)]
    texts = [encoder.tokenize(sentence, truncate=True) for sentence in chosen]
    stream = [piece for ids in texts for piece in ids]
    return texts, [ids for ids in batches(stream, 256) if len(ids) == 256]


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("treebank", type=Path, help="a CoNLL-U file with `# text` lines")
    parser.add_argument("--sentences", type=int, default=256, help="spread evenly over the file")
    parser.add_argument("--rounds", type=int, default=3)
    rows = ["batched", "int8", "single", "long", "tuning"]
    parser.add_argument("--rows", nargs="+", choices=rows, default=rows)
    options = parser.parse_args()
    plait.set_num_threads(1)
    torch.set_num_threads(1)
    run = partial(race, rounds=options.rounds)

    encoder, model = plait.pretrained.load(MODEL), transformers.AutoModel.from_pretrained(MODEL)
    session = onnx_session("model.onnx")
    texts, long_texts = read_texts(encoder, options.treebank, options.sentences)
    order = np.argsort([len(ids) for ids in texts], kind="stable")
    by_length = [texts[number] for number in order]
    inputs = padded_batches(by_length, ONNX_BATCH)
    exact, note = plait_embed(encoder, texts), ""

    print("| Tokens a second | plait | The peer | Ratio |\n|---|---|---|---|")
    if "batched" in options.rows:
        sides = partial(plait_embed, encoder, texts), partial(onnx_embed, session, inputs)
        ours, theirs = run("Inference, against ONNX Runtime", texts, *sides)
        np.testing.assert_allclose(ours[order], theirs, atol=1e-4)
    if "int8" in options.rows:
        small, small_session = plait.quantize(encoder), onnx_session("model_quantized.onnx")
        sides = partial(plait_embed, small, texts), partial(onnx_embed, small_session, inputs)
        ours, theirs = run("int8, against ONNX Runtime's int8", texts, *sides)
        note = (
            f" The mean cosine of int8 to float32 is {mean_cosine(ours, exact):.4f} in plait, "
            f"and {mean_cosine(theirs, exact[order]):.4f} in ONNX Runtime."
        )
    if "single" in options.rows:
        alone = padded_batches(texts, 1)
        sides = partial(plait_embed, encoder, texts, 1), partial(onnx_embed, session, alone)
        ours, theirs = run("One sentence at a time, against ONNX Runtime", texts, *sides)
        np.testing.assert_allclose(ours, theirs, atol=1e-4)
    if "long" in options.rows:
        ours, theirs = run(
            "256 tokens, against PyTorch",
            long_texts,
            partial(plait_embed, encoder, long_texts),
            partial(torch_embed, model, torch_batches(long_texts)),
        )
        np.testing.assert_allclose(ours, theirs, atol=1e-4)
    if "tuning" in options.rows:
        own_adam = plait.optim.Adam(encoder.parameters(), lr=1e-5)
        torch_adam = torch.optim.Adam(model.parameters(), lr=1e-5, fused=True)
        run(
            "Fine-tuning, against PyTorch",
            texts,
            partial(plait_tune, encoder, own_adam, texts),
            partial(torch_tune, model, torch_adam, torch_batches(by_length)),
        )
    print(f"\nplait used its {plait.instruction_set()} kernels.{note}")


if __name__ == "__main__":
    main()

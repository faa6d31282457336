"""examples/biaffine_parser.py, against the same network in PyTorch on batches bucketed by length.

plait takes random batches of 32 sentences. For PyTorch the whole treebank is sorted by length, cut
into batches of 32 and padded beforehand. It is timed with the batches packed, which gives plait's
results, and without, which is faster but lets the backward LSTM read the padding. Both sides train
on the sentences of a few buckets, evenly spaced among the lengths.
"""

import random
from pathlib import Path

import torch
from torch.nn import functional
from torch.nn.utils import rnn
from turns import Side, linear, load_example, new_parser, race, torch_step, torch_weights

import plait

example = load_example("biaffine_parser.py")
IGNORED = -100


def padded(model, batch: list) -> list[torch.Tensor]:
    """The forms, tags, heads, labels and lengths of a batch."""
    columns = [
        ([model.forms([word.form.lower() for word in words]) for words in batch], 0),
        ([model.tags([f"{word.upos} {word.xpos}" for word in words]) for words in batch], 0),
        ([[int(word.head) for word in words] for words in batch], IGNORED),
        ([[model.labels.index(example.label_of(w)) for w in words] for words in batch], IGNORED),
    ]
    tensors = [rnn.pad_sequence([*map(torch.tensor, rows)], True, fill) for rows, fill in columns]
    return [*tensors, torch.tensor([len(words) + 1 for words in batch])]


def torch_trainer(model, packed: bool):
    weights = {name: w for name, w in torch_weights(model).items() if "encoder" not in name}
    rate, first = model.drop.rate, model.encoder.cells[0]
    sizes = len(first.input_weight), len(first.state_weight)
    encoder = torch.nn.LSTM(*sizes, 2, batch_first=True, dropout=rate, bidirectional=True)
    optimizer = torch.optim.Adam([*weights.values(), *encoder.parameters()], fused=True)

    def drop(x: torch.Tensor) -> torch.Tensor:
        return x * functional.dropout(torch.ones(len(x), 1, x.shape[2]), rate)

    def hidden(name: str, x: torch.Tensor) -> torch.Tensor:
        return functional.leaky_relu(linear(weights, name, x))

    def encode(x: torch.Tensor, lengths: torch.Tensor) -> torch.Tensor:
        if not packed:
            return encoder(x)[0]
        states, _ = encoder(rnn.pack_padded_sequence(x, lengths, True, enforce_sorted=False))
        return rnn.pad_packed_sequence(states, True)[0]

    def step(batch: list[torch.Tensor]) -> float:
        forms, tags, heads, labels, lengths = batch
        forms = functional.embedding(forms, weights["embed_form.weight"])
        tags = functional.embedding(tags, weights["embed_tag.weight"])
        states = drop(encode(drop(torch.cat([forms, tags], 2)), lengths))
        words = states[:, 1:].contiguous()
        arcs = (
            linear(weights, "arc", hidden("arc_dependent", words)) @ hidden("arc_head", states).mT
        )
        arcs = arcs.masked_fill(torch.arange(arcs.shape[2]) >= lengths[:, None, None], -torch.inf)
        below, above = hidden("label_dependent", words), hidden("label_head", states)
        above = above.gather(1, heads.clamp(min=0)[..., None].expand_as(below))
        # This is several times faster than torch.nn.Bilinear.
        matrices = (below @ weights["label_pair.weight"]).unflatten(2, (-1, above.shape[2]))
        scores = (matrices @ above[..., None])[..., 0] + weights["label_pair.bias"]
        scores = scores + linear(weights, "label_each", torch.cat([below, above], 2))
        loss = sum(
            functional.cross_entropy(x.flatten(0, 1), y.flatten(), reduction="sum")
            for x, y in [(arcs, heads), (scores, labels)]
        )
        return torch_step(optimizer, loss / len(lengths))

    return step


def main() -> None:
    parser = new_parser(__doc__)
    parser.add_argument("train", type=Path, help="a CoNLL-U file")
    parser.add_argument("--batches", type=int, default=24)
    args = parser.parse_args()
    sentences = example.read_sentences(args.train)
    plait.seed(0)
    model = example.Parser(sentences)

    sentences.sort(key=len)
    buckets = [sentences[start : start + 32] for start in range(0, len(sentences), 32)]
    every = max(1, len(buckets) // args.batches)
    buckets = buckets[every // 2 :: every]
    sample = [sentence for bucket in buckets for sentence in bucket]
    random.Random(0).shuffle(sample)
    batches = [sample[start : start + 32] for start in range(0, len(sample), 32)]

    optimizer = plait.optim.Adam(model.parameters())
    tensors = [padded(model, bucket) for bucket in buckets]
    sides = {
        "plait": Side(lambda batch: example.train_step(model, optimizer, batch), batches),
        "torch, packed": Side(torch_trainer(model, True), tensors),
        "torch, padded": Side(torch_trainer(model, False), tensors),
    }
    race(sides, sum(map(len, sample)), "Words", args)


if __name__ == "__main__":
    main()

"""What PyTorch lacks, as its users would write it."""

import torch
from torch import nn


class Square(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        context.save_for_backward(x)
        return torch.from_numpy(x.detach().numpy() ** 2)

    @staticmethod
    def backward(context, gradient):
        return torch.from_numpy(2 * context.saved_tensors[0].detach().numpy() * gradient.numpy())


def by_segment(kind, rows, ids, count):
    places = ids[:, None].expand(rows.shape)
    return rows.new_zeros(count, rows.shape[1]).scatter_reduce(
        0, places, rows, kind, include_self=False
    )


def segment_softmax(rows, ids, count):
    weights = (rows - by_segment("amax", rows.detach(), ids, count).index_select(0, ids)).exp()
    totals = rows.new_zeros(count, rows.shape[1]).index_add(0, ids, weights)
    return weights / totals.index_select(0, ids)


class TreeLSTM(nn.Module):
    def __init__(self, inputs, width):
        super().__init__()
        self.input, self.child = nn.Linear(inputs, 3 * width), nn.Linear(width, 3 * width, False)
        self.forget_input, self.forget = nn.Linear(inputs, width), nn.Linear(width, width, False)

    def forward(self, x, children=()):
        gates, kept = self.input(x), 0
        if children:
            gates, forget = gates + self.child(sum(h for h, _ in children)), self.forget_input(x)
            kept = sum((forget + self.forget(h)).sigmoid() * c for h, c in children)
        admit, emit, candidate = gates.chunk(3, -1)
        cell = admit.sigmoid() * candidate.tanh() + kept
        return emit.sigmoid() * cell.tanh(), cell


class CRF(nn.Module):
    def __init__(self, tags):
        super().__init__()
        self.transitions = nn.Parameter(torch.zeros(tags, tags))
        self.start, self.end = nn.Parameter(torch.zeros(tags)), nn.Parameter(torch.zeros(tags))

    def loss(self, scores, tags):
        first, *rest = scores.unbind()
        totals = self.start + first
        for vector in rest:
            totals = (totals[:, None] + self.transitions).logsumexp(0) + vector
        own = scores.gather(1, tags[:, None]).sum() + self.transitions[tags[:-1], tags[1:]].sum()
        return (totals + self.end).logsumexp(0) - own - self.start[tags[0]] - self.end[tags[-1]]

    @torch.no_grad()
    def decode(self, scores):
        best, backpointers = self.start + scores[0], []
        for vector in scores[1:]:
            best, previous = (best[:, None] + self.transitions).max(0)
            best = best + vector
            backpointers.append(previous)
        path = [(best + self.end).argmax()]
        for previous in reversed(backpointers):
            path.append(previous[path[-1]])
        return torch.stack(path[::-1])


def rotary(x, base=10_000.0):
    length, _, width = x.shape
    angles = torch.arange(length)[:, None, None] * base ** (-torch.arange(0, width, 2) / width)
    (first, second), cos, sin = x.chunk(2, -1), angles.cos(), angles.sin()
    return torch.cat([first * cos - second * sin, second * cos + first * sin], -1)

"""One row, made ready to run in one library."""

import numpy as np
from rows import operand_makers

import plait

BATCH = 32
MODES = {
    "train": "one example, forward and backward",
    "batch": f"{BATCH} examples of unequal lengths, forward and backward",
    "infer": "one example, in a graph without gradients",
    "eager": "one example, outside any graph",
}


def examples_of(row, lengths, n):
    """For each length, the arrays that the row names."""
    random = np.random.default_rng(0)
    named = compile(row.ours, "row", "eval").co_names
    for length in lengths:
        makers = operand_makers(length, n, random)
        yield length, {name: makers[name]() for name in named if name in makers}


class Side:
    """Calling it does the row's work once. Outside a graph, that gives the result."""

    def __init__(self, source, layer, names, examples, n, mode):
        self.mode, self.trains = mode, mode in ("train", "batch")
        names |= {"n": n, "training": self.trains}
        operands = [
            {"length": length, **{name: self.operand(array) for name, array in arrays.items()}}
            for length, arrays in examples
        ]
        self.layer = names["f"] = eval(layer or "None", names | operands[0])
        self.calls = [eval(f"lambda: {source}", names | each) for each in operands]
        self.leaves = [x for each in operands for x in each.values()]
        self.steps = layer.startswith("optim.")


class Plait(Side):
    def __init__(self, row, *given, pool=None):
        names = {name: getattr(plait, name) for name in [*plait.ops.__all__, "nn", "optim"]}
        super().__init__(row.ours, row.our_layer, names, *given)
        self.pool, self.number = pool, plait.tensor(0.0)

    def operand(self, array):
        return (plait.Parameter if self.trains and array.dtype == "f4" else plait.tensor)(array)

    def __call__(self):
        if self.mode == "eager":
            return self.calls[0]()
        with plait.Graph(grad=self.trains, train=self.trains, pool=self.pool):
            results = [call() for call in self.calls]
            if not self.trains:
                # Any read computes the result. Reading the result itself would also copy it.
                return (self.number + 1).item()
            losses = [(y * y).sum() for y in results]
            gradients = plait.grad(losses[0] if len(losses) == 1 else plait.add_n(losses))
            return self.layer.step(gradients) if self.steps else None


class Torch(Side):
    def __init__(self, row, *given):
        import torch
        import torch_twins

        self.torch = torch
        names = vars(torch) | vars(torch_twins) | {"F": torch.nn.functional, "__name__": "row"}
        super().__init__(row.theirs, row.their_layer, names, *given)
        self.leaves = [x for x in self.leaves if getattr(x, "requires_grad", False)]
        if isinstance(self.layer, torch.nn.Module):
            self.leaves += self.layer.train(self.trains).requires_grad_(self.trains).parameters()

    def operand(self, array):
        return self.torch.tensor(array, requires_grad=self.trains and array.dtype == "f4")

    def has_gradient(self):
        return self.calls[0]().requires_grad

    def __call__(self):
        if self.mode == "eager":
            return self.calls[0]()
        if self.mode == "infer":
            with self.torch.no_grad():
                return self.calls[0]()
        results = [call() for call in self.calls]
        losses = [(y * y).sum() for y in results]
        (losses[0] if len(losses) == 1 else self.torch.stack(losses).sum()).backward()
        if self.steps:
            self.layer.step()
        for leaf in self.leaves:
            leaf.grad = None

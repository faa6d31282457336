import copy
import pickle

import numpy as np
import pytest
from closeness import assert_close

import plait
from plait import nn


class Block(nn.Module):
    def __init__(self, width):
        self.norm, self.rate = nn.LayerNorm(width), 0.2
        self.up, self.down = nn.Linear(width, 8 * width), nn.Linear(8 * width, width)

    def __call__(self, x):
        return x + self.down(plait.dropout(plait.gelu(self.up(self.norm(x))), self.rate))


class Run:
    def __init__(self, blocks, lengths, read=False, **options):
        pool, inputs = plait.memory.Pool(), [plait.tensor(np.eye(n, 16)) for n in lengths]
        with plait.Graph(seed=1, pool=pool, **options) as graph:
            losses = []
            for x in inputs:
                for block in blocks:
                    x = block(x)
                    if read:
                        x.numpy()
                losses.append(plait.square(x).mean())
            self.loss = plait.add_n(losses)
            self.gradients = [plait.grad(self.loss, wrt) for wrt in ([], inputs[:1])]
        self.peak, self.calls, self.first = pool.stats().peak, graph.stats().kernel_calls, inputs[0]

    def assert_same(self, other):
        assert_close(self.loss.item(), other.loss.item())
        for own, theirs in zip(self.gradients, other.gradients, strict=True):
            assert set(own) == set(theirs)
            for parameter in own:
                assert_close(own[parameter], theirs[parameter])
        assert_close(self.gradients[1][self.first], other.gradients[1][other.first])


@pytest.mark.parametrize("options", [{}, {"read": True}, {"passes": False}, {"batching": False}])
def test_it_gives_the_same_gradients_in_a_fraction_of_the_memory(options):
    blocks = [Block(16) for _ in range(24)]
    plain = Run(blocks, [90, 200], **options)
    lean = Run([plait.recompute(block) for block in blocks], [90, 200], **options)
    lean.assert_same(plain)
    assert lean.peak < plain.peak / 3


def test_it_batches():
    blocks = [plait.recompute(Block(16)) for _ in range(3)]
    assert Run(blocks, range(2, 6)).calls == Run(blocks, range(2, 40)).calls


def test_nested_compiled_and_checked():
    a, b = Block(16), Block(16)
    inner = plait.recompute(plait.compile(a))
    outer = plait.recompute(lambda x: b(inner(x)))
    plain = Run([a, b], [3, 3, 3])
    Run([outer], [3, 3, 3]).assert_same(plain)
    Run([outer], [3, 3, 3], check_finite=True).assert_same(plain)
    compiled = plait.compile(outer)
    Run([compiled], [3, 3, 3]).assert_same(plain)
    assert "plain Python" in repr(compiled)


def test_python_runs_once_and_later_changes_do_not_show():
    w, calls, kept = plait.Parameter(2.0), [], []
    noisy = plait.custom_op(lambda x: calls.append(1) or x, lambda g, y, x: g, shape=lambda s: s)

    @plait.recompute
    def block(x):
        kept.append(inner := plait.exp(noisy(x * w) * w))
        return {"result": inner * x}

    with plait.Graph():
        loss = block(plait.tensor(0.25))["result"]
        loss.item()
        w.assign(5.0)
        assert_close(plait.grad(loss)[w], np.e / 4)
    assert_close(kept[0].item(), np.e)
    assert len(calls) == len(kept) == 1


def test_gradients_of_gradients_after_a_read():
    block, x, found = Block(16), plait.tensor(np.eye(3, 16)), []
    for function in block, plait.recompute(block):
        with plait.Graph(seed=0):
            loss = plait.square(function(function(x))).sum()
            plait.grad(loss)
            slope = plait.grad(loss, wrt=[x], create_graph=True)[x]
            found.append(plait.grad(plait.square(slope).sum())[block.up.weight])
    assert_close(*found)


def test_a_bad_index_spoils_only_its_own_example():
    block = plait.recompute(lambda x, at: plait.tanh(plait.exp(x)[at + 0]))
    w = plait.Parameter([0.0, 1.0])
    with plait.Graph():
        bad, good = block(w * plait.ones(2), plait.tensor(7)), block(w, plait.tensor(0))
        assert_close(plait.grad(good)[w], [1 - np.tanh(1) ** 2, 0])
        with pytest.raises(IndexError):
            bad.item()


class Stack(nn.Module):
    def __init__(self, wrap):
        self.blocks = [wrap(Block(2)), wrap(Block(2))]

    @plait.recompute
    def __call__(self, x):
        return self.blocks[1](self.blocks[0](x))


def test_a_module_keeps_its_names_and_attributes(tmp_path):
    plain, lean = Stack(lambda x: x), Stack(lambda x: plait.recompute(plait.compile(x)))
    assert list(lean.state_dict()) == list(plain.state_dict())
    plait.save(plait.recompute(lean), tmp_path / "file")
    plait.load(plait.recompute(plain), tmp_path / "file")
    lean.blocks[0].rate = 0.5
    for twin in lean, copy.deepcopy(lean):
        assert twin.blocks[0].__wrapped__.__wrapped__.rate == 0.5
        assert twin([1.0, 2.0]).tolist() == plain([1.0, 2.0]).tolist()
    layer = pickle.loads(pickle.dumps(plait.recompute(plain.blocks[0].up)))
    assert repr(layer) == f"<recomputed {plain.blocks[0].up!r}>"
    with pytest.raises(TypeError, match="expected a function or a module"):
        plait.recompute(3)

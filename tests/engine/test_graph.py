"""What a graph is, and which weights it sees, on one thread."""

import gc
import weakref

import numpy as np
import pytest

import plait
from plait import nn


def step(w, **options):
    """Takes 1 from each of the weights."""
    with plait.Graph():
        plait.optim.SGD([w], lr=1, **options).step(plait.grad(w.sum()))


def test_an_operation_joins_its_operands_graph_or_else_the_current_one():
    with plait.Graph() as outer:
        x = plait.tanh(1.0)
        with plait.Graph() as inner:
            assert plait.tanh(1.0).graph is inner
            assert (x + 1).graph is outer
        assert plait.tanh(1.0).graph is outer
    assert (x + 1).graph is outer
    with inner:
        assert plait.tanh(1.0).graph is inner


def test_with_no_graph_an_operation_gives_a_constant_that_any_graph_can_use():
    w = plait.Parameter([2.0])
    constant = w * 3
    assert constant.graph is None
    for _ in range(2):
        with plait.Graph():
            assert plait.grad((constant * w).sum())[w].tolist() == [12]


def test_an_exception_leaves_the_graph():
    with pytest.raises(KeyError), plait.Graph():
        raise KeyError
    assert plait.tanh(1.0).graph is None


def test_generators_may_leave_their_graphs_out_of_order():
    def inside():
        with plait.Graph() as graph:
            yield graph

    first, second = inside(), inside()
    next(first)
    later = next(second)
    first.close()
    assert plait.tanh(1.0).graph is later
    second.close()
    assert plait.tanh(1.0).graph is None


def test_it_lives_as_long_as_one_of_its_tensors():
    pool = plait.memory.Pool()
    with plait.Graph(pool=pool):
        x = plait.ones(1000) * 2
    graph = weakref.ref(x.graph)
    gc.collect()
    assert x.sum().item() == 2000
    assert pool.stats().used > 0
    del x
    assert graph() is None
    assert pool.stats().used == 0


def test_close_frees_it_at_once_and_leaves_what_was_read():
    pool, w = plait.memory.Pool(), plait.Parameter(np.ones(1000))
    with plait.Graph(pool=pool) as graph:
        x = w * 2
        array, gradients = x.numpy(), plait.grad(x.sum())
    before = pool.stats().used
    graph.close()
    graph.close()
    assert pool.stats().used < before
    for use in [x.numpy, lambda: x + 1, lambda: plait.grad(x)]:
        with pytest.raises(RuntimeError, match="has been closed"):
            use()
    assert "closed" in repr(x)
    assert array.sum() == gradients[w].sum().item() == 2000
    plait.optim.SGD([w]).step(gradients)


@pytest.mark.parametrize("change", [step, lambda w: w.assign([2, 2])])
@pytest.mark.parametrize("read_first", [False, True])
def test_it_sees_one_version_of_the_weights_forward_and_backward(change, read_first):
    w, unused_so_far = plait.Parameter([3, 3]), plait.Parameter([3, 3])
    with plait.Graph():
        before = w * w
        if read_first:
            before.numpy()
        change(w)
        change(unused_so_far)
        after = w * unused_so_far
        gradients = plait.grad((before + after).sum())
    assert w.tolist() == unused_so_far.tolist() == [2, 2]
    assert before.tolist() == after.tolist() == gradients[w].tolist() == [9, 9]


def test_a_step_finishes_its_graph_and_ends_its_hold():
    w = plait.Parameter([[3, 3]])
    with plait.Graph():
        gradients = plait.grad(loss := w.sum())
        pending, view, row = w * 2, w.reshape(2), w[0]
        plait.optim.SGD([w], lr=1).step(gradients)
        assert (pending.tolist(), view.tolist(), row.tolist()) == ([[6, 6]], [3, 3], [3, 3])
        assert (loss + 1).item() == 7
        for use in [lambda: w * 2, lambda: w[0], lambda: plait.grad(loss)]:
            with pytest.raises(RuntimeError, match="start a new Graph for each step"):
                use()


def test_a_step_writes_in_place_unless_the_weights_are_held():
    def address():
        return w.numpy().ctypes.data

    w = plait.Parameter(np.ones(100))
    first = address()
    step(w)
    assert address() == first
    held = w.numpy()
    step(w)
    assert (held[0], w.numpy()[0]) == (0, -1)


def test_a_read_computes_all_that_is_pending_and_nothing_twice():
    computed = []
    count = plait.custom_op(
        lambda x: computed.extend(x.ravel()) or x, lambda g, y, x: g, shape=lambda shape: shape
    )
    w = plait.Parameter(1.0)
    with plait.Graph() as graph:
        a, b = count(w * 1), count(w * 2)
        assert graph.stats() == (0, 0)
        a.item()
        assert computed == [1, 2]
        total = count(a + b)
        total.item(), b.item(), plait.grad(total), plait.grad(total), total.item()
    assert computed == [1, 2, 3]
    assert graph.stats().nodes == 6


def encode_trees(count, **options):
    embed, cell = nn.Embedding(10, 8), nn.TreeLSTM(8, 8, arity=2)

    def encode(leaves, lean):
        if leaves == 1:
            return cell(embed(lean % 10))
        left = 1 + lean % (leaves - 1)
        return cell(None, [encode(left, lean + 1), encode(leaves - left, lean + 2)])

    with plait.Graph(**options) as graph:
        plait.add_n([encode(8, lean)[0] for lean in range(count)]).numpy()
    return graph.stats()


def test_kernel_calls_follow_the_depth_of_the_trees_and_not_their_number():
    few, many = encode_trees(20), encode_trees(200)
    assert many.nodes > 9 * few.nodes
    assert many.kernel_calls < 2 * few.kernel_calls < 100


def test_without_batching_each_node_is_a_call():
    nodes, kernel_calls = encode_trees(20, batching=False)
    assert nodes == kernel_calls == encode_trees(20, passes=False).nodes


def test_work_that_no_recurrence_waits_for_runs_as_one_product():
    lstm, head = nn.LSTM(4, 4), nn.Linear(4, 3)
    with plait.Graph() as graph:
        outputs, _ = lstm(np.ones((30, 4)))
        plait.add_n([head(h) for h in outputs]).numpy()
    assert graph.stats().kernel_calls <= 2 * 30 + 3


def test_an_operation_on_parameters_alone_runs_once():
    w = plait.Parameter(np.ones((3, 3)))
    with plait.Graph() as graph:
        plait.add_n([w.T for _ in range(10)]).numpy()
    assert graph.stats().nodes == 2

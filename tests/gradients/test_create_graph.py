"""What `create_graph=True` means beside plait's other features. tests/ops has each operation."""

import pickle

import numpy as np
import pytest
from closeness import assert_close
from concurrency import in_threads

import plait
from plait import nn


def slope(y, x):
    return plait.grad(y, wrt=[x], create_graph=True)[x]


def test_any_order():
    x = plait.tensor(0.5)
    with plait.Graph():
        y = plait.sin(x) * plait.exp(x)
        for _ in range(4):
            y = slope(y, x)
        assert_close(y.item(), -4 * np.sin(0.5) * np.exp(0.5))


def test_a_cotangent_has_a_gradient_even_where_it_is_zero():
    x, cotangent = plait.tensor([1.0, 4.0]), plait.zeros(2)
    with plait.Graph():
        pulled = plait.vjp(plait.sqrt(x) / 2, cotangent, wrt=[x], create_graph=True)[x]
        assert plait.grad(pulled.sum(), wrt=[cotangent])[cotangent].tolist() == [0.25, 0.125]


def test_an_unused_branch_spoils_nothing():
    x = plait.tensor([0.0, 4.0])
    with plait.Graph():
        first = slope(plait.where(x > 0, plait.sqrt(x), 0).sum(), x)
        assert first.tolist() == [0, 0.25]
        assert slope(first.sum(), x).tolist() == [0, -1 / 32]


def test_a_crf_with_forbidden_steps_has_finite_curvature():
    crf, scores = nn.CRF(3, lambda a, b: b != 2 or a == 1), plait.tensor(np.eye(3))
    with plait.Graph():
        loss = crf.loss(scores, [0, 1, 2])
        first = slope(loss, scores)
        assert_close(first.numpy(), plait.grad(loss, wrt=[scores])[scores])
        assert 0 < plait.grad(plait.square(first).sum()).norm() < 10


def test_a_step_of_meta_learning():
    w = plait.Parameter(1.0)
    with plait.Graph():
        adapted = w - 0.1 * plait.grad(w**3, create_graph=True)[w]
        assert_close(plait.grad(adapted**2)[w], 2 * 0.7 * (1 - 0.6))


def test_it_computes_nothing_and_batches():
    layer = nn.Linear(3, 3)

    def penalty(rows):
        x = plait.tensor(np.ones((rows, 3)))
        return plait.square(slope(plait.tanh(layer(x)).sum(), x)).sum()

    calls = []
    for count in 4, 40:
        with plait.Graph() as graph:
            loss = plait.add_n([penalty(2 + at % 2) for at in range(count)])
            assert graph.stats().nodes == 0
            loss.item()
        calls.append(graph.stats().kernel_calls)
    assert calls[0] == calls[1]


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("read", [False, True])
def test_fused_and_merged_nodes_and_what_gets_no_gradient(compiled, read):
    used, frozen, unused = nn.Linear(3, 3), nn.Linear(3, 3).freeze(), nn.Linear(3, 3)

    def heads(x):
        a, b, c = unused(x), used(x), frozen(x)
        return a, plait.tanh(b * 2 + 1) * plait.sigmoid(c)

    def gradients(function, **options):
        x = plait.tensor([1.0, 0.5, -1.0])
        with plait.Graph(**options):
            loss = function(x)[1].sum()
            if read:
                loss.item()
            first = plait.grad(loss, wrt=[x], create_graph=True)
            assert set(first) == {used.weight, used.bias}
            assert unused.weight not in first and not first[unused.weight].numpy().any()
            return plait.grad(plait.square(first[x]).sum() + first[used.weight].sum())

    function = plait.compile(heads) if compiled else heads
    wanted = gradients(heads, passes=False)
    for _ in range(2):
        found = gradients(function)
        assert set(found) == {used.weight, used.bias}
        assert_close(found[used.weight], wanted[used.weight])


def test_a_view_counts_only_its_own_uses_at_each_order():
    x = plait.tensor([1.0, 2.0, 3.0])
    with plait.Graph():
        whole = x * 1
        part = whole[1:]
        loss = (part**3).sum() + part[0] + (whole**4).sum()
        first = plait.grad(loss, wrt=[part, whole], create_graph=True)
        assert first[part].tolist() == [13, 27] and first[whole].tolist() == [4, 45, 135]
        assert slope(first[whole].sum(), part).tolist() == [12, 18]
        assert plait.grad(first[whole].sum(), wrt=[part])[part].tolist() == [12, 18]


def test_sums_and_multiples_stay_in_the_graph_and_can_take_a_step():
    table = plait.Parameter(np.full((3, 1), 2.0))
    with plait.Graph():
        plain = plait.grad(table[0].sum())
        total = sum([plain, plait.grad((table[-1] ** 3).sum(), create_graph=True) / 2])
        assert total[table].tolist() == [[1], [0], [6]] and len(total) == 1
        assert plait.grad(total[table].sum())[table].tolist() == [[0], [0], [6]]
        assert total.rows(table)[0].tolist() == [0, 2]
        assert pickle.loads(pickle.dumps(total)).norm() == total.norm() == 37**0.5
        plait.optim.SGD([table], lr=1).step(total)
    assert table.tolist() == [[1], [2], [-4]]


def test_in_map_and_on_threads_that_share_a_graph():
    def curvature(value):
        x = plait.tensor(value)
        y = plait.exp(x * 1 + 0) * x
        y.item()
        return slope(slope(y, x), x).item()

    def in_the_graph(at):
        with graph:
            return curvature(values[at])

    values, graph = np.linspace(0, 1, 8), plait.Graph()
    assert_close(plait.map(curvature, values, grad=True), (values + 2) * np.exp(values))
    assert_close(in_threads(8, in_the_graph), (values + 2) * np.exp(values))


def test_a_custom_operation_needs_a_vjp_only_on_the_way():
    twice = plait.custom_op(lambda x: 2 * x, lambda g, y, x: 2 * g, name="twice")
    wrong = plait.custom_op(lambda x: 2 * x, vjp=lambda g, y, x: g.sum(), name="wrong")
    x, other = plait.ones(2), plait.Parameter([1.0, 2.0])
    with plait.Graph():
        assert slope((x * twice(other)).sum(), x).tolist() == [2, 4]
        with pytest.raises(RuntimeError, match=r"\[twice\] expected a vjp function"):
            slope(twice(x).sum(), x)
        with pytest.raises(ValueError, match=r"\[wrong\] expected vjp to give a tensor of shape"):
            slope(wrong(x).sum(), x)


def test_it_refuses_what_the_usual_pass_refuses():
    x, w = plait.ones(2), plait.Parameter([1.0, 2.0])
    with plait.Graph(grad=False), pytest.raises(RuntimeError, match="allows gradients"):
        slope((x * x).sum(), x)
    with pytest.raises(RuntimeError, match="computed in a graph"):
        slope(w.sum(), x)
    stale = np.square(w)
    with plait.Graph():
        with pytest.raises(ValueError, match="one float32 number"):
            plait.grad(w * w, create_graph=True)
        with pytest.raises(ValueError, match="a cotangent of its shape"):
            plait.vjp(w * w, [1.0], create_graph=True)
        with pytest.raises(RuntimeError, match="outside any graph"):
            plait.grad((w * stale).sum(), create_graph=True)[w]
        with pytest.raises(RuntimeError, match="through NumPy"):
            slope((x * np.asarray(w * x)).sum(), x)

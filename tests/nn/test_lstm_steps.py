"""An LSTM records a sequence as a few nodes. It must agree with a loop over its cell."""

import numpy as np
import pytest
from closeness import assert_close

import plait
import plait.dynet as dy
from plait import nn


def whole(lstm, xs, state=None):
    outputs, last = lstm(xs, [state])
    return outputs, last[0]


def looped(lstm, xs, state=None):
    return [(state := lstm.cells[0](x, state))[0] for x in xs], state


def agree(program, tolerance=1e-5):
    """The program takes a way to run an LSTM, and gives a list of arrays."""
    for got, expected in zip(program(whole), program(looped), strict=True):
        assert_close(got, expected, tolerance)


def values(gradients, keys):
    return [gradients[key].numpy() for key in keys]


def weighted(tensors):
    numbers = np.random.default_rng(0)
    return plait.add_n([(x * numbers.normal(size=x.shape)).sum() for x in tensors])


def test_a_sequence_takes_a_few_nodes():
    with plait.profile() as report, plait.Graph():
        nn.LSTM(3, 2)(np.ones((100, 3)))[0][-1].numpy()
    nodes = {row.name: row.nodes for row in report.rows()}
    assert (nodes["lstm_cell forward"], nodes["lstm_steps forward"]) == (1, 4)


@pytest.mark.parametrize("width", [1, 5, 16, 50])
@pytest.mark.parametrize("rows", [(), (1,), (3,), (2, 2)])
@pytest.mark.parametrize("has_state", [False, True])
def test_values_and_gradients_are_the_loops(width, rows, has_state):
    lstm, table = nn.LSTM(4, width), nn.Embedding(6, 4)
    start = [plait.Parameter(np.full((*rows, width), number)) for number in (0.3, -0.5)]
    numbers = np.random.default_rng(width)
    sentences = [numbers.integers(6, size=(n, *rows)).tolist() for n in (1, 2, 7, 7, 32, 33, 70)]

    def program(run):
        with plait.Graph():
            results = []
            for words in [*sentences, sentences[2]]:
                outputs, last = run(lstm, [*map(table, words)], tuple(start) if has_state else None)
                results += [*outputs, last[1]]
            gradients = plait.grad(weighted(results))
            keys = [*lstm.parameters(), table.weight, *start[: 2 * has_state]]
            return [plait.stack(results).numpy(), *values(gradients, keys)]

    agree(program)


@pytest.mark.parametrize("options", [{}, {"grad": False}, {"precision": "bfloat16"}])
@pytest.mark.parametrize("weights", ["float32", "bfloat16", "int8"])
def test_many_sequences_give_the_loops_bits(options, weights):
    lstm, numbers = nn.LSTM(64, 64), np.random.default_rng(0)
    lstm = lstm if weights == "float32" else plait.quantize(lstm, weights=weights)
    inputs = [numbers.normal(size=(n, 64)) for n in numbers.integers(1, 40, 120)]

    def program(run):
        with plait.Graph(**options):
            found = [run(lstm, list(plait.tensor(x))) for x in inputs]
            return [
                plait.stack([x for outputs, last in found for x in (*outputs, last[1])]).numpy()
            ]

    agree(program, 1e-5 if plait.tensor(0).device != "cpu" else 0)


@pytest.mark.parametrize("create_graph", [False, True])
def test_words_after_the_last_output_that_is_used_get_no_gradient(create_graph):
    lstm, words = nn.LSTM(2, 2), [plait.Parameter([1.0, at]) for at in range(40)]
    with plait.Graph():
        outputs, _ = lstm([word * 1 for word in words])
        gradients = plait.grad(outputs[5].sum(), create_graph=create_graph)
        assert [word in gradients for word in words] == [at <= 5 for at in range(40)]


@pytest.mark.parametrize("used", [[3], [1, 33], [35], [36], range(37)])
@pytest.mark.parametrize("mode", ["plain", "create_graph", "recompute", "compile", "frozen"])
def test_the_gradient_at_an_output_includes_the_later_steps(used, mode):
    lstm, inputs = nn.LSTM(3, 4), np.random.default_rng(0).normal(size=(36, 3))
    if mode == "frozen":
        lstm.freeze()

    def program(run):
        def block(xs):
            outputs, last = run(lstm, xs)
            return [*outputs, last[1]]

        block = {"recompute": plait.recompute, "compile": plait.compile}.get(mode, lambda f: f)(
            block
        )
        for _ in range(3 if mode == "compile" else 1):
            with plait.Graph():
                xs = list(plait.tensor(inputs) * 1)
                results = block(xs)
                views = [results[2].reshape(2, 2), results[-1][1:]]
                targets = [*results, *views, *xs][mode == "frozen" :]
                loss = weighted([*(results[at] for at in used), *views[: len(used) // 2]])
                gradients = plait.grad(loss, wrt=targets, create_graph=mode == "create_graph")
                found = values(gradients, targets)
        return found

    agree(program)


def test_a_gradient_of_a_gradient_is_the_loops():
    lstm, inputs = nn.LSTM(3, 4), plait.Parameter(np.random.default_rng(0).normal(size=(34, 3)))

    def program(run):
        with plait.Graph():
            outputs, last = run(lstm, list(inputs))
            first = plait.grad(weighted([*outputs[::5], last[1]]), create_graph=True)
            penalty = plait.add_n([(first[each] ** 2).sum() for each in first])
            return values(plait.grad(penalty), [inputs, *lstm.parameters()])

    agree(program, 1e-4)


def test_a_large_matrix_that_is_used_in_other_ways_too():
    lstm, inputs = nn.LSTM(8, 256), np.random.default_rng(0).normal(size=(40, 8))
    matrix = lstm.cells[0].state_weight

    def program(run):
        found = []
        for length, is_tied in (5, False), (5, True), (40, False):
            with plait.Graph():
                output = run(lstm, list(plait.tensor(inputs[:length])))[0][-1]
                gradients = plait.grad(weighted([output @ matrix if is_tied else output]))
            found += [gradients.norm(), *values(gradients, lstm.parameters())]
        return found

    agree(program)


def test_examples_may_each_compute_their_own_weights():
    lstm, inputs = nn.LSTM(3, 4), np.random.default_rng(0).normal(size=(5, 3))
    cell, matrix = lstm.cells[0], lstm.cells[0].state_weight

    def program(run):
        with plait.Graph():
            outputs = []
            for factor in 1.0, -2.0, 0.5:
                vars(cell)["state_weight"] = matrix * plait.tensor(factor)
                outputs += run(lstm, list(plait.tensor(inputs)))[0]
            return [plait.stack(outputs).numpy(), plait.grad(weighted(outputs))[matrix].numpy()]

    agree(program)


def test_the_first_state_may_be_the_matrix_itself():
    lstm, inputs = nn.LSTM(3, 2), np.random.default_rng(0).normal(size=(4, 8, 3))
    cell, matrix = lstm.cells[0], lstm.cells[0].state_weight

    def program(run):
        with plait.Graph():
            both = vars(cell)["state_weight"] = matrix * plait.tensor(1.0)
            outputs, _ = run(lstm, list(plait.tensor(inputs)), (both.reshape(8, 2),) * 2)
            return [plait.grad(weighted(outputs))[matrix].numpy()]

    agree(program)


def test_without_gradients_the_last_output_keeps_no_others():
    lstm, pool = nn.LSTM(4, 256), plait.memory.Pool()
    with plait.Graph(grad=False, pool=pool):
        kept = []
        for number in range(200):
            kept.append(lstm(np.full((32, 4), number))[0][-1])
            kept[-1].numpy()
        assert pool.stats().used < 8 * len(kept) * 256 * 4


def test_a_state_that_needs_broadcasting_costs_no_product_twice():
    builder = dy.LSTMBuilder(1, 3, 4, dy.ParameterCollection())
    dy.renew_cg()
    with plait.profile() as report:
        xs = [dy.random_normal(3, batch_size=2) for _ in range(20)]
        builder.initial_state([dy.ones(4)] * 2).transduce(xs)[-1].npvalue()
    assert sum(row.nodes for row in report.rows() if row.name == "column_affine forward") == 40


@pytest.mark.parametrize("kind", ["LSTMBuilder", "GRUBuilder"])
def test_an_input_of_the_wrong_size_is_named_wherever_it_comes(kind):
    builder = getattr(dy, kind)(1, 3, 4, dy.ParameterCollection())
    dy.renew_cg()
    with pytest.raises(ValueError, match=r"\[add_input\] expected"):
        builder.initial_state().transduce([dy.ones(3)] * 5 + [dy.ones(5)])


@pytest.mark.parametrize("batches", [[1] * 40, [3] * 5, [1, 1, 3, 1], [3, 1, 3]])
@pytest.mark.parametrize("update", [True, False])
@pytest.mark.parametrize("kind", ["LSTMBuilder", "CompactVanillaLSTMBuilder", "SparseLSTMBuilder"])
def test_transduce_is_add_inputs(kind, update, batches):
    model = dy.ParameterCollection()
    builder, table = getattr(dy, kind)(2, 3, 4, model), model.add_lookup_parameters((5, 3))

    def program(run):
        dy.renew_cg()
        xs = [
            dy.lookup_batch(table, [(at + k) % 5 for k in range(n)]) for at, n in enumerate(batches)
        ]
        first = builder.initial_state(update=update)
        outputs = [*run(first, xs), *run(first.add_input(xs[0]), xs)]
        dy.esum([dy.sum_batches(dy.squared_norm(y)) for y in outputs[::2]]).backward(full=True)
        found = [y.npvalue() for y in outputs] + [y.gradient() for y in outputs[::2]]
        found += [each.grad_as_array() for each in [table, *model.parameters_list()]]
        dy.SimpleSGDTrainer(model, 0.0).update()
        return found

    expected = program(lambda state, xs: [each.output() for each in state.add_inputs(xs)])
    for got, right in zip(program(dy.RNNState.transduce), expected, strict=True):
        assert_close(got, right)

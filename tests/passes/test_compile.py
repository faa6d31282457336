import copy
import dataclasses
import functools
import gc
import pickle
import weakref
from typing import NamedTuple

import numpy as np
import pytest
from closeness import assert_close
from concurrency import in_threads

import plait
import plait.dynet as dy
from plait import nn
from plait.testing import ArrayExecutor

X = np.linspace(-1, 1, 4, dtype=np.float32)


class Cell(nn.Module):
    def __init__(self):
        self.gate, self.fresh, self.rate = nn.Linear(4, 4), nn.Linear(4, 4), 0.0

    def plain(self, x, state):
        gate = plait.sigmoid(self.gate(x))
        return gate * state + (1 - gate) * plait.dropout(plait.tanh(self.fresh(x)), self.rate)

    @plait.compile
    def __call__(self, x, state):
        return self.plain(x, state)


def is_traced(compiled):
    return bool(compiled._traces) and None not in compiled._traces.values()


def three_steps(step):
    state = plait.tensor(X)
    for scale in 1, 2, 3:
        state = step(scale * X, state)
    return state


def assert_same(cell, **options):
    results = []
    for step in cell, cell.plain:
        with plait.Graph(seed=1, **options):
            state = three_steps(step)
            results.append((state.numpy(), plait.grad(state.sum())))
    (value, gradients), (wanted, wanted_gradients) = results
    assert_close(value, wanted)
    for parameter in cell.parameters():
        assert_close(gradients[parameter], wanted_gradients[parameter].numpy())
    return value


def test_it_is_traced_once_for_each_kind_of_input():
    double = plait.compile(lambda x, factor=2: x * factor)
    floats, integers = plait.ones(2), plait.tensor([0, 1])
    for _ in range(3):
        with plait.Graph():
            assert double(plait.tensor(X)).tolist() == (2 * X).tolist()
            assert double(floats).tolist() == [2, 2]
            assert double(integers).dtype == np.int64
            assert double(integers, factor=2.0).dtype == np.float32
            assert double(floats, factor=3).tolist() == [3, 3]
    assert is_traced(double) and double._attempts == 4


def test_it_follows_steps_loads_and_attributes():
    cell = Cell()
    optimizer, seen = plait.optim.SGD(cell.parameters(), lr=1), [assert_same(cell)]
    for change in [
        lambda: optimizer.step(plait.Gradients({cell.gate.bias: np.ones(4)})),
        lambda: cell.load_state_dict(Cell().state_dict()),
        lambda: setattr(cell.fresh, "bias", plait.Parameter(X)),
        lambda: setattr(cell, "gate", nn.Linear(4, 4)),
        lambda: setattr(cell, "rate", 0.5),
    ]:
        change()
        seen.append(assert_same(cell))
        assert not np.allclose(seen[-1], seen[-2])
    cell.gate.freeze()
    with plait.Graph():
        assert set(plait.grad(three_steps(cell).sum())) == set(cell.fresh.parameters())
    assert is_traced(Cell.__call__)


def test_it_follows_lists_of_layers_and_the_fields_of_a_dataclass():
    @dataclasses.dataclass
    class Settings:
        divisor: float

    def apply(model, x, settings):
        for layer in model.parts["layers"]:
            x = layer(x)
        return x / settings.divisor

    def check():
        with plait.Graph():
            for _ in range(2):
                found, expected = compiled(model, x, settings), apply(model, x, settings)
                np.testing.assert_allclose(found.numpy(), expected.numpy(), rtol=1e-5)

    model, settings, compiled = nn.Module(), Settings(1), plait.compile(apply)
    x = plait.tensor([1.0, 1.0])
    model.parts = {"layers": [nn.Linear(2, 2)]}
    check()
    model.parts["layers"].append(nn.Linear(2, 2))
    check()
    model.parts["layers"][0] = nn.Linear(2, 2)
    check()
    model.parts["layers"] = []
    check()
    settings.divisor = 2
    check()
    assert is_traced(compiled)


def test_dropout_is_fresh_and_obeys_train():
    drop, ones = plait.compile(lambda x: plait.dropout(x, 0.5)), np.ones(64)
    with plait.Graph():
        assert drop(ones).tolist() != drop(ones).tolist()
    with plait.Graph(train=False):
        assert drop(ones).tolist() == ones.tolist()


class State(NamedTuple):
    h: plait.Tensor
    rest: list


def test_it_nests_and_keeps_the_structure_of_arguments_and_results():
    inner = plait.compile(lambda xs: plait.add_n(xs))

    @plait.compile
    def outer(state, options):
        return {"state": State(inner(state.rest) * options["by"], [-state.h]), "count": 2}

    for _ in range(2):
        with plait.Graph():
            found = outer(State(plait.tensor(X) + 1, [X, X, X]), {"by": plait.tensor(2.0)})
        assert type(found["state"]) is State and found["count"] == 2
        assert_close(found["state"].h, 6 * X)
        assert_close(found["state"].rest[0], -X - 1)
    assert is_traced(outer)


def test_a_table_keeps_its_sparse_gradient_and_its_index_check():
    table = nn.Embedding(9, 4)
    look_up = plait.compile(lambda weight, index: weight[index])
    with plait.Graph():
        loss = (
            look_up(table.weight, plait.tensor(7)) + look_up(table.weight, plait.tensor(2))
        ).sum()
        assert plait.grad(loss).rows(table.weight)[0].tolist() == [2, 7]
        with pytest.raises(IndexError, match="got 9"):
            look_up(table.weight, plait.tensor(9))


def test_new_lengths_stop_being_traced():
    count = plait.compile(lambda x: x.sum() * 0 + len(x))
    with plait.Graph():
        assert [count(plait.ones(n)).item() for n in range(300)] == list(range(300))
    assert len(count._traces) == 128


def test_one_trace_serves_every_length():
    cell = Cell()
    block = plait.compile(lambda x: plait.softmax(plait.tanh(cell.gate(x)) * cell.fresh(x)).sum(0))
    for length in range(2, 200):
        with plait.Graph():
            x = plait.tensor(np.tile(X, (length, 1)))
            assert_close(block(x), block.__wrapped__(x).numpy())
    assert is_traced(block) and block._attempts == 1


@pytest.mark.parametrize("norm_first", [False, True])
@pytest.mark.parametrize("causal", [False, True])
def test_one_trace_of_an_encoder_layer_serves_every_length(norm_first, causal):
    layer = nn.TransformerEncoderLayer(4, 2, norm_first=norm_first)
    compiled = plait.compile(layer)
    for length in 3, 2, 9, 70, 1, 0, 5:
        results = []
        for call in compiled, layer:
            with plait.Graph(seed=0):
                x = plait.tensor(np.random.default_rng(length).normal(size=(length, 4))) * 1
                y = call(x, causal=causal)
                results.append((y.numpy(), plait.grad((y**3).sum(), wrt=[x])[x].numpy()))
        for got, wanted in zip(*results, strict=True):
            assert got.shape == wanted.shape
            np.testing.assert_allclose(got, wanted, atol=1e-5)
        if length == 70:
            assert is_traced(compiled) and compiled._attempts == 1
    for width in 1, 5:
        with plait.Graph(), pytest.raises(ValueError, match="TransformerEncoderLayer"):
            compiled(plait.ones((3, width)), causal=causal)


ON_MATRICES = [
    lambda x: x.mean(0),
    lambda x: x[-1] * 2,
    lambda x: x[1:] * 2,
    lambda x: x[::-1] + x,
    lambda x: x[:, 1] * 2,
    lambda x: x.reshape(-1) * 2,
    lambda x: x.T @ x,
    lambda x: x / x.size,
    lambda x: x * 2 if len(x) > 4 else x * 3,
    lambda x: plait.zeros(x.shape) + x.sum(),
    lambda x: plait.add_n(list(x)),
    lambda x: plait.concat([x, x * 2]),
    lambda x: plait.split(x, 2, -1)[1] * 2,
    lambda x: plait.cumsum(x, 0) - x.max(0),
    lambda x: plait.dropout(x, 0.5) * x,
    lambda x: plait.einsum("ij,kj->ik", x, x),
    lambda x: plait.log_softmax(x * x, 0),
]


@pytest.mark.parametrize("function", ON_MATRICES)
def test_a_trace_of_one_length_gives_no_wrong_result_at_another(function):
    compiled = plait.compile(function)
    for length in 4, 4, 7, 2, 1, 1, 5:
        results = []
        for call in compiled, function:
            with plait.Graph(seed=0):
                x = plait.tensor(np.random.default_rng(length).normal(size=(length, 4))) * 1
                y = call(x)
                results.append((y.numpy(), plait.grad((y * y).sum(), wrt=[x])[x].numpy()))
        for got, wanted in zip(*results, strict=True):
            assert got.shape == wanted.shape
            assert_close(got, wanted)


def test_traces_do_not_keep_a_model_alive():
    cell, lstm = Cell(), nn.LSTM(4, 4)
    cell.again = plait.compile(cell.plain)
    cell.stages = [cell.plain]
    through_list = plait.compile(lambda model, x, state: model.stages[0](x, state))
    by_method = plait.compile(lambda method, x, state: method(x, state))
    with plait.Graph():
        lstm([three_steps(cell), three_steps(cell.again)])
        three_steps(functools.partial(through_list, cell))
        three_steps(functools.partial(by_method, cell.plain))
    assert is_traced(through_list)
    references = [weakref.ref(each) for each in (cell, cell.gate.weight, lstm.cells[0].bias)]
    del cell, lstm
    gc.collect()
    assert [reference() for reference in references] == [None] * 3


def test_a_compiled_module_is_still_found_copied_and_pickled():
    model = nn.Module()
    model.layer = nn.Linear(4, 2)
    names = list(model.state_dict())
    model.layer = plait.compile(model.layer)
    assert list(model.state_dict()) == names
    with plait.Graph():
        wanted = model.layer(X).numpy()
        for twin in copy.deepcopy(model), pickle.loads(pickle.dumps(model)):
            assert twin.layer.weight is not model.layer.weight
            assert_close(twin.layer(X), wanted)
        model.layer.bias = plait.Parameter([1, 1])
        assert_close(model.layer(X), wanted + 1)
    assert pickle.loads(pickle.dumps(Cell.__call__)) is Cell.__call__


def test_it_works_on_threads_in_map_and_outside_a_graph():
    cell = Cell()
    cell.rate = 0.3
    options = {"train": True, "seed": 2, "batch": 3}
    wanted = plait.map(lambda _: three_steps(cell.plain).numpy(), range(8), **options)
    for got in in_threads(
        3, lambda *_: plait.map(lambda _: three_steps(cell).numpy(), range(8), **options)
    ):
        assert_close(np.array(got), np.array(wanted))
    assert_close(three_steps(cell), three_steps(cell.plain).numpy())


def test_the_oracle_and_the_pictures_understand_its_nodes():
    cell = Cell()
    with plait.Graph() as graph:
        loss = three_steps(cell).sum()
    oracle, found = ArrayExecutor(graph), plait.grad(loss)
    assert_close(loss, oracle.value(loss))
    for parameter, wanted in oracle.grad(loss).items():
        assert_close(found[parameter], wanted)
    assert "sigmoid" in graph.to_dot()


def test_it_takes_dynet_expressions():
    weight = dy.ParameterCollection().add_parameters((2, 4))
    layer = plait.compile(lambda x: dy.tanh(weight * x))
    for _ in range(2):
        dy.renew_cg()
        assert_close(layer(dy.inputVector(X)).npvalue(), np.tanh(weight.as_array() @ X))
    assert is_traced(layer)


@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU])
def test_a_sequence_in_one_call_equals_its_steps(kind):
    layer, results = kind(4, 3, layers=2, bidirectional=True), []
    for passes in True, False:
        with plait.Graph(passes=passes):
            xs = [plait.tensor(X) * 1, plait.tensor(X), *(plait.tensor(X) * n for n in range(4))]
            outputs, last = layer(xs)
            loss = plait.stack(outputs).sum() + plait.add_n([s[-1].sum() for s in last])
            results.append([loss, *map(plait.grad(loss).__getitem__, layer.parameters())])
    for got, wanted in zip(*results, strict=True):
        assert_close(got, wanted.numpy())


def test_a_sequence_may_start_from_one_tensor_in_several_places():
    layer, results = nn.LSTM(4, 4), []
    for passes in True, True, False:
        with plait.Graph(passes=passes):
            x = plait.tensor(X) * 1
            both_states, input_too = layer([x * 2] * 3, [(x, x)]), layer([x] * 3, [(x, x * 2)])
            results.append(plait.stack(both_states[0] + input_too[0]).numpy())
    assert_close(*results[1:])


def test_it_follows_a_load_into_a_constant_table():
    table, other = (nn.Embedding.from_vectors(np.full((3, 2), n), freeze=True) for n in (1, 2))
    compiled = plait.compile(table)
    for expected in 1, 2:
        with plait.Graph():
            assert compiled(np.array(1)).tolist() == [expected] * 2
        table.load_state_dict(other.state_dict())


def test_it_follows_dataclasses_anywhere_and_deleted_attributes():
    @dataclasses.dataclass(eq=False)
    class Settings:
        scale: object

    module, given = nn.Module(), Settings(Settings(1.0))
    module.settings, module.extra = Settings(1.0), 1.0
    product = plait.compile(
        lambda x, given: x * given.scale.scale * module.settings.scale * getattr(module, "extra", 5)
    )
    with plait.Graph():
        results = [product(plait.ones(()), given).item()]
        given.scale.scale = 2.0
        results.append(product(plait.ones(()), given).item())
        module.settings.scale = 3.0
        results.append(product(plait.ones(()), given).item())
        del module.extra
        results.append(product(plait.ones(()), given).item())
    assert results == [1, 2, 6, 30]


def test_a_trace_keeps_no_parameter_alive():
    weights = {"w": plait.Parameter(X)}
    scale, reference = plait.compile(lambda x: x * weights["w"]), weakref.ref(weights["w"])
    with plait.Graph():
        scale(plait.ones(4))
    assert is_traced(scale)
    weights.clear()
    assert reference() is None


def test_an_argument_that_is_passed_on_is_the_same_tensor():
    step = plait.compile(lambda x, state: (x * 2, state))
    with plait.Graph():
        for state in plait.ones(2), plait.ones(2) * 3, (plait.ones(4) * 1)[:2]:
            assert step(plait.ones(2), state)[1] is state
    assert is_traced(step)

import asyncio
import contextvars
import pickle

import dynet_programs as programs
import numpy as np
import pytest
from concurrency import in_threads

import plait
import plait.dynet as dy

SAME_AS_DYNET = """
    [e.value() for e in (x(1), x(1, 1), x(2), x(1, b=2), x(2, b=2), x(2, 2, b=2))]
    x(2, 3, b=2).vec_value(), x(1).scalar_value(), [e.value() for e in x(3)]
    values([x(2), x(1)]), npvalues([x(2)]), forward([x(2)])
    log(inputVector([-1, 0])).npvalue(), log_softmax(x(3), [0, 1]).npvalue()
    round(inputVector([-2.5, -0.5, 0.5, 1.5]), 'zero_gradient').value()
    a = vecInput(2); b = tanh(a); first = b.value(); a.set([1, 2]); first, b.value()
    a = scalarInput(1); b = a * 2; b.value(); a.set(4); b.value()
    a = inputTensor(np.eye(2, 3), reusable_expr=True); a.set(np.arange(6.0)); a.npvalue()
    t = pc.lookup_parameters_from_numpy(np.eye(3)); e = t[0]; y = e * 2; e.set(2); y.value()
    t = pc.lookup_parameters_from_numpy(np.eye(3)); e = t.batch([0, 1]); e.set([2, 0]); e.value()
    t = pc.lookup_parameters_from_numpy(np.eye(3)); e = lookup(t, 0, False); e.set(2); e.value()
    a = tanh(x(2, 3, b=2)); sum_batches(squared_norm(a)).backward(); a.gradient()
    a = inputVector([1, 2]); dot_product(a, x(2)).backward(); a.gradient()
    a = inputVector([1, 2]); dot_product(a, x(2)).backward(full=True); a.gradient()
    p = pc.add_parameters(2, 3); y = squared_norm(p); y.backward(); p.gradient()
    p = pc.add_parameters(1, 3); y = p * 2; y.backward(); y.backward(); p.grad_as_array()
    p = pc.add_parameters(1, 3); y = p * 2; y.value(); p.set_value([4]); y.value(), y.value(True)
    t = x(3, 2, b=2).tensor_value(); t.as_numpy(), t.argmax().as_numpy(), t.argmax(1).as_numpy()
    [t.as_numpy() for t in x(5).tensor_value().topk(0, 3)], str(x(1).tensor_value())
    flip_gradient(log(zeros(1))).value(), inputVector(n for n in range(2)).value()
    t = pc.lookup_parameters_from_numpy(np.eye(3)); [t[i].value() for i in (1.0, np.array(2), True)]
    pc.lookup_parameters_from_numpy(np.eye(3)).batch(np.array([1.0, 2.0])).value()
    [f(x(3), i).value() for f in (pick, pickneglogsoftmax) for i in (2.0, np.int32(1), True)]
    LSTMBuilder(1, 4 / 2, 7 / 2, pc).spec, pc.add_parameters((4 / 2, 3)).shape(), zeros(2.0).dim()
    BiRNNBuilder(1, 2, 8 / 2, pc, GRUBuilder).transduce([pick_range(x(4), 0, 4 / 2)])[0].dim()
    cg().inputSparseTensor([1], [3.0], (2, 2)).value()
    cg().inputMatrixLiteral([1, 2, 3, 4], (2,), 2).npvalue()
    v = cg_version(); renew_cg() is cg(), cg_version() - v, cg().version() - v
    FloatValue(0.1).get(), UnsignedValue(2).get(), FloatVectorValue([1, 2]).get()
    v = UnsignedVectorValue([1]); v.set([2, 3]); v.get(), v.size()
    available_devices(), vars(get_device_info('CPU')), HAVE_CUDA
    s = LSTMBuilder(1, 2, 3, pc).initial_state(); s.output(), s.s(), s.h(), s.prev(), s.b().spec
"""


@pytest.mark.parametrize("source", SAME_AS_DYNET.strip().splitlines(), ids=str.strip)
def test_same_as_dynet(oracle, source):
    oracle.compare(programs.result, source.strip())


def test_checkpoints_nest_and_parameters_outlive_them(pc):
    p, kept = pc.add_parameters(1, 2), dy.scalarInput(3)
    dy.cg_revert()
    dy.cg_checkpoint()
    outer = kept * p
    dy.cg_checkpoint()
    assert (outer + 1).value() == 7
    dy.cg_revert()
    assert outer.value() == 6
    dy.cg_revert()
    loss = kept * p * p
    loss.backward()
    assert (loss.value(), p.grad_as_array()[0]) == (12, 12)


def test_validity_is_checked_on_the_line_that_makes_the_value():
    dy.renew_cg(immediate_compute=True, check_validity=True)
    x = dy.inputVector([-1])
    with pytest.raises(RuntimeError, match="NaN"):
        dy.log(x)
    dy.renew_cg(autobatching=True)
    assert np.isnan(dy.log(dy.inputVector([-1])).value())


def test_a_plait_graph_takes_precedence_and_survives_renewal():
    outside = dy.ones(1)
    with plait.Graph(train=False) as graph:
        x = dy.dropout(dy.ones(9), 0.9)
        dy.renew_cg()
        assert dy.sum_elems(x).value() == 9
    assert graph.stats().nodes == 1
    assert outside.value() == 1


def test_nodes_are_found_by_number():
    y = dy.tanh(dy.zeros(2)) + 1
    number = int(repr(y).split()[1].split("/")[0])
    assert dy.cg().forward_vec(number) == dy.cg().inc_forward_vec(y) == [1, 1]


def test_graph_is_shown(pc, capsys, tmp_path):
    loss = dy.sum_elems(dy.tanh(pc.add_parameters((2, 3), 0) * dy.ones(3)))
    dy.print_text_graphviz()
    shown = capsys.readouterr().err
    assert shown.startswith("digraph G {")
    assert "parameters({2,3})" in shown
    assert shown.count("->") == 4
    loss.backward()
    dy.dump_cg(str(tmp_path / "dump"))
    assert (tmp_path / "dump").read_text().count("Gradient:\n[1. 1.]") == 2


def test_matrix_inputs_are_column_major():
    assert dy.inputMatrix([1, 2, 3, 4], (2, 2)).npvalue().tolist() == [[1, 3], [2, 4]]
    settable = dy.matInput(2, 2)
    settable.set(np.array([[1, 3], [2, 4]]))
    assert settable.vec_value() == [1, 2, 3, 4]
    assert dy.inputTensor(np.ones((3, 1)), batched=True).dim() == ((3,), 1)


@pytest.mark.parametrize(
    ("draw", "mean", "deviation"),
    [
        (lambda: dy.random_normal(5000, 1, 2, batch_size=2), 1, 2),
        (lambda: dy.random_uniform((100, 100), 1, 3), 2, 3**-0.5),
        (lambda: dy.random_bernoulli(10000, 0.2, 2), 0.4, 0.8),
        (lambda: dy.random_gumbel(10000), np.euler_gamma, np.pi / 6**0.5),
        (lambda: dy.noise(dy.ones(10000), 0.5), 1, 0.5),
        (lambda: dy.dropout(dy.ones(10000), 0.2), 1, 0.5),
    ],
)
def test_draws_have_their_distribution_and_follow_the_seed(draw, mean, deviation):
    dy.reset_random_seed(3)
    values = draw().npvalue()
    assert (values.mean(), values.std()) == pytest.approx((mean, deviation), abs=0.06)
    assert (draw().npvalue() != values).any()
    dy.reset_random_seed(3)
    assert (draw().npvalue() == values).all()


@pytest.mark.parametrize(
    ("drop", "together"),
    [
        (lambda x: dy.dropout_dim(x, 1, 0.5), (1,)),
        (lambda x: dy.dropout_batch(x, 0.5), (0, 1)),
        (lambda x: dy.block_dropout(x, 0.5), (0, 1, 2)),
    ],
)
def test_elements_are_dropped_together(drop, together):
    dy.reset_random_seed(3)
    draws = [drop(dy.ones((3, 4), 5)).npvalue() for _ in range(20)]
    assert set(np.unique(draws)) == {0, 2}
    varying = {axis for values in draws for axis in range(3) if np.ptp(values, axis).any()}
    assert varying == {0, 1, 2} - set(together)


def test_a_reused_graph_keeps_nothing_of_the_last(pc):
    first, second = (pc.add_parameters((2, 2), number) for number in (1.0, 2.0))
    for weights, wanted in [(first, 4), (second, 8), (first, 4)]:
        dy.renew_cg()
        loss = dy.sum_elems(weights * dy.ones(2))
        assert loss.value() == wanted
        loss.backward()
    assert (first.grad_as_array().sum(), second.grad_as_array().sum()) == (8, 4)
    dy.renew_cg()
    with pytest.raises(RuntimeError, match="before the last renew_cg"):
        loss.value()


def test_a_builders_state_is_stale_in_a_reused_graph(pc):
    builder = dy.LSTMBuilder(1, 2, 3, pc)
    old = builder.initial_state(update=False)
    dy.renew_cg()
    for use in (old.add_input, lambda x: old.transduce([x])):
        with pytest.raises(RuntimeError, match="stale"):
            use(dy.ones(2))
    dy.sum_elems(builder.initial_state().add_input(dy.ones(2)).output()).backward()
    assert builder.get_parameters()[0][0].grad_as_array().any()


def test_a_state_refuses_the_vectors_of_the_last_graph(pc):
    builder = dy.LSTMBuilder(1, 2, 3, pc)
    vectors = builder.initial_state().add_input(dy.ones(2)).s()
    dy.renew_cg()
    with pytest.raises(ValueError, match="stale"):
        builder.initial_state(vectors)
    with pytest.raises(TypeError, match="cannot be pickled"):
        pickle.dumps(builder.initial_state())


def test_a_new_seed_leaves_a_state_its_dropout_masks(pc):
    builder, x = dy.LSTMBuilder(1, 2, 8, pc), dy.ones(2)
    builder.set_dropouts(0.5, 0.5)
    state = builder.initial_state()
    before = state.transduce([x, x])[-1].value()
    dy.reset_random_seed(9)
    assert state.transduce([x, x])[-1].value() == before


def test_examples_and_threads_find_a_loss_from_outside(pc):
    x = pc.add_parameters(1, 3.0) * 1
    dy.square(x).backward()
    assert plait.map(lambda _: x.gradient().item(), range(2)) == [6, 6]
    assert in_threads(1, lambda _: x.gradient().item()) == [6]


def test_each_asyncio_task_that_renews_gets_a_graph_of_its_own():
    async def task(number):
        dy.renew_cg()
        x = dy.scalarInput(number) * 2
        await asyncio.sleep(0)
        return x.value()

    async def both():
        dy.renew_cg()
        return await asyncio.gather(task(1), task(2))

    assert contextvars.Context().run(asyncio.run, both()) == [2, 4]


def test_a_graph_that_was_once_large_is_not_kept():
    dy.renew_cg()
    before = plait.memory.default_pool().stats().used
    dy.cg_checkpoint()
    dy.esum([dy.scalarInput(1) * 2 for _ in range(30_000)]).value()
    dy.cg_revert()
    dy.renew_cg()
    assert plait.memory.default_pool().stats().used < before + 500_000


def test_a_reused_graph_gives_what_a_new_one_does(pc):
    """Parameters of one shape change places from graph to graph, and so meet old signatures."""
    numbers = np.random.default_rng(0)
    matrices = [pc.add_parameters((4, 4)) for _ in range(3)]
    tables = [pc.add_lookup_parameters((4, 4)) for _ in range(2)]
    everything = [*matrices, *tables]

    def gradients(choices):
        x = dy.ones(4)
        for kind, first, second in choices:
            a, b, table = everything[first], matrices[second % 3], tables[second % 2]
            x = [
                lambda x=x, a=a, b=b: dy.tanh(a * x) + b * x,
                lambda x=x, a=a: dy.transpose(a) * x,
                lambda x=x, table=table, row=second: dy.cmult(x, table[row]),
                lambda x=x, a=a: dy.nobackprop(a) * x + dy.inputVector([1, 2, 3, 4]),
            ][kind]()
        dy.sum_elems(x).backward()
        found = [x.npvalue(), *[p.grad_as_array() for p in everything]]
        for p in everything:
            p.scale_gradient(0)
        return found

    for _ in range(100):
        choices = numbers.integers([4, 5, 4], size=(numbers.integers(1, 7), 3)).tolist()
        dy.renew_cg()
        reused = gradients(choices)
        with plait.Graph():
            for got, expected in zip(reused, gradients(choices), strict=True):
                np.testing.assert_array_equal(got, expected)


def test_a_placeholder_cannot_be_used():
    with pytest.raises(RuntimeError, match="placeholder"):
        dy.tanh(dy.Expression())


def test_validity_allows_the_infinities_of_a_restricted_softmax():
    dy.renew_cg(immediate_compute=True, check_validity=True)
    assert dy.log_softmax(dy.zeros(3), [1]).value() == [-np.inf, 0, -np.inf]
    with pytest.raises(RuntimeError, match="check_validity"):
        dy.log(dy.zeros(3))


def test_a_worker_goes_on_with_the_programs_graph(oracle):
    oracle.compare(programs.continued_in_workers)


def test_a_tasks_worker_goes_on_with_that_tasks_graph():
    async def serve(number):
        dy.renew_cg()
        begun = dy.scalarInput(number)
        await asyncio.sleep(0)
        return await asyncio.to_thread(lambda: (begun + dy.scalarInput(1)).value())

    async def both():
        return await asyncio.gather(serve(1), serve(2))

    assert asyncio.run(both()) == [2, 3]

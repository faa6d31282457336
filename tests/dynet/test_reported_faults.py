"""Each kind of fault that DyNet's users have reported."""

import copy
import gc
import pickle
import threading
import weakref

import dynet_programs as programs
import numpy as np
import pytest
from closeness import assert_close
from concurrency import PATIENCE, in_threads

import plait
import plait.dynet as dy

REFUSED_BY_DYNET = """
    x(2) + x(3)
    x(2, 3) + x(3)
    x(2, b=2) + x(2, b=3)
    x(2) + 'a'
    x(2) * np.float32(2)
    x(2) / x(2)
    x(1) * x(2)
    x(2, 3) * x(2)
    x(3)[3]
    x(3)[np.int64(1)]
    x(3)[-2:]
    x(3)[1:9]
    len(x(3))
    esum([])
    esum((x(2), x(2)))
    esum([x(2, 1), x(2, 2)])
    concatenate([])
    concatenate([x(2, 2), x(2, 3)])
    concatenate_cols([x(2), x(3)])
    concatenate_to_batch([x(2), x(3)])
    tanh(1.0)
    cmult(x(2), 2.0)
    pow(x(2), x(2))
    bmax(x(2), x(3))
    dot_product(x(1, 2), x(2))
    colwise_add(x(2), x(2))
    reshape(x(6), (4,))
    reshape(x(6), [2, 3])
    transpose(x(2, 3, 4))
    pick(x(3), 3).value()
    pick(x(3), -1)
    pick(x(3), 0, 1)
    pick_range(x(3), 2, 5)
    pickneglogsoftmax(x(3), 3).value()
    pickneglogsoftmax(x(3, 2), 0)
    pickneglogsoftmax(x(3, b=2), 0).value()
    pickneglogsoftmax_batch(x(3, b=2), [0, 1, 2]).value()
    select_rows(x(3), [3]).value()
    select_cols(x(3), [0])
    sum_dim(x(3), [1])
    sum_dim(x(3), 0)
    argmax(x(3), 'other')
    inputTensor((1, 2))
    x(2).backward()
    x(1, b=2).backward()
    x(1).gradient()
    ComputationGraph()
    pc.add_parameters(2, name='a_b')
    pc.add_subcollection('a/b')
    pc.add_parameters([2, 2])
    pc.add_parameters(2, init='other')
    pc.add_parameters((2, 3), init='identity')
    pc.add_parameters((2, 1)).set_value([1, 2])
    pc.add_lookup_parameters((2, 2))[2].value()
    pc.add_lookup_parameters((2, 2))[-1]
    pc.add_lookup_parameters((2, 2)).batch([0, -1])
    pc.save('/dev/null', 'no-slash')
    pc.populate('no such file')
    load('no such file', pc)
    AdamTrainer(pc, learning_rate=1)
    BiRNNBuilder(1, 2, 3, pc, LSTMBuilder)
    LSTMBuilder(1, 2, 3, pc).set_dropout(2)
    LSTMBuilder(1, 2, 3, pc).get_parameter_expressions()
    LSTMBuilder(2, 2, 3, pc).initial_state([x(3)])
    s = LSTMBuilder(1, 2, 3, pc).initial_state(); renew_cg(); s.add_input(x(2))
    old = x(2); renew_cg(); old.dim()
    old = x(2); renew_cg(); x(2) + old
"""


@pytest.mark.parametrize("source", REFUSED_BY_DYNET.strip().splitlines(), ids=str.strip)
def test_the_same_except_catches_it(oracle, source):
    theirs = oracle.run(programs.errors, source.strip())
    assert theirs[0] in programs.errors(dy, source.strip())


FATAL_TO_DYNET = """
    x(2).scalar_value()
    x(5)[2:2]
    dropout(x(2), 2)
    conv2d(x(2, 2), x(3, 3), [1, 1])
    conv2d(x(4, 4), x(3, 3), [0, 1])
    kmax_pooling(x(2, 2), 3)
    zeros((10**6, 10**6))
    inputVector([1, 2]).set([1, 2, 3])
    tanh(x(2)).set([1, 2])
    pc.add_parameters((10**6, 10**6))
    pc.add_lookup_parameters((2, 2)).init_row(2, [1, 2])
    pc.add_lookup_parameters((2, 2)).init_row(1, [1])
    pc.add_lookup_parameters((2, 2)).row_as_array(2)
    LSTMBuilder(10**9, 2, 3, pc)
    LSTMBuilder(1, 2, 3, None)
    LSTMBuilder(1, 2, 3, pc).set_dropouts(2, 2)
    LSTMBuilder(1, 2, 3, pc).initial_state().set_h()
    LSTMBuilder(1, 2, 3, pc).initial_state().add_input(None)
    SparseLSTMBuilder(1, 2, 3, pc).set_sparsity(50)
    SimpleSGDTrainer(None)
"""


@pytest.mark.parametrize("source", FATAL_TO_DYNET.strip().splitlines(), ids=str.strip)
def test_bad_argument_is_explained(source):
    with pytest.raises((ValueError, TypeError), match=r"^\[\w+\] expected"):
        programs.result(dy, source.strip())
    assert (dy.scalarInput(2) * 3).value() == 6


def test_no_function_takes_none_for_an_expression():
    taking_one = {
        name: signature
        for name, signature in programs.signatures(dy, dy.__all__).items()
        if signature and signature[0][0] in ("x", "u", "e", "w")
    }
    assert len(taking_one) > 100
    for name, signature in taking_one.items():
        others = ["CPU" if argument == "device_str" else 1 for argument, _ in signature[1:]]
        with pytest.raises(TypeError):
            getattr(dy, name)(None, *others)


STALE_USES = [
    lambda old: old.value(),
    lambda old: old.dim(),
    lambda old: old.backward(),
    lambda old: old + dy.ones(1),
    lambda old: dy.ones(1) * old,
    lambda old: old[0],
    lambda old: old.set([1]),
    lambda old: dy.tanh(old),
    lambda old: dy.tan(old),
    lambda old: dy.transpose(old),
    lambda old: dy.esum([dy.ones(1), old]),
]


@pytest.mark.parametrize("end", [dy.renew_cg, dy.cg_revert])
@pytest.mark.parametrize("use", STALE_USES)
def test_stale_expression_raises(use, end):
    dy.cg_checkpoint()
    old = dy.inputVector([1])
    end()
    dy.inputVector([5])
    with pytest.raises(RuntimeError, match="stale"):
        use(old)


@pytest.mark.parametrize("nothing", [[], (), range(0), np.zeros(0, int), set()], ids=repr)
def test_any_empty_iterable_selects_nothing(nothing):
    x = dy.ones((3, 2))
    assert dy.select_rows(x, nothing).dim() == ((0, 2), 1)
    assert dy.select_cols(x, nothing).dim() == ((3, 0), 1)


def test_numbers_on_the_left():
    x = dy.inputVector([1, 2])
    made = [2 * x, 1 - x, 1.5 + x, 2 / x, 3**x, np.float32(2) * x, np.int64(1) - x, sum([x, x])]
    wanted = [[2, 4], [0, -1], [2.5, 3.5], [2, 1], [3, 9], [2, 4], [0, -1], [2, 4]]
    assert [each.value() for each in made] == wanted


@pytest.mark.parametrize(
    "function",
    [dy.l2_norm, dy.std_elems, dy.std_batches, lambda p: dy.layer_norm(p, dy.zeros(3), p * 0)],
)
def test_zero_spread_has_zero_gradient(pc, function):
    p = pc.add_parameters(3, 0)
    dy.sum_elems(function(p)).backward()
    assert p.grad_as_array().tolist() == [0, 0, 0]


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda thing: pickle.loads(pickle.dumps(thing))])
def test_a_copied_model_trains_alike_and_apart(pc, clone):
    def step(table, builder, trainer):
        dy.renew_cg()
        loss = dy.sum_elems(builder.transduce([table[1], table[2]])[-1])
        loss.backward()
        trainer.update()
        return loss.value()

    builder = dy.BiRNNBuilder(1, 3, 4, pc, dy.LSTMBuilder)
    model = pc.add_lookup_parameters((4, 3)), builder, dy.AdamTrainer(pc, 0.1)
    step(*model)
    twin = clone(model)
    assert [step(*twin) for _ in range(3)] == [step(*model) for _ in range(3)]
    assert clone(dy.ones(2) * 3).value() == [3, 3]


def use_a_model():
    dy.renew_cg()
    pc = dy.ParameterCollection()
    builder = dy.LSTMBuilder(1, 2, 3, pc)
    builder.set_dropout(0.5)
    output = builder.initial_state(update=False).add_input(pc.add_parameters(2)).output()
    dy.sum_elems(output).backward()
    return [weakref.ref(thing) for thing in (pc, *pc.parameters_list(), output._graph)]


@pytest.mark.parametrize("place", ["own graph", "thread", "plait graph"])
def test_a_dropped_model_and_its_graph_are_freed(place):
    references = []
    if place == "thread":
        thread = threading.Thread(target=lambda: references.extend(use_a_model()))
        thread.start()
        thread.join()
        del thread  # From Python 3.14 it keeps its context variables, and so its graph.
    elif place == "plait graph":
        with plait.Graph():
            references = use_a_model()
    else:
        references = use_a_model()
    dy.renew_cg()
    gc.collect()
    gc.collect()  # The first frees the graph, which held the parameters.
    if place == "own graph":
        references.pop()  # That graph is emptied, and serves the next step.
    assert [reference() for reference in references] == [None] * len(references)


def test_threads_have_their_own_graphs_and_versions(pc):
    p, seen = pc.add_parameters(1, 2), []
    mine, version = p * 3, dy.cg_version()

    def other():
        dy.renew_cg()
        seen.extend([dy.cg_version(), (p * 10).value()])

    thread = threading.Thread(target=other)
    thread.start()
    thread.join()
    assert (mine.value(), dy.cg_version(), seen) == (6, version, [version + 1, 20])


def test_every_reader_sees_decayed_weights(pc, tmp_path):
    pc.set_weight_decay(0.5)
    table = pc.add_lookup_parameters((2, 1), 1)
    dy.SimpleSGDTrainer(pc).update()
    pc.save(tmp_path / "model")
    pc.populate(tmp_path / "model")
    assert [table[1].value(), table.as_array()[0, 0], table.row_as_array(1)[0]] == [0.5] * 3


def test_a_frozen_table_does_not_decay(pc):
    pc.set_weight_decay(0.5)
    weight, table = pc.add_parameters(1, init=1.0), pc.add_lookup_parameters((1, 1), init=1.0)
    table.set_updated(False)
    dy.SimpleSGDTrainer(pc).update()
    assert (weight.as_array().item(), table.as_array().item()) == (0.5, 1)


def test_a_model_with_weight_decay_loads_as_it_was_saved(pc, tmp_path):
    pc.set_weight_decay(0.1)
    p, trainer = pc.add_parameters(1, 1), dy.SimpleSGDTrainer(pc)
    (p * 1).backward()
    trainer.update()
    dy.renew_cg()
    dy.save(str(tmp_path / "model"), [p])
    (loaded,) = dy.load(str(tmp_path / "model"), dy.ParameterCollection())
    assert [p.value(), p.as_array()[0], loaded.value()] == pytest.approx([0.81] * 3)


def test_a_graph_may_outgrow_dynets_default_memory(pc):
    """DyNet starts with 128 MB for values, and these take 160 MB."""
    p = pc.add_parameters(100_000, 0)
    vectors = [p * 1 for _ in range(10)]
    for _ in range(40):
        vectors = [x + 1 for x in vectors]
    loss = dy.esum(vectors)[0]
    loss.backward()
    assert (loss.value(), p.grad_as_array()[0]) == (400, 10)


def test_nodes_that_differ_in_a_constant_a_size_or_a_matrix_keep_their_own_values():
    normal = np.random.default_rng(0).normal
    pairs = [(dy.inputVector([1]) + constant, [1 + constant]) for constant in (1.1, 1.2, 1.3)]
    for scores in (normal(size=3), normal(size=5), normal(size=3)):
        loss = np.logaddexp.reduce(scores) - scores[1]
        pairs.append((dy.pickneglogsoftmax(dy.inputVector(scores), 1), [loss]))
    for matrix in normal(size=(3, 2, 2)):
        left = dy.tanh(dy.inputTensor(matrix))
        pairs += [(left * dy.inputVector(x), np.tanh(matrix) @ x) for x in normal(size=(3, 2))]
    expressions, expected = zip(*pairs, strict=True)
    assert_close(dy.concatenate(list(expressions)).npvalue(), np.concatenate(expected))


def test_dropped_models_give_their_memory_back():
    def use_and_drop(count):
        for _ in range(count):
            assert dy.sum_elems(dy.ParameterCollection().add_parameters((1000, 1000), 1)).value()
            dy.renew_cg()
            gc.collect()
        return plait.memory.default_pool().stats().used

    before = use_and_drop(2)
    assert use_and_drop(5) - before < 4e6  # The size of one model.


def test_threads_that_share_a_model_get_one_threads_results(pc):
    table, lstm = pc.add_lookup_parameters((50, 16)), dy.LSTMBuilder(1, 16, 16, pc)

    def last_states(words, after_each_word):
        dy.renew_cg()
        state = lstm.initial_state()
        for word in words:
            state = state.add_input(table[word])
            after_each_word()
        return state.output().npvalue()

    # The barrier makes the threads interleave at every word.
    sentences, barrier = np.arange(48).reshape(4, 12).tolist(), threading.Barrier(4)
    got = in_threads(4, lambda n: last_states(sentences[n], lambda: barrier.wait(PATIENCE)))
    assert_close(got, [last_states(words, lambda: None) for words in sentences])

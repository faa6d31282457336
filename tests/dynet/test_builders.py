import dynet_programs as programs
import numpy as np
import pytest

import plait
import plait.dynet as dy

KINDS = ["LSTM", "CompactVanillaLSTM", "CoupledLSTM", "FastLSTM", "SparseLSTM", "GRU", "SimpleRNN"]
BUILDERS = [
    *[f"{kind}Builder(2, 2, 3, pc)" for kind in KINDS],
    "VanillaLSTMBuilder(2, 2, 3, pc, ln_lstm=True)",
    "VanillaLSTMBuilder(2, 2, 3, pc, forget_bias=0.25)",
]
SCENARIOS = ["bare", "frozen", "given", "set_h", "set_s", "one state for the batch"]


@pytest.mark.parametrize("scenario", SCENARIOS)
@pytest.mark.parametrize("making", BUILDERS)
def test_recurrent_builder(oracle, making, scenario):
    dynet_stretches = "Compact" not in making or scenario != "one state for the batch"
    for batch in (1, 3) if dynet_stretches else (1,):
        oracle.compare(programs.recurrent, making, scenario, batch, tolerance=1e-3)


@pytest.mark.parametrize("layers", [1, 2])
@pytest.mark.parametrize("factory", ["LSTMBuilder", "GRUBuilder", "SimpleRNNBuilder"])
def test_bidirectional_builder(oracle, factory, layers):
    oracle.compare(programs.bidirectional, factory, layers)


@pytest.mark.parametrize("sparsity", [0.25, 0.5, 0.7])
def test_sparsity(oracle, sparsity):
    source = (
        f"b = SparseLSTMBuilder(2, 2, 3, pc); x.randomise(); b.set_sparsity({sparsity}); "
        "[p.as_array() for p in pc.parameters_list()]"
    )
    oracle.compare(programs.result, source)


OUTPUT_CALLS = [
    "neg_log_softmax(x(2), 1)",
    "neg_log_softmax(x(2), 3)",
    "neg_log_softmax_batch(x(2, b=3), [3, 0, 1])",
    "full_log_distribution(x(2))",
    "full_logits(x(2))",
]


@pytest.mark.parametrize("bias", [True, False])
def test_standard_softmax(oracle, bias):
    oracle.compare(programs.output_layer, f"StandardSoftmaxBuilder(2, 4, pc, {bias})", OUTPUT_CALLS)


@pytest.fixture
def clusters(tmp_path):
    path = tmp_path / "clusters"
    path.write_text("00 a 9\n00 b 7\n01 c 5\n1 d 3\n1 e 2\n1 f 1\n")
    return str(path)


def test_class_factored_softmax(oracle, clusters):
    making = f"ClassFactoredSoftmaxBuilder(2, {clusters!r}, dict(zip('fedcba', range(6))), pc)"
    calls = ["class_logits(x(2))", "class_log_distribution(x(2))", "subclass_logits(x(2), 0)"]
    calls += ["subclass_log_distribution(x(2), 2)", *OUTPUT_CALLS[:3]]
    oracle.compare(programs.output_layer, making, calls)


def test_class_factored_distribution_agrees_with_its_losses(pc, clusters):
    builder = dy.ClassFactoredSoftmaxBuilder(
        2, clusters, {w: n for n, w in enumerate("fedcba")}, pc
    )
    x = dy.inputVector([1, -1])
    losses = [builder.neg_log_softmax(x, word).value() for word in range(6)]
    assert (-builder.full_log_distribution(x)).value() == pytest.approx(losses, abs=1e-5)


def test_samples_follow_the_distribution(pc, clusters):
    dy.reset_random_seed(1)
    numbers = {word: number for number, word in enumerate("fedcbaz")}
    x = dy.inputVector([1, -1])
    for builder in (
        dy.StandardSoftmaxBuilder(2, 7, pc),
        dy.ClassFactoredSoftmaxBuilder(2, clusters, numbers, pc),
    ):
        shares = np.bincount([builder.sample(x) for _ in range(600)], minlength=7) / 600
        wanted = np.exp(builder.full_log_distribution(x).npvalue())
        np.testing.assert_allclose(shares, wanted, atol=0.08)


def test_cluster_file_names_its_bad_line(pc, clusters):
    with pytest.raises(RuntimeError, match=r"'01 c 5'.*line 3"):
        dy.ClassFactoredSoftmaxBuilder(2, clusters, {"a": 0, "b": 1}, pc)


def used_inputs(state, batch=1):
    """Which elements of an input reach the output."""
    x = dy.ones(40, batch)
    dy.sum_batches(dy.sum_elems(state.add_input(x).output())).backward(full=True)
    return x.gradient() != 0


@pytest.mark.parametrize("kind", [kind for kind in KINDS if kind != "GRU"])
def test_dropout_masks_last_for_one_graph(pc, kind):
    dy.reset_random_seed(1)
    builder = getattr(dy, f"{kind}Builder")(1, 40, 3, pc)
    builder.set_dropout(0.5)
    mask = used_inputs(builder.initial_state(), 2)
    assert 20 < mask.sum() < 60
    assert (mask[:, 0] != mask[:, 1]).any()
    assert (used_inputs(builder.initial_state().add_input(dy.ones(40, 2)), 2) == mask).all()
    dy.renew_cg()
    assert (used_inputs(builder.initial_state(), 2) != mask).any()
    builder.disable_dropout()
    assert used_inputs(builder.initial_state()).all()


def test_one_mask_serves_a_batch_on_request(pc):
    builder = dy.LSTMBuilder(1, 40, 3, pc)
    builder.set_dropouts(0.5, 0)
    builder.set_dropout_masks(1)
    mask = used_inputs(builder.initial_state(), 2)
    assert not mask.all()
    assert (mask[:, 0] == mask[:, 1]).all()


def test_setting_masks_first_leaves_a_frozen_builder_frozen(pc):
    builder, x = dy.LSTMBuilder(1, 3, 3, pc), pc.add_parameters(3, 1)
    builder.set_dropout_masks(1)
    dy.sum_elems(builder.initial_state(update=False).add_input(x).output()).backward()
    assert x.grad_as_array().any()
    assert not any(p.grad_as_array().any() for p in builder.get_parameters()[0])


@pytest.mark.parametrize("kind", ["GRU", "SimpleRNN", "CoupledLSTM", "FastLSTM", "StandardSoftmax"])
def test_a_subclass_need_not_pass_its_arguments_on(oracle, kind):
    sizes = (2, 3) if kind == "StandardSoftmax" else (1, 2, 3)
    oracle.compare(programs.subclassed_builder, f"{kind}Builder", *sizes)


def test_a_subclass_may_pass_other_arguments_on(pc):
    class Wider(dy.GRUBuilder):
        def __init__(self, layers, inputs, hidden, model):
            self.build(layers, inputs, 2 * hidden, model)

        def build(self, *arguments):
            super().__init__(*arguments)

    builder = Wider(1, 2, 3, pc)
    assert builder.spec == (1, 2, 6)
    assert pc.parameters_list() == builder.get_parameters()[0]


def test_an_output_layer_needs_only_its_logits():
    class Scaled(dy.SoftmaxBuilder):
        def __init__(self, scale):
            self.scale = scale

        def full_logits(self, x, update=True):
            return x * self.scale

    loss = Scaled(0).neg_log_softmax(dy.inputVector([1, 2]), 0)
    assert loss.value() == pytest.approx(np.log(2))


@pytest.mark.parametrize("hashed", [None, lambda self: 0])
def test_builders_that_compare_equal_keep_their_own_weights(pc, hashed):
    class Alike(dy.SimpleRNNBuilder):
        __hash__ = hashed

        def __eq__(self, other):
            return True

    for bias in 0.25, 0.5:
        builder = Alike(1, 1, 1, pc)
        builder.get_parameters()[0][2].set_value([bias])
        state, x = builder.initial_state(), dy.zeros(1)
        for output in state.add_input(x).output(), state.transduce([x])[0]:
            assert output.value() == pytest.approx(np.tanh(bias))


def test_gru_dropout_is_new_at_each_step_and_spares_h(pc):
    builder = dy.GRUBuilder(1, 40, 40, pc)
    builder.set_dropout(0.5)
    state = builder.initial_state()
    assert (used_inputs(state) != used_inputs(state)).any()
    state = state.add_input(dy.ones(40))
    output, h = state.output().npvalue(), state.h()[0].npvalue()
    assert h.all()
    assert set(np.round(output / h)) == {0, 2}


def test_weight_noise_changes_the_output(pc):
    builder = dy.CompactVanillaLSTMBuilder(1, 2, 3, pc)
    builder.set_weightnoise(0.5)
    first, second = (builder.initial_state().transduce([dy.ones(2)])[0] for _ in range(2))
    assert first.value() != second.value()


def test_set_h_keeps_the_cell_of_its_own_sequence(pc):
    start = dy.LSTMBuilder(1, 2, 3, pc).initial_state()
    mine = start.add_input(dy.ones(2))
    start.add_input(-dy.ones(2))
    assert mine.set_h([dy.zeros(3)]).s()[0].value() == mine.s()[0].value()


def test_batch_may_grow_within_a_sequence(pc):
    start = dy.LSTMBuilder(1, 2, 3, pc).initial_state()
    alone = start.transduce([dy.ones(2), dy.ones(2)])[-1].npvalue()
    together = start.transduce([dy.ones(2), dy.ones(2, 2)])[-1].npvalue()
    np.testing.assert_allclose(together.T, [alone, alone], atol=1e-6)


def test_stacked_states_feed_each_other(pc):
    low, high = dy.LSTMBuilder(1, 2, 3, pc), dy.GRUBuilder(1, 3, 2, pc)
    xs = [dy.ones(2), dy.zeros(2)]
    first, last = dy.StackedRNNState([low.initial_state(), high.initial_state()]).add_inputs(xs)
    wanted = high.initial_state().transduce(low.initial_state().transduce(xs))[-1]
    assert last.output().value() == pytest.approx(wanted.value(), abs=1e-6)
    assert last.prev() is first
    assert [len(part) for part in last.s()] == [2, 1]


def test_builders_run_under_map(pc):
    table, builder = pc.add_lookup_parameters((5, 2)), dy.LSTMBuilder(1, 2, 5, pc)
    builder.set_dropout(0.3)

    def decode(word):
        dy.renew_cg()
        state, total = builder.initial_state(), 0
        for _ in range(4):
            state = state.add_input(table[word])
            dy.cg_checkpoint()
            scores = dy.softmax(state.output()).npvalue()
            dy.cg_revert()
            word, total = scores.argmax(), total + scores.max()
        return total

    def noisy(batch):
        plait.seed(1)
        return plait.map(decode, range(5), batch=batch, train=True)

    assert noisy(5) == pytest.approx(noisy(1), abs=1e-5)
    batched = plait.map(decode, range(5))
    builder.disable_dropout()
    assert batched == pytest.approx([decode(word) for word in range(5)], abs=1e-5)


def test_dropout_takes_batches_of_several_sizes_in_one_graph(pc):
    rnn = dy.BiRNNBuilder(1, 5, 20, pc, dy.LSTMBuilder)
    rnn.set_dropout(0.5)
    assert [rnn.transduce([dy.ones(5, size)] * 2)[-1].dim()[1] for size in (2, 3, 1)] == [2, 3, 1]

"""What each of DyNet's calls costs on plait and on DyNet itself, and three whole small models.

    python benchmarks/dynet_calls.py [--all] [--only REGEX]

The engines take turns on one thread, and each figure is the least CPU time of several rounds. An
operation is applied to 100 different inputs in one graph, with forward and backward. A method is
called 100 times.
"""

import argparse
import re
import sys
import time
import types

import numpy as np

import plait
import plait.dynet

CALLS, ROUNDS = 100, 5

# The inputs that the sources below can name, as (shape, batch size).
INPUTS = {
    **dict.fromkeys("xy", ((16,), 1)),
    **dict.fromkeys("mn", ((16, 8), 1)),
    "s": ((1,), 1),
    "b": ((16,), 3),
    "row": ((1, 16), 1),
    "gates": ((64,), 1),
    "square_": ((4, 4), 1),
    "image": ((8, 8, 2), 1),
}
OF_A_VECTOR = """abs acos asin asinh atan atanh cos cosh cube elu erf exp flip_gradient lgamma log
    log_sigmoid logistic nobackprop rectify scale_gradient selu silu sin sinh softsign sqrt square
    tan tanh l2_norm squared_norm sum_elems mean_elems std_elems cumsum softmax log_softmax
    sparsemax logsumexp_dim transpose"""
OF_TWO = """cmult cdiv bmax bmin dot_product squared_distance l1_distance huber_distance
    binary_log_loss circ_conv circ_corr"""
OF_A_LIST = "esum average emax concatenate concatenate_cols concatenate_to_batch"
OPERATIONS = [
    *(f"{name}(x)" for name in OF_A_VECTOR.split()),
    *(f"{name}(x, y)" for name in OF_TWO.split()),
    *(f"{name}([x, y])" for name in OF_A_LIST.split()),
    *(f"{name}(x, 'zero_gradient')" for name in ["floor", "ceil", "round", "argmax"]),
    *(f"{name}(b)" for name in ["sum_batches", "mean_batches", "std_batches"]),
    *"""x + y; x - y; x * 2; x / 2; x + 1; -x; x ** 2; W * x; x[3]; x[2:9]; acosh(x + 1); pow(x, s)
    affine_transform([p, W, x]); affine_transform([p, W, x, W, y]); colwise_add(m, x)
    trace_of_product(m, n); contract3d_1d_bias(image, x[:2], m[:8]); inverse(square_ + eye)
    contract3d_1d_1d(image, x[:2], y[:8]); logdet(square_ + eye); logsumexp([s, s]); esum([x, b])
    max_dim(m); min_dim(m, 1); sum_dim(m, [1]); mean_dim(m, [1], False); std_dim(m, [1], False)
    moment_dim(m, [1], 2, False); moment_elems(x, 2); moment_batches(b, 2); layer_norm(x, p, p)
    weight_norm(m, s); log_softmax(x, [1, 2, 5])[1]; constrained_softmax(x, y); softmax(m, 1)
    pickneglogsoftmax(x, 1); pickneglogsoftmax_batch(b, [1, 2, 3]); hinge(x, 1); poisson_loss(s, 2)
    hinge_batch(b, [1, 2, 3]); hinge_dim(square_, [0, 1, 2, 3]); pairwise_rank_loss(row, row)
    reshape(x, (4, 4)); transpose(m); concatenate([x, b]); concatenate([x, y], d=1); pick(x, 1)
    pick(m, 1, 1); pick_batch(b, [1, 2, 3]); pick_range(x, 2, 9); pick_batch_elem(b, 1)
    pick_batch_elems(b, [0, 2]); select_rows(m, [1, 2]); select_cols(m, [1, 2]); kmax_pooling(m, 2)
    strided_select(m, [2, 2], [], []); conv2d(image, F, [1, 1]); maxpooling2d(image, [2, 2], [2, 2])
    conv2d_bias(image, F, c, [1, 1], False); filter1d_narrow(m, F1); kmh_ngram(m, 2); fold_rows(m)
    vanilla_lstm_gates(x, y, W4, W4, p4); vanilla_lstm_gates_concat([x], y, W4, W4, p4)
    vanilla_lstm_gates_dropout(x, y, W4, W4, p4, mask, mask); vanilla_lstm_c(x, gates)
    vanilla_lstm_h(x, gates); dropout(x, 0.5); dropout_dim(m, 1, 0.5); dropout_batch(b, 0.5)
    block_dropout(x, 0.5); noise(x, 0.1); random_normal(16); random_uniform(16, 0, 1)
    random_bernoulli(16, 0.5); random_gumbel(16); scalarInput(0.5); inputVector(numbers)
    inputVector(array); inputTensor(matrix); vecInput(16); zeros(16); ones((1, 9)); one_hot(16, 1)
    constant(16, 2.0); sparse_inputTensor(([1, 2],), [1.0, 2.0], (16,)); table[i]; lookup(table, i)
    lookup(table, i, False); lookup_batch(table, [i, 2, 3]); const_parameter(p); parameter(p)
    lstm.initial_state().add_input(x).output(); gru.initial_state().add_input(x).output()
    rnn.initial_state().add_input(x).output(); lstm.initial_state().transduce([x, y, x, y])[-1]
    birnn.transduce([x, y])[0]; output.neg_log_softmax(x, 1)""".replace("\n", ";").split(";"),
]
METHODS = """s.value(); s.scalar_value(); x.value(); x.vec_value(); x.npvalue(); m.npvalue()
    x.dim(); x.forward(); x.tensor_value(); p.as_array(); p.shape(); p.name(); p.grad_as_array()
    p.zero()
    p.set_value(array); p.scale(0.999); p.is_updated(); table.init_row(i, numbers)
    table.shape()
    table.init_row(i, array); table.row_as_array(i); table.rows_as_array([i, 2])
    table.as_array()
    table.init_from_array(rows); table.row_grad_as_array(i); cg_version(); lstm.set_dropout(0)
    lstm.initial_state(); (cg_checkpoint(), cg_revert()); pc.parameters_list(); renew_cg()
    ParameterCollection().add_parameters((16, 16))""".replace("\n", ";").split(";")


class Calls:
    def __init__(self, dy):
        self.dy, pc = dy, dy.ParameterCollection()
        rng, add = np.random.default_rng(0), pc.add_parameters
        self.inputs = {}
        for name, (shape, batch) in INPUTS.items():
            values = rng.uniform(0.2, 0.9, (CALLS + batch, *shape))
            self.inputs[name] = pc.lookup_parameters_from_numpy(values), batch
        self.trainer = dy.SimpleSGDTrainer(pc, 0.0)
        self.names = vars(dy) | {
            **{"pc": pc, "p": add(16), "W": add((16, 16)), "W4": add((64, 16)), "p4": add(64)},
            **{"F": add((3, 3, 2, 4)), "c": add(4), "F1": add((16, 2))},
            **{"array": rng.random(16), "matrix": rng.random((16, 8)), "numbers": [0.5] * 16},
            "table": pc.add_lookup_parameters((1000, 16)),
            "rows": rng.random((1000, 16)),
            "lstm": dy.LSTMBuilder(1, 16, 16, pc),
            "gru": dy.GRUBuilder(1, 16, 16, pc),
            "rnn": dy.SimpleRNNBuilder(1, 16, 16, pc),
            "birnn": dy.BiRNNBuilder(1, 16, 16, pc, dy.LSTMBuilder),
            "output": dy.StandardSoftmaxBuilder(16, 16, pc),
        }

    def seconds(self, source, is_operation):
        dy, used = self.dy, [name for name in INPUTS if re.search(rf"\b{name}\b", source)]
        dy.renew_cg()
        shared = {"eye": dy.inputTensor(4 * np.eye(4)), "mask": dy.ones(16)}
        call = eval(f"lambda {', '.join(['i', *used])}: {source}", self.names | shared)
        tables = [self.inputs[name] for name in used]
        arguments = [
            (i, *(table.batch(list(range(i, i + batch))) for table, batch in tables))
            for i in range(CALLS)
        ]
        dy.zeros(1).value()
        dy.forward([x for each in arguments for x in each[1:]] or [dy.zeros(1)])
        start = time.thread_time()
        results = [call(*each) for each in arguments]
        if is_operation:
            (dy.sum_batches(dy.sum_elems(dy.esum(results))) + self.names["p"][0]).backward()
        elapsed = time.thread_time() - start
        self.trainer.update()
        return elapsed / CALLS


def smallest_step(dy):
    pc = dy.ParameterCollection()
    table, bias = pc.add_lookup_parameters((1000, 5)), pc.add_parameters(5)
    return pc, lambda i: dy.pickneglogsoftmax(table[i] + bias, 1), 300


def bag_of_words(dy):
    pc, rng = dy.ParameterCollection(), np.random.default_rng(0)
    table, bias = pc.add_lookup_parameters((20_000, 5)), pc.add_parameters(5)
    texts = [rng.integers(20_000, size=rng.integers(5, 35)).tolist() for _ in range(300)]

    def loss(i):
        return dy.pickneglogsoftmax(dy.esum([dy.lookup(table, w) for w in texts[i]]) + bias, i % 5)

    return pc, loss, len(texts)


def translator(dy, width=64, words=1000, batch=16):
    """Batched by hand, with additive attention."""
    pc, rng = dy.ParameterCollection(), np.random.default_rng(0)
    source, target = (pc.add_lookup_parameters((words, width)) for _ in range(2))
    encoder, decoder = dy.LSTMBuilder(1, width, width, pc), dy.LSTMBuilder(1, 2 * width, width, pc)
    shapes = {"keys": (width, width), "query": (width, width), "score": (1, width)}
    shapes |= {"hidden": (width, 2 * width), "output": (words, width), "bias": words}
    w = types.SimpleNamespace(**{name: pc.add_parameters(dim) for name, dim in shapes.items()})
    pairs = [rng.integers(words, size=(2, length, batch)).tolist() for length in (10, 15, 20)]

    def loss(i):
        given, wanted = pairs[i]
        states = encoder.initial_state().transduce([dy.lookup_batch(source, ids) for ids in given])
        memory, context, losses = dy.concatenate_cols(states), states[-1], []
        keys, state = w.keys * memory, decoder.initial_state()
        for previous, labels in zip([[0] * batch, *wanted], wanted, strict=False):
            state = state.add_input(dy.concatenate([dy.lookup_batch(target, previous), context]))
            scores = w.score * dy.tanh(dy.colwise_add(keys, w.query * state.output()))
            context = memory * dy.softmax(dy.transpose(scores))
            hidden = dy.tanh(w.hidden * dy.concatenate([state.output(), context]))
            logits = dy.affine_transform([w.bias, w.output, hidden])
            losses.append(dy.pickneglogsoftmax_batch(logits, labels))
        return dy.sum_batches(dy.esum(losses))

    return pc, loss, len(pairs)


def training(dy, model):
    """A function that trains for one pass, and gives the seconds of a step."""
    pc, loss_of, steps = model(dy)
    trainer = (dy.SimpleSGDTrainer if model is smallest_step else dy.AdamTrainer)(pc)

    def seconds(collection=pc):  # DyNet's trainer does not keep its collection alive.
        start = time.thread_time()
        for i in range(steps):
            dy.renew_cg()
            loss = loss_of(i)
            loss.value()
            loss.backward()
            trainer.update()
        return (time.thread_time() - start) / steps

    return seconds


def race(name, *sides):
    rounds = [[side() for side in sides] for _ in range(ROUNDS)]
    return name, *(1e6 * min(times) for times in zip(*rounds, strict=True))


def print_table(title, rows):
    print(f"\n| {title} | DyNet, µs | plait, µs | plait / DyNet |\n|---|---|---|---|")
    for name, theirs, ours in rows:
        print(f"| `{name}` | {theirs:.1f} | {ours:.1f} | {ours / theirs:.2f} |")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--all", action="store_true", help="list every call, not the ten worst")
    parser.add_argument("--only", default="", help="a pattern that selects calls and models")
    options = parser.parse_args()
    sys.argv[1:] = ["--dynet-mem", "256"]
    import dynet

    if dynet is plait.dynet:
        sys.exit("This needs the real DyNet: pip install dynet38")
    plait.set_num_threads(1)
    engines = dynet, plait.dynet
    models = [smallest_step, bag_of_words, translator]
    print_table(
        "Training step",
        [
            race(model.__name__, *(training(dy, model) for dy in engines))
            for model in models
            if re.search(options.only, model.__name__)
        ],
    )
    sides = [Calls(dy) for dy in engines]
    for title, sources in ("Operation", OPERATIONS), ("Method", METHODS):
        is_operation = sources is OPERATIONS
        rows = [
            race(source, *(lambda s=s, a=(source, is_operation): s.seconds(*a) for s in sides))
            for source in map(str.strip, sources)
            if re.search(options.only, source)
        ]
        rows.sort(key=lambda row: row[1] / row[2])
        print_table(title, rows if options.all else rows[:10])
        within = sum(ours <= 2 * theirs for _, theirs, ours in rows)
        print(f"\n{within} of {len(rows)} cost at most twice DyNet's.")


if __name__ == "__main__":
    main()

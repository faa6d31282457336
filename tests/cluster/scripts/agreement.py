"""Scenarios in which ranks could drift apart. It runs the named groups, or `scenarios.py`'s."""

import copy
import dataclasses
import functools
import gc
import operator
import pickle
import random
import sys
import threading
import weakref
from contextlib import nullcontext
from unittest import mock

import numpy as np
import scenarios
from closeness import assert_close
from pytest import raises
from scenarios import RANK, SIZE, assert_alike, counter, push

import plait
import plait.dynet as dy
from plait import cluster, nn, optim
from plait.cluster._training.communicator import Communicator


def descend(optimizer, loss):
    with plait.Graph():
        optimizer.step(plait.grad(loss()))


def pulled_to(target, weight):
    return lambda: plait.square(weight - target).sum() / 4


def everyones(share):
    """The ranks' shares, in the order that one process would have them."""
    shares = cluster.gather(list(share))
    return [shares[index % SIZE][index // SIZE] for index in range(sum(map(len, shares)))]


def shuffled(items, seed=RANK):
    return random.Random(seed).sample(list(items), len(items))


def tuned_with_a_penalty(weights, via):
    """Adapters, recomputed, learn from a loss that holds a gradient. With no `via`, alone."""
    base = nn.TransformerEncoderLayer(8, 2, dropout=0)
    numbers = np.random.default_rng(0)
    for parameter in base.parameters():
        parameter.assign(numbers.normal(0, 0.3, parameter.shape))
    model = plait.adapt(base if weights == "float32" else plait.quantize(base, weights=weights))
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    for parameter in trained:
        parameter.assign(numbers.normal(0, 0.3, parameter.shape))
    optimizer, texts = optim.SGD(model.parameters(), lr=0.1), numbers.normal(size=(SIZE * 2, 3, 8))

    def loss(text):
        plain = plait.sin(plait.recompute(model)(x := plait.tensor(text))).mean()
        return plain + plait.square(plait.grad(plain, wrt=[x], create_graph=True)[x]).sum()

    if via:
        plait.distribute(optimizer, via=via)
    for batch in cluster.shard(list(texts[:, None])) if via else np.split(texts, 2):
        descend(optimizer, lambda b=batch: plait.add_n(list(map(loss, b))) / len(b))
    return np.concatenate([parameter.numpy().ravel() for parameter in trained])


class Weights:
    def adapters_recompute_and_create_graph_train_as_in_one_process(via="mpi"):
        for weights in "float32", "bfloat16":
            assert_close(
                tuned_with_a_penalty(weights, via), tuned_with_a_penalty(weights, None), 1e-3
            )

    def with_no_distributed_optimizer_a_loop_gets_a_load_but_keeps_what_each_rank_trains():
        loaded, own = plait.Parameter([float(RANK)]), plait.Parameter([0.0])
        for checkpoint in (3, 4):
            if RANK == 0:
                loaded.assign([checkpoint])
            for _ in cluster.shard(range(SIZE + 1)):
                assert loaded.item() == checkpoint
                push(optim.SGD([own], lr=1), 1)
        assert cluster.gather(own.item()) == [-4, -2, -2]

    def a_load_on_rank_zero_reaches_the_others_before_their_loop(via="mpi"):
        weight, optimizer = counter(via=via)
        if RANK == 0:
            weight.assign([8])
        for _ in cluster.shard(range(SIZE)):
            descend(optimizer, pulled_to(0, weight))
        assert weight.item() == 4

    def a_gradient_of_outdated_weights_is_refused_and_can_be_computed_again(via="mpi"):
        weight, optimizer = counter(via=via)
        if RANK == 2:
            weight.assign([8])
        with raises(RuntimeError, match=r"rank 0 used other values .* made at .*scenarios\.py"):
            descend(optimizer, pulled_to(0, weight))
        descend(optimizer, pulled_to(0, weight))
        assert (weight.item(), optimizer.steps) == (4, 1)

    def a_meeting_between_the_gradient_and_its_step_hides_nothing():
        weight, optimizer = counter()
        if RANK == 0:
            weight.assign([8])
        with plait.Graph():
            gradients = plait.grad(pulled_to(0, weight)())
        cluster.barrier()
        with raises(RuntimeError, match="rank 1 used other values"):
            optimizer.step(gradients)

    def different_changes_are_refused_until_they_are_mended():
        weight, optimizer = counter()
        weight.assign([RANK])
        assert cluster.gather(weight.item()) == [0, 1, 2]
        with raises(RuntimeError, match="ranks 0 and 1 have different values"):
            push(optimizer, 1)
        weight.assign([5])
        push(optimizer, 1)
        assert weight.item() == 4

    def weights_that_are_swapped_out_and_back_are_unchanged():
        weight, optimizer = counter()
        if RANK == 0:
            weight.assign([100])
            weight.assign([0])
        descend(optimizer, pulled_to(8, weight))
        assert weight.item() == 4

    def what_the_loop_assigns_reaches_a_rank_out_of_batches(via="mpi"):
        average = plait.Parameter([0.0])
        weight, optimizer = counter(via=via)
        for _ in cluster.shard(range(2 * SIZE + 1)):
            descend(optimizer, pulled_to(8, weight))
            weight.assign(weight.numpy() / 2)
            average.assign(average.numpy() + weight.numpy())
        assert (weight.item(), average.item()) == (2.625, 2 + 2.5 + 2.625)

    def what_the_last_batch_does_to_the_settings_reaches_every_rank():
        _, optimizer = counter()
        for _ in cluster.shard(range(SIZE + 1)):
            push(optimizer, 1)
            optimizer.lr, optimizer.clip = optimizer.lr / 2, 10 * optimizer.steps
        assert (optimizer.lr, optimizer.clip) == (0.25, 20)

    def a_rank_that_left_its_loop_early_does_not_undo_a_new_rate():
        weight, optimizer = counter()
        for _ in range(2):
            for batch in cluster.shard(range(2 * SIZE)):
                if batch == SIZE:
                    break
                push(optimizer, 1)
            optimizer.lr /= 2
        cluster.barrier()
        assert (weight.item(), optimizer.lr) == (-3, 0.25)

    def rank_zero_may_set_the_rate_alone_while_the_others_still_step():
        weight, optimizer = counter()
        for _ in range(2):
            for _ in range(1 + RANK):
                push(optimizer, 1)
            if RANK == 0:
                optimizer.lr /= 2
            cluster.barrier()
        assert (weight.item(), optimizer.lr) == (-4.5, 0.25)

    def an_optimizers_state_may_be_loaded_on_one_rank():
        def make(**settings):
            return optim.Adam([plait.Parameter([0.0])], eps=1e-3, **settings)

        alone, optimizer = make(lr=0.5, betas=(0.5, 0.6)), plait.distribute(make())
        push(alone, 3)
        if RANK == 0:
            optimizer.load_state_dict(alone.state_dict())
        alone.parameters[0].assign([0])
        push(alone, 1), push(optimizer, 1)
        assert (optimizer.steps, optimizer.parameters[0].item()) == (2, alone.parameters[0].item())

    def a_trainer_may_be_restarted_and_its_rows_set_on_one_rank():
        model = dy.ParameterCollection()
        model.set_weight_decay_lambda(0.01)
        table = model.add_lookup_parameters((3, 2))
        trainer = plait.distribute(dy.AdamTrainer(model))
        for epoch in range(3):
            if RANK == 0:
                trainer.restart()
                table.init_row(1, [epoch, 7])
            for row in cluster.shard([0, 1, 2, 1]):
                dy.renew_cg()
                dy.squared_norm(table[row]).backward()
                trainer.update()
            assert_alike(table.as_array())

    def weights_outside_the_optimizer_start_from_those_of_rank_zero(via="mpi"):
        plait.seed(RANK)
        own = nn.Linear(8, 8) if RANK == 0 else None  # It must not be taken for another.
        frozen, small = nn.Linear(8, 8).freeze(), plait.quantize(nn.Linear(8, 8))
        table = nn.Embedding.from_vectors([[1.0] * 8, None], freeze=True)
        head, expected = nn.Linear(8, 1), cluster.broadcast(frozen.weight.numpy())
        optimizer = optim.SGD([*head.parameters(), *small.parameters()])
        plait.distribute(optimizer, via=via)
        late = nn.Linear(8, 8)
        for _ in cluster.shard(range(2 * SIZE)):
            descend(optimizer, lambda: head(late(small(frozen(table(1))))).sum())
        assert np.array_equal(frozen.weight, expected)
        assert_alike(small.weight, table.weight, late.weight, head.weight)
        assert own is None or not np.array_equal(own.weight, expected)

    def weights_outside_the_optimizer_may_be_loaded_on_one_rank():
        factor = plait.Parameter([1.0])
        weight, optimizer = counter()
        for _ in range(2):  # Before the weights' first use, and after it.
            if RANK == 0:
                factor.assign(factor.numpy() + 1)
            with raises(RuntimeError, match="rank 1 used other values"):
                descend(optimizer, lambda: (weight * factor).sum())
            descend(optimizer, lambda: (weight * factor).sum())
        assert weight.item() == -5

    def an_optimizer_that_is_not_distributed_is_noticed():
        other = plait.Parameter([0.0])
        (weight, optimizer), local = counter(), optim.SGD([other], lr=1)
        with raises(RuntimeError, match="distribute each optimizer"):
            for _ in range(2):
                with plait.Graph():
                    gradients = plait.grad((weight + other * RANK).sum())
                optimizer.step(gradients), local.step(gradients)

    def weights_that_are_made_later_must_be_alike_unless_they_last_one_step():
        weight, optimizer = counter()
        for _ in range(3):
            descend(optimizer, lambda: (weight * plait.Parameter([float(RANK)])).sum())
        same, different = plait.Parameter([1.0]), plait.Parameter([float(RANK)])
        for _ in range(3):
            descend(optimizer, lambda: (weight * same).sum())
        assert weight.item() == -6
        with raises(RuntimeError, match="make them before"):
            for _ in range(2):
                descend(optimizer, lambda: (weight * different).sum())

    def a_layer_that_is_made_in_the_loop_is_compared_at_its_first_step():
        weight, optimizer = counter()
        for seed in (0, RANK):
            plait.seed(seed)
            layer = nn.Linear(1, 1)
            with (
                raises(RuntimeError, match="make them before") if optimizer.steps else nullcontext()
            ):
                descend(optimizer, lambda layer=layer: layer(weight).sum())
        assert optimizer.steps == 1

    def weights_that_are_made_before_the_loop_are_compared_at_its_first_step():
        weight, optimizer = counter()
        made = []  # A thread's stack is free of the loops that run these scenarios.
        maker = threading.Thread(target=lambda: made.append(plait.Parameter([float(RANK)])))
        maker.start(), maker.join()
        with raises(RuntimeError, match="make them before"):
            descend(optimizer, lambda: (weight * made[0]).sum())
        assert optimizer.steps == 0

    def an_ordinary_step_exchanges_no_pickle_and_keeps_nothing_alive():
        frozen, average = nn.Linear(1, 1).freeze(), plait.Parameter([0.0])
        weight, optimizer = counter()
        batches = cluster.shard(iter(range(4 * SIZE)))
        next(batches), descend(optimizer, lambda layer=frozen: layer(weight).sum())
        with mock.patch.object(Communicator, "_signed", side_effect=AssertionError):
            for _ in zip(range(2), batches, strict=False):
                descend(optimizer, lambda layer=frozen: layer(weight).sum())
                average.assign(weight)
        gone = weakref.ref(frozen.weight)
        del frozen
        gc.collect()
        assert gone() is None


@dataclasses.dataclass
class Node:
    word: int
    children: list
    parent: object = None


def tree(word):
    root = Node(0, [Node(word, [])])
    root.children[0].parent = root
    return root


class Corpus:
    def __init__(self, items):
        self.items, self.unused = items, shuffled(range(30))

    def __getitem__(self, position):
        return self.items[position]

    def __call__(self, position):
        return self[position]


class Batches:
    def a_shuffled_list_is_put_in_the_order_of_rank_zero():
        own = [[number] for number in range(10)]
        share = list(cluster.shard(shuffled(own)))
        assert all(batch is own[batch[0]] for batch in share)
        assert everyones(share) == shuffled(own, seed=0)

    def batches_of_shuffled_examples_are_those_of_rank_zero():
        def batches(seed):
            return np.reshape(shuffled(range(20), seed), (10, 2))

        assert np.array_equal(everyones(cluster.shard(batches(RANK))), batches(0))
        assert everyones(cluster.shard(list("abcde") if RANK == 0 else [])) == list("abcde")

    def positions_in_a_list_that_each_rank_has_shuffled_are_refused():
        for make, stride in [(list, 1), (np.array, 4)]:
            data = make(shuffled(range(30)))
            with raises(RuntimeError, match="'data' in different orders"):
                list(cluster.shard(range(0, len(data) - stride + 1, stride)))

    def so_are_the_numbers_of_its_batches():
        corpus = Node(0, shuffled(range(30)))
        with raises(RuntimeError, match=r"corpus\.children' in different orders"):
            for number in cluster.shard(range(10)):
                sum(corpus.children[3 * number : 3 * number + 3])

    def so_are_those_that_only_a_function_or_a_class_looks_up():
        data, splits = shuffled(range(30)), {"train": tuple(shuffled(range(30)))}

        def batch(number):
            return data[3 * number : 3 * number + 3]

        for look_up, positions in [
            (batch, range(10)),
            (Corpus(data), range(10)),
            (Corpus(data).__getitem__, np.arange(30)),
            (functools.partial(operator.getitem, data), list(range(30))),
            (lambda group: [splits["train"][n] for n in group], [[0, 2], [1, 3]]),
        ]:
            with raises(RuntimeError, match="in different orders"):
                for position in cluster.shard(positions):
                    look_up(position)
        corpus = Corpus(list(range(30)))
        assert everyones([corpus[n] for n in cluster.shard(range(30))]) == list(range(30))

    def a_shuffled_list_that_the_loop_does_not_use_is_no_fault():
        data, order = list(range(9)), shuffled(range(9))
        trained = [data[position] for position in cluster.shard(order)]
        tested = [data[position] for position in cluster.shard(range(9))]
        for _ in cluster.shard(range(4)):
            assert {order[other] for other in range(9)} == set(data)
        assert sorted(everyones(trained)) == everyones(tested)

    def a_rank_may_keep_results_by_position():
        data, seen, results = shuffled(range(9), seed=0), [False] * 9, np.zeros(9)
        for _ in range(2):
            for position in cluster.shard(range(len(data))):
                seen[position], results[position] = True, data[position]
        assert sum(cluster.gather(results)).tolist() == data

    def any_kind_of_batch_is_compared():
        head = nn.Linear(1, 1)
        for make, read in [
            (tree, lambda root: root.children[0].word),
            (lambda n: lambda: n, lambda function: function()),
            (lambda n: (head, threading.Lock(), n), lambda batch: batch[2]),
            (lambda n: np.full(100_000, n), lambda array: array[0]),
            (lambda n: {"words": set("abcdef"), "n": n}, lambda batch: batch["n"]),
        ]:
            share = cluster.shard([make(number) for number in shuffled(range(7))])
            assert everyones(map(read, share)) == shuffled(range(7), seed=0)
            assert everyones(map(read, cluster.shard(map(make, range(7))))) == list(range(7))

    def different_batches_that_cannot_be_sent_are_refused():
        with raises((ValueError, RuntimeError), match="it holds a parameter"):
            cluster.shard([(plait.Parameter([0.0]), RANK)] * SIZE)

    def what_a_loop_keeps_in_its_batches_stays():
        batches = [{"number": number, "visits": 0} for number in range(7)]
        for epoch in range(4):
            for batch in cluster.shard(iter(batches) if epoch % 2 else batches):
                assert batch is batches[batch["number"]] and batch["visits"] == epoch
                batch["visits"] += 1

    def a_generator_that_shuffles_gives_the_batches_of_rank_zero():
        def batches(count, seed):
            buffer = [0]
            for buffer[0] in shuffled(range(count), seed):
                yield buffer

        for count in (10, 9, 0):
            weight, optimizer = counter(reduce="sum")
            seen = []
            for (number,) in cluster.shard(batches(count, RANK)):
                seen.append(number), push(optimizer, number)
            assert everyones(seen) == shuffled(range(count), seed=0)
            assert (weight.item(), optimizer.steps) == (-sum(range(count)), -(-count // SIZE))

    def iterators_that_begin_alike_and_then_differ_are_refused():
        _, optimizer = counter()
        with raises(RuntimeError, match=r"agreement\.py:\d+, but rank 1's differ"):
            for batch in cluster.shard(iter([0, 1, 2, 3, RANK, 5, 6, 7, 8])):
                push(optimizer, batch)
        assert optimizer.steps == 2
        with raises(RuntimeError, match="rank 2's differ"):
            list(cluster.shard(range(5 + RANK // 2)))

    def a_prefetching_thread_is_checked_too():
        _, optimizer = counter()
        batches = []
        reader = threading.Thread(target=lambda: batches.extend(cluster.shard(shuffled(range(9)))))
        reader.start(), reader.join()
        with raises(RuntimeError, match="in the thread that trains"):
            push(optimizer, batches[0])


def mean(value):
    return sum(cluster.gather(value)) / SIZE


class Calls:
    def a_call_in_an_uneven_loop_meets_none_after_it():
        for call in (mean, cluster.broadcast, lambda _: cluster.barrier()):
            for count in (1, SIZE + 1):
                with raises(RuntimeError, match=r"0 called .*agreement\.py.* until after its end"):
                    for _ in cluster.shard(range(count)):
                        call(1)
                    call(2)

    def nor_does_one_in_a_loop_of_the_scripts_own():
        with raises(RuntimeError, match="until after its end"):
            for _ in range(RANK, SIZE + 1, SIZE):
                assert mean(1) == 1
            mean(2)

    def nor_does_a_barrier_there_or_a_call_that_only_some_ranks_reach():
        _, optimizer = counter()
        for call, count in [(mean, 1), (lambda _: cluster.barrier(), SIZE + 1)]:
            with raises(RuntimeError, match="until after its end"):
                for _ in range(RANK, count, SIZE):
                    call(1)
                call(2)
        with raises(RuntimeError, match="until after its end"):
            for _ in range(RANK, 1, SIZE):
                push(optimizer, 1)
                cluster.barrier()
            cluster.barrier()

    def nor_does_one_in_the_next_epoch_though_the_totals_agree():
        with raises(RuntimeError, match=r"same pass of its loop, but epoch is \[0, 1, 1\]"):
            for epoch in range(2):
                for _ in range(1 + ((RANK == 0) == (epoch == 0))):
                    mean(1)
        for _own_file in range(RANK, 2 * SIZE, SIZE):
            for _ in range(2):
                mean(1)

    def ranks_may_take_turns_or_serve_each_other_in_loops():
        for _ in range(RANK):
            cluster.barrier()
        cluster.barrier()
        for _ in range(SIZE - 1 - RANK):
            cluster.barrier()
        if RANK == 0:
            for task in (1, 2):
                cluster.broadcast(task)
            cluster.broadcast(None)
        else:
            tasks = []
            while task := cluster.broadcast(None):
                tasks.append(task)
            assert tasks == [1, 2]

    def an_evaluation_in_an_uneven_loop_does_not_meet_the_next_epoch():
        with raises(RuntimeError, match=r"called shard\(\)"):
            for _ in range(2):
                for _ in cluster.shard([1]):
                    list(cluster.shard([2]))

    def calls_in_the_branches_of_an_if_belong_together():
        for _ in range(2):
            if RANK == 0:
                assert cluster.broadcast("sent") == "sent"
                cluster.barrier()
            else:
                assert cluster.broadcast(None) == "sent"
                cluster.barrier()

    def a_loop_may_be_left_early_while_its_iterator_lives():
        batches = cluster.shard(range(SIZE + 1))
        for batch in batches:
            if batch == SIZE:
                break
        assert mean(1) == 1

    def a_pickle_that_was_not_signed_in_this_job_is_not_read():
        loads = mock.patch("pickle.loads", side_effect=AssertionError)
        ours, stranger = (
            Communicator(mock.Mock(rank=0, size=1), None, key) for key in (b"a", b"b")
        )
        for data, sender in [(stranger._signed(1), 0), (ours._signed(1), 1)]:
            ours._exchanges = 1
            with loads, raises(ConnectionError, match="changed or made up"):
                ours._verified(np.frombuffer(data, np.uint8), sender)


class WeightsOnServers:
    def loads_and_other_weights_behave_as_with_mpi():
        Weights.a_load_on_rank_zero_reaches_the_others_before_their_loop("pserver")
        Weights.a_gradient_of_outdated_weights_is_refused_and_can_be_computed_again("pserver")
        Weights.what_the_loop_assigns_reaches_a_rank_out_of_batches("pserver")
        Weights.adapters_recompute_and_create_graph_train_as_in_one_process("pserver")
        Weights.weights_outside_the_optimizer_start_from_those_of_rank_zero("pserver")

    def a_parameter_that_was_frozen_at_first_trains_once_it_is_not():
        for via in ("mpi", "pserver"):
            late, other = plait.Parameter([0.0]), plait.Parameter([0.0])
            late.requires_grad = False
            optimizer = plait.distribute(optim.SGD([late, other], lr=1), via=via)
            push(optimizer, 1)
            late.requires_grad = True
            push(optimizer, 1)
            assert (late.item(), other.item()) == (-1, -2)

    def a_second_optimizer_for_a_table_is_told_why_not():
        table = cluster.Embedding(3, 1, name="twice")
        plait.distribute(optim.SGD(table.parameters()), via="pserver")
        with raises(ValueError, match="one optimizer for the Embedding 'twice'"):
            plait.distribute(optim.Adam(table.parameters()), via="pserver")

    def a_copy_of_a_table_keeps_the_rows_that_it_had():
        table = cluster.Embedding(3, 2, name="copied")
        optimizer = plait.distribute(optim.SGD(table.parameters(), lr=1), via="pserver")
        for duplicate in (copy.deepcopy, lambda module: pickle.loads(pickle.dumps(module))):
            before, best = table(1).numpy(), duplicate(table)
            descend(optimizer, lambda: table(1).sum())
            assert np.array_equal(best(1), before)
            assert_close(table(1).numpy(), before - 1)
        assert not copy.deepcopy(table.freeze()).weight.requires_grad

    def clipping_groups_decay_and_tied_tables_equal_one_process():
        for number, rule in enumerate([optim.SGD, optim.AdamW, optim.Adagrad]):
            results = []
            for in_job in (True, False):
                with mock.patch(
                    "plait.cluster._training.embedding.has_servers", lambda j=in_job: j
                ):
                    results.append(train_tied(f"tied {number}", rule, in_job))
            for got, expected in zip(*results, strict=True):
                assert_close(got, expected)


def train_tied(name, rule, in_job):
    plait.seed(0)
    tied, plain = (cluster.Embedding(6, 3, name=name + end) for end in "ab")
    hidden, out, late = nn.Linear(3, 3), nn.Linear(3, 6), nn.Linear(6, 6)
    out.weight = tied.weight.T
    groups = [{"params": hidden.parameters(), "lr": 0.02, "weight_decay": 0.3}]
    groups += [*tied.parameters(), *plain.parameters(), *out.parameters()]
    optimizer = rule(groups, lr=0.1, clip=0.7, **({} if rule is optim.SGD else {"eps": 1e-3}))
    if in_job:
        plait.distribute(optimizer, via="pserver")

    def loss(word):
        scores = out(hidden(tied(word % 6) + plain([word % 2, word % 5]).sum(0)))
        return plait.cross_entropy(late(scores), word % 4) * (1 + word % 3)

    for epoch in range(2):
        words = list(range(2 * SIZE + 1))
        alone = [words[start : start + SIZE] for start in range(0, len(words), SIZE)]
        for step, batch in enumerate(cluster.shard([[w] for w in words]) if in_job else alone):
            optimizer.weight_decay, optimizer.groups[0].lr = 0.1 * step, 0.01 * (1 + step)
            optimizer.clip = [0.7, 100, 0.2][step]
            descend(optimizer, lambda b=batch: plait.add_n(list(map(loss, b))) / len(b))
        if epoch == 0:
            optimizer.parameters = [*optimizer.parameters, *late.parameters()]
    return [m.weight.numpy() for m in (tied, plain, hidden, out, late)]


def scenarios_in(groups):
    classes = [(vars(scenarios) | globals())[group] for group in groups]
    return [each for group in classes for name, each in vars(group).items() if name[0] != "_"]


if __name__ == "__main__":
    for scenario in scenarios_in(sys.argv[1:]):
        scenario()
        cluster.barrier()
        print(scenario.__name__)

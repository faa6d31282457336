"""Scenarios that `agreement.py` runs many of in one job, since a job is slow to start."""

import threading
from unittest import mock

import numpy as np
from closeness import assert_close
from pytest import raises

import plait
import plait.dynet as dy
from plait import cluster, nn, optim
from plait.cluster._training import communicator

RANK, SIZE = cluster.rank(), cluster.size()


def assert_alike(*arrays):
    assert len(set(cluster.gather(b"".join(np.asarray(a).tobytes() for a in arrays)))) == 1


def push(optimizer, value):
    optimizer.step(plait.Gradients({p: np.full(p.shape, value) for p in optimizer.parameters}))


def counter(**options):
    """A weight that SGD lowers by exactly the reduced gradient."""
    weight = plait.Parameter([0.0])
    return weight, plait.distribute(optim.SGD([weight], lr=1), **options)


def compare_with_one_process(make, loss_of, reduce="mean", via="mpi"):
    """`make()` gives an optimizer, and `loss_of(parameters, rank, step)` a loss."""
    plait.seed(0)
    alone = make()
    plait.seed(RANK)
    together = plait.distribute(make(), reduce=reduce, via=via)
    for step in range(4):
        with plait.Graph():
            together.step(plait.grad(loss_of(together.parameters, RANK, step)) * 0.5)
        with plait.Graph():
            loss = plait.add_n([loss_of(alone.parameters, rank, step) for rank in range(SIZE)])
            alone.step(plait.grad(loss) * (0.5 / SIZE if reduce == "mean" else 0.5))
    for got, expected in zip(together.parameters, alone.parameters, strict=True):
        assert_close(got.numpy(), expected.numpy())
    assert_alike(*together.parameters)


def tables():
    return [nn.Embedding(40, width).weight for width in (3, 5, 4, 2)] + [plait.Parameter([1.0])]


def uneven_loss(parameters, rank, step):
    """Rows that all use, rows of its own, a table that one uses whole, and one that is unused."""
    common, own, mixed, _, scale = parameters
    last = (mixed * mixed).sum() if rank == step else mixed[[rank, step]].sum()
    loss = plait.tanh(common[[step, 7, 8, 9]]).sum() + plait.tanh(own[[10 * rank + step]]).sum()
    return loss + last * scale.sum() if rank or step else loss


class LoadsOnlyOnRankZero:
    def __reduce__(self):
        return eval, ("1 / (__import__('plait').cluster.rank() == 0)",)


class Mpi:
    def every_rule_equals_one_process():
        for rule, options in [
            (optim.SGD, {"momentum": 0.9, "weight_decay": 0.1}),
            (optim.Adagrad, {"eps": 1e-3}),
            (optim.RMSProp, {"eps": 1e-3}),
            (optim.AdamW, {"eps": 1e-3}),
        ]:
            compare_with_one_process(lambda r=rule, o=options: r(tables(), 0.1, **o), uneven_loss)

    def the_sum_is_clipped_after_it_is_reduced():
        compare_with_one_process(lambda: optim.SGD(tables(), 0.1, clip=1), uneven_loss, "sum")

    def large_gradients_are_the_same_to_the_bit():
        weights = plait.Parameter(np.zeros(1_000_003))
        optimizer = plait.distribute(optim.SGD([weights], lr=1), reduce="sum")
        parts = [np.random.default_rng(r).standard_normal(weights.shape, "f") for r in range(SIZE)]
        optimizer.step(plait.Gradients({weights: parts[RANK]}))
        assert_close(weights.numpy(), -sum(parts))
        assert_alike(weights)

    def a_rank_out_of_batches_leaves_the_divisor(via="mpi"):
        weight, optimizer = counter(via=via)
        for batch in cluster.shard([3, 6, 9, 10, 20]):
            optimizer.lr = 1 if batch < 10 else 2
            push(optimizer, batch)
        assert (weight.item(), optimizer.steps, optimizer.lr) == (-6 - 2 * 15, 2, 2)

    def a_rank_out_of_batches_follows_the_others_settings(via="mpi"):
        weight, optimizer = counter(via=via)
        weight.requires_grad = False
        for batch in cluster.shard([1]):
            weight.requires_grad, optimizer.groups[0].lr = True, 0.5
            push(optimizer, batch)
        assert weight.item() == -0.5 and weight.requires_grad

    def a_setting_that_is_undone_after_the_step_is_undone_everywhere():
        _, optimizer = counter()
        if RANK == 1:
            optimizer.clip = 0.5
            push(optimizer, 1)
            optimizer.clip = None
        cluster.barrier()
        assert optimizer.clip is None

    def parameters_that_join_later_start_from_those_of_rank_zero(via="mpi"):
        weight, optimizer = counter(via=via)
        optimizer.parameters = [weight, late := plait.Parameter([float(RANK)])]
        push(optimizer, 1)
        assert late.item() == -1

    def what_rank_zero_has_frozen_is_frozen_everywhere(via="mpi"):
        frozen, other = plait.Parameter([0.0]), plait.Parameter([0.0])
        frozen.requires_grad = RANK > 0
        push(plait.distribute(optim.SGD([frozen, other], lr=1), via=via), 1)
        assert (frozen.item(), other.item()) == (0, -1)

    def a_rank_may_break_out_of_its_loop():
        weight, optimizer = counter(reduce="sum")
        for batch in cluster.shard(range(9)):
            if batch == 3:
                break
            push(optimizer, batch)
        assert cluster.gather(RANK) == [0, 1, 2]
        assert weight.item() == -(36 - 3 - 6)

    def a_thread_may_read_ahead():
        weight, optimizer = counter(reduce="sum")
        batches = []
        reader = threading.Thread(target=lambda: batches.extend(cluster.shard(range(7))))
        if RANK == 0:
            reader.start(), reader.join()
        for batch in batches or [100]:
            push(optimizer, batch)
        cluster.barrier()
        assert weight.item() == -209

    def ranks_may_step_different_optimizers(via="mpi"):
        (first, one), (second, other) = counter(via=via), counter(via=via)
        for optimizer in [[one, other], [other], []][RANK]:
            push(optimizer, 1 + RANK)
        cluster.barrier()
        assert (first.item(), second.item()) == (-1, -1.5)

    def a_nan_on_one_rank_is_refused_on_all_that_step(via="mpi"):
        weight, optimizer = counter(via=via)
        for batch in cluster.shard([1, np.nan]):
            with raises(FloatingPointError, match="no weight has changed"):
                push(optimizer, batch)
        push(optimizer, 2)
        assert (weight.item(), optimizer.steps) == (-2, 1)

    def different_models_are_refused():
        with raises(ValueError, match=r"0 has parameter 0 of shape \(2,\) and rank 2 .* \(3,\)"):
            plait.distribute(optim.SGD([plait.Parameter(np.zeros(2 + RANK // 2))]))

    def different_calls_are_refused():
        with raises(RuntimeError, match=r"0 called barrier\(\) .* 1 called gather\(\)"):
            cluster.gather(0) if RANK else cluster.barrier()
        assert cluster.broadcast({"from": RANK}) == {"from": 0}

    def an_error_on_one_rank_is_raised_on_all_and_the_job_goes_on():
        def expect(failing, error, match):
            if RANK in failing:
                return raises(error, match=match)
            return raises(
                RuntimeError, match=f"rank {failing[0]} failed .* {error.__name__}.*{match}"
            )

        with expect([0], TypeError, "cannot pickle"):
            cluster.broadcast(threading.Lock())
        with expect([2], TypeError, "cannot pickle"):
            cluster.gather(threading.Lock() if RANK == 2 else None)
        with expect([1, 2], ZeroDivisionError, "by zero"):
            cluster.broadcast(LoadsOnlyOnRankZero())
        with expect([1], ValueError, "got 'max'"):
            counter(reduce="max" if RANK == 1 else "sum")
        weight, optimizer = counter(reduce="sum")
        push(optimizer, 1)
        assert weight.item() == -SIZE

    def what_is_too_large_for_one_mpi_call_goes_in_pieces():
        limits = {"_PIECE_BYTES": 16, "_MOST_SUMMED_AT_ONCE": 50, "_SMALL_BYTES": 0}
        with mock.patch.multiple(communicator, **limits):
            values = [list(range(100 * rank)) for rank in range(SIZE)]
            assert cluster.gather(values[RANK]) == values
            assert cluster.broadcast(None if RANK else values) == values
            compare_with_one_process(lambda: optim.SGD(tables(), 0.1), uneven_loss)

    def servers_must_have_been_started():
        with raises(RuntimeError, match="plait run --servers"):
            counter(via="pserver")

    def ranks_draw_differently_but_start_alike():
        plait.seed(3)
        assert_alike(nn.Linear(4, 4).weight)
        for graph in (plait.Graph(), plait.Graph(seed=5)):
            with graph:
                assert len(set(cluster.gather(plait.uniform((4,)).numpy().tobytes()))) == SIZE

    def a_dynet_trainer_equals_one_process():
        for kind in (dy.MomentumSGDTrainer, dy.CyclicalSGDTrainer):
            results = []
            for in_job in (True, False):
                dy.reset_random_seed(1)
                model = dy.ParameterCollection()
                table, trainer = model.add_lookup_parameters((9, 2, 3)), kind(model)
                if in_job:
                    plait.distribute(trainer, reduce="sum")
                late = model.add_parameters((4, 2))
                groups = [[0, 1, 2], [3, 4, 5], [6]]
                for rows in ([row] for row in cluster.shard(range(7))) if in_job else groups:
                    dy.renew_cg()
                    dy.esum([dy.squared_norm(late * table[row]) for row in rows]).backward()
                    trainer.update()
                results.append(np.concatenate([table.as_array(), late.as_array()], axis=None))
            assert_close(*results)
            assert_alike(results[0])


class Servers:
    def a_rule_and_its_settings_reach_the_servers():
        def make():
            return optim.AdamW(tables(), 0.1, betas=(0.5, 0.9), eps=1e-3, weight_decay=0.2)

        compare_with_one_process(make, uneven_loss, "sum", "pserver")

    def ranks_neither_hang_nor_drift():
        Mpi.a_rank_out_of_batches_leaves_the_divisor("pserver")
        Mpi.ranks_may_step_different_optimizers("pserver")
        Mpi.a_nan_on_one_rank_is_refused_on_all_that_step("pserver")
        Mpi.a_rank_out_of_batches_follows_the_others_settings("pserver")
        Mpi.parameters_that_join_later_start_from_those_of_rank_zero("pserver")

    def a_graph_fetches_its_rows_of_a_huge_table_in_one_request():
        embed = cluster.Embedding(10**12, 4, name="huge")
        with raises(RuntimeError, match=r"must first go through plait\.distribute"):
            embed(0)
        optimizer = plait.distribute(optim.SGD(embed.parameters(), 1), reduce="sum", via="pserver")
        before, (rows,), requests = embed([5, 10**12 - 1]).numpy(), embed.parameters(), []
        pull, rows.table.pull = rows.table.pull, lambda ids: requests.append(ids) or pull(ids)
        with plait.Graph():
            many = [embed(1000 + row) for row in range(1500)]
            loss = plait.add_n(many).sum() + embed([[5, 5], [-1, 6]]).sum() + embed(5).sum()
            optimizer.step(plait.grad(loss))
        assert [len(ids) for ids in requests] == [1503]
        assert_close(embed([5, -1]).numpy(), before - [[3 * SIZE], [SIZE]])
        assert plait.map(lambda row: embed(row).sum().item(), [5, 6]) == [
            embed(row).sum().item() for row in (5, 6)
        ]
        with raises(IndexError, match="below 1000000000000"):
            embed(10**12)
        with raises(ValueError, match="too large to copy"):
            embed.state_dict()

    def what_rank_zero_has_frozen_is_frozen_everywhere():
        Mpi.what_rank_zero_has_frozen_is_frozen_everywhere("pserver")

    def the_whole_table_follows_the_steps_and_passes_gradients():
        embed = cluster.Embedding(5, 2, name="whole")
        whole, before = embed.weight, embed.weight.numpy()
        optimizer = plait.distribute(optim.SGD(embed.parameters(), lr=1), via="pserver")
        with plait.Graph():
            look_up = plait.compile(lambda row: embed(row).sum())
            optimizer.step(plait.grad(embed.weight.sum() + look_up(0) + look_up(plait.tensor(1))))
        assert_close(whole.numpy(), before - [[2], [2], [1], [1], [1]])
        with raises(TypeError, match="only by training"):
            whole.assign(before)
        del whole
        with plait.Graph():
            optimizer.step(plait.grad(look_up(0)))
        assert embed.parameters()[0]._whole is None

    def what_the_servers_cannot_do_is_refused():
        _, optimizer = counter(via="pserver")
        with raises(RuntimeError, match="--server-checkpoints"):
            optimizer.state_dict()
        twins = [cluster.Embedding(5, 2, name="twin").parameters()[0] for _ in range(2)]
        with raises(ValueError, match="one Embedding named 'twin'"):
            plait.distribute(optim.SGD(twins), via="pserver")
        with raises(ValueError, match="expected via='pserver'"):
            plait.distribute(optim.SGD(twins))


class AsyncServers:
    def a_step_is_refused_while_the_options_apply_to_no_optimizer():
        _, optimizer = counter(via="mpi")
        with raises(RuntimeError, match="optimizer on the servers for --server-mode"):
            push(optimizer, 1)

    def every_push_counts_and_no_rank_waits():
        weight, optimizer = counter(via="pserver")
        if RANK == 1:
            while weight.item() > -100:  # It goes on while rank 0 takes no step.
                push(optimizer, 10)
        cluster.barrier()
        for batch in cluster.shard([1, 2, 3, 4, 5]):
            push(optimizer, batch)
        assert weight.item() == -115

    def a_rank_may_break_out_of_its_loop():
        weight, optimizer = counter(via="pserver")
        for batch in cluster.shard([1, 2, 3, 4]):
            if batch == 3:
                break
            push(optimizer, batch)
        cluster.barrier()
        assert weight.item() == -7

    def a_barrier_keeps_weights_that_were_loaded():
        weight, _ = counter(via="pserver")
        weight.assign([7])
        cluster.barrier()
        assert weight.item() == 7

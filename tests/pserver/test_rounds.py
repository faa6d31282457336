"""Tables, rules, modes and membership."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import plait
from plait import nn
from plait.pserver import Optimizer, Rows


class Tagger(nn.Module):
    def __init__(self):
        self.embed, self.head = nn.Embedding(300, 16), nn.Linear(16, 90)
        self.unused = [nn.Linear(2, 2), plait.Parameter(1.0)]

    def gradients(self, words):
        with plait.Graph():
            losses = [plait.cross_entropy(self.head(self.embed(w)), w % 90) for w in words.tolist()]
            return plait.grad(plait.add_n(losses) / len(words))


@pytest.mark.parametrize("shards", [1, 3])
@pytest.mark.parametrize("trainers", [1, 2, 4])
def test_sync_training_equals_one_process(pserver, trainers, shards):
    batches = np.random.default_rng(0).integers(300, size=(6, 16))
    alone, *models = [Tagger() for _ in range(1 + trainers)]
    models[0].load_state_dict(alone.state_dict())
    optimizer = plait.optim.Adam(alone.parameters(), lr=0.01, eps=1e-4)
    for batch in batches:
        optimizer.step(alone.gradients(batch))
    server = pserver(ports_num=shards, num_gradient_servers=trainers)

    def train(rank):
        with pserver.connect(server, rank) as client:
            remote = Optimizer(client, models[rank], "adam", lr=0.01, eps=1e-4)
            for batch in batches:
                remote.step(models[rank].gradients(batch[rank::trainers]))

    with ThreadPoolExecutor(trainers) as pool:
        list(pool.map(train, range(trainers)))
    for model in models:
        for name, weights in alone.state_dict().items():
            np.testing.assert_allclose(model.state_dict()[name], weights, atol=1e-5)


@pytest.mark.parametrize(("ports", "replicas"), [([1], 1), ([2, 1], 2)])
def test_clipping_is_of_all_the_trainers_gradients_together(pserver, ports, replicas):
    batches = np.random.default_rng(0).integers(40, size=(4, 12))
    clips, (alone, *models) = [0.1, 100, 0.3, 0.05], [Tagger() for _ in range(4)]
    models[0].load_state_dict(alone.state_dict())
    extra = plait.Parameter(np.zeros((5, 90)))

    def gradients(model, words, rows):
        with plait.Graph():
            scores = [model.head(model.embed(w)) + rows(w % 5) for w in words.tolist()]
            return plait.grad(plait.add_n([plait.cross_entropy(s, 3) for s in scores]) / len(words))

    optimizer = plait.optim.SGD([*alone.parameters(), extra], lr=1)
    for batch, optimizer.clip in zip(batches, clips, strict=True):
        optimizer.step(gradients(alone, batch, extra.__getitem__))
    servers = [pserver(ports_num=count, num_gradient_servers=3) for count in ports]

    def train(rank):
        addresses = [address for server in servers for address in server.addresses]
        with pserver.connect(addresses, rank, replicas=replicas) as client:
            table = client.sparse("extra", 90, lr=1, init_scale=0)
            remote = Optimizer(client, models[rank], lr=1)
            for batch, remote.clip in zip(batches, clips, strict=True):
                if replicas > 1 and (rank, remote.steps) == (0, 2):
                    servers[1].kill()  # The others may be waiting for the norm.
                remote.step(gradients(models[rank], batch[rank::3], Rows(table, range(5))))
            return table.pull(range(5))

    with ThreadPoolExecutor(3) as pool:
        for model, rows in zip(models, pool.map(train, range(3)), strict=True):
            np.testing.assert_allclose(rows, extra, atol=1e-5)
            for name, weights in alone.state_dict().items():
                np.testing.assert_allclose(model.state_dict()[name], weights, atol=1e-5)


def test_every_rule_equals_plait_optim_over_two_servers(pserver):
    client = pserver.connect(pserver(ports_num=2).addresses + pserver().addresses)
    random, ids = np.random.default_rng(0), np.array([-(2**63), -1, 0, 2**63 - 1, *range(7, 99)])
    rules = [("SGD", {}), ("SGD", {"momentum": 0.9}), ("Adagrad", {}), ("RMSProp", {})]
    for number, (rule, settings) in enumerate(
        [*rules, ("Adam", {"weight_decay": 0.1}), ("AdamW", {})]
    ):
        sparse = client.sparse(f"sparse {number}", 33, rule.lower(), **settings)
        parameter = plait.Parameter(sparse.pull(ids))
        dense = client.dense(f"dense {number}", parameter, rule.lower(), **settings)
        local = getattr(plait.optim, rule)([parameter], **settings)
        for lr in (0.1, 0.05, 0.2):
            local.lr = dense.lr = sparse.lr = lr
            gradient = random.normal(size=parameter.shape).astype(np.float32)
            local.step(plait.Gradients({parameter: gradient}))
            halves = np.tile(ids, 2), np.tile(gradient / 2, (2, 1))
            pulled = client.exchange({dense: gradient, sparse: halves}, {dense: None, sparse: ids})
            for weights in pulled.values():
                np.testing.assert_allclose(weights, parameter.numpy(), atol=1e-6)


def test_new_rows_depend_on_their_ids_alone(pserver):
    ids = np.arange(50_000) * 3
    one = pserver.connect().sparse("rows", 4).pull(ids)
    three = pserver.connect(pserver(ports_num=3)).sparse("rows", 4).pull(ids[::-1].reshape(2, -1))
    np.testing.assert_array_equal(one, three.reshape(-1, 4)[::-1])
    assert abs(one).max() <= 0.05 and one.std() > 0.02


def test_odd_shapes_and_dlpack(pserver):
    class Foreign:
        def __init__(self, array):
            self.__dlpack__, self.__dlpack_device__ = array.__dlpack__, array.__dlpack_device__

    client = pserver.connect(pserver(ports_num=2))
    for shape in [(), (0,), (3, 0), (1,), (2, 3, 5)]:
        table = client.dense(str(shape), np.zeros(shape), lr=1)
        np.testing.assert_array_equal(table.push_pull(Foreign(np.ones(shape))), -np.ones(shape))
    assert client.sparse("rows", 3).push_pull([], np.zeros((0, 3)), []).shape == (0, 3)


def counters(pserver, timeout=60, **settings):
    server = pserver(num_gradient_servers=2, ports_num=2, **settings)
    clients = [pserver.connect(server, rank, timeout=timeout) for rank in range(2)]
    return server, clients, [client.dense("w", 0, lr=1) for client in clients]


def test_a_trainer_leaves_the_divisor_and_rejoins(pserver):
    server, (_, second), (a, b) = counters(pserver)
    a.push(2)
    assert b.push_pull(4) == a.pull() == -3
    second.close()
    assert a.push_pull(2) == -5
    back = pserver.connect(server, 1)
    assert back.step == 2
    a.push(2)
    assert back.table("w").push_pull(4) == -8


def test_a_dead_trainer_is_named_and_can_rejoin(pserver):
    server, (_, second), (a, _) = counters(pserver, rejoin_timeout=0.1, reduce="sum")
    second.abandon()
    with pytest.raises(TimeoutError, match="rank 1 died"):
        a.push_pull(1)
    pserver.connect(server, 1).table("w").push(2)
    assert a.pull() == -3


def test_staleness_holds_the_leader_and_names_the_straggler(pserver):
    _, _, (a, b) = counters(pserver, timeout=1, staleness=2)
    assert [a.push_pull(1), a.push_pull(1)] == [-1, -2]
    with pytest.raises(TimeoutError, match="rank 1 is still at step 0"):
        a.push(1)
    b.push(1)
    assert a.push_pull(1) == -4


def test_a_submitted_push_overlaps_and_is_a_copy(pserver):
    _, (first, _), (a, b) = counters(pserver)
    gradient = np.array(2, np.float32)
    ticket = first.submit({a: gradient}, {a: None})
    gradient[...] = 100
    assert not ticket.done()
    b.push(4)
    assert ticket.result()[a] == -3


def test_the_optimizer_pushes_fetched_rows_while_overlapping(pserver):
    client, weight = pserver.connect(), plait.Parameter([0.0])
    table = client.sparse("rows", 2, lr=1, init_scale=0)
    optimizer = Optimizer(client, [weight], lr=1, overlap=True)
    for _ in range(3):
        with plait.Graph():
            rows = Rows(table, [9, 4, 9])
            optimizer.step(plait.grad(rows([9, 9]).sum() + weight.sum()))
    assert weight.item() == -2
    optimizer.pull()
    assert weight.item() == -3
    assert table.pull([4, 9]).tolist() == [[0, 0], [-6, -6]]
    with pytest.raises(IndexError, match="fetched, got 5"):
        rows([5])


@pytest.mark.parametrize("overlap", [False, True])
def test_weights_that_are_loaded_later_reach_the_servers(pserver, overlap):
    client, model = pserver.connect(pserver(ports_num=2)), nn.Module()
    model.w, model.unused = plait.Parameter(np.zeros(4096)), plait.Parameter(0.0)
    optimizer = Optimizer(client, model, lr=1, overlap=overlap)
    gradients = plait.Gradients({model.w: np.ones(4096)})
    optimizer.step(gradients)
    model.load_state_dict({"w": np.full(4096, 7.0), "unused": np.array(3.0)})
    for _ in range(3):
        optimizer.step(gradients)
    optimizer.pull()
    assert (model.w.numpy() == 4).all() and model.unused.item() == 3


def test_a_model_of_sparse_tables_alone_trains(pserver):
    client, model = pserver.connect(), nn.Module()
    model.tables = {"users": client.sparse("users", 2, lr=1, init_scale=0)}
    optimizer = Optimizer(client, model)
    with plait.Graph():
        optimizer.step(plait.grad(Rows(model.tables["users"], [7])(7).sum()))
    optimizer.step(plait.Gradients())
    assert model.tables["users"].pull(7).tolist() == [-1, -1] and optimizer.steps == 2
    for ignored in (lambda: setattr(optimizer, "lr", 0.5), lambda: Optimizer(client, model, lr=1)):
        with pytest.raises(ValueError, match="the model has none"):
            ignored()


def test_adam_corrects_by_a_parameters_own_steps(pserver):
    local, served = ([plait.Parameter(0.0), plait.Parameter(0.0)] for _ in "ab")
    optimizers = plait.optim.Adam(local, 0.1), Optimizer(pserver.connect(), served, "adam", lr=0.1)
    for optimizer in optimizers:
        for step in range(12):
            used = optimizer.parameters[: 1 + (step % 5 == 4)]
            optimizer.step(plait.Gradients(dict.fromkeys(used, 1.0)))
    np.testing.assert_allclose([p.item() for p in served], [-1.2, -0.2], rtol=1e-4)
    assert [p.item() for p in served] == [p.item() for p in local]


def test_each_table_follows_its_own_rate_and_decay_and_int8_stays(pserver):
    model, added = nn.Module(), plait.Parameter(1.0)
    model.a, model.b = plait.Parameter(1.0), plait.Parameter(1.0)
    model.frozen = plait.quantize(nn.Linear(16, 16, bias=False))
    optimizer = Optimizer(pserver.connect(), model, lr=1)
    optimizer.add([added])
    optimizer.tables[model.a].weight_decay, optimizer.tables[model.b].lr = 0.5, 0.25
    optimizer.step(plait.Gradients(dict.fromkeys(optimizer.parameters, 1.0)))
    assert [parameter.item() for parameter in optimizer.parameters] == [-0.5, 0.75, 0]


@pytest.mark.parametrize("mode", ["sync", "async"])
def test_each_optimizer_counts_its_own_steps_through_restores(pserver, tmp_path, mode):
    server = pserver(checkpoint_dir=tmp_path, mode=mode, ports_num=2)

    def optimizers(client):
        return [Optimizer(client, [plait.Parameter(0.0)], prefix=prefix) for prefix in "ab"]

    first, second = optimizers(client := pserver.connect(server))
    for optimizer in [first] * 3 + [second]:
        optimizer.step(plait.Gradients())
    client.checkpoint()
    first.step(plait.Gradients())
    assert (first.steps, second.steps) == (4, 1)
    server.kill(), server.restart()
    with pytest.raises(plait.pserver.RestoredError):
        second.step(plait.Gradients())
    assert (first.steps, second.steps) == (3, 1)
    client.close(), server.restart()
    assert [optimizer.steps for optimizer in optimizers(pserver.connect(server))] == [3, 1]
    assert list(server.status()[0]["tables"]) == ["a0", "b0"]

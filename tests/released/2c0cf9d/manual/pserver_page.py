import numpy as np

import plait

with plait.pserver.start(ports_num=2, comment="run 12") as psid:
    with plait.pserver.connect(psid.addresses, rank=0) as client:
        w = client.dense("w", np.zeros(10), optimizer="sgd", lr=0.1)
        weights = w.push_pull(np.ones(10))  # Or w.push(gradient), then w.pull().
        users = client.sparse("users", width=64, optimizer="adam", lr=1e-3)
        rows = users.push_pull([7, 2**40], np.ones((2, 64)), next_ids=[7, 8])

with plait.pserver.start() as psid, plait.pserver.connect(psid.addresses) as client:
    words = client.sparse("words", width=2)
    words.assign([3, 5, 8], [[1, 0], [0, 1], [1, 1]])  # Pretrained rows, say.
    words.delete([5])
    assert words.ids().tolist() == [3, 8]
    words.drop()

with plait.pserver.start() as psid, plait.pserver.connect(psid.addresses) as client:
    client.sparse("words", width=2).assign([3, 8], [[1, 0], [1, 1]])
    plait.pserver.export(client, "tables.safetensors")
with plait.pserver.start(ports_num=2) as psid, plait.pserver.connect(psid.addresses) as client:
    tables = client.load("tables.safetensors")
    assert tables["words"].pull(8).tolist() == [1, 1]

model = plait.nn.Linear(8, 2)
with plait.pserver.start() as psid, plait.pserver.connect(psid.addresses) as client:
    optimizer = plait.pserver.Optimizer(client, model, "adam", lr=1e-3)
    words = client.sparse("words", width=8, optimizer="adagrad")
    with plait.Graph():
        embed = plait.pserver.Rows(words, [3, 10**12])  # One request for the batch's rows.
        optimizer.step(plait.grad(plait.cross_entropy(model(embed(3)), 1)))

def test_two_trainers(pserver):
    server = pserver(num_gradient_servers=2)
    a, b = (pserver.connect(server, rank).dense("w", 0.0, lr=1) for rank in (0, 1))
    a.push(2.0)
    assert b.push_pull(4.0) == -3

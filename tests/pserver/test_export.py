import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import plait
from plait.pserver import export
from plait.pserver._client.links import Request
from plait.pserver._client.rounds import requests_for

DATA = Path(__file__).parent.parent / "data"
IDS = np.arange(-500, 501) * (2**53 + 1)


def trained(client):
    rows = client.sparse("rows", 3, "adam", init_scale=0.5, seed=4, lr=0.1)
    w, scalar = client.dense("w", np.ones((1500, 2))), client.dense("scalar", 3)
    client.sparse("empty", 2), client.dense("nothing", np.zeros((4, 0)))
    client.exchange({rows: (IDS, np.ones((1001, 3))), w: np.arange(3000).reshape(-1, 2)})
    return rows, w, scalar


@pytest.mark.parametrize("source", ["client", "addresses", "checkpoint"])
def test_tables_come_back_the_same_on_other_servers(pserver, tmp_path, source):
    folder, path = tmp_path / "checkpoints", tmp_path / "tables.safetensors"
    server = pserver(ports_num=3, checkpoint_dir=folder)
    client = pserver.connect(server)
    rows, w, _ = trained(client)
    rows.delete(IDS[:2])
    expected, weights = pserver.connect(server, None).table("rows").pull(IDS), w.pull()
    if source == "checkpoint":
        server.stop()
    sources = {"client": client, "addresses": server.addresses, "checkpoint": str(folder)}
    counts = export(sources[source], path)
    assert counts == {"rows": 999, "w": 1500, "scalar": 1, "empty": 0, "nothing": 4}
    arrays = load_file(path)
    assert (arrays["rows.rows"][arrays["rows.ids"].argsort()] == expected[2:]).all()

    other = pserver.connect(pserver(ports_num=2, max_frame=13_000))
    other.dense("w", np.zeros((1500, 2)), "adam")
    tables = other.load(path)
    assert (tables["rows"].ids() == IDS[2:]).all() and (tables["rows"].pull(IDS) == expected).all()
    assert (tables["w"].pull() == weights).all() and tables["scalar"].pull() == 3
    assert other.step == 0 and sorted(tmp_path.iterdir()) == [folder, path]


def test_a_checkpoint_is_exported_with_the_push_that_a_restore_would_complete(pserver, tmp_path):
    server = pserver(ports_num=3, checkpoint_dir=tmp_path)
    client = pserver.connect(server)
    rows, w, _ = trained(client)
    push = {w: np.ones((1500, 2)), rows: ([*IDS[:50], *range(1, 51)], np.ones((100, 3)))}
    call = client._membership.connection.call
    call(
        requests_for(
            {"stage": 2},
            client._prepare(push, None).push.changes,
            (),
            client._membership.connection.shares,
        )
    )
    call([Request({"op": "exchange", "commit": 2})])
    server.stop()
    export(tmp_path, tmp_path / "file", ["rows", "w"])
    arrays, restored = (
        load_file(tmp_path / "file"),
        pserver.connect(pserver(checkpoint_dir=tmp_path)),
    )
    assert restored.step == 2 and len(arrays["rows.ids"]) == 1051
    assert (restored.table("rows").pull(arrays["rows.ids"]) == arrays["rows.rows"]).all()
    assert (restored.table("w").pull() == arrays["w"]).all()


@pytest.mark.parametrize("version", [1, 3])
def test_the_command_exports_a_checkpoint_of_each_format(tmp_path, version):
    folder, path = DATA / f"pserver_checkpoint_{version}", tmp_path / "file"
    before = sorted(folder.rglob("*"))
    command = [sys.executable, "-m", "plait", "pserver", "export", folder, path, "--table", "rows"]
    assert subprocess.check_output(command, text=True) == "rows: 40 rows\n"
    assert sorted(load_file(path)["rows.ids"]) == list(range(-20, 20))
    assert sorted(folder.rglob("*")) == before


def test_an_export_of_format_1_loads(pserver):
    tables = pserver.connect().load(DATA / "pserver-tables-1.safetensors")
    assert tables["rows"].ids().tolist() == list(range(-20, 20)) and tables["w"].shape == (3,)


def test_a_models_dense_tables_load_into_the_model(pserver, tmp_path):
    model, other, client = plait.nn.Linear(3, 2), plait.nn.Linear(3, 2), pserver.connect()
    plait.pserver.Optimizer(client, model)
    export(client, tmp_path / "file")
    plait.load(other, tmp_path / "file")
    assert (other.weight.numpy() == model.weight.numpy()).all()


def test_files_from_elsewhere(pserver, tmp_path):
    path, matrix = tmp_path / "file", np.arange(6, dtype=np.float16).reshape(3, 2)
    ids = np.array([9, 8, 7], np.int32)
    save_file({"weight": matrix, "rows.ids": ids, "rows.rows": matrix.astype(float)}, path)
    rows = pserver.connect().sparse("rows", 2)
    rows.load(path), rows.load(path, "weight")
    assert (
        rows.ids().tolist() == [0, 1, 2, 7, 8, 9] and (rows.pull([[0, 1, 2], ids]) == matrix).all()
    )


def test_the_codes_of_a_quantized_model_are_not_taken_for_weights(pserver, tmp_path):
    plait.save(plait.quantize(plait.nn.Embedding(10, 8)), tmp_path / "small")
    table = pserver.connect().sparse("words", 8)
    with pytest.raises(ValueError, match="got int8 codes"):
        table.load(tmp_path / "small", "weight")


def test_bad_files_and_sources_change_nothing(pserver, tmp_path):
    path, client = tmp_path / "file", pserver.connect(pserver(max_frame=1024))
    rows, capped = client.sparse("rows", 2), client.sparse("capped", 2, max_rows=5)
    good = np.ones((500, 2))
    arrays = {"good": good, "huge": np.r_[good, [[0, 1e300]]], "wide": np.ones((2, 3))}
    plait.io.write_arrays(path, arrays | {"few.ids": np.arange(3), "few.rows": good})
    damaged = tmp_path / "damaged"
    plait.io.write_arrays(damaged, {"rows": good})
    damaged.write_bytes(damaged.read_bytes()[:-3] + b"\1\xf0\x3f")
    for kind, text, call in [
        (ValueError, "infinity in row 500", lambda: rows.load(path, "huge")),
        (ValueError, r"shape \(2, 2\)", lambda: rows.load(path, "wide")),
        (ValueError, "500 integers", lambda: rows.load(path, "few")),
        (ValueError, "expected 'rows'.*good", lambda: rows.load(path)),
        (ValueError, "max_rows=5", lambda: capped.load(path, "good")),
        (ValueError, "damaged", lambda: rows.load(damaged)),
        (ValueError, "table.load", lambda: client.load(path)),
        (ValueError, "'rows', 'capped'", lambda: export(client, path, "missing")),
        (FileNotFoundError, "finished checkpoint", lambda: export(tmp_path, path)),
        (FileNotFoundError, "folder of checkpoints", lambda: export("no/such", path)),
        (FileNotFoundError, "got no/such$", lambda: export(client, "no/such")),
    ]:
        with pytest.raises(kind, match=text):
            call()
    assert client.edits == 0 and "good" in load_file(path)


def test_an_import_that_would_evict_rows_from_one_shard_is_refused(pserver, tmp_path):
    path, ids = tmp_path / "file", np.arange(1000) * 7
    client = pserver.connect(pserver())
    client.sparse("rows", 2, max_rows=1000).assign(ids, np.ones((1000, 2)))
    export(client, path)
    client = pserver.connect(pserver(ports_num=4))
    with pytest.raises(ValueError, match="whose share is 250"):
        client.load(path)
    client.sparse("rows", 2, max_rows=1100)
    assert client.load(path)["rows"].ids().tolist() == ids.tolist()

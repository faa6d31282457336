import json
import threading
import time

import numpy as np
import pytest

import plait
from plait import nn


def train_step(layer, count):
    with plait.Graph():
        loss = plait.add_n([plait.tanh(layer(np.full(6, x))).sum() for x in np.arange(count) / 9])
        plait.optim.SGD(layer.parameters()).step(plait.grad(loss))


def test_rows_give_each_kernel_its_batches():
    layer = nn.Linear(6, 4)
    with plait.profile() as report:
        train_step(layer, 10)
        train_step(layer, 20)
    rows = {row.name: row for row in report.rows()}
    product = rows["affine forward"]
    assert (product.calls, product.nodes, product.largest_batch) == (2, 30, 20)
    assert product.shapes == "(6, 4)"
    assert product.gflops == pytest.approx(30 * 2 * 6 * 4 / product.seconds / 1e9, rel=0.1)
    assert rows["tanh forward"].gflops is None
    assert {"recording", "scheduling", "affine weight gradient", "update"} < rows.keys()
    assert report.unbatched() == []
    assert "affine forward (6, 4)" in str(report)


def test_time_is_counted_once_and_where_it_was_spent():
    """A sleep lasts at least as long as it was asked to, so no load can break these bounds."""
    slow = plait.custom_op(lambda x: time.sleep(0.05) or x, name="slow")
    start = time.perf_counter()
    with plait.profile() as report, plait.Graph():
        slow(np.ones(2)).numpy()
        time.sleep(0.02)
    elapsed = time.perf_counter() - start
    seconds = {row.name: row.seconds for row in report.rows()}
    assert seconds["slow forward"] >= 0.05
    assert seconds["Python and the rest"] >= 0.02
    assert sum(seconds.values()) <= elapsed


custom_tanh = plait.custom_op(np.tanh)


def different_shapes():
    plait.add_n([custom_tanh(np.ones(size)).sum() for size in range(1, 20)]).item()


def different_parameters():
    plait.add_n([nn.Linear(1, 1)([1.0]) for _ in range(20)]).item()


def a_chain():
    x = plait.tensor(1.0)
    for _ in range(20):
        x = custom_tanh(x)
    x.item()


def reads_between():
    for x in range(20):
        plait.tanh(float(x)).item()


@pytest.mark.parametrize(
    ("program", "cause"),
    [
        (different_shapes, "shapes or settings differ"),
        (different_parameters, "parameters"),
        (a_chain, "waits for the one before"),
        (reads_between, "plait.map"),
    ],
)
def test_it_names_what_failed_to_batch_and_why(program, cause):
    with plait.profile() as report, plait.Graph():
        program()
    [entry] = [entry for entry in report.unbatched() if entry.name in ("tanh", "affine")]
    assert cause in entry.cause
    assert f"{entry.name}: {entry.nodes} of {entry.nodes} nodes ran alone" in str(report)


def test_the_chrome_trace_has_every_thread_and_keeps_names_as_text(tmp_path):
    odd = plait.custom_op(lambda x: x, name='a "quoted" <name>')
    layer = nn.Linear(6, 4)
    with plait.profile() as report:
        odd(np.ones(2))
        other = threading.Thread(target=train_step, args=(layer, 3))
        other.start()
        other.join()
    report.save_trace(tmp_path / "trace.json")
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    assert len({event["tid"] for event in events}) == 2
    assert 'a "quoted" <name> forward' in {event["name"] for event in events}
    assert all(0 <= e["ts"] <= e["ts"] + e["dur"] <= report.seconds * 1e6 for e in events)


def test_one_profile_at_a_time_and_nothing_outside_it():
    with plait.profile() as report, pytest.raises(RuntimeError, match="one profile"):
        plait.profile().__enter__()
    train_step(nn.Linear(6, 4), 3)
    with plait.profile() as later:
        pass
    assert [row.calls for row in report.rows() + later.rows()] == [0] * 4

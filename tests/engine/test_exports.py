"""Tensors as NumPy and DLPack see them."""

import numpy as np
import pytest
from closeness import assert_close

import plait
from plait import nn

VALUES = np.float32([[1, -2, 3], [4, 5, -6]])


def in_graph(values):
    with plait.Graph():
        return plait.tensor(values) * 1


every_kind = pytest.mark.parametrize("make", [plait.tensor, plait.Parameter, in_graph])

FUNCTIONS = """all amax amin any argmax argmin argsort average copy count_nonzero cumprod cumsum
diff exp flip isfinite max mean median min nanmax nanmean nansum ndim nonzero prod ptp ravel round
shape size sort squeeze stack std sum trace transpose unique var zeros_like"""


@every_kind
def test_numpys_functions_take_tensors(make):
    for name in FUNCTIONS.split():
        function = getattr(np, name)
        assert_close(function(make(VALUES)), function(VALUES), what=name)


@pytest.mark.parametrize("function", [np.sum, np.mean, np.max, np.min])
def test_numpys_reductions_take_all_of_their_arguments(function):
    x = in_graph(VALUES)
    start = {} if function is np.mean else {"initial": 2}
    for options in [{"axis": 1}, {"axis": (0, 1), "keepdims": True}, {"where": VALUES > 0} | start]:
        assert_close(function(x, **options), function(VALUES, **options))
    out = np.zeros(3, np.float32)
    assert function(x, 0, out=out) is out
    assert_close(out, function(VALUES, 0))


def test_a_sum_has_the_dtype_that_is_asked_for():
    assert np.sum(plait.tensor([1e8, 1]), dtype=np.float64) == 100_000_001
    with pytest.raises(TypeError, match="dim"):
        plait.ones(2).sum(dim=None)


def test_numpys_plain_reductions_keep_the_gradient():
    w = plait.Parameter([1, 2])
    with plait.Graph():
        loss = np.sum(w, dtype=np.float32) + np.mean(w) + np.max(w)
        assert plait.grad(loss)[w].tolist() == [1.5, 2.5]


@pytest.mark.parametrize("make", [plait.tensor, plait.Parameter])
def test_copy_false_shares_memory_read_only(make):
    x = make(VALUES)
    array = np.asarray(x, copy=False)
    assert np.shares_memory(array, np.asarray(x, copy=False))
    with pytest.raises(ValueError, match="WRITEABLE"):
        array.flags.writeable = True
    with pytest.raises(ValueError, match="copy"):
        np.asarray(x, np.float64, copy=False)


def test_copy_false_raises_where_memory_cannot_be_shared():
    with pytest.raises(ValueError, match="copy=False"):
        np.asarray(in_graph(VALUES), copy=False)
    with pytest.raises(BufferError, match="copy=False"):
        np.from_dlpack(plait.Parameter(VALUES), copy=False)


@every_kind
@pytest.mark.parametrize("export", [lambda x: x.numpy(), np.asarray, np.array, np.from_dlpack])
def test_writing_to_an_export_leaves_the_tensor_alone(make, export):
    x = make(VALUES)
    array = export(x)
    if array.flags.writeable:
        array[0] = 7
    assert x.tolist() == VALUES.tolist()


def test_a_parameter_exports_read_only_and_changes_by_assign():
    w = plait.Parameter([1, 2])
    for array in [w.numpy(), np.asarray(w)]:
        with pytest.raises(ValueError, match="read-only"):
            array[0] = 7
    w.assign([3, 4])
    assert (array.tolist(), w.tolist()) == ([1, 2], [3, 4])


@pytest.mark.parametrize("export", ["from_dlpack", "as_tensor", "asarray"])
def test_pytorch_cannot_write_to_weights(export):
    torch = pytest.importorskip("torch")
    layer = nn.Linear(64, 64)
    before = np.array(layer.weight)
    exported = getattr(torch, export)(layer.weight)
    assert np.array_equal(exported.numpy(), before)
    exported.zero_()
    assert np.array_equal(layer.weight, before)

"""Devices, as far as a machine with no GPU has them. tests/gpu has the rest."""

import pytest

import plait


def test_everything_starts_on_the_cpu_and_can_be_sent_there():
    layer = plait.nn.Linear(2, 1)
    assert layer.to("cpu") is layer
    with plait.Graph(device="cpu"):
        y = (layer.weight * plait.tensor(3.0).to("cpu")).to("cpu")
        gradients = plait.grad(y.sum())
    assert y.device == layer.weight.device == plait.memory.default_pool().device == "cpu"
    assert gradients[layer.weight].tolist() == [[3], [3]]


@pytest.mark.parametrize("name", ["gpu", "cuda:", "cuda:-1", "cuda:0 ", "CPU", ""])
def test_an_unknown_name(name):
    with pytest.raises(ValueError, match=r"\[Graph\] expected 'cpu', 'cuda' or 'cuda:N'"):
        plait.Graph(device=name)


def test_a_device_must_be_named():
    with pytest.raises(TypeError, match=r"\[to\] expected a device such as 'cuda:0', got int 0"):
        plait.tensor(1.0).to(0)


def test_a_gpu_that_is_not_there():
    with pytest.raises(RuntimeError, match=r"\[to\] expected (NVIDIA's driver|a GPU|a driver)"):
        plait.nn.Linear(2, 1).to("cuda:60")

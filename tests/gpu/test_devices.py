"""Moving things between devices, and what goes wrong there."""

import copy
import ctypes
import pickle

import numpy as np
import pytest
from closeness import assert_close
from gpu.programs import GPU, noise, output_of

import plait
from plait import _core, nn

OTHER_GPU = f"cuda:{_core.gpu_count() - 1}"


class Network(nn.Module):
    def __init__(self):
        plait.seed(0)
        self.words, self.hidden, self.output = nn.Embedding(9, 5), nn.Linear(5, 6), nn.Linear(6, 3)

    def __call__(self, words, through=lambda x: x):
        hidden = through(plait.tanh(self.hidden(self.words(words))))
        return plait.cross_entropy(self.output(hidden * hidden).sum(0), 1)


def train(model, optimizer=None, device=None, **options):
    optimizer = optimizer or plait.optim.Adam(model.parameters(), lr=0.1)
    for _ in range(3):
        with plait.Graph(device=device):
            losses = [model(words, **options) for words in ([1, 2, 1], [4], [2, 8])]
            optimizer.step(plait.grad(plait.add_n(losses)))
    return model


def assert_same_weights(model, expected):
    for name, weights in expected.state_dict().items():
        assert_close(model.state_dict()[name], weights, 1e-4, name)


def test_a_model_on_a_gpu_takes_its_graph_there():
    model = Network().to(GPU)
    with plait.Graph():
        loss = model([1, 2])
    assert loss.device == plait.grad(loss)[model.hidden.weight].device == GPU
    assert_same_weights(train(model), train(Network()))


def test_a_graph_on_a_gpu_trains_weights_that_stay_on_the_host():
    model = Network()
    with plait.Graph(device=GPU):
        assert model([1]).device == GPU
    assert_same_weights(train(model, device=GPU), train(Network()))
    assert {p.device for p in model.parameters()} == {"cpu"}


def test_one_graph_spans_the_host_and_two_cards():
    model = Network()
    model.hidden.to(GPU), model.output.to(OTHER_GPU)
    assert_same_weights(
        train(model, through=lambda x: plait.exp(x.to("cpu"))), train(Network(), through=plait.exp)
    )


def test_the_gradient_of_a_constant_comes_back_to_the_host():
    x = plait.tensor([1.0, 2.0])
    with plait.Graph(device=GPU):
        assert plait.grad((x * x).sum(), wrt=[x])[x].tolist() == [2, 4]


def test_a_constant_with_several_uses_is_uploaded_once(counts):
    x = plait.tensor(noise(50_000))
    with counts("uploaded bytes") as made, plait.Graph(device=GPU):
        total = (x * x + plait.tanh(x)).sum()
        gradient = plait.grad(total, wrt=[x])[x]
    assert_close(gradient, 2 * x.numpy() + 1 - np.tanh(x.numpy()) ** 2, 1e-5)
    assert not made or made["uploaded bytes"] < 2 * x.numpy().nbytes


def test_a_compiled_function_follows_its_weights():
    layer = nn.Linear(3, 4)
    function = plait.compile(lambda x: plait.tanh(layer(x))[1:])
    for device in (GPU, "cpu", GPU):
        layer.to(device)
        with plait.Graph():
            y = function(plait.tensor(noise(3)) * 2)
        assert y.device == device
        assert_close(y, np.tanh(layer(noise(3) * 2))[1:], 1e-5)


def test_an_optimizer_follows_a_model_that_moves():
    models = Network(), Network()
    for model, devices in zip(models, [("cpu", GPU, "cpu"), ("cpu",) * 3], strict=True):
        optimizer = plait.optim.Adam(model.parameters(), lr=0.1)
        for device in devices:
            train(model.to(device), optimizer)
    assert_same_weights(*models)


def test_a_checkpoint_resumes_on_any_device(tmp_path):
    first, second = Network().to(GPU), Network().to(OTHER_GPU)
    saved, loaded = (plait.optim.Adam(model.parameters(), lr=0.1) for model in (first, second))
    plait.save({"model": train(first, saved), "optimizer": saved}, tmp_path / "run.safetensors")
    plait.load({"model": second, "optimizer": loaded}, tmp_path / "run.safetensors")
    assert {p.device for p in second.parameters()} == {OTHER_GPU}
    assert_same_weights(train(second, loaded), train(first, saved))


def test_copies_and_pickles_stay_on_the_card_where_there_is_one(tmp_path):
    model = train(Network().to(GPU))
    for twin in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert {p.device for p in twin.parameters()} == {GPU}
        assert_same_weights(twin, model)
    (tmp_path / "p").write_bytes(pickle.dumps(plait.Parameter([1.0]).to(GPU)))
    source = """
        import pickle, sys, warnings
        with warnings.catch_warnings(record=True) as seen:
            p = pickle.load(open(sys.argv[1], "rb"))
        print(p.device, p.tolist(), "stay on the CPU" in str(seen[0].message))
    """
    hidden = {"CUDA_VISIBLE_DEVICES": "", "STAND_IN_CARDS": "0"}
    assert output_of(source, tmp_path / "p", **hidden) == "cpu [1.0] True"


def test_dlpack_exports_a_copy_on_the_card():
    with plait.Graph(device=GPU):
        x = plait.tensor(noise(2, 3)) * 2
    assert x.__dlpack_device__() == (2, 0)
    np.testing.assert_array_equal(np.from_dlpack(x, device="cpu"), noise(2, 3) * 2)

    class Header(ctypes.Structure):
        _fields_ = [("data", ctypes.c_uint64), *[(n, ctypes.c_int) for n in ("kind", "id", "ndim")]]

    capsule = x.__dlpack__()
    unwrap = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
    header = Header.from_address(
        unwrap(("PyCapsule_GetPointer", ctypes.pythonapi))(capsule, b"dltensor")
    )
    assert (header.kind, header.id, header.ndim) == (2, 0, 2)
    driver, found, context = (
        ctypes.CDLL("libcuda.so.1"),
        np.zeros((2, 3), np.float32),
        ctypes.c_void_p(),
    )
    stream = ctypes.c_void_p()
    driver.cuDevicePrimaryCtxRetain(ctypes.byref(context), 0)
    driver.cuCtxPushCurrent_v2(context)
    driver.cuStreamCreate(ctypes.byref(stream), 1)
    ends = map(ctypes.c_uint64, (found.ctypes.data, header.data, found.nbytes))
    assert driver.cuMemcpyAsync(*ends, stream) == driver.cuStreamSynchronize(stream) == 0
    driver.cuCtxPopCurrent_v2(ctypes.byref(context))
    np.testing.assert_array_equal(found, noise(2, 3) * 2)


@pytest.mark.parametrize("use", [lambda x, i: x[i], lambda x, i: plait.cross_entropy(x[0], i)])
def test_a_computed_index_that_is_out_of_range_spoils_only_its_own_node(use):
    x = plait.Parameter(noise(4, 4)).to(GPU)
    with plait.Graph(device=GPU):
        good, bad = (use(x * 1, plait.tensor(i) + 1) for i in (2, 10**12))
    with pytest.raises(IndexError, match="to 3, got 1000000000001"):
        bad.numpy()
    assert_close(good, use(x, 3).numpy(), 1e-6)


def test_a_graph_that_outgrows_its_pool_goes_on_in_pinned_memory():
    pool = plait.memory.Pool(max_chunk=1 << 16, limit=1 << 16, device=GPU)
    found = []
    for options in ({"pool": pool}, {}):
        x = plait.Parameter(noise(4000))
        with plait.Graph(passes=False, **options):
            y = x
            for _ in range(20):
                y = plait.tanh(y)
            found.append(plait.grad(y.sum())[x].numpy())
            if options:
                assert y.device == GPU
                assert pool.stats().fallback > 0
                assert "<svg" in pool.snapshot().to_svg()
    assert_close(*found, 1e-5)


def test_a_pool_and_its_blocks_know_their_device(tmp_path):
    pool = plait.memory.default_pool(GPU)
    assert pool is plait.memory.default_pool("cuda") and pool.device == GPU
    with pytest.raises(TypeError, match="a GPU's"):
        memoryview(pool.alloc(8))
    with pytest.raises(ValueError, match="expected a pool on cpu, got one on cuda:0"):
        plait.Graph(device="cpu", pool=pool)


def test_a_card_that_is_not_there():
    with pytest.raises(
        RuntimeError, match=r"\[Graph\] expected a GPU numbered below .* got cuda:50"
    ):
        plait.Graph(device="cuda:50")


def test_the_child_of_a_fork_is_told_to_spawn():
    source = """
        import os
        x = plait.Parameter([1.0]).to("cuda:0")
        if os.fork() == 0:
            for use in (x.numpy, lambda: x * 2, lambda: plait.Graph(device="cuda:0")):
                try:
                    use()
                except RuntimeError as error:
                    print("spawn" in str(error))
            del x
            print((plait.tensor(2.0) * 2).item())
        else:
            print(os.wait()[1], x.item())
    """
    assert output_of(source).split() == ["True", "True", "True", "4.0", "0", "1.0"]


DYNET_PROGRAM = """
    import plait.dynet as dy
    model = dy.ParameterCollection()
    words, lstm = model.add_lookup_parameters((5, 4)), dy.LSTMBuilder(1, 4, 4, model)
    output = model.add_parameters((3, 4), device="CPU")
    trainer = dy.AdamTrainer(model, 0.05)
    for step in range(6):
        dy.renew_cg()
        inputs = [words[1], dy.inputVector([1, 0, 2, 0]), words[1]]
        state = lstm.initial_state().transduce(inputs)[-1]
        moved = dy.to_device(state, "CPU")
        loss = dy.pickneglogsoftmax(output * moved, 2)
        print(loss.value())
        loss.backward()
        trainer.update()
    print(state._device, moved._device, words._device, *map(bytes.decode, dy.available_devices()))
"""


@pytest.mark.parametrize("flags", ["--dynet-gpu", "--dynet-gpus 1", "--dynet-devices CPU,GPU:0"])
def test_a_dynet_program_trains_with_each_flag(flags):
    expected = output_of(DYNET_PROGRAM, "--dynet-seed", "1").splitlines()
    found = output_of(DYNET_PROGRAM, *flags.split(), "--dynet-seed", "1").splitlines()
    assert (found.pop(), expected.pop()) == ("1 0 1 GPU:0 CPU", "0 0 0 CPU")
    assert_close(np.array(found, float), np.array(expected, float), 1e-3)


@pytest.mark.parametrize("weights", ["int8", "int4"])
def test_a_format_that_has_no_kernel_is_refused_by_name(weights):
    with pytest.raises(ValueError, match=f"got {weights} ones, which run only on the CPU"):
        plait.quantize(nn.Linear(8, 8), weights=weights).to(GPU)

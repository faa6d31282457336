import copy
import gc
import pickle
import weakref

import numpy as np
import pytest
from closeness import assert_close

import plait
from plait import nn

torch = pytest.importorskip("torch")
TREES = [(0, (1, 2)), 3, ((4, 0), (2, 1))]


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


class Composer(nn.Module):
    def __init__(self):
        self.join, self.unused = nn.Linear(8, 4), nn.Linear(2, 3)

    def __call__(self, leaves, tree):
        if isinstance(tree, int):
            return leaves[tree]
        return plait.tanh(self.join(plait.concat([self(leaves, child) for child in tree])))


class TorchComposer(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.join, self.unused = torch.nn.Linear(8, 4), torch.nn.Linear(2, 3)

    def forward(self, leaves, trees):
        return torch.stack([self.one(leaves, tree) for tree in trees])

    def one(self, leaves, tree):
        if isinstance(tree, int):
            return leaves[tree]
        return self.join(torch.cat([self.one(leaves, child) for child in tree])).tanh()


def all_trees(model, leaves, trees):
    return plait.stack([model(leaves, tree) for tree in trees])


def twins():
    ours, theirs = Composer(), TorchComposer()
    plait.torch.load_state(ours, theirs)
    return ours, theirs


def values(tensor):
    return tensor.detach().numpy()


@pytest.mark.parametrize("fused", [False, True])
def test_a_wrapped_model_trains_as_pure_pytorch_does(fused):
    ours, theirs = twins()
    start, outer = ours.state_dict(), [torch.nn.Linear(3, 4), torch.nn.Linear(4, 2)]
    inputs, results = torch.randn(5, 3), []
    for middle in plait.torch.wrap(ours, all_trees), theirs:
        below, _, above = model = torch.nn.ModuleList(
            [copy.deepcopy(outer[0]), middle, copy.deepcopy(outer[1])]
        )
        optimizer = torch.optim.AdamW(model.parameters(), lr=0.05, fused=fused)
        for _ in range(8):
            optimizer.zero_grad()
            above(middle(below(inputs), TREES)).square().sum().backward()
            optimizer.step()
        results.append([values(below.weight.grad), values(middle.join.bias.grad)])
        assert middle.unused.weight.grad is None
    for got, expected in zip(*results, strict=True):
        assert_close(got, expected, 1e-4)
    assert_close(ours.join.weight, values(theirs.join.weight).T, 1e-4)  # With the last step.
    assert not np.allclose(start["join.weight"], ours.join.weight)


def test_a_pytorch_output_feeds_a_plait_loss():
    ours, theirs = twins()
    below, inputs = torch.nn.Linear(3, 4).double(), torch.randn(5, 3).double()
    theirs(below(inputs).float(), TREES).sum().backward()
    expected = below.weight.grad
    below.zero_grad()
    with plait.Graph():
        plait.torch.from_torch(below(inputs))  # One that is never used does no harm.
        leaves = plait.torch.from_torch(below(inputs))
        gradients = plait.grad(all_trees(ours, leaves, TREES).sum())
    assert_close(below.weight.grad, expected)
    assert_close(gradients[ours.join.weight], theirs.join.weight.grad.T)
    with pytest.raises(RuntimeError, match="expected a current graph"):
        plait.torch.from_torch(below(inputs))


def test_nested_arguments_and_results_of_every_kind():
    def forward(model, pair, *, rows):
        y = model(pair["x"][rows])
        return {"y": [y, y.argmax(-1)], "bias": model.bias, "x": pair["x"], "name": pair["name"]}

    wrapped, x = plait.torch.wrap(nn.Linear(3, 2), forward), torch.randn(4, 3, requires_grad=True)
    result = wrapped({"x": x, "name": "a"}, rows=torch.tensor([2, 0]))
    assert result["name"] == "a"
    assert torch.equal(result["y"][1], result["y"][0].argmax(-1))
    (result["bias"].sum() + 2 * result["x"].sum()).backward()
    assert_close(wrapped.bias.grad, np.ones(2))
    assert_close(x.grad, np.full((4, 3), 2))


def test_it_follows_pytorchs_modes_and_seed():
    wrapped, x = plait.torch.wrap(nn.Dropout()), torch.ones(100)
    first, second = wrapped(x), wrapped(x)
    torch.manual_seed(0)
    assert torch.equal(wrapped(x), first) and not torch.equal(first, second)
    assert torch.equal(wrapped.eval()(x), x)
    with torch.no_grad():
        assert not plait.torch.wrap(nn.Linear(100, 1))(x).requires_grad


def test_either_side_may_replace_or_freeze_the_weights():
    layer, x = nn.Linear(2, 2, bias=False), torch.eye(2)
    wrapped = plait.torch.wrap(layer)
    layer.weight.assign(np.full((2, 2), 5))
    assert next(torch.nn.Sequential(wrapped).parameters()).sum() == 20
    layer.weight.assign(np.full((2, 2), 6))
    assert wrapped.weight.sum() == 24
    layer.weight.assign(np.full((2, 2), 1))
    assert_close(wrapped.state_dict()["weight"], np.full((2, 2), 1))
    wrapped.load_state_dict({"weight": torch.full((2, 2), 2.0)})
    assert_close(layer.weight, np.full((2, 2), 2))
    wrapped.weight.data = torch.full((2, 2), 3.0)
    for one in copy.deepcopy(wrapped), pickle.loads(pickle.dumps(wrapped)), wrapped:
        assert_close(values(one(x)), np.full((2, 2), 3))
        one.weight.data += 1
        assert_close(values(one(x)), np.full((2, 2), 4))
    layer.freeze()
    assert not wrapped(x).requires_grad
    wrapped.requires_grad_(True)(x).sum().backward()
    assert_close(wrapped.weight.grad, np.ones((2, 2)))
    with pytest.raises(TypeError, match="to stay float32"):
        wrapped.double()(x)


def test_second_order_gradients_are_refused():
    x = torch.ones(2, requires_grad=True)
    output = plait.torch.wrap(plait.nn.Linear(2, 1))(x).sum()
    with pytest.raises(RuntimeError, match="create_graph"):
        torch.autograd.grad(output, x, create_graph=True)


def test_a_step_before_the_backward_pass_raises():
    wrapped = plait.torch.wrap(nn.Linear(2, 2))
    loss = wrapped(torch.ones(2)).sum()
    with torch.no_grad():
        wrapped.weight += 1
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_the_backward_pass_frees_the_graph():
    graphs = []

    def forward(model, x):
        graphs.append(weakref.ref(model(x).graph))
        return model(x)

    loss = plait.torch.wrap(nn.Linear(2, 2), forward)(torch.ones(2)).sum()
    loss.backward(retain_graph=True)
    assert graphs[0]() is not None
    loss.backward()
    gc.collect()
    assert graphs[0]() is None


def first(layer, x):
    return layer(x)[0]


def call(layer, x):
    return layer(x)


LAYERS = {
    "linear": (lambda: nn.Linear(6, 6), lambda: torch.nn.Linear(6, 6), call, call),
    "no bias": (lambda: nn.Linear(6, 2), lambda: torch.nn.Linear(6, 2, False), call, call),
    "rms norm": (lambda: nn.RMSNorm(6), lambda: torch.nn.RMSNorm(6, 1e-6), call, call),
    "norm": (lambda: nn.LayerNorm(6), lambda: torch.nn.LayerNorm(6), call, call),
    "lstm cell": (lambda: nn.LSTMCell(6, 6), lambda: torch.nn.LSTMCell(6, 6), first, first),
    "gru cell": (lambda: nn.GRUCell(6, 6), lambda: torch.nn.GRUCell(6, 6), call, call),
    "lstm": (
        lambda: nn.LSTM(6, 3, 2, bidirectional=True),
        lambda: torch.nn.LSTM(6, 3, 2, bidirectional=True),
        first,
        first,
    ),
    "gru": (lambda: nn.GRU(6, 3, 2), lambda: torch.nn.GRU(6, 3, 2, bias=False), first, first),
    "convolution": (
        lambda: nn.Conv1d(6, 4, 3, dilation=2),
        lambda: torch.nn.Conv1d(6, 4, 3, dilation=2, padding="same"),
        call,
        lambda layer, x: layer(x.T).T,
    ),
    "image convolution": (
        lambda: nn.Conv2d(2, 4, (3, 2), padding=0),
        lambda: torch.nn.Conv2d(2, 4, (3, 2)),
        lambda layer, x: layer(x.reshape(5, 3, 2)),
        lambda layer, x: layer(x.reshape(5, 3, 2).permute(2, 0, 1)).permute(1, 2, 0),
    ),
    "bilinear": (
        lambda: nn.Bilinear(6, 4, 3),
        lambda: torch.nn.Bilinear(6, 4, 3),
        *[lambda layer, x: layer(x, x[:, :4])] * 2,
    ),
    "attention": (
        lambda: nn.MultiHeadAttention(6, 2),
        lambda: torch.nn.MultiheadAttention(6, 2),
        call,
        lambda layer, x: layer(x, x, x)[0],
    ),
    "narrower memory": (
        lambda: nn.MultiHeadAttention(6, 2, memory_width=4),
        lambda: torch.nn.MultiheadAttention(6, 2, kdim=4, vdim=4),
        lambda layer, x: layer(x, x[:, :4]),
        lambda layer, x: layer(x, x[:, :4], x[:, :4])[0],
    ),
    "encoder layer": (
        lambda: nn.TransformerEncoderLayer(6, 2, 6, norm_first=True),
        lambda: torch.nn.TransformerEncoderLayer(6, 2, 6, activation="gelu", norm_first=True),
        call,
        call,
    ),
}


@pytest.mark.parametrize("name", LAYERS)
def test_a_loaded_layer_computes_what_pytorchs_does(name):
    make_ours, make_theirs, run_ours, run_theirs = LAYERS[name]
    theirs, x = make_theirs().eval(), torch.randn(5, 6)
    for parameter in theirs.parameters():
        torch.nn.init.normal_(parameter, std=0.4)
    arrays = {f"part.{key}": array.numpy() for key, array in theirs.state_dict().items()}
    for source, prefix in (theirs, ""), (arrays | {"other": 0}, "part"):
        plait.torch.load_state(ours := make_ours(), source, prefix=prefix)
        assert_close(run_ours(ours, plait.tensor(x.numpy())), values(run_theirs(theirs, x)), 1e-5)


@pytest.mark.parametrize(
    ("ours", "theirs", "complaint"),
    [
        (nn.LSTM(3, 3), torch.nn.GRU(3, 3).state_dict(), "shape"),
        (nn.RMSNorm(3), torch.nn.RMSNorm(3), "eps=1.19"),
        (nn.LayerNorm(3), torch.nn.RMSNorm(3, 1e-5), "PyTorch's LayerNorm .* got RMSNorm"),
        (nn.Conv1d(2, 2, 3, padding=0), torch.nn.ConvTranspose1d(2, 2, 3), "got ConvTranspose1d"),
        (nn.Conv1d(2, 4, 3), torch.nn.Conv1d(2, 4, 3), "padding=0"),
        (nn.Conv2d(2, 4, 3), torch.nn.Conv2d(2, 4, 3, padding=(1, 2)), r"padding=\(1, 2\)"),
        (nn.MaxPool2d(2), torch.nn.MaxPool2d(2, ceil_mode=True), "ceil_mode"),
        (nn.Embedding(2, 2), torch.nn.Embedding(2, 2, max_norm=1), "max_norm"),
        (
            nn.TransformerEncoderLayer(6, 2, 8),
            torch.nn.TransformerEncoderLayer(6, 2, 8, activation=torch.nn.GELU("tanh")),
            "activation=GELU",
        ),
        (nn.LSTM(3, 3), torch.nn.LSTM(3, 3, 2), "_l1"),
        (nn.LSTM(3, 3, 2), torch.nn.LSTM(3, 3), "expected weight_ih_l1"),
        (nn.Linear(3, 3, bias=False), torch.nn.Linear(3, 3), "bias"),
        (nn.Conv1d(2, 4, 3), torch.nn.Conv1d(3, 4, 2).state_dict(), r"shape \(4, 2, 3\)"),
        (nn.MultiHeadAttention(6, 2), torch.nn.MultiheadAttention(6, 3), "heads=3"),
        (nn.TransformerEncoderLayer(6, 2, 8), torch.nn.TransformerEncoderLayer(6, 2, 8), "relu"),
    ],
)
def test_a_layer_that_differs_is_refused_and_left_alone(ours, theirs, complaint):
    before = ours.state_dict()
    with pytest.raises(ValueError, match=complaint):
        plait.torch.load_state(ours, theirs)
    assert all((now == before[name]).all() for name, now in ours.state_dict().items())


def test_a_square_weight_straight_from_pytorch_is_refused(tmp_path):
    layer, state = nn.Linear(3, 3), torch.nn.Linear(3, 3).state_dict()
    with pytest.raises(ValueError, match=r"plait\.torch\.load_state"):
        layer.load_state_dict(state)
    for metadata in {"format": "pt"}, None:
        pytest.importorskip("safetensors.torch").save_file(state, tmp_path / "file", metadata)
        for target in layer, plait.torch.wrap(layer):
            with pytest.raises(ValueError, match=r"plait\.torch\.load_state"):
                plait.load(target, tmp_path / "file")
    with pytest.raises(ValueError, match=r"plait\.torch\.load_state"):
        plait.torch.wrap(layer).load_state_dict(state)


def test_a_square_weight_loads_where_its_layout_is_known(tmp_path):
    def made(*outputs):
        model = nn.Module()
        model.layers = [nn.Linear(3, count) for count in outputs]
        return model, plait.torch.wrap(model, lambda model: None)

    (saved, wrapper), (loaded, target) = made(3), made(3)
    holder, other_holder = nn.Module(), nn.Module()
    holder.part, other_holder.part = torch.nn.Sequential(wrapper), torch.nn.Sequential(target)
    for source, into in (wrapper, target), (holder, other_holder):
        saved.layers[0].weight.assign(saved.layers[0].weight.numpy() + 1)
        plait.save(source, tmp_path / "ours")
        plait.load(into, tmp_path / "ours")
        assert_close(loaded.layers[0].weight, saved.layers[0].weight)
    # The shape of an oblong matrix shows the layout of the square ones beside it.
    (saved, wrapper), (first, _), (second, target) = made(3, 2), made(3, 2), made(3, 2)
    pytest.importorskip("safetensors.numpy").save_file(saved.state_dict(), tmp_path / "theirs")
    plait.load(first, tmp_path / "theirs")
    target.load_state_dict(dict(wrapper.state_dict()))
    for model in first, second:
        assert_close(model.layers[0].weight, saved.layers[0].weight)


@pytest.mark.parametrize("load", [nn.Module.load_state_dict, plait.torch.load_state])
def test_a_wrappers_state_is_known_to_have_plaits_layout(load):
    saved, loaded = nn.Linear(3, 3), nn.Linear(3, 3)
    load(loaded, plait.torch.wrap(saved).state_dict())
    assert_close(loaded.weight, saved.weight)


def test_a_layer_inside_a_subclass_of_a_layer_is_converted_too():
    ours, theirs = nn.Linear(3, 3), torch.nn.Linear(3, 3)
    ours.adapter, theirs.adapter = nn.Linear(3, 3), torch.nn.Linear(3, 3)
    plait.torch.load_state(plait.compile(ours), theirs)
    assert_close(ours.adapter.weight, values(theirs.adapter.weight).T)


def test_two_wrappers_of_one_model_train_the_same_weights():
    ours, theirs = nn.Linear(3, 2), torch.nn.Linear(3, 2)
    plait.torch.load_state(ours, theirs)
    x, start = torch.randn(4, 3), ours.state_dict()
    wrappers = plait.torch.wrap(ours), plait.torch.wrap(ours)
    ours.load_state_dict({name: 0 * array for name, array in start.items()})
    wrappers[0](x)
    ours.load_state_dict(start)
    for first, second in wrappers, (theirs, theirs):
        optimizer = torch.optim.Adam(torch.nn.ModuleList([first, second]).parameters(), lr=0.1)
        for _ in range(3):
            optimizer.zero_grad()
            (second(x).sin() + first(x).square()).sum().backward()
            second(x)
            optimizer.step()
    assert_close(ours.weight, values(theirs.weight).T)


@pytest.mark.parametrize("weights", ["bfloat16", "int8", "int4"])
def test_pytorchs_state_has_the_whole_model(weights):
    def made():
        model = nn.Module()
        model.table = nn.Embedding.from_vectors([[1.0] * 8, None], freeze=True)
        model.layers = [plait.quantize(nn.Linear(8, 8), weights=weights), nn.Linear(8, 1)]
        run = lambda model, word: model.layers[1](model.layers[0](model.table(word)))  # noqa: E731
        return torch.nn.Sequential(plait.torch.wrap(model, run))

    saved, loaded = made(), made()
    loaded.load_state_dict(state := saved.state_dict())
    assert torch.equal(loaded(1), saved(1))
    del state["0.layers.0.weight"]
    with pytest.raises(RuntimeError, match=r"Missing key.*0\.layers\.0\.weight"):
        loaded.load_state_dict(state)


def test_a_pytorch_module_can_be_part_of_a_checkpoint(tmp_path):
    saved, loaded = torch.nn.BatchNorm1d(2), torch.nn.BatchNorm1d(2)
    saved(torch.randn(5, 2))
    plait.save({"norm": saved}, tmp_path / "file")
    plait.load({"norm": loaded}, tmp_path / "file")
    torch.testing.assert_close(loaded.state_dict(), saved.state_dict())


def test_wrappers_of_one_model_agree_on_freezing_and_on_replaced_weights():
    ours, x = nn.Linear(2, 1), torch.ones(2)
    plait.torch.wrap(ours).double()
    first, second = both = torch.nn.ModuleList([plait.torch.wrap(ours) for _ in range(2)])
    ours.freeze(), first(x), ours.unfreeze(), second(x)
    assert ours.weight.requires_grad and len(list(both.parameters())) == 2
    both.load_state_dict({n: torch.ones_like(w) for n, w in both.state_dict().items()}, assign=True)
    (first(x) + second(x)).backward()
    torch.optim.SGD(both.parameters(), lr=0.25).step()
    assert first(x).item() == 1.5


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_gives_the_same_gradients(reentrant):
    from torch.utils.checkpoint import checkpoint

    forward = lambda layer, x: plait.dropout(plait.tanh(layer(x)))  # noqa: E731
    wrapped, results = plait.torch.wrap(plait.compile(nn.Linear(3, 3)), forward), []
    block = torch.nn.Sequential(wrapped, torch.nn.Tanh(), wrapped)
    for run in block, lambda x: checkpoint(block, x, use_reentrant=reentrant):
        torch.manual_seed(0), block.zero_grad()
        run(x := torch.ones(8, 3, requires_grad=True)).square().sum().backward()
        results.append([x.grad, wrapped.weight.grad])
    assert results[0][0].any()
    torch.testing.assert_close(*results)


def test_a_hook_that_copies_what_is_saved_is_refused():
    with torch.autograd.graph.saved_tensors_hooks(torch.clone, lambda x: x):
        loss = plait.torch.wrap(nn.Linear(2, 1))(torch.ones(2))
    with pytest.raises(RuntimeError, match="outside saved_tensors_hooks"):
        loss.backward()


def test_functional_call_lends_weights_for_one_call():
    layer = nn.Linear(2, 2, bias=False)
    wrapped, start = plait.torch.wrap(layer), layer.state_dict()["weight"]
    x = torch.eye(2, requires_grad=True)
    output = torch.func.functional_call(wrapped, {"weight": 3 * wrapped.weight}, (x,))
    assert_close(values(output), 3 * start)
    assert_close(layer.weight, start)
    output.sum().backward()
    assert_close(x.grad, np.tile(3 * start.sum(1), (2, 1)))
    torch.optim.SGD(wrapped.parameters(), lr=1).step()
    assert_close(layer.weight, start - 3)
    other = plait.torch.wrap(nn.Linear(2, 2, bias=False))
    torch.func.functional_call(wrapped, dict(other.named_parameters()), (x,)).sum().backward()
    assert_close(other.weight.grad, np.ones((2, 2)))
    assert_close(values(wrapped(x)), start - 3)


def test_both_sides_follow_data_that_is_swapped_out_and_back():
    layer = nn.Linear(2, 2, bias=False)
    wrapped = plait.torch.wrap(layer)
    layer.weight.assign(np.ones((2, 2)))
    own, average = wrapped.weight.data, torch.zeros(2, 2)
    for data in average, own:
        wrapped.weight.data = data
        assert_close(layer.weight, data)
        assert_close(values(wrapped(torch.eye(2))), data)
    assert own.all() and not average.any()


def test_training_goes_on_after_inference_mode():
    layer, x = nn.Linear(2, 1), torch.ones(2)
    with torch.inference_mode():
        wrapped = plait.torch.wrap(layer)
        layer.bias.assign([5])
        wrapped(x)
    wrapped(x).backward()
    torch.optim.SGD(wrapped.parameters(), lr=1).step()
    assert layer.bias.item() == 4


def test_each_loss_reaches_just_the_networks_that_it_depends_on():
    trunk, first, second = (torch.nn.Linear(2, 2) for _ in range(3))
    hidden = trunk(torch.ones(2)).tanh()
    outputs = [first(hidden), second(hidden)]
    (expected,) = torch.autograd.grad(sum(outputs).sum(), trunk.weight, retain_graph=True)
    with plait.Graph():
        losses = [plait.torch.from_torch(output).sum() for output in outputs]
        outputs[0] *= 0  # This comes too late to count.
        plait.grad(losses[0])
        assert second.weight.grad is None
        plait.vjp(losses[1], 1)
    assert_close(trunk.weight.grad, expected)
    with plait.Graph(), pytest.raises(RuntimeError, match="one graph"):
        losses[0] + plait.torch.from_torch(trunk.bias)


def test_a_step_frees_pytorchs_half_of_the_graph():
    layer, x = nn.Linear(2, 1), torch.ones(2, requires_grad=True)
    kept = weakref.ref(x)
    with plait.Graph():
        loss = layer(plait.torch.from_torch(x))
        del x
        plait.optim.SGD(layer.parameters()).step(plait.grad(loss))
    assert kept() is None


def test_a_wrapper_passes_gradients_to_just_the_tensors_that_it_used():
    scale, used, unused = (torch.ones(1, requires_grad=True) for _ in range(3))
    wrapped = plait.torch.wrap(nn.Module(), lambda _, a, b: 2 * a * plait.torch.from_torch(scale))
    found = torch.autograd.grad(wrapped(used, unused), [scale, used, unused], allow_unused=True)
    assert found == (2, 2, None)


def test_a_layer_that_is_replaced_after_wrapping_is_refused():
    model = Composer()
    wrapped = plait.torch.wrap(model, all_trees)
    model.join = nn.Linear(8, 4)
    with pytest.raises(RuntimeError, match="wrap the model again"):
        wrapped(torch.ones(5, 4), TREES).sum().backward()


def test_a_compiled_function_follows_a_tensor_from_pytorch():
    scale = torch.ones(1, requires_grad=True)
    function = plait.compile(lambda x: (x * plait.torch.from_torch(scale)).sum())
    for step in range(1, 4):
        with plait.Graph():
            plait.grad(loss := function(plait.ones(1)))
        assert loss.item() == scale.grad.item() == step
        scale.data += 1


class Mixed(nn.Module):
    def __init__(self, width=3):
        self.head = nn.Linear(3, 2)
        self.parts = [torch.nn.Sequential(torch.nn.Linear(2, width), torch.nn.BatchNorm1d(width))]
        self.scale = torch.nn.Parameter(torch.rand(2, dtype=torch.bfloat16))


def test_pytorchs_parts_of_a_module_are_saved_and_loaded(tmp_path):
    saved, loaded, narrow = Mixed(), Mixed(), Mixed(width=1)
    saved.parts[0](torch.rand(4, 2))
    theirs = saved.parts[0].state_dict()
    names = {"head.weight", "head.bias", "scale", *(f"parts.0.{name}" for name in theirs)}
    assert saved.state_dict().keys() == names
    plait.save({"model": saved}, tmp_path / "model")
    plait.load({"model": loaded}, tmp_path / "model")
    torch.testing.assert_close(loaded.parts[0].state_dict(), theirs)
    assert torch.equal(loaded.scale, saved.scale)

    with pytest.raises(ValueError, match=r"expected parts.0.0.weight of shape \(1, 2\)"):
        narrow.load_state_dict(saved.state_dict())
    assert not torch.equal(narrow.scale, saved.scale)


def test_a_layer_may_refer_to_the_pytorch_model_around_it():
    layer = nn.Linear(2, 2)
    layer.outer = torch.nn.Sequential(torch.nn.Linear(2, 2), plait.torch.wrap(layer))
    assert list(layer.state_dict()) == ["weight", "bias"]
    assert len(layer.outer.state_dict()) == 4

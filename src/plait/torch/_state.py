"""The weights of PyTorch's layers, transposed and reordered for plait's."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from plait import nn
from plait._base import Array, as_array, describe
from plait.nn.internal import modules_of, unwrapped
from plait.saving import LoadReport
from plait.saving.internal import prefixes_in_plait_layout
from plait.torch._settings import compare_settings

_State = dict[str, Array]


def load_state(
    model: nn.Module, source: Any, *, prefix: str = "", strict: bool = True
) -> LoadReport:
    """Load the weights of a PyTorch module into a plait module whose parts have the same names.

    It transposes and reorders those of linear, convolutional, recurrent and attention layers.
    Others, such as those of `Embedding`, load as they are. All the weights are replaced, or none.

    Args:
        source: A `torch.nn.Module`, or its `state_dict()`, whose values may be NumPy's arrays. With
            a module, the layers' kinds and settings are compared too.
        prefix: Only the names that start with this, such as `"encoder."`, are loaded.
        strict: As for `Module.load_state_dict`.
    """
    if not isinstance(unwrapped(model), nn.Module):
        raise TypeError(f"[load_state] expected a plait.nn.Module, got {describe(model)}")
    twins = {}
    if hasattr(source, "named_modules"):
        twins, source = dict(source.named_modules(remove_duplicate=False)), source.state_dict()
    if not isinstance(source, Mapping):
        raise TypeError(
            f"[load_state] expected a torch.nn.Module or its state_dict(), got {describe(source)}"
        )
    prefix = prefix and prefix.removesuffix(".") + "."
    rest = {n.removeprefix(prefix): _array(v) for n, v in source.items() if n.startswith(prefix)}
    converted: _State = {}
    wrapped = prefixes_in_plait_layout(source)
    outer: tuple[str, ...] = ()  # Layers whose own parts have been converted with them.
    for path, layer in modules_of(model):
        start = path and f"{path}."
        convert = next((how for kind, how in _CONVERSIONS.items() if isinstance(layer, kind)), None)
        is_done = start.startswith(outer) and not any(name.startswith(start) for name in rest)
        if is_done or (prefix + start).startswith(wrapped):
            continue
        if (twin := twins.get((prefix + start).removesuffix("."))) is not None:
            compare_settings(path or "the layer", layer, twin)
        if convert is None:
            continue
        outer += (start,)
        try:
            converted |= _under(start, convert(layer, _Reader(rest, start)))
        except KeyError as missing:
            if strict:
                raise ValueError(
                    f"[load_state] expected {prefix}{missing.args[0]} in PyTorch's state, which "
                    f"has {', '.join(list(source)[:5]) or 'nothing'}"
                ) from None
    return model.load_state_dict(rest | converted, strict=strict)


def _array(value: Any) -> Array:
    if hasattr(value, "detach"):
        value = value.detach().cpu()
        value = (value.float() if value.is_floating_point() else value).numpy()
    # Those of a wrapped model's narrow weights.
    is_codes = isinstance(value, np.ndarray) and value.dtype in (np.int8, np.uint8, np.uint16)
    return np.asarray(value) if is_codes else as_array("load_state", value, np.float32)


def _under(start: str, state: _State) -> _State:
    return {start + name: array for name, array in state.items()}


class _Reader:
    """Takes the arrays of one of PyTorch's layers out of a state."""

    def __init__(self, state: _State, start: str) -> None:
        self._state, self._start = state, start

    def __contains__(self, name: str) -> bool:
        return self._start + name in self._state

    def take(self, name: str) -> Array:
        return self._state.pop(self._start + name)

    def shaped(self, name: str, shape: tuple[int, ...]) -> Array:
        """For a weight that will be flattened, after which other shapes would seem to fit."""
        if (array := self.take(name)).shape != shape:
            raise ValueError(
                f"[load_state] expected {self._start}{name} of shape {shape}, got {array.shape}"
            )
        return array

    def bias(self, name: str, length: int) -> Array:
        """Zeros stand for the bias of a layer that has none."""
        return self.take(name) if name in self else np.zeros(length, np.float32)

    def part(self, name: str) -> "_Reader":
        return _Reader(self._state, f"{self._start}{name}.")


def _with_bias(layer: Any, read: _Reader, weight: Array) -> _State:
    bias = {} if layer.bias is None else {"bias": read.bias("bias", layer.bias.size)}
    return {"weight": weight, **bias}


def _linear(layer: nn.Linear, read: _Reader) -> _State:
    return _with_bias(layer, read, read.take("weight").T)


def _layer_norm(layer: nn.LayerNorm, read: _Reader) -> _State:
    return _with_bias(layer, read, read.take("weight"))


def _convolution(layer: nn.Conv1d, read: _Reader) -> _State:
    (rows, outputs), inputs = layer.weight.shape, layer._zero.size
    weight = read.shaped("weight", (outputs, inputs, rows // inputs))
    return _with_bias(layer, read, weight.T.reshape(rows, outputs))


def _image_convolution(layer: nn.Conv2d, read: _Reader) -> _State:
    rows, outputs = layer.weight.shape
    weight = read.shaped("weight", (outputs, layer._inputs, *layer._window))
    return _with_bias(layer, read, weight.transpose(2, 3, 1, 0).reshape(rows, outputs))


def _bilinear(layer: nn.Bilinear, read: _Reader) -> _State:
    left, columns = layer.weight.shape
    weight = read.shaped("weight", (columns // layer._right, left, layer._right))
    return _with_bias(layer, read, weight.transpose(1, 0, 2).reshape(left, columns))


def _cell(cell: nn.LSTMCell | nn.GRUCell, read: _Reader, suffix: str = "") -> _State:
    state = {
        "input_weight": read.take(f"weight_ih{suffix}").T,
        "state_weight": read.take(f"weight_hh{suffix}").T,
    }
    gates = state["input_weight"].shape[-1]
    biases = read.bias(f"bias_ih{suffix}", gates), read.bias(f"bias_hh{suffix}", gates)
    if isinstance(cell, nn.GRUCell):
        return state | {"input_bias": biases[0], "state_bias": biases[1]}
    state["bias"] = biases[0] + biases[1]
    # PyTorch has the candidate before the output gate, and plait has it after.
    first, second, candidate, output = np.array_split(np.arange(gates), 4)
    order = np.concatenate([first, second, output, candidate])
    return {name: array[..., order] for name, array in state.items()}


def _recurrent(layer: nn.LSTM | nn.GRU, read: _Reader) -> _State:
    state: _State = {}
    cells: list[Any] = layer.cells
    for number, cell in enumerate(cells):
        depth, backward = divmod(number, layer._directions)
        state |= _under(f"cells.{number}.", _cell(cell, read, f"_l{depth}" + "_reverse" * backward))
    return state


def _attention(layer: nn.MultiHeadAttention, read: _Reader) -> _State:
    if "q_proj_weight" in read:
        weights = [read.take(f"{letter}_proj_weight") for letter in "qkv"]
    else:
        weights = np.array_split(read.take("in_proj_weight"), 3)
    biases = np.array_split(read.bias("in_proj_bias", 3 * layer._width), 3)
    state = _under("output.", _linear(layer.output, read.part("out_proj")))
    for name, weight, bias in zip(["query", "key", "value"], weights, biases, strict=True):
        state |= {f"{name}.weight": weight.T, f"{name}.bias": bias}
    return state


def _encoder_layer(layer: nn.TransformerEncoderLayer, read: _Reader) -> _State:
    return {
        **_under("attention.", _attention(layer.attention, read.part("self_attn"))),
        **_under("attention_norm.", _layer_norm(layer.attention_norm, read.part("norm1"))),
        **_under("expand.", _linear(layer.expand, read.part("linear1"))),
        **_under("contract.", _linear(layer.contract, read.part("linear2"))),
        **_under("feedforward_norm.", _layer_norm(layer.feedforward_norm, read.part("norm2"))),
    }


_CONVERSIONS: dict[type, Callable[[Any, _Reader], _State]] = {
    nn.Linear: _linear,
    nn.LayerNorm: _layer_norm,
    nn.Conv1d: _convolution,
    nn.Conv2d: _image_convolution,
    nn.Bilinear: _bilinear,
    nn.LSTMCell: _cell,
    nn.GRUCell: _cell,
    nn.LSTM: _recurrent,
    nn.GRU: _recurrent,
    nn.MultiHeadAttention: _attention,
    nn.TransformerEncoderLayer: _encoder_layer,
}

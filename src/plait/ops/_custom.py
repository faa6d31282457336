"""Operations written in NumPy."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from plait import _core
from plait._base import DTYPES, FLOAT32, Array, as_array, describe, dtype_number
from plait.engine import Tensor
from plait.engine.internal import as_shape, as_tensor, frontend

_Types = tuple[tuple[tuple[int, ...], int], ...]
_Settings = tuple[tuple[str, type, Any], ...]


def custom_op(
    forward: Callable[..., Any],
    backward: Callable[..., Any] | None = None,
    *,
    shape: Callable[..., Sequence[int]] | None = None,
    name: str | None = None,
    vjp: Callable[..., Any] | None = None,
) -> Callable[..., Tensor]:
    """An operation from two NumPy functions, which batches like any other.

    Both work on a whole batch: every array has one more axis, in front, than its tensor.
    Keyword arguments of a call are settings. They must be hashable, and go to all three functions.

        cube = plait.custom_op(lambda x: x**3, lambda gradient, output, x: 3 * x**2 * gradient)

    Args:
        forward: `forward(*inputs)` gives the output.
        backward: `backward(gradient, output, *inputs)` gives the input's gradient, or a tuple with
            an array or None for each input. Without it, a gradient that reaches it raises.
        shape: `shape(*shapes)` gives the float32 output's shape, for one example. Without it,
            `forward` is tried once on made-up inputs, for each new combination of shapes.
        name: What errors call the operation.
        vjp: For `create_graph=True`, which raises without it. It is as `backward`, but takes and
            gives one example's tensors, and is written in plait's operations.
    """
    functions = {"forward": forward, "backward": backward, "shape": shape, "vjp": vjp}
    for role, function in functions.items():
        if not callable(function) and (role == "forward" or function is not None):
            raise TypeError(
                f"[custom_op] expected {role} to be a function, got {describe(function)}"
            )
    label = name or getattr(forward, "__name__", "<lambda>").replace("<lambda>", "custom_op")
    return CustomOperation(frontend, str(label), forward, backward, shape, vjp)


class CustomOperation:
    """Keeps one primitive for each combination of operand types and settings."""

    def __init__(
        self,
        frontend: "_core.Frontend[Any]",
        name: str,
        forward: Callable[..., Any],
        backward: Callable[..., Any] | None,
        shape: Callable[..., Sequence[int]] | None = None,
        vjp: Callable[..., Any] | None = None,
    ) -> None:
        self._definition = frontend, name, forward, backward, shape, vjp
        self._specialised = functools.lru_cache(1024)(
            functools.partial(_specialise, *self._definition)
        )

    def __call__(self, *inputs: Any, **settings: Any) -> Any:
        name = self._definition[1]
        operands = [x if isinstance(x, _core.Handle) else as_tensor(name, x) for x in inputs]
        types = tuple([(x._shape, x._dtype) for x in operands])
        return self._specialised(types, _hashable(name, settings) if settings else ())(*operands)

    def __reduce__(self) -> tuple[Any, ...]:
        _, name, forward, backward, shape, vjp = self._definition
        return functools.partial(custom_op, shape=shape, name=name, vjp=vjp), (forward, backward)


def _hashable(name: str, settings: dict[str, Any]) -> _Settings:
    """With their types, since 1, 1.0 and True are equal and need not mean the same."""
    for key, value in settings.items():
        try:
            hash(value)
        except TypeError:
            raise TypeError(
                f"[{name}] expected {key} to be hashable, got {describe(value)}; "
                "pass an array by position, as an input"
            ) from None
    return tuple((key, type(value), value) for key, value in settings.items())


def _specialise(
    frontend: "_core.Frontend[Any]",
    name: str,
    forward: Callable[..., Any],
    backward: Callable[..., Any] | None,
    shape: Callable[..., Sequence[int]] | None,
    vjp: Callable[..., Any] | None,
    types: _Types,
    settings: _Settings,
) -> "_core.Operation[Any]":
    keywords = {key: value for key, _, value in settings}
    forward = functools.partial(forward, **keywords)
    if shape is None:
        result_shape, dtype = _try_out(name, forward, types)
    else:
        given = shape(*[operand_shape for operand_shape, _ in types], **keywords)
        result_shape, dtype = as_shape(name, given), FLOAT32
    backward = backward and functools.partial(backward, **keywords)
    vjp = vjp and functools.partial(vjp, **keywords)
    return frontend.custom(name, result_shape, dtype, _Rule(name, dtype, forward, backward, vjp))


def _try_out(name: str, forward: Callable[..., Any], types: _Types) -> tuple[tuple[int, ...], int]:
    """The output's shape and dtype. Floats are ones, and integers zeros, which fit any axis."""
    inputs = [np.full((1, *shape), dtype == FLOAT32, DTYPES[dtype]) for shape, dtype in types]
    try:
        with np.errstate(all="ignore"):
            output = as_array(name, forward(*inputs))
    except Exception as error:
        error.add_note(
            f"[{name}] was tried on made-up inputs to learn its shape; shape= avoids that"
        )
        raise
    if output.shape[:1] != (1,):
        raise ValueError(
            f"[{name}] expected forward to keep the batch as its first axis, "
            f"got shape {output.shape} for a batch of 1"
        )
    return output.shape[1:], dtype_number(name, output.dtype)


class _Rule:
    """The user's functions, giving arrays just as the executors want them."""

    def __init__(
        self,
        name: str,
        dtype: int,
        forward: Callable[..., Any],
        backward: Callable[..., Any] | None,
        vjp: Callable[..., Any] | None,
    ) -> None:
        self._name, self._dtype = name, dtype
        self._forward, self._backward, self._vjp = forward, backward, vjp

    def forward(self, *inputs: Array) -> Array:
        return self._tidy(self._forward(*inputs), self._dtype, inputs)

    def backward(self, gradient: Array, output: Array, *inputs: Array) -> list[Array | None]:
        if self._backward is None:
            raise _core.GraphError(
                f"[{self._name}] expected a backward function, since the loss depends on "
                "parameters through this operation; give custom_op one, or pass it "
                "plait.stop_gradient(x)"
            )
        flows = self._backward(gradient, output, *inputs)
        flows = flows if isinstance(flows, tuple | list) else [flows]
        return [None if flow is None else self._tidy(flow, FLOAT32, inputs) for flow in flows]

    def vjp(self, gradient: Tensor, output: Tensor, *inputs: Tensor) -> list[Tensor | None]:
        if self._vjp is None:
            raise _core.GraphError(
                f"[{self._name}] expected a vjp function, since create_graph=True goes through "
                "this operation; give custom_op one, or pass it plait.stop_gradient(x)"
            )
        given = self._vjp(gradient, output, *inputs)
        flows = list(given) if isinstance(given, tuple | list) else [given]
        if len(flows) != len(inputs):
            raise ValueError(
                f"[{self._name}] expected vjp to give {len(inputs)} gradients, one for each input, "
                f"got {len(flows)}"
            )
        for flow, x in zip(flows, inputs, strict=True):
            if flow is not None and not (isinstance(flow, Tensor) and flow.shape == x.shape):
                raise ValueError(
                    f"[{self._name}] expected vjp to give a tensor of shape {x.shape}, "
                    f"got {describe(flow)}"
                )
        return [None if flow is None else flow * 1.0 for flow in flows]

    def _tidy(self, result: Any, dtype: int, inputs: Sequence[Array]) -> Array:
        # The gradient checker computes in float64, and needs all of its digits back.
        if dtype == FLOAT32 and any(x.dtype == np.float64 for x in inputs):
            return np.asarray(result, np.float64)
        return as_array(self._name, result, DTYPES[dtype])

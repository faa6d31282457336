from collections.abc import Callable
from typing import Any

import numpy as np

from plait._base import Array, describe, whole_number
from plait.engine import Graph, Parameter, Tensor, grad, tensor
from plait.testing._array_executor import ArrayExecutor

_STEP = 1e-6


def check_gradients(
    function: Callable[..., Tensor],
    *inputs: Any,
    rtol: float = 1e-3,
    atol: float = 1e-5,
    directions: int = 3,
    seed: int = 0,
) -> None:
    """Raise `AssertionError` unless the gradients of `function(*inputs)` match finite differences.

    Float arrays among the inputs are checked, as is every parameter that the function uses.
    Other inputs, lists included, are passed as they are.

    The function is recorded once. The array executor then replays it in float64, with one
    parameter at a time nudged along a few random directions. No parameter is changed.

    Dropout can stay on. A function that uses `stop_gradient` fails the check, since its gradient is
    not its true derivative.
    """
    if not callable(function):
        raise TypeError(f"[check_gradients] expected a function, got {describe(function)}")
    directions = whole_number("check_gradients", "a number of directions", directions, least=1)
    random = np.random.default_rng(seed)
    arguments = [Parameter(x) if _is_float_array(x) else x for x in inputs]
    with Graph(seed=seed) as graph:
        output = function(*arguments)
        if not isinstance(output, Tensor) or output.dtype != np.float32:
            raise TypeError(f"[check_gradients] expected a float32 tensor, got {describe(output)}")
        loss = (output * tensor(random.normal(size=output.shape))).sum()
    gradients = grad(loss)
    used = ArrayExecutor(graph, np.float64).grad(loss)
    if not used:
        raise ValueError(
            "[check_gradients] expected a function of a parameter or of a float array, got neither"
        )

    def loss_at(parameter: Parameter, weights: Array) -> float:
        return float(ArrayExecutor(graph, np.float64, {parameter: weights}).value(loss))

    names = {id(argument): f"input {position}" for position, argument in enumerate(arguments)}
    for parameter in used:
        weights, gradient = parameter.numpy().astype(float), gradients[parameter].numpy()
        for _ in range(directions):
            direction = random.normal(size=weights.shape)
            rise = loss_at(parameter, weights + _STEP * direction)
            rise -= loss_at(parameter, weights - _STEP * direction)
            expected, got = rise / (2 * _STEP), float(np.vdot(gradient, direction))
            # The tolerance scales with the gradient's norm, since a slope may happen to be 0.
            if not abs(got - expected) <= atol + rtol * np.linalg.norm(gradient) < np.inf:
                raise AssertionError(
                    f"[check_gradients] expected a slope of {expected:.6g} for "
                    f"{names.get(id(parameter), 'a parameter')} of shape {parameter.shape}, "
                    f"got {got:.6g} from its gradient"
                )


def _is_float_array(value: object) -> bool:
    if isinstance(value, Parameter):
        return False
    return isinstance(value, Tensor | np.ndarray | np.floating) and value.dtype.kind == "f"

from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np

from plait import _core
from plait._base import Array, describe, real_number, whole_number
from plait.engine import Gradients, Parameter, tensor
from plait.engine.internal import check_state, state_arrays
from plait.optim._stepper import Stepper


class Optimizer:
    """What every update rule can do. Any number of threads may share one.

    Args:
        parameters: What to update.
        lr: The learning rate. The attribute of that name can be set at any time.
        weight_decay: How much of each weight is added to its gradient.
        clip: If given, gradients with a larger norm than this are scaled down to it.
        hogwild: Write in place and take no lock, so that other threads may see a part of a step.
    """

    # The kernel, and the names of the arrays that it keeps for each parameter.
    _rule: str
    _state_names: tuple[str, ...]
    # `plait.distribute` sets these.
    _step_in_job: Callable[[Gradients], None] | None = None
    _on_servers = False

    def __init__(
        self,
        parameters: Iterable[Parameter],
        lr: float,
        *,
        weight_decay: float = 0.0,
        clip: float | None = None,
        hogwild: bool = False,
    ) -> None:
        self.parameters = _distinct(self._name, parameters)
        self.lr = real_number(self._name, "lr", lr)
        self.weight_decay = real_number(self._name, "weight_decay", weight_decay)
        self.clip = None if clip is None else real_number(self._name, "clip", clip)
        self._stepper = Stepper(self._rule, len(self._state_names), bool(hogwild))

    @property
    def steps(self) -> int:
        """How many steps it has taken."""
        return self._stepper.steps

    def step(self, gradients: Gradients) -> None:
        """Update the parameters that have a gradient; of an embedding, only the rows that have.

        The graph that the gradients came from keeps its values, but can use the weights no more.
        A gradient with NaN or infinity in it raises `FloatingPointError`, and nothing changes.
        """
        if not isinstance(gradients, Gradients):
            raise TypeError(f"[step] expected plait.grad(loss), got {describe(gradients)}")
        if gradients and gradients._entries.keys().isdisjoint(self.parameters):
            raise ValueError("[step] expected gradients of this optimizer's parameters, got others")
        (self._step_in_job or self._step_alone)(gradients)

    def _step_alone(self, gradients: Gradients) -> None:
        used = [parameter for parameter in self.parameters if parameter in gradients._entries]
        self._stepper.step(gradients, used, self._coefficients, self.clip)

    def _coefficients(self, step: int) -> _core.Coefficients:
        coefficients = _core.Coefficients()
        coefficients.rate = real_number(self._name, "lr", self.lr)
        coefficients.l2 = self.weight_decay
        return coefficients

    def state_dict(self) -> dict[str, Array]:
        """The step count, the learning rate and each parameter's running state, by name."""
        with self._stepper.lock:
            return {name: np.array(value) for name, value in self._state().items()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Take the state of an optimizer of the same kind, over parameters of the same shapes."""
        arrays = state_arrays(state)
        with self._stepper.lock:
            check_state(self._state(), arrays, "the state")
            steps = whole_number("load", "a number of steps", arrays["steps"].item(), least=0)
            lr = real_number("load", "lr", arrays["lr"].item())
            self._stepper.states = {
                parameter: [tensor(arrays[f"{i}.{name}"], float) for name in self._state_names]
                for i, parameter in enumerate(self.parameters)
            }
            self._stepper.steps, self.lr = steps, lr

    def _state(self) -> dict[str, Array]:
        if self._on_servers:
            raise RuntimeError(
                f"[{self._name}] its state is on the parameter servers; "
                "`plait run --server-checkpoints FOLDER` saves and restores it"
            )
        state: dict[str, Array] = {"steps": np.array(self.steps), "lr": np.array(self.lr, float)}
        for index, parameter in enumerate(self.parameters):
            arrays = self._stepper.state_of(parameter)
            for name, array in zip(self._state_names, arrays, strict=True):
                state[f"{index}.{name}"] = array._read()
        return state

    @property
    def _name(self) -> str:
        return type(self).__name__


def _distinct(owner: str, parameters: Iterable[Parameter]) -> tuple[Parameter, ...]:
    if isinstance(parameters, _core.Handle) or not isinstance(parameters, Iterable):
        raise TypeError(
            f"[{owner}] expected a list such as model.parameters(), got {describe(parameters)}"
        )
    given = list(parameters)
    for parameter in given:
        if not isinstance(parameter, Parameter):
            raise TypeError(f"[{owner}] expected parameters, got {describe(parameter)}")
    if not given:
        raise ValueError(f"[{owner}] expected at least one parameter, got none")
    return tuple(dict.fromkeys(given))

"""`grad` and `vjp`."""

import weakref
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from plait import _core
from plait._base import as_array, describe
from plait.engine._gradients.recorded import RecordedGradients, RecordedPass
from plait.engine._gradients.values import Entry, Gradients, from_entries
from plait.engine._numpy_calls import refuse_if_cut
from plait.engine._parameter import Parameter
from plait.engine._tensor import Tensor, TensorLike, as_tensor, tensor


def grad(loss: Tensor, wrt: Iterable[Tensor] = (), *, create_graph: bool = False) -> Gradients:
    """The gradient of `loss`, one number, for every parameter that it depends on.

    The gradient at a tensor counts only that tensor's own uses. For a reshape or a slice whose
    elements are also used through its source, finding it takes one more backward pass.

    Args:
        loss: It must have been computed in a graph.
        wrt: Other tensors of that graph, or constants that it uses, whose gradients are wanted too.
        create_graph: `True` gives the gradients as tensors of the graph, which are computed and
            batched as any others are, and which a further loss can depend on.
    """
    if create_graph:
        return _recorded("grad", [loss], [None], wrt)
    return _backward("grad", [loss], [None], wrt)


def vjp(
    outputs: Tensor | Sequence[Tensor],
    cotangents: TensorLike | Sequence[TensorLike],
    wrt: Iterable[Tensor] = (),
    *,
    create_graph: bool = False,
) -> Gradients:
    """The gradients of any outputs, each weighted by its cotangent, in one backward pass.

    They are those of the sum of `(output * cotangent).sum()`, with the cotangents as constants.

    Args:
        outputs: A tensor of a graph, or a list of them.
        cotangents: An array or a tensor of the output's shape, or a list with one for each output.
        wrt: As for `grad`.
        create_graph: As for `grad`. The gradients then depend on the cotangents too.
    """
    run, convert = (_recorded, _as_operand) if create_graph else (_backward, _cotangent)
    if not isinstance(outputs, list | tuple):
        return run("vjp", [outputs], [convert(cotangents)], wrt)
    if not outputs:
        raise ValueError("[vjp] expected at least one output, got none")
    if not isinstance(cotangents, list | tuple) or len(cotangents) != len(outputs):
        raise ValueError(
            f"[vjp] expected a list of {len(outputs)} cotangents, got {describe(cotangents)}"
        )
    return run("vjp", list(outputs), [convert(given) for given in cotangents], wrt)


def _cotangent(given: object) -> Tensor:
    return tensor(as_array("vjp", given, np.float32))


def _as_operand(given: object) -> Tensor:
    return as_tensor("vjp", given)


def gradients_of(loss: _core.Handle) -> Gradients:
    return _backward("grad", [loss], [None], ())


def _backward(
    name: str, outputs: list[Any], cotangents: list[Tensor | None], wrt: Iterable[Tensor]
) -> Gradients:
    targets = _targets(name, wrt) if type(wrt) is not tuple or wrt else []
    imported = getattr(getattr(outputs[0], "_graph", None), "_imported", None)
    wanted = targets if imported is None else [*targets, *imported.tensors]
    of_parameters, of_wanted, reached = _core.backward(Tensor, name, outputs, cotangents, wanted)
    if (graph := outputs[0]._graph)._numpy_reads:
        refuse_if_cut(name, graph, outputs, wanted)
    if imported is not None:
        flows = list(zip(wanted, of_wanted, reached, strict=True))[len(targets) :]
        imported.backward({one: gradient for one, gradient, is_reached in flows if is_reached})
    entries = {found[0]: Entry(*found[1:]) for found in of_parameters}
    gradients = from_entries(entries, [weakref.ref(graph)])
    if targets:
        gradients._of_tensors = dict(zip(targets, of_wanted, strict=False))
    return gradients


def _recorded(
    name: str, outputs: list[Any], cotangents: list[Tensor | None], wrt: Iterable[Tensor]
) -> Gradients:
    def as_numbers() -> Gradients:
        constants = [None if each is None else tensor(each._read(), float) for each in cotangents]
        return _backward(name, outputs, constants, ())

    targets = _targets(name, wrt)
    recorded = RecordedPass(name, outputs, cotangents, targets, as_numbers)
    if recorded.graph._numpy_reads:
        refuse_if_cut(name, recorded.graph, outputs, targets)
    return RecordedGradients([(recorded, 1.0)])


def _targets(name: str, wrt: Iterable[Tensor]) -> list[Tensor]:
    if isinstance(wrt, _core.Handle) or not isinstance(wrt, Iterable):
        raise TypeError(f"[{name}] expected a list of tensors as wrt, got {describe(wrt)}")
    targets = list(wrt)
    for target in targets:
        if not isinstance(target, Tensor) or target.dtype != np.float32:
            raise TypeError(f"[{name}] expected float32 tensors in wrt, got {describe(target)}")
        if isinstance(target, Parameter) and not target.requires_grad:
            raise ValueError(f"[{name}] expected no frozen parameter in wrt; unfreeze it first")
    return [target for target in targets if not target._is_parameter]

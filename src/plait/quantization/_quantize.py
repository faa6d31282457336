import copy
import warnings
from collections.abc import Iterable
from typing import TypeVar

from plait._base import NARROW_FORMATS, Array, between_commits, describe
from plait.engine import Parameter
from plait.engine.internal import (
    LEAST_NARROW_LENGTH,
    NarrowParameter,
    encoded_parameter,
    read_weights,
)
from plait.nn import CRF, Embedding, Module
from plait.nn.internal import unwrapped, walk

_Model = TypeVar("_Model", bound=Module)


def quantize(model: _Model, *, weights: str = "int8", skip: Iterable[str] = ()) -> _Model:
    """A frozen copy of `model` for inference, whose matrices and tables are stored in fewer bits.

    It takes less memory, and less space when it is saved or pickled. Vectors, matrices with a side
    shorter than 8, and a CRF's transitions stay in float32. So does a matrix that the format would
    ruin, such as one with masks of -10,000 among its weights. One that is narrow already stays as
    it is.

    Args:
        weights: "bfloat16", "int8" or "int4": about a half, a quarter or a seventh of the size.
        skip: The names of further parameters, or of whole modules, to leave in float32.
    """
    if not isinstance(unwrapped(model), Module):
        raise TypeError(f"[quantize] expected a plait.nn.Module, got {describe(model)}")
    if not isinstance(weights, str) or weights not in NARROW_FORMATS:
        raise ValueError(
            f"[quantize] expected weights to be one of {', '.join(NARROW_FORMATS)}, got {weights!r}"
        )
    parameters = model._inventory().parameters
    kept = _skipped(model, skip)
    modules = [member.value for member in walk(model)]
    kept |= {id(module.transitions) for module in modules if isinstance(module, CRF)}
    tables = {id(module.weight) for module in modules if isinstance(module, Embedding)}

    # `deepcopy` takes these as the copies that it has already made, so ties are kept.
    copies: dict[int, object] = {}
    for name, values in _read_together(parameters).items():
        original = parameters[name]
        wanted = "float32" if id(original) in kept else weights
        made = encoded_parameter(values, wanted, name, id(original) in tables, "quantize")
        if isinstance(made, NarrowParameter) or type(original) is Parameter:
            copies[id(original)] = made
    small = copy.deepcopy(model, copies)
    originals = set(parameters.values())
    for name, parameter in small._inventory().parameters.items():
        if parameter in originals:
            raise ValueError(
                f"[quantize] expected a model that can be copied, got {name}, which the copy would "
                "share with it; keep that layer in an attribute of the instance"
            )
    small.freeze()
    if not any(isinstance(parameter, NarrowParameter) for parameter in small.parameters()):
        warnings.warn(
            f"[quantize] the copy is all float32: {type(model).__name__} has no matrix of at least "
            f"{LEAST_NARROW_LENGTH} by {LEAST_NARROW_LENGTH} that {weights} can hold",
            stacklevel=2,
        )
    return small


def _skipped(model: Module, names: Iterable[str]) -> set[int]:
    """The ids of all that lies under the names."""
    if isinstance(names, str) or not isinstance(names, Iterable):
        raise TypeError(f"[quantize] expected a list of names to skip, got {describe(names)}")
    members = {member.path: member.value for member in walk(model)}
    members |= model._inventory().parameters
    found: set[int] = set()
    for name in names:
        if not isinstance(name, str) or name not in members:
            raise ValueError(
                f"[quantize] expected the name of a parameter or a module to skip, got {name!r}; "
                "print(model) shows the names"
            )
        found.update(id(member.value) for member in walk(members[name]))
    return found


def _read_together(weights: dict[str, Parameter]) -> dict[str, Array]:
    """Those that are not yet narrow, all from between the same two steps."""
    floats = {name: one for name, one in weights.items() if not isinstance(one, NarrowParameter)}
    return dict(zip(floats, between_commits(lambda: read_weights(floats.values())), strict=True))

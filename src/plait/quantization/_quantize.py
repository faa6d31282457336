import contextlib
import copy
import warnings
from collections.abc import Iterable
from typing import TypeVar

from plait._base import Array, Int8Matrix, RuinedError, between_commits, describe
from plait.engine import Parameter
from plait.engine.internal import Int8Parameter, read_weights
from plait.nn import CRF, Embedding, Module
from plait.nn.internal import unwrapped, walk

_Model = TypeVar("_Model", bound=Module)

# In a narrower matrix, the scales and the padding would take most of what the codes save.
_LEAST_LENGTH = 8


def quantize(model: _Model, *, skip: Iterable[str] = ()) -> _Model:
    """A frozen copy of `model` for inference, whose matrices and tables are stored as int8.

    It takes about a quarter of the memory, and of the space when it is saved or pickled. Vectors,
    matrices with a side shorter than 8, and a CRF's transitions stay in float32. So does a matrix
    that int8 would ruin, such as one with masks of -10,000 among its weights.

    Args:
        skip: The names of further parameters, or of whole modules, to leave in float32.
    """
    if not isinstance(unwrapped(model), Module):
        raise TypeError(f"[quantize] expected a plait.nn.Module, got {describe(model)}")
    weights = model._inventory().parameters
    kept = _skipped(model, skip)
    modules = [member.value for member in walk(model)]
    kept |= {id(module.transitions) for module in modules if isinstance(module, CRF)}
    tables = {id(module.weight) for module in modules if isinstance(module, Embedding)}

    # `deepcopy` takes these as the copies that it has already made, so ties are kept.
    copies: dict[int, object] = {}
    for name, values in _read_together(weights).items():
        original = weights[name]
        if id(original) not in kept and values.ndim == 2 and min(values.shape) >= _LEAST_LENGTH:
            with contextlib.suppress(RuinedError):
                copies[id(original)] = _in_int8(name, values, is_table=id(original) in tables)
        if id(original) not in copies and type(original) is Parameter:
            copies[id(original)] = Parameter(values)
    small = copy.deepcopy(model, copies)
    originals = set(weights.values())
    for name, parameter in small._inventory().parameters.items():
        if parameter in originals:
            raise ValueError(
                f"[quantize] expected a model that can be copied, got {name}, which the copy would "
                "share with it; keep that layer in an attribute of the instance"
            )
    small.freeze()
    if not any(isinstance(parameter, Int8Parameter) for parameter in small.parameters()):
        warnings.warn(
            f"[quantize] the copy is all float32: {type(model).__name__} has no matrix of at least "
            f"{_LEAST_LENGTH} by {_LEAST_LENGTH} that int8 can hold",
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
    """Those that are not yet int8, all from between the same two steps."""
    floats = {name: one for name, one in weights.items() if not isinstance(one, Int8Parameter)}
    return dict(zip(floats, between_commits(lambda: read_weights(floats.values())), strict=True))


def _in_int8(name: str, values: Array, is_table: bool) -> Int8Parameter:
    parameter = Int8Parameter(*Int8Matrix.encode("quantize", name, values, is_table))
    parameter.is_table = is_table
    return parameter

"""Narrow weights, as a file or a state holds them.

The codes lie under the parameter's own name, and the other arrays under that name with a suffix.
Version 1 had only int8 codes, with `NAME.row_scales` and `NAME.column_scales`.
"""

from collections.abc import Mapping

import numpy as np

from plait import _core
from plait._base import ENCODING, SCALES, Array, Encoding, from_stored, from_version_1
from plait.engine import Parameter, tensor
from plait.engine.internal import NarrowParameter, read_weights
from plait.saving._sources import Source

# Every format goes under this key, so that a release that knows only int8 refuses the others.
NARROW_KEY, NARROW_VERSIONS = "plait_int8", ("1", "2")


def stored_arrays(parameters: Mapping[str, Parameter]) -> dict[str, Array]:
    """The parameters' weights at one moment, in the form that they are stored in."""
    plain = {name: p for name, p in parameters.items() if not isinstance(p, NarrowParameter)}
    floats = dict(zip(plain, read_weights(plain.values()), strict=True))
    arrays: dict[str, Array] = {}
    for name, parameter in parameters.items():
        if isinstance(parameter, NarrowParameter):
            arrays |= {name + suffix: array for suffix, array in parameter.stored().items()}
        else:
            arrays[name] = floats[name]
    return arrays


def version_metadata(arrays: Mapping[str, Array]) -> dict[str, str]:
    has_codes = any(_is_codes(arrays, name) for name in arrays)
    return {NARROW_KEY: NARROW_VERSIONS[-1]} if has_codes else {}


def _is_codes(arrays: Mapping[str, Array], name: str) -> bool:
    if len(getattr(arrays.get(name), "shape", ())) != 2:
        return False
    if arrays[name].dtype in (np.int8, np.uint8, np.uint16):
        return any(name + suffix in arrays for suffix in (ENCODING, *SCALES))
    # Codes that something has converted to other numbers must not pass for weights.
    return getattr(arrays.get(name + ENCODING), "shape", None) == (4,)


def _is_version_1(source: Source, name: str) -> bool:
    has_later_arrays = any(name + end in source.arrays for end in (ENCODING, ".row_offsets"))
    return source.arrays[name].dtype == np.int8 and not has_later_arrays


def stored_shapes(source: Source, name: str, shape: tuple[int, ...]) -> dict[str, tuple[int, ...]]:
    """The arrays that the source must have for the named weights, which have this shape."""
    if len(shape) != 2 or not _is_codes(source.arrays, name):
        return {name: shape}
    if _is_version_1(source, name):
        shapes = dict(zip(("", *SCALES), (shape, shape[:1], shape[1:]), strict=True))
    elif name + ENCODING in source.arrays:
        shapes = Encoding.from_array(source.read(name + ENCODING), name).shapes(shape)
    else:
        shapes = {"": shape, ENCODING: (4,)}
    return {name + suffix: one for suffix, one in shapes.items()}


def read_for(weights: Parameter, source: Source, name: str) -> _core.Handle:
    """The named array as a new value for `weights`, converted to their format if need be."""
    narrow = weights if isinstance(weights, NarrowParameter) else None
    if not _is_codes(source.arrays, name):
        floats = source.read_constant(name)
        return floats if narrow is None else narrow.encoded("load", name, floats._read())
    names = stored_shapes(source, name, weights.shape)
    arrays = {one.removeprefix(name): source.read(one) for one in names}
    if _is_version_1(source, name):
        arrays = from_version_1(arrays, narrow is not None and narrow.is_table)
    storage = from_stored(name, weights.shape, arrays)
    if narrow is None:
        return tensor(storage._read())
    if narrow.format == Encoding.from_array(arrays[ENCODING], name).format.name:
        return storage
    return narrow.encoded("load", name, storage._read())

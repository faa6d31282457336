"""Weights in int8, as a file or a state holds them.

In version 1 of this format, the codes are an int8 matrix under the parameter's own name. Beside it
are two float32 vectors, `NAME.row_scales` and `NAME.column_scales`.
"""

from collections.abc import Mapping

import numpy as np

from plait._base import Array, Int8Matrix
from plait.engine import Parameter, Tensor, tensor
from plait.engine.internal import Int8Parameter, int8_storage, read_weights
from plait.io.internal import ArrayFile
from plait.saving._sources import Source

_VERSION_KEY, _VERSION = "plait_int8", "1"


def _scale_names(name: str) -> tuple[str, str]:
    return f"{name}.row_scales", f"{name}.column_scales"


def stored_arrays(parameters: Mapping[str, Parameter]) -> dict[str, Array]:
    """The parameters' weights at one moment, in the form that they are stored in."""
    plain = {name: p for name, p in parameters.items() if not isinstance(p, Int8Parameter)}
    floats = dict(zip(plain, read_weights(plain.values()), strict=True))
    arrays: dict[str, Array] = {}
    for name, parameter in parameters.items():
        if isinstance(parameter, Int8Parameter):
            arrays.update(zip([name, *_scale_names(name)], parameter.stored(), strict=True))
        else:
            arrays[name] = floats[name]
    return arrays


def version_metadata(arrays: Mapping[str, Array]) -> dict[str, str]:
    return {_VERSION_KEY: _VERSION} if any(_is_int8(arrays, name) for name in arrays) else {}


def check_version(file: ArrayFile) -> None:
    if (version := file.metadata.get(_VERSION_KEY, _VERSION)) != _VERSION:
        raise ValueError(
            f"[load] expected int8 format {_VERSION}, got {version!r} in {file.path}; "
            "a newer plait wrote it"
        )


def _is_int8(arrays: Mapping[str, Array], name: str) -> bool:
    codes = arrays[name]
    is_matrix = getattr(codes, "dtype", None) == np.int8 and len(codes.shape) == 2
    return is_matrix and any(scales in arrays for scales in _scale_names(name))


def scale_shapes(source: Source, name: str) -> dict[str, tuple[int, ...]]:
    """The arrays that must come with the named one: none, unless it holds codes."""
    if not _is_int8(source.arrays, name):
        return {}
    lengths = source.arrays[name].shape
    return {scales: (n,) for scales, n in zip(_scale_names(name), lengths, strict=True)}


def read_for(weights: Parameter, source: Source, name: str) -> Tensor:
    """The named array as a new value for `weights`, converted to their storage if need be."""
    if _is_int8(source.arrays, name):
        scales = (source.read(one).astype(np.float32) for one in _scale_names(name))
        matrix = Int8Matrix(source.read(name), *scales)
        if not isinstance(weights, Int8Parameter):
            return tensor(matrix.decode())
    elif isinstance(weights, Int8Parameter):
        matrix = Int8Matrix.encode(
            "load", name, source.read_constant(name)._read(), weights.is_table
        )
    else:
        return source.read_constant(name)
    return int8_storage(matrix)

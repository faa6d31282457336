"""Turning a matrix, or its stored arrays, into the storage of a narrow parameter.

Such storage is a constant that is only fit for a `NarrowParameter`, and for `_core.adopt`.
"""

import itertools
from collections.abc import Iterator, Mapping

import numpy as np

from plait import _core
from plait._base._arrays import Array
from plait._base._weight_formats import ENCODING, NARROW_FORMATS, Encoding
from plait._core import Handle

_FEW = 4  # Fewer weights than this may be tiny by chance.
# A weight's size is its exponent and the next two bits, and so counts quarters of an octave.
_SIZE_NOT_FINITE, _SIZE_THAT_MAY_OVERFLOW = 4 * 255, 4 * (127 + 90)


class RuinedError(ValueError):
    """A matrix would lose its ordinary weights beside a few huge ones."""


def narrow_arrays(parameter: Handle) -> dict[str, Array]:
    """The arrays that hold a narrow parameter's weights, by the suffixes of their names."""
    name, shape = _core.weight_format(parameter), parameter._shape
    transposed, rotated, words, vectors = _core.narrow_parts(parameter)
    encoding = Encoding(NARROW_FORMATS[name], int(transposed), rotated)
    encoding.flip_signs(words)
    arrays = {"": np.ascontiguousarray(encoding.codes_in(words, shape))}
    arrays[ENCODING] = encoding.to_array()
    arrays |= dict(sorted(zip(encoding.vector_suffixes(), vectors, strict=True)))
    for array in arrays.values():
        array.flags.writeable = False
    return arrays


def from_stored(name: str, shape: tuple[int, ...], arrays: Mapping[str, Array]) -> Handle:
    """From arrays such as `narrow_arrays` gives."""
    encoding = Encoding.from_array(arrays[ENCODING], name)
    words = encoding.zero_words(shape)
    codes = encoding.codes_in(words, shape)
    if arrays[""].dtype != codes.dtype:
        raise ValueError(
            f"[load] expected the {encoding.format.name} codes of {name} as {codes.dtype}, "
            f"got {arrays[''].dtype}"
        )
    codes[...] = arrays[""]
    encoding.flip_signs(words)
    layout = encoding.format.name, shape, bool(encoding.axis), encoding.rotated
    vectors = [np.ascontiguousarray(arrays[s], np.float32) for s in encoding.vector_suffixes()]
    return _core.narrow_from_parts(Handle, *layout, words, vectors)


def encoded_storage(owner: str, name: str, matrix: Array, weights: str, is_table: bool) -> Handle:
    flipped = matrix.flags.f_contiguous
    floats = np.ascontiguousarray(matrix.T if flipped else matrix, np.float32)
    counts = np.array(_core.count_sizes(floats.ravel()))
    advice = f"plait.quantize(model, skip=[{name!r}]) leaves it in float32"
    if counts[_SIZE_NOT_FINITE:].any():
        raise ValueError(
            f"[{owner}] expected finite weights for {weights}, got NaN or infinity in {name}; "
            + advice
        )
    storage, lost = _core.encode_narrow(Handle, weights, floats, flipped, is_table)
    # In pretrained models, a few in a hundred weights are below half a step.
    if lost > _FEW + counts[1:].sum() / 8 or not all(
        _are_kept(matrix, storage, size, NARROW_FORMATS[weights].tolerance)
        for size in _sizes_to_check(counts)
    ):
        raise RuinedError(
            f"[{owner}] expected weights that {weights} can hold, got some in {name} that are lost "
            f"beside its largest; {advice}"
        )
    return storage


def _sizes_to_check(counts: Array) -> Iterator[int]:
    """From how many weights have each size. Ordinary ones thin out, and masks lie beyond a gap."""
    used, total = 1 + np.flatnonzero(counts[1:]), counts[1:].sum()
    if counts[_SIZE_THAT_MAY_OVERFLOW:].any():
        yield int(used[-1])
    for at, (size, next_size) in enumerate(itertools.pairwise(used)):
        gap, above = next_size - size, counts[next_size:].sum()
        # Training leaves the odd outlier in a large matrix, up to three octaves beyond the rest.
        if gap <= (6 if above * 50_000 > total else 16):
            continue
        # The smallest weights may lie apart by chance. Those above are then many, of many sizes.
        if above <= total * 7 / 8 or len(used) - at <= 8:
            yield int(size)


def _are_kept(matrix: Array, storage: Handle, size: int, tolerance: float) -> bool:
    """Whether, in each row and column, the weights up to this size are close on average."""
    floats = np.asarray(matrix, np.float32)
    chosen = (floats.view(np.uint32) >> 21 & 1023 <= size) & (floats != 0)
    with np.errstate(over="ignore", invalid="ignore"):
        errors = np.abs(storage._read() - floats) * chosen
        worst = max((errors.sum(axis) / np.maximum(chosen.sum(axis), 1)).max() for axis in (0, 1))
        return bool(worst <= np.abs(floats[chosen]).mean(dtype=np.float64) * tolerance)

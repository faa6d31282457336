"""Lines of numbers, which DyNet writes as "%+.8e " each."""

from typing import BinaryIO

import numpy as np

from plait import _core
from plait._base import Array

BYTES_A_NUMBER = 16

_LOWEST = np.frombuffer(b"+0.00000000e+00 ", np.uint8)
_SPAN = np.frombuffer(b"-9.99999999e-99 ", np.uint8) - _LOWEST
_SIGN, _MANTISSA_DIGITS, _EXPONENT_SIGN, _EXPONENT_DIGITS = 0, [1, *range(3, 11)], 12, [13, 14]
# The place value of each character of a number, in the mantissa and in the exponent.
_PLACES = np.zeros((BYTES_A_NUMBER, 2))
_PLACES[_MANTISSA_DIGITS, 0] = 10.0 ** np.arange(8, -1, -1)
_PLACES[_EXPONENT_DIGITS, 1] = 10, 1
_PLACES[_EXPONENT_SIGN, 1] = 50  # "-" lies 2 above "+", and so adds 100.
_POWERS = 10.0 ** (np.concatenate([np.arange(100), -np.arange(100)]) - 8)

_AT_ONCE = 1 << 12  # Few enough to stay in the cache.


def write_numbers(file: BinaryIO, numbers: Array) -> None:
    for start in range(0, len(numbers), _AT_ONCE):
        file.write(_core.numbers_as_text(numbers[start : start + _AT_ONCE]))
    file.write(b"\n")


def parse_numbers(line: bytes) -> Array:
    """Any format is read, and DyNet's own several times as fast. Other text is a ValueError."""
    count = len(line) // BYTES_A_NUMBER
    fields = np.frombuffer(line, np.uint8, count * BYTES_A_NUMBER).reshape(count, BYTES_A_NUMBER)
    numbers = np.empty(count, np.float32)
    if line[fields.size :].strip():
        return _parse_freely(line)
    for start in range(0, count, _AT_ONCE):
        digits = fields[start : start + _AT_ONCE] - _LOWEST
        if (digits > _SPAN).any() or (digits[:, [_SIGN, _EXPONENT_SIGN]] == 1).any():
            return _parse_freely(line)
        mantissas, exponents = (digits @ _PLACES).T
        sizes = mantissas * _POWERS[exponents.astype(np.intp)]
        with np.errstate(over="ignore"):
            numbers[start : start + _AT_ONCE] = sizes * (1.0 - digits[:, _SIGN])
    return numbers


def _parse_freely(line: bytes) -> Array:
    # NumPy would read a line of nothing but spaces as one number.
    return np.fromstring(line.strip(), np.float32, sep=" ")

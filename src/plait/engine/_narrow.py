"""Parameters whose weights are stored in fewer bits."""

import numpy as np

from plait._base import Array, Int8Matrix
from plait.engine._parameter import Int8Parameter, Parameter

WEIGHT_FORMATS = ("float32", "int8")


def encoded_parameter(matrix: Array, weights: str, name: str, is_table: bool = False) -> Parameter:
    """A parameter that holds `matrix` in the format `weights`. A narrow one is frozen."""
    if weights == "float32" or matrix.ndim != 2 or min(matrix.shape) < 8:
        return Parameter(matrix)
    parameter = Int8Parameter(
        *Int8Matrix.encode("load", name, np.asarray(matrix, np.float32), is_table)
    )
    parameter.is_table = is_table
    return parameter

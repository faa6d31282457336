"""What the other packages of plait use of this one. None of it is public."""

from plait.engine import _layout as layout
from plait.engine._compile import CompiledCell, Wrapper, is_pure, leaves_of, unwrapped
from plait.engine._gradients import Entry, dense, from_entries, gradients_of
from plait.engine._graph import (
    Model,
    Place,
    Precision,
    RecordedNodes,
    Type,
    check_precision,
    draw_key,
    graph_for,
)
from plait.engine._indexing import positions
from plait.engine._isolation import Changes, Company, Isolation, current_example
from plait.engine._layout import as_shape, strides_of
from plait.engine._narrow import from_stored
from plait.engine._native import shortcut
from plait.engine._numpy_calls import equivalents as numpy_equivalents
from plait.engine._numpy_calls import unfinished
from plait.engine._parameter import (
    LEAST_NARROW_LENGTH,
    WEIGHT_FORMATS,
    NarrowParameter,
    encoded_parameter,
    read_weights,
)
from plait.engine._random import (
    KeyStream,
    eager_stream,
    example_stream,
    graph_stream,
    graph_streams,
    weight_generator,
)
from plait.engine._reductions import Axes, axis_numbers
from plait.engine._shared import Shared
from plait.engine._tensor import TensorLike, as_indices, as_tensor, frontend, operation, power_norm

__all__ = [
    "LEAST_NARROW_LENGTH",
    "WEIGHT_FORMATS",
    "Axes",
    "Changes",
    "Company",
    "CompiledCell",
    "Entry",
    "Isolation",
    "KeyStream",
    "Model",
    "NarrowParameter",
    "Place",
    "Precision",
    "RecordedNodes",
    "Shared",
    "TensorLike",
    "Type",
    "Wrapper",
    "as_indices",
    "as_shape",
    "as_tensor",
    "axis_numbers",
    "check_precision",
    "current_example",
    "dense",
    "draw_key",
    "eager_stream",
    "encoded_parameter",
    "example_stream",
    "from_entries",
    "from_stored",
    "frontend",
    "gradients_of",
    "graph_for",
    "graph_stream",
    "graph_streams",
    "is_pure",
    "layout",
    "leaves_of",
    "numpy_equivalents",
    "operation",
    "positions",
    "power_norm",
    "read_weights",
    "shortcut",
    "strides_of",
    "unfinished",
    "unwrapped",
    "weight_generator",
]

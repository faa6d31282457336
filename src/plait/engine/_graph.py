import warnings
from collections.abc import Iterable, Sequence
from typing import Any, Literal, NamedTuple, NoReturn, Protocol, get_args

from plait import _core, memory
from plait._base import (
    CPU,
    Dependant,
    Dependants,
    device_number,
    entered_safely,
    to_dot,
    to_svg,
    whole_number,
)
from plait.engine import _debugging, _random
from plait.engine._isolation import current_example
from plait.memory.internal import pool_of

Place = tuple[int, int]  # A node, and an offset into its elements.
Type = tuple[tuple[int, ...], int]  # A shape, and the number of a dtype.
Precision = Literal["float32", "bfloat16"]
_PRECISIONS = get_args(Precision)


class RecordedNodes(NamedTuple):
    """The nodes of one batch that have one signature, as pictures and the oracle get them."""

    primitive: str
    custom_rule: Any
    attributes: list[Any]
    nodes: list[int]
    operands: list[list[Place]]  # By slot, then by node.
    operand_types: list[Type]
    result_type: Type
    parts: int
    batch: int


class Model(Protocol):
    """Anything that names its parameters, such as a `plait.nn.Module`."""

    def named_parameters(self) -> Iterable[tuple[str, object]]: ...


class GraphStats(NamedTuple):
    """How many nodes a graph has computed, and in how many batches."""

    nodes: int
    kernel_calls: int


@entered_safely
class Graph(_core.Graph):
    """Records operations, and computes them in batches when a value is read.

    `with Graph():` makes it current for this thread or task, and it can be entered again. It
    lives as long as one of its tensors does, and sees one version of the weights throughout.

    Three kinds of weights have no versions: those that a `hogwild` optimizer writes, those that
    PyTorch's optimizer trains, and tables on a parameter server.

    Args:
        train: Whether dropout is on. By default it is, unless `grad` is `False`.
        grad: `False` promises that no gradient will be asked for, so buffers can be reused.
        seed: Fixes this graph's random draws, whatever else the process does.
        device: Where it computes: `"cpu"`, `"cuda"` or `"cuda:N"`. The default is the pool's
            device, or the CPU. Operations on tensors that are on a GPU run there in any case.
        pool: Where its values on that device live.
        batching: `False` runs one node at a time, for comparison.
        passes: `False` runs the operations just as they were recorded, with nothing fused, merged
            or spared, for comparison.
        check_finite: `True` computes each operation as it is recorded, and raises
            `FloatingPointError` at the first NaN or infinity, forward or backward. The error names
            the operation and the line that recorded it. Minus infinity that comes from an input
            is taken for a mask, and passes.
        precision: `"bfloat16"` rounds both sides of each matrix product to that format, forward
            and backward. Weights, sums and updates stay float32.
    """

    _is_trace = False  # Of a function that is being compiled. Such a graph computes nothing.
    _numpy_reads: Sequence[Any] = ()  # Of tensors that are being trained.
    # Its constants that another library has computed: `tensors`, and `backward(their gradients)`.
    _imported: Any = None
    _dependants: Dependants | None = None

    def __init__(
        self,
        *,
        train: bool | None = None,
        grad: bool = True,
        seed: int | None = None,
        device: str | None = None,
        pool: memory.Pool | None = None,
        batching: bool = True,
        passes: bool = True,
        check_finite: bool = False,
        precision: Precision = "float32",
    ) -> None:
        if pool is None:
            pool = pool_of(CPU if device is None else device_number("Graph", device))
        elif not isinstance(pool, memory.Pool):
            raise TypeError(f"[Graph] expected a plait.memory.Pool, got {type(pool).__name__}")
        elif device is not None and device_number("Graph", device) != pool._device:
            raise ValueError(f"[Graph] expected a pool on {device}, got one on {pool.device}")
        if seed is not None:
            seed = whole_number("Graph", "a seed", seed)
        passes = passes and batching and not check_finite
        super().__init__(pool._native, bool(grad), bool(batching), bool(passes))
        self.train, self._allows_gradients = bool(grad if train is None else train), bool(grad)
        if check_finite:
            self._after_recording(_debugging.check_finite)
        self._pool = pool
        self._precision = check_precision("Graph", precision)
        if precision == "bfloat16":
            self._use_bfloat16()
        self._stream = _random.graph_stream(seed)
        if not self._is_trace and (example := current_example()):
            if followed := example.graph_to_follow():
                self._share_weights_of(followed)
            if example.company.is_batched:
                _warn_of_own_graph()

    @property
    def precision(self) -> Precision:
        """What its matrix products round their operands to."""
        return self._precision

    def close(self) -> None:
        """Free the graph now. Its tensors can no longer be read or used."""
        if self._dependants and not self._closed():
            self._dependants.before_closing(self)
        self._close("the graph has been closed; read the values that you need before close()")

    def _add_dependant(self, dependant: Dependant, until_computed: bool) -> None:
        dependants = self._dependants or vars(self).setdefault("_dependants", Dependants())
        dependants.add(self, dependant, until_computed)

    def stats(self) -> GraphStats:
        """How many `nodes` it has computed so far, and in how many `kernel_calls`."""
        return GraphStats(*self._counts())

    def to_dot(self, model: Model | None = None) -> str:
        """The graph in Graphviz's DOT language, with a colour for each batch.

        It computes nothing. More than 100,000 nodes raise `ValueError`.

        Args:
            model: A module whose names label the parameters.
        """
        return to_dot(self, model)

    def to_svg(self, model: Model | None = None) -> str:
        """A picture with a row and a colour for each batch. A notebook shows a graph this way.

        It computes nothing, and needs no Graphviz. A graph that is too large to read is drawn as
        a table of its operations.

        Args:
            model: A module whose names label the parameters.
        """
        return to_svg(self, model)

    def _repr_svg_(self) -> str | None:
        return None if self._closed() else self.to_svg()

    def __reduce__(self) -> NoReturn:
        raise TypeError("[Graph] a graph cannot be copied or pickled; its tensors' values can")


def _warn_of_own_graph() -> None:
    warnings.warn(
        "[Graph] a graph that is opened inside plait.map, imap or Batcher is not batched with "
        "the other examples. Remove it, since they give the function a graph, and give an "
        "inner map the outer one's settings; or ask for a batch of 1",
        stacklevel=3,
    )


def check_precision(owner: str, precision: Precision) -> Precision:
    if not isinstance(precision, str) or precision not in _PRECISIONS:
        advice = "; for int8, use plait.quantize(model)" if "int8" in str(precision) else ""
        raise ValueError(
            f'[{owner}] expected precision "float32" or "bfloat16", got {precision!r}{advice}'
        )
    return precision


def graph_for(operand: _core.Handle | None = None) -> Graph | None:
    """The graph that an operation on `operand` would join."""
    own = None if operand is None else operand._graph
    found: Graph | None = own or _core.graph_in(_core.current_graph)
    return found


def draw_key(graph: Graph | None) -> int:
    """The key of the next random draw in `graph`."""
    return _core.draw_key(_random.eager_stream()) if graph is None else graph._draw_key()

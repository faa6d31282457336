"""What all recurrent builders share, and the states that they give."""

from collections.abc import Iterable, Sequence
from typing import Any, ClassVar, NoReturn, Self, cast

import numpy as np

from plait import _core
from plait._base import describe
from plait.dynet._expressions.arguments import as_rate, as_whole
from plait.dynet._expressions.expression import Expression, operation
from plait.dynet._expressions.graph import current_graph, graph_state
from plait.dynet._expressions.layout import expect_axes
from plait.dynet._expressions.native import shape_of, view
from plait.dynet._model.collection import ParameterCollection, expect_collection
from plait.dynet._model.parameters import Parameters
from plait.dynet._model.subclasses import Subclassable
from plait.dynet._operations.elementwise import nobackprop
from plait.dynet._operations.inputs import inputTensor, zeros
from plait.dynet._operations.random import masked
from plait.engine import Graph
from plait.engine.internal import CompiledCell, draw_key

# One layer's (h,), or for an LSTM (h, c). None stands for zeros, and saves their products.
LayerState = tuple[Expression, ...] | None
Weights = Sequence[Expression]

MOST_LAYERS = 1000

affine = operation("column_affine", name="add_input", numbers=False)


class RNNBuilder(Subclassable):
    """The base of the recurrent builders. It has only weights and settings, so threads share it."""

    _collection_name: ClassVar[str]
    _has_cell: ClassVar[bool] = False
    _layer_norms: Sequence[Sequence[Parameters]] = ()

    def __init__(
        self, layers: int, input_dim: int, hidden_dim: int, model: ParameterCollection
    ) -> None:
        owner = self.whoami()
        sizes = [as_whole(owner, "a size", size, 0) for size in (layers, input_dim, hidden_dim)]
        layers, input_dim, hidden_dim = sizes
        if layers > MOST_LAYERS:
            raise ValueError(f"[{owner}] expected at most {MOST_LAYERS} layers, got {layers}")
        self._spec: tuple[Any, ...] = tuple(sizes)
        self._hidden = hidden_dim
        self._collection = expect_collection(owner, model).add_subcollection(self._collection_name)
        self._input_rate = self._state_rate = 0.0
        self._layers = [self._add_layer(hidden_dim if at else input_dim) for at in range(layers)]

    def _add_layer(self, inputs: int) -> list[Parameters]:
        raise NotImplementedError

    def _add_gate(self, rows: int, *matrices: int) -> list[Parameters]:
        """A matrix for each number of columns, and then a bias."""
        add = self._collection.add_parameters
        return [*[add((rows, columns)) for columns in matrices], add(rows, 0)]

    def _step(self, run: "Run", layer: int, x: Expression, old: LayerState) -> Any:
        """One layer's next state."""
        raise NotImplementedError

    def _output(self, run: "Run", h: Expression) -> Expression:
        return h

    def _is_deterministic(self) -> bool:
        """Whether a step depends on nothing but its input, its state and the weights."""
        return not (self._input_rate or self._state_rate)

    def _gives_column(self, x: bool, old: Sequence[bool]) -> bool:
        """Whether DyNet's step gives (n, 1), given which of its operands have that shape."""
        return x or any(old) if self._layer_norms else any(old[-1:])

    def _scan(self, run: "Run", layer: int, xs: list[Expression], old: LayerState) -> Any:
        """One layer's outputs, if it is deterministic."""
        return _compiled_step._scan(xs, old, self, layer, run.update)[0]

    def _transduce(
        self, run: "Run", xs: list[Expression], states: Sequence[LayerState]
    ) -> list[Expression]:
        if xs and self._is_deterministic():
            for layer, state in enumerate(states):
                xs = self._scan(run, layer, xs, state)
            return xs
        for layer, state in enumerate(states):
            xs = [(state := self._step(run, layer, x, state))[0] for x in xs]
        return [self._output(run, h) for h in xs]

    def whoami(self) -> str:
        return self._dynet_name

    @property
    def spec(self) -> tuple[Any, ...]:
        return self._spec

    @classmethod
    def from_spec(cls, spec: Sequence[Any], model: ParameterCollection) -> Self:
        layers, input_dim, hidden_dim, *options = spec
        return cls(layers, input_dim, hidden_dim, model, *options)

    def param_collection(self) -> ParameterCollection:
        return self._collection

    def get_parameters(self) -> list[list[Parameters]]:
        return [list(layer) for layer in self._layers]

    def get_parameter_expressions(self) -> list[list[Expression]]:
        initial = graph_state().initial_states.get(id(self))
        if initial is None:
            raise ValueError(f"[{self.whoami()}] expected initial_state() first in this graph")
        return [list(initial._run.weights(row)) for row in self._layers]

    def set_dropout(self, f: float) -> None:
        self._input_rate = self._state_rate = as_rate("set_dropout", f)

    def disable_dropout(self) -> None:
        self._input_rate = self._state_rate = 0.0

    def initial_state(
        self, vecs: Sequence[Expression] | None = None, update: bool = True
    ) -> "RNNState":
        """`vecs` is as `s()` gives it. The first call's `update` holds for the whole graph."""
        state = graph_state().initial_states.get(id(self)) or self._first_state()
        if not (run := state._run).has_begun:
            run.has_begun, run.update = True, update
        return state if vecs is None else state.set_s(vecs)

    def _first_state(self) -> "RNNState":
        states: dict[int, RNNState] = graph_state().initial_states
        if (state := states.get(id(self))) is None:
            kind = _ColumnState if self._layer_norms else RNNState
            run = Run(self, current_graph(), True)
            state = states[id(self)] = kind(run, (None,) * len(self._layers))
        return state

    def initial_state_from_raw_vectors(
        self, vecs: Iterable[Any] | None, update: bool = True
    ) -> "RNNState":
        given = None if vecs is None else [inputTensor(np.asarray(vector)) for vector in vecs]
        return self.initial_state(given, update)


class MaskedRNNBuilder(RNNBuilder):
    """A builder whose dropout masks last for a whole graph."""

    def _gives_column(self, x: bool, old: Sequence[bool]) -> bool:
        return self._has_cell and super()._gives_column(x, old)

    def set_dropouts(self, d: float, d_r: float) -> None:
        """The rates for the input and for the recurrent state."""
        rates = as_rate("set_dropouts", d), as_rate("set_dropouts", d_r)
        self._input_rate, self._state_rate = rates

    def set_dropout_masks(self, batch_size: int = 1) -> None:
        """Draw this graph's masks again, for batches of that size."""
        run = self._first_state()._run
        run.mask_batch = as_whole("set_dropout_masks", "a batch size", batch_size, 0) or 1
        run.mask_keys = {}


class Run:
    """What one builder keeps for one graph.

    The graph holds this object, so this knows the graph only by its serial number, with no cycle.
    """

    __slots__ = ("builder", "has_begun", "mask_batch", "mask_keys", "serial", "update")

    def __init__(self, builder: RNNBuilder, graph: Graph, update: bool) -> None:
        self.builder, self.serial, self.update = builder, graph._serial, update
        self.has_begun = False  # Until `initial_state`, which says whether to update.
        self.mask_batch: int | None = None  # From `set_dropout_masks`. If None, that of each input.
        self.mask_keys: dict[tuple[int, str], int] = {}  # A mask is kept as the key that draws it.

    def __reduce__(self) -> NoReturn:
        raise TypeError("[RNNState] a state cannot be pickled; the values of its `s()` can")

    def weights(self, parameters: Sequence[Parameters]) -> Weights:
        return parameters if self.update else [nobackprop(p) for p in parameters]

    def drop(self, x: Expression, rate: float, layer: int, role: str) -> Expression:
        """Dropout, with one mask for each layer and role in this graph."""
        if not rate or not (graph := x._graph or current_graph()).train:
            return x
        shape = x._shape
        batch = self.mask_batch or shape[0]
        if 1 not in (batch, shape[0]):  # Another sequence of this graph may have another size.
            batch = shape[0]
        key = self.mask_keys.get((layer, role))
        if key is None:
            key = self.mask_keys[layer, role] = draw_key(graph)
        return masked(x, (batch, *shape[1:]), rate, key)

    def check(self, owner: str, x: Expression) -> None:
        shape_of(owner, x)
        if (x._graph or current_graph())._serial != self.serial:
            raise _core.GraphError(
                f"[{owner}] expected a state and an input of one graph; one of them is stale"
            )


@CompiledCell
def _compiled_step(
    builder: RNNBuilder, layer: int, update: bool, x: Expression, old: LayerState
) -> Any:
    run = Run(builder, getattr(x, "_graph", None) or current_graph(), update)
    return builder._step(run, layer, x, old)


class RNNState:
    """A position in a sequence. It never changes, so several inputs can follow one state."""

    __slots__ = ("_layers", "_output", "_previous", "_run")

    def __init__(
        self,
        run: Run,
        layers: Sequence[LayerState],
        previous: "RNNState | None" = None,
        output: Expression | None = None,
    ) -> None:
        self._run, self._layers, self._previous, self._output = run, layers, previous, output

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return self

    def add_input(self, x: Expression) -> "RNNState":
        run, layers = self._run, []
        builder = run.builder
        if not self._layers:
            raise ValueError("[add_input] expected a builder with at least one layer, got none")
        if type(x) is not Expression or x._graph_serial != run.serial:
            run.check("add_input", x)
        compiled = builder._is_deterministic()
        for layer, old in enumerate(self._layers):
            if compiled:
                new = _compiled_step(builder, layer, run.update, x, old)
            else:
                new = builder._step(run, layer, x, old)
            layers.append(new)
            x = new[0]
        return RNNState(run, layers, self, builder._output(run, x) if builder._input_rate else x)

    def add_inputs(self, xs: Iterable[Expression]) -> "list[RNNState]":
        state = self
        return [state := state.add_input(x) for x in xs]

    def transduce(self, xs: Iterable[Expression]) -> list[Expression]:
        """The outputs of `add_inputs`, without the cost of its states."""
        run, inputs = self._run, list(xs)
        if inputs and (type(inputs[0]) is not Expression or inputs[0]._graph_serial != run.serial):
            run.check("transduce", inputs[0])
        return run.builder._transduce(run, inputs, self._layers)

    def output(self) -> Expression | None:
        return self._output

    def h(self) -> tuple[Expression, ...]:
        """Each layer's output, lowest first."""
        return tuple([state[0] for state in self._shown() if state])

    def s(self) -> tuple[Expression, ...]:
        """For an LSTM every cell and then `h()`; for the others `h()`."""
        return (*[cell for state in self._shown() if state for cell in state[1:]], *self.h())

    def prev(self) -> "RNNState | None":
        return self._previous

    def b(self) -> RNNBuilder:
        return self._run.builder

    def set_h(self, es: Sequence[Expression] | None = None) -> "RNNState":
        """A successor state with these outputs, and this state's cells."""
        hs = self._checked("set_h", es, {len(self._layers)})
        return self._with(hs, self._part(1)) if self.b()._has_cell else self._with(hs)

    def set_s(self, es: Sequence[Expression] | None = None) -> "RNNState":
        """A successor state, from a list like `s()`. An LSTM also takes cells alone."""
        count = len(self._layers)
        if not self.b()._has_cell:
            return self._with(self._checked("set_s", es, {count}))
        given = self._checked("set_s", es, {count, 2 * count})
        return self._with(given[count:] or self._part(0), given[:count])

    def _shown(self) -> Sequence[LayerState]:
        """The layers' vectors, in the shapes that the program sees."""
        return self._layers

    def _part(self, at: int) -> list[Expression]:
        return [state[at] if state else zeros(self.b()._hidden) for state in self._shown()]

    def _with(self, *parts: list[Expression]) -> "RNNState":
        shown = list(zip(*parts, strict=True))
        if not self.b()._layer_norms and not any(_is_column(x) for part in parts for x in part):
            return RNNState(self._run, shown, self, parts[0][-1])
        layers = [tuple(expect_axes("set_s", x, 1) for x in layer) for layer in shown]
        return _ColumnState(self._run, layers, self, parts[0][-1], shown)

    def _checked(
        self, owner: str, given: Sequence[Expression] | None, counts: set[int]
    ) -> list[Expression]:
        if not isinstance(given, Iterable):
            raise TypeError(f"[{owner}] expected a list of expressions, got {describe(given)}")
        if len(given := list(given)) not in counts:
            wanted = " or ".join(map(str, sorted(counts)))
            raise ValueError(f"[{owner}] expected {wanted} vectors, got {len(given)}")
        for vector in given:
            self._run.check(owner, vector)
            rows, *others = vector.dim()[0]  # `dim` raises if the vector is stale.
            if rows != self.b()._hidden or set(others) - {1}:
                raise ValueError(
                    f"[{owner}] expected vectors of length {self.b()._hidden}, got {vector.dim()}"
                )
        return given


class _ColumnState(RNNState):
    """One that may show its vectors with the shape (n, 1), which DyNet's steps pass on."""

    __slots__ = ("_columns",)

    def __init__(
        self,
        run: Run,
        layers: Sequence[LayerState],
        previous: RNNState | None = None,
        output: Expression | None = None,
        shown: Sequence[LayerState] | None = None,
    ) -> None:
        super().__init__(run, layers, previous, output)
        self._columns = shown or layers

    def _shown(self) -> Sequence[LayerState]:
        return self._columns

    def add_input(self, x: Expression) -> RNNState:
        new, shown, is_column = super().add_input(x), [], _is_column(x)
        for old, layer in zip(self._columns, new._layers, strict=True):
            is_column = self.b()._gives_column(is_column, [*map(_is_column, old or ())])
            shown.append(tuple(_shaped(part, is_column) for part in layer or ()))
        output = _shaped(cast(Expression, new._output), is_column)
        return _ColumnState(self._run, new._layers, self, output, shown)

    def transduce(self, xs: Iterable[Expression]) -> list[Expression]:
        return [cast(Expression, state._output) for state in self.add_inputs(xs)]


def _is_column(x: Expression) -> bool:
    return len(x._shape) > 2


def _shaped(vector: Expression, as_column: bool) -> Expression:
    return view(vector, vector._shape[0], 1, vector._shape[-1]) if as_column else vector


class StackedRNNState:
    """States of several builders, each of which feeds the next."""

    def __init__(self, states: Sequence[RNNState], prev: "StackedRNNState | None" = None) -> None:
        self._states, self._previous = list(states), prev

    def add_input(self, x: Expression) -> "StackedRNNState":
        following: Any = x
        states = []
        for state in self._states:
            states.append(state.add_input(following))
            following = states[-1].output()
        return StackedRNNState(states, self)

    def add_inputs(self, xs: Iterable[Expression]) -> "list[StackedRNNState]":
        state = self
        return [state := state.add_input(x) for x in xs]

    def output(self) -> Expression | None:
        return self._states[-1].output()

    def h(self) -> list[tuple[Expression, ...]]:
        return [state.h() for state in self._states]

    def s(self) -> list[tuple[Expression, ...]]:
        return [state.s() for state in self._states]

    def prev(self) -> "StackedRNNState | None":
        return self._previous

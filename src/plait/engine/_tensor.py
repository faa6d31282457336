import contextvars
import math
import numbers
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from plait import _core
from plait._base import (
    BOOL,
    CPU,
    DTYPES,
    FLOAT32,
    INT64,
    Array,
    as_array,
    cuda_ordinal,
    device_name,
    device_number,
    dtype_number,
    pickle_hook,
    real_number,
)
from plait.engine import _indexing, _layout, _native, _numpy_calls, _reductions
from plait.engine._graph import Graph, graph_for
from plait.engine._native import shortcut
from plait.engine._reductions import Axes, axis_numbers, reduce

# The same as in `_native`, with the types that only this file can give them.
frontend: "_core.Frontend[Tensor]" = _native.frontend
as_tensor: Callable[[str, Any], "Tensor"] = _native.as_tensor
as_indices: Callable[[str, Any], "Tensor"] = _native.as_indices
operation = frontend.operation

_take = operation("take", axis=0, wrap_negative=True, name="index")
_cast = operation("cast", name="astype")
_to_device = operation("to_device", name="to")
_negative, _absolute = operation("negative"), operation("abs")
_equal, _not_equal = operation("equal"), operation("not_equal")
_maximum, _cumsum = operation("maximum"), operation("cumsum")
_where, _stop_gradient = operation("where"), operation("stop_gradient")
_square, _norm = operation("square"), operation("norm")
_DLPACK_CPU, _DLPACK_CUDA = 1, 2
_COMPARABLE = (_core.Handle, numbers.Real, np.ndarray, np.bool_, list, tuple)


@frontend.adopt
class Tensor(_core.Handle):
    """An array of float32, int64 or bool, which follows NumPy's rules and never changes.

    In a graph it is computed when it is first read, together with all else that is pending.
    """

    __array_priority__ = 1000  # So that `array + tensor` comes here.

    __add__ = operation("add")
    __radd__ = operation("add", swapped=True)
    __sub__ = operation("subtract")
    __rsub__ = operation("subtract", swapped=True)
    __mul__ = operation("multiply")
    __rmul__ = operation("multiply", swapped=True)
    __truediv__ = operation("divide")
    __rtruediv__ = operation("divide", swapped=True)
    __floordiv__ = operation("floor_divide")
    __rfloordiv__ = operation("floor_divide", swapped=True)
    __mod__ = operation("remainder")
    __rmod__ = operation("remainder", swapped=True)
    __pow__ = operation("power")
    __rpow__ = operation("power", swapped=True)
    __matmul__ = operation("matmul")
    __rmatmul__ = operation("matmul", swapped=True)
    __lt__ = operation("less")
    __gt__ = operation("less", swapped=True)
    __le__ = operation("less_equal")
    __ge__ = operation("less_equal", swapped=True)
    __and__ = __rand__ = operation("logical_and")
    __or__ = __ror__ = operation("logical_or")
    __getitem__ = shortcut(_take, 2)(_indexing.index)

    def __eq__(self, other: object) -> "Tensor":  # type: ignore[override]
        return _equal(self, other) if isinstance(other, _COMPARABLE) else NotImplemented

    def __ne__(self, other: object) -> "Tensor":  # type: ignore[override]
        return _not_equal(self, other) if isinstance(other, _COMPARABLE) else NotImplemented

    __hash__ = object.__hash__

    def __neg__(self) -> "Tensor":
        return _negative(self) if self._dtype == FLOAT32 else 0 - self

    def __pos__(self) -> "Tensor":
        return self

    def __abs__(self) -> "Tensor":
        return _absolute(self) if self._dtype == FLOAT32 else _maximum(self, -self)

    def __invert__(self) -> "Tensor":
        if self._dtype != BOOL:
            raise TypeError(f"[invert] expected a bool tensor, got {self.dtype}")
        return _equal(self, False)

    @property
    def shape(self) -> tuple[int, ...]:
        """The length of each axis, which is known without computing."""
        return self._shape

    @property
    def ndim(self) -> int:
        """How many axes it has."""
        return self._rank

    @property
    def size(self) -> int:
        """How many elements it has."""
        return self._size

    @property
    def dtype(self) -> np.dtype[Any]:
        """NumPy's float32, int64 or bool."""
        return DTYPES[self._dtype]

    @property
    def graph(self) -> Graph | None:
        """The graph that it belongs to. Constants and parameters have none."""
        graph: Graph | None = self._graph
        return graph

    @property
    def device(self) -> str:
        """Where its elements are: `"cpu"` or `"cuda:N"`."""
        return device_name(self._device)

    def to(self, device: str) -> "Tensor":
        """The tensor on another device. In a graph, gradients flow back through the copy."""
        number = device_number("to", device)
        if graph_for(self) is None:
            return _core.move_constant(self, number)
        return _to_device.apply((self,), device=number)

    @property
    def T(self) -> "Tensor":
        """The axes reversed."""
        return _layout.transpose(self, None)

    def astype(self, dtype: DTypeLike) -> "Tensor":
        """The elements as floats, integers or bools."""
        return _cast.apply((self,), dtype=dtype_number("astype", dtype))

    def reshape(self, *shape: int | Sequence[int]) -> "Tensor":
        """The same elements in another shape, one of whose lengths may be -1."""
        return _layout.reshape.apply((self,), *_unpacked(shape))

    def transpose(self, *axes: int | Sequence[int]) -> "Tensor":
        """The axes in the order given, or else reversed, as in NumPy. It is PyTorch's `permute`.

        `x.transpose(-2, -1)` raises, since it swaps two axes in PyTorch and does nothing in NumPy.
        """
        if all(isinstance(axis, int) for axis in axes) and axes in ((-2, -1), (0, -1), (-2, 1)):
            raise ValueError(
                f"[transpose] expected all axes in their new order, got {axes}, which does not "
                "swap two axes as it does in PyTorch; write x.T for a matrix, or name every axis, "
                "as in x.transpose(0, 2, 1)"
            )
        return _layout.transpose(self, _unpacked(axes) if axes else None)

    def squeeze(self, axis: Axes = None) -> "Tensor":
        """As `plait.squeeze`."""
        shape = self._shape
        ones = [at for at, length in enumerate(shape) if length == 1]
        axes = ones if axis is None else axis_numbers("squeeze", axis, shape)
        if not set(axes) <= set(ones):
            raise ValueError(f"[squeeze] expected axis {axis} to have length 1, got shape {shape}")
        return self.reshape([length for at, length in enumerate(shape) if at not in axes])

    def sum(self, axis: Axes = None, keepdims: bool = False, **options: Any) -> "Tensor":
        """As `plait.sum`. The options are those that `np.sum` passes on."""
        return reduce("sum", self, axis, keepdims, options)

    def mean(self, axis: Axes = None, keepdims: bool = False, **options: Any) -> "Tensor":
        """As `plait.mean`. The options are those that `np.mean` passes on."""
        if options and _reductions.needs_numpy(self, options):
            return reduce("mean", self, axis, keepdims, options)
        return _mean(self, axis, keepdims)

    def max(self, axis: Axes = None, keepdims: bool = False, **options: Any) -> "Tensor":
        """As `plait.max`. The options are those that `np.max` passes on."""
        return reduce("max", self, axis, keepdims, options)

    def min(self, axis: Axes = None, keepdims: bool = False, **options: Any) -> "Tensor":
        """As `plait.min`. The options are those that `np.min` passes on."""
        return reduce("min", self, axis, keepdims, options)

    def argmax(self, axis: int | None = None, keepdims: bool = False) -> "Tensor":
        """As `plait.argmax`."""
        return reduce("argmax", self, axis, keepdims)

    def argmin(self, axis: int | None = None, keepdims: bool = False) -> "Tensor":
        """As `plait.argmin`."""
        return reduce("argmin", self, axis, keepdims)

    def var(self, axis: Axes = None, keepdims: bool = False, *, ddof: float = 0) -> "Tensor":
        """As `plait.var`."""
        return _spread("var", self, axis, keepdims, ddof)

    def std(self, axis: Axes = None, keepdims: bool = False, *, ddof: float = 0) -> "Tensor":
        """As `plait.std`."""
        return _spread("std", self, axis, keepdims, ddof)

    def any(self, axis: Axes = None, keepdims: bool = False) -> "Tensor":
        """As `plait.any`."""
        return _reductions.count("any", self._truths(), axis, keepdims) > 0

    def all(self, axis: Axes = None, keepdims: bool = False) -> "Tensor":
        """As `plait.all`."""
        return _reductions.count("all", ~self._truths(), axis, keepdims) == 0

    def _truths(self) -> "Tensor":
        return self if self._dtype == BOOL else self != 0

    def cumsum(self, axis: int | None = None) -> "Tensor":
        """As `plait.cumsum`."""
        return _cumsum(self.reshape(-1)) if axis is None else _cumsum.apply((self,), axis=axis)

    def numpy(self) -> Array:
        """The value, as an array of the caller's own."""
        array = self._read()
        return array if array.flags.writeable else array.copy()

    def item(self) -> Any:
        """The one element, as a Python number."""
        return self._item()

    def tolist(self) -> Any:
        """The value, as nested lists of Python numbers."""
        return self._read().tolist()

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> Array:
        if copy is False and self._graph is not None:
            raise ValueError(
                "[asarray] expected to copy a tensor out of its graph, got copy=False; leave it out"
            )
        array = np.asarray(self.numpy() if copy is None else self._read(), dtype, copy=copy)
        _numpy_calls.note_read(self)
        return array

    def __array_function__(
        self, function: Callable[..., Any], types: Any, args: Any, kwargs: Any
    ) -> Any:
        return _numpy_calls.call(function, args, kwargs)

    def __array_wrap__(self, array: Array, context: Any = None, return_scalar: bool = False) -> Any:
        """NumPy hands a ufunc's result to this method, with the ufunc and its arguments."""
        return _numpy_calls.finish_ufunc(self, context, array)

    def __dlpack__(self, *, copy: bool | None = None, **options: Any) -> Any:
        # PyTorch ignores DLPack's read-only flag. A write through a shared buffer would change
        # the weights, but not the packed copy of them that products use.
        if copy is False:
            raise BufferError("[dlpack] expected to export a copy, got copy=False; leave it out")
        _numpy_calls.note_read(self)
        wanted = options.get("dl_device")
        if self._device == CPU or wanted == (_DLPACK_CPU, 0):
            return self._read().__dlpack__(copy=True, **options)
        if wanted not in (None, self.__dlpack_device__()):
            raise BufferError(
                f"[dlpack] expected to export to {self.device} or the CPU, got {wanted}"
            )
        # It is complete, so no stream has to wait for it.
        return _core.export_from_gpu(self, cuda_ordinal(self._device))

    def __dlpack_device__(self) -> tuple[int, int]:
        return (
            (_DLPACK_CPU, 0) if self._device == CPU else (_DLPACK_CUDA, cuda_ordinal(self._device))
        )

    def __float__(self) -> float:
        _numpy_calls.note_float(self)
        return float(self._item())

    def __int__(self) -> int:
        return int(self._item())

    def __index__(self) -> int:
        if self._dtype == FLOAT32 or self._shape:
            raise TypeError(f"[index] expected one integer, got {self.dtype} of shape {self.shape}")
        return int(self._item())

    def __bool__(self) -> bool:
        if self._size != 1:
            raise ValueError(f"[bool] expected one element, got shape {self.shape}")
        return bool(self._item())

    def __len__(self) -> int:
        if not self._shape:
            raise TypeError("[len] expected a tensor with at least one axis, got shape ()")
        return self._shape[0]

    def __iter__(self) -> Iterator["Tensor"]:
        return map(self.__getitem__, range(len(self)))

    def __format__(self, spec: str) -> str:
        return format(self._item(), spec) if spec else repr(self)

    def __repr__(self) -> str:
        name = type(self).__name__
        try:
            return f"{name}({np.array2string(self._read(), separator=', ', prefix=name + '(')})"
        except Exception as error:
            return f"<{name} of shape {self.shape}: {error}>"

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy or a pickle is a constant, unless it is a module's view of a parameter."""
        if view := _core.tied_view(self):
            return tied_view, view
        return tensor, (np.array(self),)


TensorLike: TypeAlias = Tensor | ArrayLike


def tensor(data: TensorLike, dtype: DTypeLike | None = None) -> Tensor:
    """A constant that any graph can use, copied from `data`.

    Floats become float32 and integers int64.
    """
    return _core.constant(Tensor, as_array("tensor", data, dtype))


@pickle_hook
def tied_view(source: Tensor, steps: list[tuple[str, Any]]) -> Tensor:
    """Each step is a primitive, with its attributes or an index."""

    def outside_any_graph(view: Tensor) -> Tensor:
        for primitive, given in steps:
            view = (
                view[given] if primitive == "take" else operation(primitive).apply((view,), *given)
            )
        return view

    view = contextvars.Context().run(outside_any_graph, source)
    _core.tie(view)
    return view


def _mean(x: Tensor, axes: Axes, keepdims: bool) -> Tensor:
    count = math.prod(x._shape[axis] for axis in axis_numbers("mean", axes, x._shape))
    total = reduce("sum", x, axes, keepdims)
    if x._dtype == INT64:  # Their sum is exact, unless it is so large that it wraps around.
        rounded = reduce("sum", x.astype(float), axes, keepdims)
        total = _where(abs(rounded) < 2.0**62, total, rounded)
    return total / float(count)


def _spread(name: str, x: Tensor, axes: Axes, keepdims: bool, ddof: float) -> Tensor:
    """The variance, or the standard deviation."""
    axes = tuple(axis_numbers(name, axes, x._shape))
    length = math.prod(x._shape[axis] for axis in axes)
    freedom = max(length - real_number(name, "a ddof", ddof), 0.0)
    if x._dtype == INT64 and length:  # Large integers that lie close would round to one float.
        least = reduce("min", x, axes, True)
        exact, rounded = x - least, x.astype(float) - least
        x = _where(rounded < 2.0**62, exact, rounded)
    deviations = x - _mean(x, axes, True)
    if name == "var":
        return reduce("sum", _square(deviations), axes, keepdims) / freedom
    return power_norm(deviations, 2, axes, keepdims) / math.sqrt(freedom)


def power_norm(x: Tensor, power: float, axes: tuple[int, ...], keepdims: bool) -> Tensor:
    """`sum(abs(x) ** power) ** (1 / power)`, with a gradient of zero where `x` is zero."""
    if power == 2 and len(axes) == x.ndim > 1:
        whole = _norm.apply((x,), flatten=True)
        return whole.reshape((1,) * x.ndim) if keepdims else whole
    if power == 2 and axes:
        for axis in reversed(axes):
            x = _norm.apply((x,), axis=axis, keep_axis=bool(keepdims))
        return x
    sizes = abs(x * 1.0)
    if all(x._shape[axis] for axis in axes):
        # Measured in units of the dominant element, no power overflows or vanishes.
        unit = _stop_gradient(reduce("max" if power > 0 else "min", sizes, axes, True))
        unit = _where((unit > 0) & (unit < math.inf), unit, 1.0)
    else:
        unit = reduce("sum", sizes, axes, True) + 1.0
    scaled = (x if power == 2 else sizes) / unit  # `abs` would lose the curvature at zero.
    total = reduce("sum", scaled**power, axes, True)
    # The root's slope is infinite at zero, so it is not taken there.
    is_zero = total == 0
    total = _where(is_zero, 1.0, total)
    root = total ** (1 / power)
    result = _where(is_zero, 0.0 if power > 0 else math.inf, root) * unit
    return result if keepdims else result.squeeze(axes)


def _unpacked(given: tuple[Any, ...]) -> Sequence[int]:
    return given[0] if len(given) == 1 and isinstance(given[0], tuple | list) else given

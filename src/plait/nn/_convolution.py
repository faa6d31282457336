import math
from collections.abc import Iterable, Sequence
from typing import Any, Literal

from plait import ops
from plait._base import whole_number
from plait.engine import Tensor
from plait.engine.internal import TensorLike, as_tensor, layout, operation
from plait.nn import _initial
from plait.nn._module import Module
from plait.nn._sequences import as_vectors, graph_of

_affine = operation("affine", name="Conv1d")
# Below this many positions, a node for each window costs less than laying them all out at once.
_FEW_ROWS = 32


class Conv1d(Module):
    """A convolution along a sequence. The windows of all examples run as one product.

    The weight has shape (window * inputs, outputs), with the earliest position's rows first.

    Args:
        inputs, outputs: The widths of the vectors.
        window: How many positions each output sees.
        stride: How far apart the outputs are.
        dilation: How far apart the positions of a window are.
        padding: Where zeros are added. `"same"` centres a window on each position, `"causal"` ends
            one there, `"valid"` adds none, and a number adds that many at both ends.
        bias: Whether a learned vector is added.
    """

    def __init__(
        self,
        inputs: int,
        outputs: int,
        window: int,
        *,
        stride: int = 1,
        dilation: int = 1,
        padding: Literal["same", "causal", "valid"] | int = "same",
        bias: bool = True,
    ) -> None:
        inputs, outputs, window, self._stride, self._dilation = _initial.sizes(
            self, inputs=inputs, outputs=outputs, window=window, stride=stride, dilation=dilation
        )
        self._span = (window - 1) * self._dilation + 1
        self._before, self._after = _margins("Conv1d", padding, self._span - 1)
        self.weight = _initial.glorot(window * inputs, outputs)
        self.bias = _initial.constant(outputs) if bias else None
        self._zero = ops.zeros(inputs)

    def __call__(self, inputs: Iterable[TensorLike]) -> list[Tensor]:
        """A vector for each window over a list of vectors, or over the rows of a matrix."""
        width, weights = (
            self._zero.size,
            [self.weight] if self.bias is None else [self.weight, self.bias],
        )
        if (
            type(inputs) is Tensor
            and inputs._shape[1:] == (width,)
            and len(inputs) >= max(self._span, _FEW_ROWS)
        ):
            rows = ops.pad(inputs, [(self._before, self._after), (0, 0)])
            shape = [(len(rows) - self._span) // self._stride + 1, len(self.weight) // width, width]
            windows = layout.strided(
                rows, 0, shape, [self._stride * width, self._dilation * width, 1]
            )
            return list(_affine(windows.reshape(shape[0], -1), *weights))
        vectors = as_vectors("Conv1d", inputs, width)
        if not vectors:
            return []
        padded = [self._zero] * self._before + vectors + [self._zero] * self._after
        if len(padded) < self._span:
            raise ValueError(
                f"[Conv1d] expected at least {self._span - self._before - self._after} positions, "
                f'got {len(vectors)}; padding="same" takes any number'
            )
        with graph_of(vectors):
            return [
                _affine(ops.concat(padded[start : start + self._span : self._dilation]), *weights)
                for start in range(0, len(padded) - self._span + 1, self._stride)
            ]


class Conv2d(Module):
    """A convolution over an image of shape (height, width, channels).

    The windows of all examples run as one product, whatever the sizes of their images. The weight
    has shape (window's height * window's width * inputs, outputs), with its rows in that order.

    Args:
        inputs, outputs: The numbers of channels.
        window, stride, dilation: As for `Conv1d`. Each is a number, or a pair (down, across).
        padding: As for `Conv1d`, or a pair of such.
        bias: Whether a learned vector is added.
    """

    def __init__(
        self,
        inputs: int,
        outputs: int,
        window: int | tuple[int, int],
        *,
        stride: int | tuple[int, int] = 1,
        dilation: int | tuple[int, int] = 1,
        padding: str | int | tuple[str | int, str | int] = "same",
        bias: bool = True,
    ) -> None:
        self._inputs, outputs = _initial.sizes(self, inputs=inputs, outputs=outputs)
        self._window = _lengths("Conv2d", "window", window)
        self._stride = _lengths("Conv2d", "stride", stride)
        self._dilation = _lengths("Conv2d", "dilation", dilation)
        axes = zip(_pair("Conv2d", "padding", padding), self._window, self._dilation, strict=True)
        self._margins = [_margins("Conv2d", zeros, (n - 1) * gap) for zeros, n, gap in axes]
        self.weight = _initial.glorot(math.prod(self._window) * self._inputs, outputs)
        self.bias = _initial.constant(outputs) if bias else None

    def __call__(self, image: TensorLike) -> Tensor:
        """An image with a pixel for each window, and `outputs` channels."""
        image = as_tensor("Conv2d", image)
        if image.ndim != 3 or image.shape[2] != self._inputs:
            raise ValueError(
                f"[Conv2d] expected one image of shape (height, width, {self._inputs}), with its "
                f"channels last, got shape {image.shape}"
            )
        padded = ops.pad(image, [*self._margins, (0, 0)])
        windows = _windows("Conv2d", padded, self._window, self._stride, self._dilation)
        weights = [self.weight] if self.bias is None else [self.weight, self.bias]
        return _affine(windows.reshape(*windows.shape[:2], -1), *weights)


class MaxPool2d(Module):
    """The largest value of each channel, in each window over an image (height, width, channels).

    Args:
        window: A number, or a pair (down, across). A window that would overhang is left out.
        stride: How far apart the windows are. By default they lie side by side.
    """

    def __init__(
        self, window: int | tuple[int, int], *, stride: int | tuple[int, int] | None = None
    ) -> None:
        self._window = _lengths("MaxPool2d", "window", window)
        self._stride = _lengths("MaxPool2d", "stride", window if stride is None else stride)

    def __call__(self, image: TensorLike) -> Tensor:
        """An image with a pixel for each window."""
        image = as_tensor("MaxPool2d", image)
        return _windows("MaxPool2d", image, self._window, self._stride, [1, 1]).max(2)


def _windows(
    owner: str, image: Tensor, window: list[int], stride: list[int], dilation: list[int]
) -> Tensor:
    """Every window, with shape (down, across, the window's pixels, channels)."""
    spans = [(length - 1) * gap + 1 for length, gap in zip(window, dilation, strict=True)]
    if image.ndim != 3 or image.shape[0] < spans[0] or image.shape[1] < spans[1]:
        raise ValueError(
            f"[{owner}] expected an image (height, width, channels) of at least {spans[0]} by "
            f"{spans[1]} pixels, got shape {image.shape} with any padding"
        )
    channels, (row, pixel, _) = image.shape[2], layout.strides_of(image.shape)
    places = [(image.shape[axis] - spans[axis]) // stride[axis] + 1 for axis in (0, 1)]
    strides = [row * stride[0], pixel * stride[1], row * dilation[0], pixel * dilation[1], 1]
    windows = layout.strided(image, 0, [*places, *window, channels], strides)
    return windows.reshape(*places, math.prod(window), channels)


def _lengths(owner: str, name: str, given: Any) -> list[int]:
    return [whole_number(owner, name, length, least=1) for length in _pair(owner, name, given)]


def _pair(owner: str, name: str, given: Any) -> Sequence[Any]:
    pair = given if isinstance(given, tuple | list) else (given, given)
    if len(pair) != 2:
        raise ValueError(f"[{owner}] expected one {name} or a pair, got {given}")
    return pair


def _margins(owner: str, padding: str | int, reach: int) -> tuple[int, int]:
    """How many zeros go before and after. A window spans `reach` positions beyond its first."""
    if not isinstance(padding, str):
        zeros = whole_number(owner, "a padding", padding, least=0)
        return zeros, zeros
    named = {"same": (reach // 2, reach - reach // 2), "causal": (reach, 0), "valid": (0, 0)}
    if padding not in named:
        raise ValueError(
            f'[{owner}] expected padding "same", "causal", "valid" or a number, got {padding!r}'
        )
    return named[padding]

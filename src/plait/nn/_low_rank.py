"""A linear layer with low-rank adapters (Hu and others, 2021). `plait.adapt` makes these."""

from collections.abc import Sequence

from plait import ops
from plait.engine import Parameter, Tensor
from plait.engine.internal import TensorLike, as_tensor, operation
from plait.nn._layers import Linear
from plait.nn._module import Module

_affine = operation("affine", name="Linear")
_thin = operation("thin_affine", name="Linear")


class Adapter(Module):
    """Adds `scale * x @ down @ up` to a layer's outputs, from number `first` on."""

    def __init__(
        self, down: Parameter, up: Parameter, scale: float, dropout: float, first: int
    ) -> None:
        self.down, self.up, self.dropout = down, up, dropout
        self._scale, self._first = scale, first


class AdaptedLinear(Linear):
    """It shares the weight and the bias of a layer, and so batches with it."""

    def __init__(self, layer: Linear, adapters: Sequence[Adapter]) -> None:
        """The adapters are in the order of their outputs, which do not overlap."""
        vars(self).update(vars(layer))
        self.adapters = list(adapters)

    def __call__(self, x: TensorLike) -> Tensor:
        return self._plus(as_tensor("Linear", x), self.bias)

    def _plus(self, x: Tensor, term: Tensor | None) -> Tensor:
        """Each product takes the sum so far in the place of a bias, which spares the additions."""
        inputs = [ops.dropout(x, one.dropout) if one.dropout else x for one in self.adapters]
        # As neighbours, these products are merged.
        narrow = [_thin(own, one.down) for one, own in zip(self.adapters, inputs, strict=True)]
        outputs, parts, end = self.weight.shape[1], [], 0
        for adapter, inner in zip(self.adapters, narrow, strict=True):
            inner = inner if adapter._scale == 1 else inner * adapter._scale
            if adapter.up.shape[1] == outputs:
                terms = () if term is None else (term,)
                return _affine(x, self.weight, _thin(inner, adapter.up, *terms))
            parts += [*_zeros(x, adapter._first - end), _thin(inner, adapter.up)]
            end = adapter._first + adapter.up.shape[1]
        update = ops.concat([*parts, *_zeros(x, outputs - end)], -1)
        return _affine(x, self.weight, update if term is None else update + term)


def _zeros(x: Tensor, columns: int) -> list[Tensor]:
    return [ops.zeros((*x.shape[:-1], columns))] if columns else []

"""A client's view of a table: it checks arrays, and cuts them into one part for each shard."""

from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from plait import _core
from plait._base import Array, as_array, describe, real_number
from plait.nn.internal import KeptElsewhere
from plait.pserver._client.rounds import Part, Pull
from plait.pserver._errors import non_finite
from plait.pserver._spec import Spec, owners
from plait.pserver._wire import WHOLE

if TYPE_CHECKING:
    from plait.pserver._client.client import Client


class Table(KeptElsewhere):
    """What dense and sparse tables share."""

    _why_not_saved = (
        "its rows are on the parameter servers; start them with checkpoint_dir= to keep those"
    )

    def __init__(self, client: "Client", spec: Spec, shards: int) -> None:
        self._client, self._spec, self._shards = client, spec, shards
        self._lr: float = spec.rule.lr
        self._servers_lr = self._lr  # The one that the servers last heard of.

    @property
    def name(self) -> str:
        """The name that it was declared by."""
        return self._spec.name

    @property
    def lr(self) -> float:
        """The learning rate, which you can set. A sync round uses the lowest rank's."""
        return self._lr

    @lr.setter
    def lr(self, value: float) -> None:
        self._lr = real_number("pserver", "lr", value)

    def __repr__(self) -> str:
        return f"<table {self.name!r}: {self._spec}>"

    def _split(self, gradient: Any) -> list[Part]:
        raise NotImplementedError

    def _plan(self, wanted: Any) -> Pull:
        raise NotImplementedError

    def _values(self, gradient: Any, shape: tuple[int, ...]) -> Array:
        values = as_array("push", gradient, np.float32)
        if values.shape != shape:
            raise ValueError(
                f"[push] expected a gradient of shape {shape} for table {self.name!r}, "
                f"got {values.shape}"
            )
        # A lone shard checks the whole push itself, so the client need not read it too.
        if self._shards > 1 and not np.isfinite(_core.euclidean_norm(values)):
            raise non_finite(self.name)
        return values

    def _rows(self, pair: Any, row_shape: tuple[int, ...]) -> tuple[Array, Array]:
        if not isinstance(pair, tuple) or len(pair) != 2:
            raise TypeError(
                f"[push] expected (ids, gradients) for table {self.name!r}, got {describe(pair)}"
            )
        ids = as_ids("push", pair[0])
        values = self._values(pair[1], ids.shape + row_shape)
        return ids.reshape(-1), values.reshape(ids.size, self._spec.width)


class RowGradient(NamedTuple):
    """A dense table's gradient in some rows. The rule leaves the other rows as they are."""

    rows: Array
    values: Array


class DenseTable(Table):
    """An array of a fixed shape, in blocks over the shards. `Client.dense` makes one."""

    def __init__(self, client: "Client", spec: Spec, shards: int) -> None:
        super().__init__(client, spec, shards)
        self._blocks = [spec.block(shard, shards) for shard in range(shards)]
        self._matrix = (spec.rows, spec.width)

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of its weights, and of a gradient."""
        return self._spec.shape

    def push(self, gradient: Any) -> None:
        """Hand the shards a gradient, without waiting for the other trainers' gradients."""
        self._client.exchange({self: gradient})

    def pull(self) -> Array:
        """The weights, with all of this trainer's pushes in them."""
        return self._client.exchange(pull={self: None})[self]

    def push_pull(self, gradient: Any) -> Array:
        """`push` and then `pull`, in one round."""
        return self._client.exchange({self: gradient}, {self: None})[self]

    def _cut(self, array: Array) -> list[Array]:
        matrix = array.reshape(self._matrix)
        return [matrix[block] for block in self._blocks]

    def _split(self, gradient: Any) -> list[Part]:
        if not isinstance(gradient, RowGradient):
            return [Part(WHOLE, [block]) for block in self._cut(self._values(gradient, self.shape))]
        rows, values = self._rows(gradient, self.shape[1:])
        shares = [np.flatnonzero((rows >= b.start) & (rows < b.stop)) for b in self._blocks]
        return [Part(len(share), [rows[share], values[share]]) for share in shares]

    def _plan(self, wanted: Any) -> Pull:
        if wanted is not None:
            raise TypeError(f"[pull] expected None for a dense table, got {describe(wanted)}")
        weights = np.empty(self.shape, np.float32)
        return Pull(
            self.name, [Part(WHOLE, [])] * self._shards, self._cut(weights), lambda: weights
        )


class SparseTable(Table):
    """Rows by any int64 id, each made when it is first used. `Client.sparse` makes one."""

    @property
    def width(self) -> int:
        """The number of floats in a row."""
        return self._spec.width

    def push(self, ids: Any, gradients: Any) -> None:
        """Hand the shards a gradient for each id. Those of a repeated id are added up."""
        self._client.exchange({self: (ids, gradients)})

    def pull(self, ids: Any) -> Array:
        """The rows, in the shape of `ids` with the width after it."""
        return self._client.exchange(pull={self: ids})[self]

    def push_pull(self, ids: Any, gradients: Any, next_ids: Any) -> Array:
        """`push`, and then `pull` of `next_ids`, in one round."""
        return self._client.exchange({self: (ids, gradients)}, {self: next_ids})[self]

    def _shares(self, ids: Array) -> list[Array]:
        owner = owners(ids, self._shards)
        return [np.flatnonzero(owner == shard) for shard in range(self._shards)]

    def _split(self, gradient: Any) -> list[Part]:
        ids, values = self._rows(gradient, self._spec.shape)
        if self._shards == 1:
            return [Part(len(ids), [ids, values])]
        return [Part(len(share), [ids[share], values[share]]) for share in self._shares(ids)]

    def _plan(self, wanted: Any) -> Pull:
        shaped = as_ids("pull", wanted)
        ids, result = shaped.reshape(-1), np.empty((*shaped.shape, self.width), np.float32)
        rows = result.reshape(-1, self.width)
        if self._shards == 1:
            return Pull(self.name, [Part(len(ids), [ids])], [rows], lambda: result)
        shares = self._shares(ids)
        targets = [np.empty((len(share), self.width), np.float32) for share in shares]

        def gathered() -> Array:
            for share, target in zip(shares, targets, strict=True):
                rows[share] = target
            return result

        return Pull(
            self.name, [Part(len(share), [ids[share]]) for share in shares], targets, gathered
        )


def as_ids(owner: str, given: Any) -> Array:
    ids = as_array(owner, given)
    if ids.dtype != np.int64 and ids.size:
        raise TypeError(f"[{owner}] expected ids that are int64, got {describe(given)}")
    return ids.astype(np.int64, copy=False)

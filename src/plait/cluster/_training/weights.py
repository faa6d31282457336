"""Keeps all the ranks' weights alike, whether or not an optimizer has them.

The core counts each parameter's changes and notes its uses, so an ordinary step reads no weights.
Weights that have changed outside a step are compared by digest, and copied from the ranks that
changed them. That is too late if another rank has already computed a gradient with the old values.
"""

import collections
import weakref
import zlib
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from plait import _core, pserver
from plait._base import Array, commit, from_stored, weight_watchers
from plait.cluster._training.communicator import Communicator, DisagreementError
from plait.cluster._training.places import current_place
from plait.engine import Gradients, Parameter
from plait.engine.internal import NarrowParameter

_ALWAYS_NEWER = 1 << 40  # As a count of changes, it makes rank 0's values win.


class Transient(Parameter):
    """A parameter that stands for rows on the servers, and so differs from rank to rank."""


class Step(NamedTuple):
    """The step that is about to be taken."""

    parameters: Sequence[_core.Handle]
    gradients: Gradients  # This rank's.
    contributors: list[int]


class _Member:
    """A parameter of this rank.

    Attributes:
        number: The same on every rank, once the ranks have paired their parameters up.
        changes: Since the ranks last had the same values.
        used: Whether a graph has used it since the last step.
        outdated: Its values were replaced by another rank's after its last use.
        trained: A distributed optimizer has it.
        watched: The ranks know that graphs use it. Changes to a mere copy, such as a running
            average, can wait until the ranks meet outside a step.
        steps_used: Of those taken so far.
    """

    def __init__(self, reference: "weakref.ref[Any]", shape: tuple[int, ...]) -> None:
        self.reference, self.shape, self.place = reference, shape, current_place()
        self.number: int | None = None
        self.changes, self.steps_used = 1, 0
        self.used = self.outdated = self.trained = self.watched = False

    @property
    def has_lasted(self) -> bool:
        """Unpaired weights that serve a second step belong to the model, and not to one batch.

        So do those that were made outside any loop and are used in one, and a layer's first ones.
        """
        if self.number is not None or not self.used:
            return False
        if self.steps_used or (self.changes == 1 and _is_a_layers(self.reference())):
            return True
        return not self.place.is_in_loop() and current_place().is_in_loop()

    def has_news(self, gradients: Gradients | None) -> bool:
        if gradients is None:
            return self.changes > 0 and self.number is not None
        if self.outdated and self.reference() in gradients:
            return True
        if self.number is None:
            return self.changes > 0 and self.has_lasted
        return self.changes > 0 if self.trained or self.watched else self.used

    def read(self) -> Sequence[Array]:
        if (weights := self.reference()) is None:
            return []
        if isinstance(weights, NarrowParameter):
            return list(weights.stored().values())
        return [weights._read()]

    def write(self, arrays: Sequence[Array]) -> None:
        weights = self.reference()
        if isinstance(weights, NarrowParameter):
            stored = dict(zip(weights.stored(), arrays, strict=True))
            commit([(_core.adopt, [weights], [from_stored("the weights", weights.shape, stored)])])
        elif isinstance(weights, Parameter):
            weights.assign(*arrays)
        elif weights is not None:
            weights._assign(*arrays)

    @property
    def has_lazy_scale(self) -> bool:
        """DyNet's decay keeps a factor apart, so equal values may go on to round differently."""
        return not isinstance(self.reference(), Parameter | None)

    def digest(self) -> int:
        return hash(tuple(zlib.crc32(np.ascontiguousarray(array).data) for array in self.read()))

    def __str__(self) -> str:
        name = getattr(self.reference(), "_name_in_module", None)
        return f"{name or 'the weights'} of shape {self.shape}, made at {self.place.line}"


class SharedWeights:
    """All the weights that this rank makes. All ranks call the methods that exchange together."""

    def __init__(self, comm: Communicator) -> None:
        self._comm = comm
        self._members: dict[int, _Member] = {}  # By id, in the order in which they were made.
        self._numbers = 0
        self._is_training = False  # Whether the job has a distributed optimizer.
        self._leader = 0  # The first rank that had a batch in the last step.
        weight_watchers.append(self._watch)

    def pair(self, parameters: Iterable[_core.Handle]) -> None:
        """Note that each is the same parameter on every rank, and is to have rank 0's values."""
        self._pair(members := self._members_of(parameters))
        for member in members:
            member.trained = True
        self._is_training = True

    def pair_the_rest(self, even_if_used: bool) -> None:
        """Pair the weights of which every rank has made equally many, on the same lines."""
        groups = collections.defaultdict(list)
        for member in self._poll():
            if member.number is None and (even_if_used or not (member.used or member.steps_used)):
                groups[member.place.stack, member.shape].append(member)
        counts = self._comm.gather({origin: len(group) for origin, group in groups.items()})
        for origin, count in counts[0].items():
            if all(theirs.get(origin) == count for theirs in counts):
                self._pair(groups[origin])

    def ignore(self, parameters: Iterable[_core.Handle]) -> None:
        for parameter in parameters:
            self._members.pop(id(parameter), None)

    def has_news(self, gradients: Gradients | None) -> bool:
        """Whether this rank needs `reconcile`. `gradients` are given before a step."""
        return any(member.has_news(gradients) for member in self._poll())

    def note_step(self, step: Step) -> None:
        """The step's own changes are the same on every rank."""
        self.note_alike(step.parameters)
        self._leader = step.contributors[0]
        for member in list(self._members.values()):
            member.steps_used += member.used
            member.used = False

    def note_alike(self, parameters: Sequence[_core.Handle]) -> None:
        _core.take_activity(list(parameters))
        for member in self._members_of(parameters):
            member.changes, member.outdated = 0, False

    def reconcile(self, step: Step | None) -> None:
        """Copy the weights that have changed. Before a step, raise if that cannot put it right."""
        members = self._poll()
        paired = {member.number: member for member in members if member.number is not None}
        changes = {number: member.changes for number, member in paired.items() if member.changes}
        used, outdated, needed = set[int](), list[str](), set(changes)
        if step:
            given = self._members_of(step.gradients)
            outdated = [str(member) for member in given if member.outdated]
            used = {number for number, member in paired.items() if member.used}
            trained = {member.number for member in self._members_of(step.parameters)}
            needed = used | (needed & trained)
        lasting = [member for member in members if step and member.has_lasted]
        shapes = {member.shape for member in lasting}
        by_rank = self._comm.gather((changes, used, outdated, needed, shapes))
        all_changes, all_used, all_outdated, all_needed, all_shapes = zip(*by_rank, strict=True)

        changed, in_use = set().union(*all_changes), set().union(*all_used)
        for number in (changed | in_use) & paired.keys() if step else ():
            paired[number].watched = number in in_use
        numbers = sorted(changed & set().union(*all_needed))
        digests = self._comm.gather([paired[n].digest() if n in paired else None for n in numbers])
        faults = [_too_late(name, r) for r, names in enumerate(all_outdated) for name in names]
        for number, found in zip(numbers, zip(*digests, strict=True), strict=True):
            counts = [theirs.get(number, 0) for theirs in all_changes]
            users = [rank for rank in step.contributors if number in all_used[rank]] if step else []
            faults += self._settle(paired.get(number), found, counts, users, step is not None)
        if step:
            faults += self._compare_unpaired(lasting, all_shapes)
        if faults and step:
            for member in members:
                member.used = member.outdated = False  # The script computes the step again.
            raise DisagreementError(faults[0])

    def _settle(
        self,
        member: _Member | None,
        digests: Sequence[int | None],
        changes: list[int],
        users: list[int],
        in_step: bool,
    ) -> list[str]:
        """Make one parameter alike. A rank that was out of batches has made fewer changes."""
        source = changes.index(max(changes))
        different = [r for r, digest in enumerate(digests) if digest not in (digests[source], None)]
        # With no distributed optimizer, the ranks may be training models of their own.
        least = changes[source] if self._is_training else 1
        if rivals := [rank for rank in different if changes[rank] >= least]:
            return [_conflict(member, source, rivals[0])]
        if different and not in_step and source not in (0, self._leader):
            return []  # A rank may try out other weights for a while.
        arrays = member.read() if member else []
        if different:
            arrays = self._comm.broadcast_arrays(arrays, source)
        if member:
            replaced = self._comm.rank in different
            if replaced or (member.has_lazy_scale and len(set(changes)) > 1):
                member.write(arrays)
                self._poll([member])
            member.changes, member.outdated = 0, replaced and member.used
            member.used &= not replaced
        return [_too_late(member, rank) for rank in different if rank in users]

    def _compare_unpaired(
        self, lasting: list[_Member], shapes: Sequence[set[tuple[int, ...]]]
    ) -> list[str]:
        """Weights that a rank alone has are its own affair, unless another has their like."""
        holders = collections.Counter(shape for theirs in shapes for shape in theirs)
        own = {(m.shape, m.digest()): str(m) for m in lasting if holders[m.shape] > 1}
        by_rank = self._comm.gather(own) if any(count > 1 for count in holders.values()) else []
        first: dict[tuple[int, ...], int] = {}
        for rank, theirs in enumerate(by_rank):
            for (shape, digest), name in theirs.items():
                earlier = by_rank[first.setdefault(shape, rank)]
                if (shape, digest) not in earlier and any(
                    key[0] == shape and key not in theirs for key in earlier
                ):
                    return [_conflict(name, first[shape], rank)]
        for member in lasting:
            member.changes = 0
        return []

    def _pair(self, members: Iterable[_Member]) -> None:
        for member in members:
            member.number, self._numbers = self._numbers, self._numbers + 1
            member.changes = _ALWAYS_NEWER if self._comm.rank == 0 else 0

    def _members_of(self, parameters: Iterable[_core.Handle]) -> list[_Member]:
        return list(filter(None, map(self._members.get, map(id, parameters))))

    def _poll(self, members: list[_Member] | None = None) -> list[_Member]:
        """Bring the members up to date with what the core has seen."""
        members = members or list(self._members.values())
        alive = {m: weights for m in members if (weights := m.reference()) is not None}
        activity = _core.take_activity(list(alive.values()))
        for member, (changes, used) in zip(alive, activity, strict=True):
            member.changes += changes
            if used:
                member.used, member.outdated = True, False
        return members

    def _watch(self, weights: _core.Handle) -> None:
        if not isinstance(weights, Transient | pserver.Rows):
            key = id(weights)
            reference = weakref.ref(weights, lambda _: self._members.pop(key, None))
            self._members[key] = _Member(reference, weights._shape)


def _is_a_layers(weights: object) -> bool:
    """DyNet's parameters all belong to a collection."""
    return weights._has_module if isinstance(weights, Parameter) else weights is not None


def _conflict(weights: object, rank: int, other: int) -> str:
    return (
        f"[step] expected the same weights on every rank, but ranks {rank} and {other} have "
        f"different values for {weights}; make them before plait.distribute, distribute each "
        "optimizer that trains them, and otherwise change them alike or on rank 0 alone"
    )


def _too_late(weights: object, rank: int) -> str:
    return (
        f"[step] expected gradients of the same weights on every rank, but rank {rank} used other "
        f"values for {weights}; after one rank loads, assigns or adds weights, call "
        "cluster.barrier() on every rank, which copies them"
    )

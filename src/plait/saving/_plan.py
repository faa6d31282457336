import dataclasses
from collections.abc import Callable, Sequence

from plait import _core
from plait._base import Call, Lock, commit
from plait.engine import Parameter


@dataclasses.dataclass
class LoadPlan:
    """The changes that a load will make.

    Attributes:
        weights: The new value of each parameter.
        parameters: The parameter that each of the file's names goes to.
        calls: All other changes.
        locks: These are held while the changes are made.
    """

    strict: bool
    weights: dict[Parameter, _core.Handle] = dataclasses.field(default_factory=dict)
    parameters: dict[str, Parameter] = dataclasses.field(default_factory=dict)
    calls: list[Call] = dataclasses.field(default_factory=list)
    locks: list[Lock] = dataclasses.field(default_factory=list)

    def carry_out(self) -> None:
        adopt = (_core.adopt, list(self.weights), list(self.weights.values()))
        _holding(sorted(self.locks, key=id), lambda: commit([*self.calls, adopt]))


def _holding(locks: Sequence[Lock], action: Callable[[], None]) -> None:
    """Nested `with` statements are safe against interrupts, and an `ExitStack` is not."""
    if not locks:
        return action()
    with locks[0]:
        return _holding(locks[1:], action)

"""An optimizer's state as named arrays, and how each array finds its parameter again.

The arrays are `steps`, `lr`, and `INDEX.NAME` for the running state of the parameter at INDEX.
Format 2 adds the three entries named below, with which a load can check the settings, and can
recognise the parameters when they are given in another order.
"""

import collections
import dataclasses
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from plait import _core
from plait._base import Array, whole_number
from plait.engine import Parameter
from plait.optim._stepper import Stepper, count_in_format_1
from plait.saving.internal import (
    MAY_BE_UNLISTED,
    OPTIONAL_PREFIX,
    Encoder,
    LoadPlan,
    Source,
    decode_value,
)

_DESCRIPTION, _COUNTS, _FINGERPRINTS = (
    OPTIONAL_PREFIX + name for name in ("description", "counts", "fingerprints")
)
_SAMPLED_WEIGHTS = 1024


@dataclasses.dataclass
class Description:
    """How an optimizer was set up.

    Attributes:
        rule: The name of its update rule.
        groups: The `lr_scale` and `weight_decay` of each parameter group.
        group_numbers: The group of each parameter.
        names: The name of each parameter in its module, where that is known.
        changed: The settings that are no longer those that it was made with.
    """

    rule: str
    settings: dict[str, Any]
    groups: list[tuple[float, float | None]]
    group_numbers: list[int]
    names: list[str | None]
    changed: list[str] = dataclasses.field(default_factory=list)


class _Identity(NamedTuple):
    name: str | None
    fingerprint: float


def state_arrays(
    stepper: Stepper, state_names: Sequence[str], parameters: Sequence[Parameter], own: Description
) -> dict[str, Array]:
    """Copies of the stepper's state. Call this between commits."""
    state = {"steps": np.array(stepper.steps)}
    for index, parameter in enumerate(parameters):
        arrays = stepper.states.get(parameter)
        if arrays is None and not parameter.requires_grad:
            continue  # A large frozen model would add twice its size in zeros.
        for place, name in enumerate(state_names):
            state[f"{index}.{name}"] = (
                arrays[place].numpy() if arrays else np.zeros(parameter.shape, np.float32)
            )
    return state | {
        _DESCRIPTION: Encoder().encode(_DESCRIPTION, vars(own)),
        _COUNTS: np.array([stepper.counts.get(parameter, 0) for parameter in parameters]),
        _FINGERPRINTS: np.array([_fingerprint(parameter) for parameter in parameters]),
    }


def read_description(state: Source) -> Description | None:
    """Format 1 has none."""
    if _DESCRIPTION not in state.arrays:
        return None
    try:
        return Description(**decode_value(_DESCRIPTION, state.read(_DESCRIPTION)))
    except TypeError:
        raise ValueError(
            f"[load] expected an optimizer's description, got another value in {state.origin}"
        ) from None


def listed_parameters(
    saved: Description | None, parameters: Sequence[Parameter]
) -> Sequence[Parameter]:
    """Those that the state is for. The first two releases' lack the tables that began frozen."""
    fewer = [parameter for parameter in parameters if not hasattr(parameter, MAY_BE_UNLISTED)]
    return fewer if saved is None or len(saved.names) == len(fewer) else parameters


def match_parameters(
    state: Source, saved: Description, names: Mapping[Parameter, str | None], plan: LoadPlan
) -> list[Parameter]:
    """The parameters, which are the keys of `names`, in the order in which they were saved."""
    count = len(saved.names)
    if count != len(names):
        raise ValueError(
            f"[load] expected the state of {len(names)} parameters, got that of {count} in "
            f"{state.origin}"
        )
    # Where this load also fills the model, the file says which weights each state belongs to.
    matched: dict[int, Parameter] = {}
    for index, name in enumerate(state.notes.trained.get(state.key, [])[:count]):
        if name is not None and name in plan.parameters:
            if plan.parameters[name] not in names:
                raise ValueError(
                    f"[load] expected the state of this optimizer's parameters, got that of {name} "
                    f"in {state.origin}"
                )
            matched[index] = plan.parameters[name]
    taken = set(matched.values())
    if len(taken) < len(matched):
        raise ValueError(f"[load] expected weights tied as they were in {state.origin}, got others")

    fingerprints = _read_list(state, _FINGERPRINTS, count)
    theirs = {
        i: _Identity(saved.names[i], fingerprints[i]) for i in range(count) if i not in matched
    }
    ours = {
        parameter: _Identity(name, _fingerprint(plan.weights.get(parameter, parameter)))
        for parameter, name in names.items()
        if parameter not in taken
    }
    matched |= _pair(theirs, ours, state, plan.strict)
    return [matched[index] for index in range(count)]


def _pair(
    theirs: dict[int, _Identity], ours: dict[Parameter, _Identity], state: Source, strict: bool
) -> dict[int, Parameter]:
    """By the first kind of evidence on which both sides agree, and otherwise by position."""
    evidence: Callable[[_Identity], Hashable]
    for evidence in (tuple, lambda one: one.fingerprint, lambda one: one.name):
        waiting = collections.defaultdict(collections.deque)  # type: ignore[var-annotated]
        for parameter, identity in ours.items():
            waiting[evidence(identity)].append(parameter)
        pairs = {
            index: waiting[evidence(identity)].popleft()
            for index, identity in theirs.items()
            if waiting[evidence(identity)]
        }
        if len(pairs) == len(theirs):
            return pairs
    saved, own = (collections.Counter(one.name for one in side.values()) for side in (theirs, ours))
    if strict and None not in saved + own:
        raise ValueError(
            f"[load] expected the state of {next(iter(own - saved))}, got that of "
            f"{next(iter(saved - own))} in {state.origin}; strict=False pairs them by position"
        )
    return dict(zip(theirs, ours, strict=True))


def read_progress(
    state: Source, state_names: Sequence[str], parameters: Sequence[Parameter]
) -> dict[str, Any]:
    """The new attributes of a stepper. `parameters` are in the order in which they were saved."""
    shapes: dict[str, tuple[int, ...] | None] = {"steps": (), "lr": ()}
    counts = None
    if _DESCRIPTION in state.arrays:
        shapes |= dict.fromkeys([_DESCRIPTION, _COUNTS, _FINGERPRINTS])
        counts = [_steps(count) for count in _read_list(state, _COUNTS, len(parameters))]
    stored = {}
    for index, parameter in enumerate(parameters):
        names = [f"{index}.{name}" for name in state_names]
        if counts is None or counts[index] or any(name in state.arrays for name in names):
            stored[parameter] = names
            shapes |= dict.fromkeys(names, parameter.shape)
    state.check(shapes, advice="; to load a model whose shapes differ, leave its optimizer out")
    steps = _steps(state.read("steps").item())
    states = {p: [state.read_constant(name) for name in names] for p, names in stored.items()}
    if counts is None:
        counts = [count_in_format_1(steps, states[parameter]) for parameter in parameters]
    return {
        "steps": steps,
        "states": states,
        "counts": {p: min(count, steps) for p, count in zip(parameters, counts, strict=True)},
    }


def _steps(count: object) -> int:
    return whole_number("load", "a number of steps", count, least=0)


def _read_list(state: Source, name: str, length: int) -> list[Any]:
    if name not in state.arrays or not state.fits(name, (length,)):
        raise ValueError(f"[load] expected {length} numbers in {name}, but {state.origin} differs")
    return list(state.read(name).tolist())


def _fingerprint(weights: _core.Handle) -> float:
    """A weighted sum of some of the weights, which tells parameters of the same shape apart."""
    flat = weights._read().reshape(-1)
    sample = flat[:: 1 + len(flat) // _SAMPLED_WEIGHTS].astype(np.float64)
    return float(np.sum(sample * np.linspace(1, 2, len(sample)), where=np.isfinite(sample)))

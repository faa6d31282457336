"""What one check found on one host."""

import collections
import dataclasses
import shlex
from collections.abc import Hashable, Iterable, Mapping
from typing import Literal, TypeVar

from plait.cluster._hosts.file import Cluster

_Value = TypeVar("_Value", bound=Hashable)

State = Literal["ok", "warning", "failed", "skipped"]


@dataclasses.dataclass(frozen=True)
class Mend:
    """A shell command that fixes a problem, to be run on `host`, or else on this machine."""

    command: str
    host: str | None = None


@dataclasses.dataclass(frozen=True)
class Finding:
    check: str
    host: str
    state: State
    found: str
    cause: str | None = None
    mend: Mend | None = None


def command(*words: object, on: str | None = None) -> Mend:
    return Mend(shlex.join(map(str, words)), on)


def run_setup(cluster: Cluster) -> Mend:
    return command("plait", "cluster", "setup", _as_argument(cluster.path), "--apply")


def edit_cluster_file(cluster: Cluster) -> Mend:
    return Mend(f"${{EDITOR:-vi}} {shlex.quote(_as_argument(cluster.path))}")


def most_common(values: Mapping[str, _Value]) -> tuple[str, _Value]:
    """(The first host that has the commonest value, that value). The earlier host wins a tie."""
    value = collections.Counter(values.values()).most_common(1)[0][0]
    return next(host for host in values if values[host] == value), value


def listed(names: Iterable[str], most: int = 8) -> str:
    names = list(names)
    more = f" and {len(names) - most} more" if len(names) > most else ""
    return ", ".join(names[:most]) + more


def _as_argument(path: str) -> str:
    return f"./{path}" if path.startswith("-") else path

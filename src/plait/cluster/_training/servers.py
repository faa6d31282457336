"""The parameter servers of `plait run --servers`: starting one, and finding them from a rank."""

import contextlib
import os
import socket
from pathlib import Path
from typing import Any

from plait import pserver
from plait._base import rank
from plait.cluster._training.world import current_world
from plait.pserver.internal import hosts_of

ADDRESSES_VARIABLE, KEY_VARIABLE = "PLAIT_SERVERS", "PLAIT_SERVER_KEY"
REPLICAS_VARIABLE = "PLAIT_SERVER_REPLICAS"
OPTIONS_VARIABLE = "PLAIT_SERVER_OPTIONS"  # The names of the `--server-` options that were given.


def interface_with(address: str) -> str | None:
    """The network interface whose first address this is."""
    for _, name in socket.if_nameindex():
        with contextlib.suppress(ValueError):  # It has no address.
            if address in hosts_of([name], has_key=True):
                return name
    return None


def start_server(address: str, key: Path, settings: dict[str, Any]) -> pserver.Server:
    """Start a server on the interface that has `address`.

    It sums, since ranks do the averaging. After a restart they all take an unfinished step again.
    """
    if (name := interface_with(address)) is None:
        raise ValueError(f"expected an interface whose first address is {address}, for a server")
    return pserver.start(
        name, key=key, reduce="sum", resume_rounds=False, comment="plait run", **settings
    )


def has_servers() -> bool:
    """A process that a rank has started inherits the addresses, but is not part of the job."""
    return current_world() is not None and bool(os.environ.get(ADDRESSES_VARIABLE))


def given_options() -> str:
    return os.environ.get(OPTIONS_VARIABLE, "") if has_servers() else ""


def connect() -> pserver.Client:
    if not has_servers():
        raise RuntimeError(
            "[distribute] expected servers for via='pserver'; start it with `plait run --servers 1`"
        )
    # The timeout only has to outlast a large checkpoint: the launcher notices a dead server itself.
    addresses, key = os.environ[ADDRESSES_VARIABLE], os.environ[KEY_VARIABLE]
    replicas = int(os.environ[REPLICAS_VARIABLE])
    return pserver.connect(addresses, rank(), key=key, timeout=3600, replicas=replicas)

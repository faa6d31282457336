"""plait's pytest plugin: the `pserver` fixture.

Every pytest run loads it, so it lies outside `plait`, and imports that only when a test asks.
"""

import contextlib
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pytest

if TYPE_CHECKING:
    from plait.pserver import Client, Server

__all__ = ["Servers", "pserver"]


class Servers:
    """Starts parameter servers and connects clients, all of which end with the test.

    `pserver(...)` takes the arguments of `plait.pserver.start`. Its default port is 0, so tests
    can run side by side.
    """

    def __init__(self, cleanup: contextlib.ExitStack, folders: pytest.TempPathFactory) -> None:
        self._cleanup, self._folders = cleanup, folders
        self._default: Server | None = None

    def __call__(self, **settings: Any) -> "Server":
        from plait.pserver import start

        server = start(**settings)
        self._cleanup.callback(server.kill)
        return server

    @property
    def addresses(self) -> list[str]:
        """Those of a server with the default settings, which starts on first use."""
        if self._default is None:
            self._default = self()
        return self._default.addresses

    def connect(
        self, to: "Server | Iterable[str] | None" = None, rank: int | None = 0, **options: Any
    ) -> "Client":
        """A client of a server, of a list of addresses, or else of the default server."""
        from plait.pserver import Server, connect

        addresses = self.addresses if to is None else to.addresses if isinstance(to, Server) else to
        client = connect(addresses, rank, **options)
        self._cleanup.callback(client.abandon)
        return client

    def keygen(self) -> Path:
        """A new key file, for `key=`."""
        from plait.pserver import keygen

        path = self._folders.mktemp("pserver") / "key.pem"
        keygen(path)
        return path


@pytest.fixture
def pserver(tmp_path_factory: pytest.TempPathFactory) -> Iterator[Servers]:
    """Parameter servers on ports that the kernel picks: `pserver(...)`, `pserver.connect(...)`."""
    with contextlib.ExitStack() as cleanup:
        yield Servers(cleanup, tmp_path_factory)

"""A host's addresses, and whether it can connect to the others as MPI will."""

from __future__ import annotations

import contextlib
import json
import os
import shutil
import socket
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor

CLEANUP = contextlib.ExitStack()
_SECONDS_TO_CONNECT = 4


def addresses() -> dict[str, str]:
    """The interface of each IPv4 address that is up. An address is written as 10.0.0.1/24."""
    ip = shutil.which("ip", path=os.environ.get("PATH", "") + ":/usr/sbin:/sbin")
    if not ip:
        raise RuntimeError("the program `ip` is missing")
    listing = subprocess.check_output([ip, "-json", "-4", "address", "show", "up"], input=b"")
    return {
        f"{address['local']}/{address['prefixlen']}": interface["ifname"]
        for interface in json.loads(listing)
        for address in interface.get("addr_info", [])
        if "local" in address
    }


def listen(address: str, greeting: str) -> int:
    """Send `greeting` to each connection, until the session ends. Returns the port."""
    server = CLEANUP.enter_context(socket.create_server((address, 0), backlog=1024))

    def greet() -> None:
        while server.fileno() >= 0:
            with contextlib.suppress(OSError), server.accept()[0] as connection:
                connection.sendall(greeting.encode())

    threading.Thread(target=greet, daemon=True).start()
    return int(server.getsockname()[1])


def connect_to_each(peers: dict[str, tuple[str, int]]) -> dict[str, str]:
    """The error for each peer that did not answer with its own name."""

    def failure(peer: str) -> str:
        address, port = peers[peer]
        try:
            with socket.create_connection((address, port), _SECONDS_TO_CONNECT) as connection:
                greeting = connection.recv(len(peer), socket.MSG_WAITALL)
        except OSError as error:
            return error.strerror or str(error)
        return "" if greeting == peer.encode() else "something else answered"

    with ThreadPoolExecutor(256) as pool:
        failures = {peer: pool.submit(failure, peer) for peer in peers}
    return {peer: future.result() for peer, future in failures.items() if future.result()}

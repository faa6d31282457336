"""The server's process. `start` runs this module, and hands it sockets that already listen.

It reads one line of JSON, and writes a line when it is ready, and another if it fails.
"""

import contextlib
import functools
import json
import os
import resource
import secrets
import signal
import socket
import sys
import threading
import time
from collections.abc import Callable

from plait.pserver import _shared
from plait.pserver._errors import ServerError
from plait.pserver._keys import tls_context
from plait.pserver._server.checkpoint import CheckpointFolder
from plait.pserver._server.connection import serve
from plait.pserver._server.replicas.keeper import keep
from plait.pserver._server.replicas.member import Replica
from plait.pserver._server.restoring import OpenCheckpoint
from plait.pserver._server.shard import Shard
from plait.pserver._server.sockets import check_users_are_known
from plait.pserver._settings import Settings

_POLL_SECONDS = 0.02
_MAX_READERS = 256
_SPARE_CONNECTIONS = 128  # For `status`, other shards, and clients that have yet to join.
_DESCRIPTORS_TO_SHARE = 4  # For a connection's socket and shared memory, while that is replaced.
_STOP_SIGNALS = {signal.SIGTERM, signal.SIGINT}


def main() -> None:
    # Blocked in every thread, they stay pending until the main one looks.
    signal.pthread_sigmask(signal.SIG_BLOCK, _STOP_SIGNALS)
    orders = json.loads(sys.stdin.readline())
    try:
        _run(Settings(**orders["settings"]), orders["listeners"], orders["parent"])
    except (OSError, ServerError) as error:
        _report(str(error))
        os._exit(1)
    os._exit(0)  # Sessions may still be blocked on their sockets.


def _run(settings: Settings, listeners: list[list[int]], parent: int) -> None:
    tls = None if settings.key is None else tls_context(settings.key, server=True)
    own_tls = None if settings.key is None else tls_context(settings.key, server=False)
    if tls is None:
        check_users_are_known()
    folder = None if settings.checkpoint_dir is None else CheckpointFolder(settings.checkpoint_dir)
    if folder is not None:
        folder.prepare()
        if (latest := folder.latest()) is not None:
            with OpenCheckpoint(latest):
                pass  # If it cannot be restored, `start` should be the one to say so.
    boot = secrets.token_hex(8)
    # Readers, and shared memory, must leave a file descriptor for each trainer.
    budget = _raise_descriptor_limit() // len(listeners)
    readers = max(1, min(_MAX_READERS, (budget - settings.trainers) // 2))
    clients = settings.trainers + readers + _SPARE_CONNECTIONS
    can_share = _shared.AVAILABLE and budget >= _DESCRIPTORS_TO_SHARE * clients
    shards = [Shard(settings, f"{boot}-{i}", folder, readers) for i in range(len(listeners))]
    for shard, descriptors in zip(shards, listeners, strict=True):
        replica = Replica(shard)
        threading.Thread(target=keep, args=(replica, own_tls), daemon=True).start()
        for descriptor in descriptors:
            listener = socket.socket(fileno=descriptor)
            handle = functools.partial(serve, replica=replica, tls=tls, can_share=can_share)
            threading.Thread(target=_accept, args=(listener, clients, handle), daemon=True).start()
    _report("")

    while os.getppid() == parent and not signal.sigpending() & _STOP_SIGNALS:
        if settings.stop_when_done and all(shard.run.barrier.done for shard in shards):
            break
        time.sleep(_POLL_SECONDS)
    _stop(shards)


def _raise_descriptor_limit() -> int:
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with contextlib.suppress(ValueError, OSError):  # macOS refuses its own hard limit.
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))
    return resource.getrlimit(resource.RLIMIT_NOFILE)[0]


def _accept(listener: socket.socket, limit: int, handle: Callable[[socket.socket], None]) -> None:
    """Serve each connection on a thread. Those beyond the limit wait in the kernel's queue."""
    places = threading.Semaphore(limit)

    def serve_one(connection: socket.socket) -> None:
        try:
            handle(connection)
        finally:
            places.release()

    listener.setblocking(True)
    while places.acquire():
        try:
            with contextlib.ExitStack() as cleanup:
                connection = cleanup.enter_context(listener.accept()[0])
                threading.Thread(target=serve_one, args=(connection,), daemon=True).start()
                cleanup.pop_all()
        except (OSError, MemoryError, RuntimeError):  # Out of descriptors or memory, for now.
            places.release()
            time.sleep(_POLL_SECONDS)


def _stop(shards: list[Shard]) -> None:
    for shard in shards:
        with shard.changed:
            shard.stopped = True
    for shard in shards:
        with shard.changed:
            shard.save_final()


def _report(failure: str) -> None:
    """Write a line to the parent. An empty one says that the server is ready."""
    with contextlib.suppress(BrokenPipeError):
        print(json.dumps(failure), flush=True)


if __name__ == "__main__":
    main()

"""The server's process. `start` runs this module, and hands it sockets that already listen.

It reads one line of JSON, and writes a line when it is ready, and another if it fails.
"""

import contextlib
import json
import os
import secrets
import signal
import socket
import ssl
import sys
import threading
import time

from plait.pserver._errors import ServerError
from plait.pserver._keys import tls_context
from plait.pserver._server.barrier import widest
from plait.pserver._server.checkpoint import CheckpointFolder
from plait.pserver._server.connection import serve
from plait.pserver._server.shard import Shard
from plait.pserver._settings import Settings

_GLANCE = 0.1
_SPARE_CONNECTIONS = 128  # On each listener, beyond one for each trainer.
_ENDINGS = {signal.SIGTERM, signal.SIGINT}


def main() -> None:
    # Blocked in every thread, they stay pending until the main one looks.
    signal.pthread_sigmask(signal.SIG_BLOCK, _ENDINGS)
    orders = json.loads(sys.stdin.readline())
    try:
        _run(Settings(**orders["settings"]), orders["listeners"], orders["parent"])
    except (OSError, ServerError) as error:
        _tell(str(error))
        os._exit(1)
    os._exit(0)  # Sessions may still be blocked on their sockets.


def _run(settings: Settings, listeners: list[list[int]], parent: int) -> None:
    tls = None if settings.key is None else tls_context(settings.key, server=True)
    folder = None if settings.checkpoint_dir is None else CheckpointFolder(settings.checkpoint_dir)
    if folder is not None and (latest := folder.latest()) is not None:
        latest.manifests()  # If it cannot be restored, `start` should be the one to say so.
    boot = secrets.token_hex(8)
    shards = [Shard(settings, f"{boot}-{index}", folder) for index in range(len(listeners))]
    for shard, descriptors in zip(shards, listeners, strict=True):
        for descriptor in descriptors:
            listener = socket.socket(fileno=descriptor)
            threading.Thread(target=_accept, args=(listener, shard, tls), daemon=True).start()
    _tell("")

    while os.getppid() == parent and not signal.sigpending() & _ENDINGS:
        if settings.stop_when_done and all(shard.run.barrier.done for shard in shards):
            break
        time.sleep(_GLANCE / 5)
    _finish(shards)


def _accept(listener: socket.socket, shard: Shard, tls: ssl.SSLContext | None) -> None:
    threads: list[threading.Thread] = []
    listener.setblocking(True)
    while True:
        try:
            connection, _ = listener.accept()
        except OSError:  # Out of descriptors, for now.
            time.sleep(_GLANCE)
            continue
        threads = [thread for thread in threads if thread.is_alive()]
        if len(threads) >= shard.settings.trainers + _SPARE_CONNECTIONS:
            connection.close()
            continue
        threads.append(threading.Thread(target=serve, args=(connection, shard, tls), daemon=True))
        threads[-1].start()


def _finish(shards: list[Shard]) -> None:
    """Stop serving, and save what has been learnt."""
    for shard in shards:
        with shard.changed:
            shard.stopped = True
    newest = max(shard.run.number for shard in shards)
    used = [shard for shard in shards if shard.place is not None and shard.run.number == newest]
    if used and used[0].folder is not None:
        cut = widest([shard.run.barrier.cut() for shard in used])
        for shard in used:
            with shard.changed:
                shard.save(cut)


def _tell(failure: str) -> None:
    with contextlib.suppress(BrokenPipeError):
        print(json.dumps(failure), flush=True)


if __name__ == "__main__":
    main()

"""Starting, watching and stopping a server's process."""

import atexit
import contextlib
import dataclasses
import json
import os
import selectors
import signal
import subprocess
import sys
import time
from collections.abc import Iterable
from pathlib import Path
from typing import Any, Self

from plait._base import describe, real_number
from plait.pserver._client.links import status
from plait.pserver._errors import ServerError
from plait.pserver._keys import PathLike, tls_context
from plait.pserver._server.checkpoint import CheckpointFolder
from plait.pserver._server.listeners import hosts_of, listen, ports_of
from plait.pserver._settings import Settings

_CHECKPOINT_EVERY = 1000
_START_SECONDS = 60.0
_FLUSH_SECONDS = 60.0  # A checkpoint's file does not grow while it is being flushed to the disk.
_LOOK_SECONDS = 1.0


class Server:
    """The handle that `start` returns. Its `with` block stops the server.

    Attributes:
        addresses: One "host:port" for each shard, on the first interface.
    """

    def __init__(self, settings: Settings, hosts: list[str], ports: list[int]) -> None:
        self._settings, self._hosts, self._ports = settings, hosts, ports
        self._parent, self._killed, self._failure = os.getpid(), False, ""
        self._launch()
        self.addresses = [f"{hosts[0]}:{port}" for port in self._ports]

    @property
    def pid(self) -> int:
        """The id of the server's process."""
        return self._process.pid

    @property
    def running(self) -> bool:
        """Whether the server's process is alive."""
        return self._process.poll() is None

    def status(self) -> list[dict[str, Any]]:
        """See `plait.pserver.status`."""
        return status(self.addresses, key=self._settings.key)

    def wait(self, timeout: float | None = None) -> None:
        """Return when the server has stopped. Raises `ServerError` if it failed."""
        seconds = None if timeout is None else real_number("wait", "a timeout", timeout)
        try:
            code = self._process.wait(seconds)
        except subprocess.TimeoutExpired:
            raise TimeoutError(f"[wait] {self._name} is still running after {timeout} s") from None
        self._collect()
        self._end_known = True
        if code != 0 and not self._killed:
            how = f"was ended by signal {-code}" if code < 0 else f"exited with status {code}"
            raise ServerError(f"[wait] {self._name} failed: {self._failure or f'it {how}'}")

    def stop(self, timeout: float = 120.0) -> None:
        """End the server, after a last checkpoint if it keeps them. Raises if that fails.

        It is killed after `timeout` seconds without progress, however long the checkpoint takes.
        """
        timeout = real_number("stop", "a timeout", timeout)
        if not self.running:
            self._collect()
            if self._settings.checkpoint_dir is not None and not self._end_known:
                self.wait()  # If it crashed, the last checkpoint is missing.
            return
        self._process.send_signal(signal.SIGTERM)
        self._process.send_signal(signal.SIGCONT)
        folder, drafts = self._settings.checkpoint_dir, dict[Path, int]()
        deadline = time.monotonic() + timeout
        while True:
            with contextlib.suppress(TimeoutError):
                return self.wait(max(min(deadline - time.monotonic(), _LOOK_SECONDS), 0))
            before, drafts = drafts, {} if folder is None else CheckpointFolder(folder).drafts()
            if drafts != before:
                deadline = time.monotonic() + max(timeout, _FLUSH_SECONDS)
            elif time.monotonic() >= deadline:
                self.kill()
                raise TimeoutError(
                    f"[stop] {self._name} was killed after {timeout:g} s without progress"
                )

    def kill(self) -> None:
        """End the server at once, as a crash would. For testing what survives one."""
        self._killed, self._end_known = self._killed or self.running, True
        self._process.kill()
        self._process.wait()
        self._collect()

    def restart(self) -> None:
        """Stop the server if it runs, and start it again on the same addresses."""
        if self.running:
            self.stop()
        self._collect()
        self._launch()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.stop()

    def __repr__(self) -> str:
        return f"<{self._name}, {'running' if self.running else 'ended'}>"

    @property
    def _name(self) -> str:
        return f"the server at {self._hosts[0]}:{self._ports[0]}"

    def _launch(self) -> None:
        # The sockets are bound here and handed down, so no port is free between choice and use.
        with contextlib.ExitStack() as cleanup:
            shards = [listen(self._hosts, port, cleanup) for port in self._ports]
            self._ports = [listeners[0].getsockname()[1] for listeners in shards]
            descriptors = [[listener.fileno() for listener in listeners] for listeners in shards]
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", "plait.pserver._process"],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                pass_fds=[descriptor for group in descriptors for descriptor in group],
                env={**os.environ, "OPENBLAS_NUM_THREADS": "1"},  # It needs no BLAS threads.
                # Ctrl-C is for the parent to handle. In a session of its own, Linux would schedule
                # the server apart, and a client that polls could not yield its core to it.
                process_group=0,
            )
        self._killed, self._failure = False, ""
        self._end_known = False  # Whether the caller ended it, or has been told how it ended.
        try:
            self._await_ready(descriptors)
        except BaseException:
            self.kill()
            raise
        atexit.register(self._stop_at_exit)

    def _await_ready(self, descriptors: list[list[int]]) -> None:
        assert self._process.stdin and self._process.stdout
        settings = dataclasses.asdict(self._settings)
        orders = {"settings": settings, "listeners": descriptors, "parent": os.getpid()}
        with contextlib.suppress(BrokenPipeError), self._process.stdin as pipe:
            pipe.write(json.dumps(orders).encode() + b"\n")
        with selectors.DefaultSelector() as selector:
            selector.register(self._process.stdout, selectors.EVENT_READ)
            if not selector.select(_START_SECONDS):
                raise TimeoutError(f"[start] {self._name} was not ready after {_START_SECONDS:g} s")
        line = self._process.stdout.readline()
        if failure := json.loads(line) if line else "its process ended; see its standard error":
            raise ServerError(f"[start] {self._name} could not start: {failure}")

    def _collect(self) -> None:
        """After the process has ended, read why it failed."""
        atexit.unregister(self._stop_at_exit)
        assert self._process.stdout
        with contextlib.suppress(ValueError), self._process.stdout as pipe:  # It may say nothing.
            self._failure = json.loads(pipe.readline())

    def _stop_at_exit(self) -> None:
        if os.getpid() == self._parent and self.running:
            self.stop()


def start(
    nics: str | Iterable[str] = "lo",
    port: int = 0,
    ports_num: int = 1,
    num_gradient_servers: int | None = None,
    comment: str = "",
    *,
    num_gradient_server: int | None = None,
    mode: str | None = None,
    reduce: str = "mean",
    staleness: int | None = None,
    rejoin_timeout: float = 30.0,
    stop_when_done: bool = False,
    key: PathLike | None = None,
    checkpoint_dir: PathLike | None = None,
    checkpoint_every: int | None = _CHECKPOINT_EVERY,
    resume_rounds: bool = True,
    max_frame: int = 1 << 30,
) -> Server:
    """Run a server in a process of its own, which ends with this one, and return once it listens.

    Args:
        nics: The interfaces to listen on, as a list or with commas. Any but loopback needs `key`.
        port: The first port. With 0, the kernel picks each.
        ports_num: The number of shards.
        num_gradient_servers: The number of trainers, 1 by default; or `num_gradient_server`.
        comment: Shown by `status`.
        mode: "sync", the default, applies one push from each trainer together. "async" applies
            each as it arrives.
        reduce: Whether a sync round applies the "mean" or the "sum" of its gradients.
        staleness: How many steps a trainer may get ahead of the slowest. It implies "async".
        rejoin_timeout: How many seconds trainers wait for one that has died, before they raise.
        stop_when_done: Stop once every trainer has closed its client.
        key: A file from `keygen`. With it, every connection is mutual TLS 1.3. Without, only your
            own user's processes are served.
        checkpoint_dir: Where to save, and to restore from. The servers of one job share it.
        checkpoint_every: The steps between checkpoints. With `None`, only on request and at stop.
        resume_rounds: With `False`, a restore drops a sync round that only some trainers had
            joined. That suits trainers that all start again from the same step.
        max_frame: The most bytes of arrays in one request to a shard, or in one reply.
    """
    counts = [count for count in (num_gradient_servers, num_gradient_server) if count is not None]
    if counts and counts[0] != counts[-1]:
        raise ValueError(
            f"[start] expected one number of trainers, got {counts[0]} and {counts[1]}"
        )
    if checkpoint_dir is None and checkpoint_every not in (None, _CHECKPOINT_EVERY):
        raise ValueError(
            f"[start] expected checkpoint_dir= with checkpoint_every={checkpoint_every}, got none"
        )
    if mode is None:
        mode = "sync" if staleness is None else "async"
    settings = Settings(
        trainers=counts[0] if counts else 1,
        comment=comment,
        mode=mode,
        reduce=reduce,
        staleness=staleness,
        rejoin_timeout=rejoin_timeout,
        stop_when_done=bool(stop_when_done),
        key=None if key is None else os.path.abspath(key),
        checkpoint_dir=None if checkpoint_dir is None else os.path.abspath(checkpoint_dir),
        checkpoint_every=checkpoint_every,
        max_frame=max_frame,
        resume_rounds=bool(resume_rounds),
    )
    if key is not None:
        tls_context(key, server=True)
    hosts = hosts_of(nics, has_key=key is not None)
    return Server(settings, hosts, ports_of(port, ports_num))


def wait(psid: Server, timeout: float | None = None) -> None:
    """Return when the server has stopped. Raises `ServerError` if it failed, or `TimeoutError`."""
    _checked("wait", psid).wait(timeout)


def stop(psid: Server, timeout: float = 120.0) -> None:
    """End the server, after a last checkpoint if it keeps them. A second call does nothing."""
    _checked("stop", psid).stop(timeout)


def _checked(operation: str, psid: Server) -> Server:
    if not isinstance(psid, Server):
        raise TypeError(f"[{operation}] expected the result of start(), got {describe(psid)}")
    return psid

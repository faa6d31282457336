"""A client's link to one shard, with errors that say which shard is at fault."""

import contextlib
import copy
import ipaddress
import math
import re
import socket
import ssl
import sys
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from plait._base import describe, real_number
from plait.pserver import _shared, _wire
from plait.pserver._errors import DisconnectedError, NobodyListensError, ProtocolError, from_reply
from plait.pserver._keys import PathLike, tls_context
from plait.pserver._settings import LONGEST_WAIT
from plait.pserver._wire import Carried, Message

_ADDRESS = re.compile(r"([^\s:/]+):([0-9]{1,5})")
# A client waits this much longer than a shard does, since the shard can name the missing trainer.
_GRACE = 2.0
# With replicas, a shard that is quiet for the first time is greeted, and has the second to answer.
_QUIET, GREETING_WAIT = 0.5, 1.5


class Request(NamedTuple):
    message: Message
    arrays: Sequence[Carried] = ()
    targets: Sequence[Carried] = ()  # Filled from the reply.


class Link:
    """A connection to one shard.

    Attributes:
        host: Its IP address, once it has been opened.
        silent: Set if the shard has stopped answering, to spare the next survey a wait.
        vouched_at: When the client last told this shard that it knows of no later view.
    """

    def __init__(
        self,
        index: int,
        address: str,
        tls: ssl.SSLContext | None,
        timeout: float,
        share: bool = False,
    ) -> None:
        match = _ADDRESS.fullmatch(address.strip()) if isinstance(address, str) else None
        if match is None or not 0 < int(match[2]) < 65536:
            raise ValueError(f"[connect] expected an address as host:port, got {describe(address)}")
        self.address, self.name = match[0], f"shard {index} at {match[0]}"
        self.index, self.host, self.silent, self.vouched_at = index, "", False, -math.inf
        self._host, self._port = match[1], int(match[2])
        self._tls, self._timeout = tls, timeout
        self._limit: float | None = None
        self._channel: _wire.Channel | None = None
        self._watched = False
        self._may_share = share and _shared.AVAILABLE
        self._sharing = False  # Whether this connection's arrays should go by shared memory.
        self._shared: _shared.SharedMemory | None = None
        self._asked = (0, 0)  # The sizes that it was made for.

    def unopened(self) -> "Link":
        """Another link to the same shard."""
        link = copy.copy(self)
        link._channel = link._limit = link._shared = None
        link._watched = False
        return link

    def limit_waits(self, seconds: float | None) -> None:
        """Give up this soon, or with `None` after the client's timeout."""
        self._limit = seconds
        if self._channel is not None and not self._watched:
            self._channel.socket.settimeout(seconds or self._timeout + _GRACE)

    def watch(self) -> None:
        """From now on, tell a shard that makes it wait from one that is cut off, and leave that."""
        assert self._channel is not None
        self._watched = True
        self._channel.socket.settimeout(_QUIET)
        self._channel.go_on_waiting(self._check_on_shard)

    def greet(self) -> Message:
        """Open the link, and give the shard's state. Even a busy shard answers at once."""
        limit, self._limit = self._limit, min(self._limit or GREETING_WAIT, GREETING_WAIT)
        try:
            self.open()
            return self.ask({"op": "hello"})
        finally:
            self.limit_waits(limit)

    def open(self) -> None:
        try:
            host = self.host = socket.gethostbyname(self._host)
        except (OSError, UnicodeError) as error:
            raise ConnectionError(
                f"[connect] cannot find the host of {self.name}: {error}"
            ) from None
        if self._tls is None and not ipaddress.ip_address(host).is_loopback:
            raise PermissionError(f"[connect] expected key= for {self.name}, which is not loopback")
        try:
            with contextlib.ExitStack() as cleanup:
                connection = socket.create_connection(
                    (host, self._port), self._limit or self._timeout
                )
                cleanup.enter_context(connection)
                _wire.tune(connection)
                connection.settimeout(self._limit or self._timeout + _GRACE)
                is_local = ipaddress.ip_address(host).is_loopback
                self._sharing = self._may_share and (
                    is_local or connection.getsockname()[0] == host
                )
                if self._tls is not None:
                    connection = self._tls.wrap_socket(connection)
                cleanup.pop_all()
        except OSError as error:
            raise self._explained(error) from None
        self._channel, self._watched = _wire.Channel(connection), False

    def send(self, request: Request) -> None:
        assert self._channel is not None
        message, arrays, targets = request
        if self._sharing and (arrays or targets):
            sizes = _wire.payload_size(arrays), _wire.payload_size(targets)
            if max(sizes) >= _wire.BUFFER_BYTES and (shared := self._room(sizes)):
                message, arrays = message | {"shared": _shared.pack(shared.inbox, arrays)}, ()
        try:
            _wire.write_frame(self._channel.send, message, arrays)
        except OSError as error:
            raise self._explained(error) from None

    def receive(self, targets: Sequence[Carried]) -> Message:
        assert self._channel is not None
        expected, shared = _wire.payload_size(targets), self._shared
        try:
            self._channel.frame_comes_soon()
            reply, size = _wire.read_message(self._channel, expected)
            got = size if shared is None else reply.get("shared", size)
            if got != (0 if "error" in reply else expected):
                raise ProtocolError(f"[pull] expected {expected:,} bytes, got {got:,}")
            if size:
                _wire.read_arrays(self._channel, targets)
            elif shared is not None and "shared" in reply:
                _shared.unpack(shared.outbox, targets if got else ())
                if "kept" in reply:
                    shared.swap()
        except OSError as error:
            raise self._explained(error) from None
        except ProtocolError as error:
            raise ProtocolError(f"{error} (from {self.name})") from None
        return reply

    def error_in(self, reply: Message) -> Exception:
        return from_reply(reply, self.name)

    def ask(self, message: Message) -> Message:
        self.send(Request(message))
        return self.reply()

    def reply(self) -> Message:
        return self._checked(self.receive(()))

    def ask_unless_closed(self, message: Message) -> Message | None:
        """Gives `None` if the shard had the request, and then ended the connection in order."""
        assert self._channel is not None
        if self._channel.readable():
            raise DisconnectedError(f"[pserver] {self.name} closed the connection")
        self.send(Request(message))
        return self.reply() if self._channel.wait() else None

    def fetch(self, message: Message) -> tuple[Message, _wire.Payload]:
        """Ask for arrays whose sizes only the reply gives."""
        assert self._channel is not None
        self.send(Request(message))
        reply, size = _wire.read_message(self._channel, sys.maxsize)
        _wire.read_arrays(self._channel, [data := np.empty(size, np.uint8)])
        return self._checked(reply), _wire.Payload(data)

    def interrupt(self) -> None:
        if (channel := self._channel) is not None:
            channel.interrupt()

    def close(self) -> None:
        channel, self._channel, self._shared = self._channel, None, None
        if channel is not None:
            channel.close()

    def forget(self) -> None:
        """In the child of a fork: let go of the socket, which the parent goes on using."""
        channel, self._channel, self._shared = self._channel, None, None
        if channel is not None:
            channel.socket.close()

    def _checked(self, reply: Message) -> Message:
        if "error" in reply:
            raise self.error_in(reply)
        return reply

    def _check_on_shard(self, waited: float) -> None:
        with contextlib.closing(self.unopened()) as probe:
            try:
                probe.greet()
            except OSError as error:
                self.silent = isinstance(error, TimeoutError)
                raise DisconnectedError(f"[pserver] {self.name} has stopped answering") from None
        if waited >= (self._limit or self._timeout + _GRACE):
            raise TimeoutError

    def _room(self, sizes: tuple[int, int]) -> _shared.SharedMemory | None:
        """Shared memory that holds a request and its reply. Without it, they take the socket."""
        if (shared := self._shared) is not None:
            if sizes[0] <= len(shared.inbox) and sizes[1] <= len(shared.outbox):
                return shared
            sizes = max(sizes[0], self._asked[0]), max(sizes[1], self._asked[1])
        try:
            reply = self.ask({"op": "share", "request_bytes": sizes[0], "reply_bytes": sizes[1]})
        except (MemoryError, ValueError):  # The request itself will get the right error, if any.
            return None
        self._shared, self._asked = None, sizes
        with contextlib.suppress(KeyError, OSError):
            self._shared = _shared.SharedMemory.attach(reply["offer"])
            return self._shared
        self._sharing = False
        self.ask({"op": "share"})
        return None

    def _explained(self, error: OSError) -> OSError:
        if isinstance(error, DisconnectedError):
            return error
        if isinstance(error, ssl.SSLCertVerificationError):
            return PermissionError(f"[connect] expected the key that {self.name} has, got another")
        if getattr(error, "reason", None) == "WRONG_VERSION_NUMBER":
            return PermissionError(f"[connect] got key=, but {self.name} was started without one")
        if isinstance(error, TimeoutError) and error.errno is None:
            seconds = self._limit or self._timeout
            return TimeoutError(f"[pserver] {self.name} did not answer within {seconds:g} s")
        reason = error.strerror or "it closed the connection"
        kind = (
            NobodyListensError if isinstance(error, ConnectionRefusedError) else DisconnectedError
        )
        return kind(f"[pserver] cannot reach {self.name}: {reason}")


def make_links(
    addresses: str | Iterable[str], key: PathLike | None, timeout: float, share: bool = False
) -> list[Link]:
    if not isinstance(addresses, Iterable):
        raise TypeError(
            f"[connect] expected addresses such as psid.addresses, got {describe(addresses)}"
        )
    listed = addresses.split(",") if isinstance(addresses, str) else list(addresses)
    if not listed:
        raise ValueError("[connect] expected at least one address, got none")
    timeout = real_number("connect", "a timeout", timeout, 0.001, LONGEST_WAIT)
    tls = None if key is None else tls_context(key, server=False)
    return [Link(index, address, tls, timeout, share) for index, address in enumerate(listed)]


def status(
    addresses: str | Iterable[str], *, key: PathLike | None = None, timeout: float = 10.0
) -> list[dict[str, Any]]:
    """For each shard: its comment, tables, copies, trainers, times and memory. It takes no rank.

    `latency` has the seconds from the arrival of a round's first push to the end of its update, for
    the last 1,000 rounds. `kept_waiting` has, for each rank, the seconds for which any other
    trainer has waited for it. `bytes_shared` shows whether shared memory is in use.

    With replicas, `copies` is the fewest current copies that any row has, `catching_up` says that
    this shard is not current, and `problem` says why its last attempt to catch up failed.
    """
    reports = []
    for link in make_links(addresses, key, timeout):
        with contextlib.closing(link):
            link.open()
            reports.append({"address": link.address, **link.ask({"op": "status"})})
    return reports

"""How the launcher and a supervisor come to trust each other, with no secret sent in the clear.

All that `mpirun` carries can be read on the network. So it carries only the launcher's certificate
one way, and the digest of a supervisor's own random token the other. The supervisor then opens a
TLS connection to the holder of that certificate, and shows its token there.
"""

import base64
import contextlib
import hashlib
import os
import re
import secrets
import selectors
import socket
import ssl
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from plait import pserver
from plait.cluster._launching.channel import TIMEOUT_SECONDS, Channel, Message

_JOB_VARIABLE = "PLAIT_JOB"  # The launcher's address, port and certificate.
_ANNOUNCEMENT = "plait-supervisor-"


class Admission:
    """The launcher's listener. `selector` must call the data of each key that is ready.

    Attributes:
        variables: What supervisors need in their environment.
    """

    def __init__(self, address: str, size: int, selector: selectors.BaseSelector) -> None:
        self._context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        self._context.minimum_version = ssl.TLSVersion.TLSv1_3
        with tempfile.TemporaryDirectory() as folder:
            pserver.keygen(key := Path(folder, "launcher.key"))
            self._context.load_cert_chain(key)
            pem = key.read_text()
        certificate = ssl.PEM_cert_to_DER_cert(pem[pem.index("-----BEGIN CERTIFICATE") :])
        self._selector = selector
        self._announced: set[str] = set()
        self._strangers: dict[Channel, tuple[str, Message | None]] = {}
        self._listener = socket.create_server((address, 0), backlog=size + 128)
        selector.register(self._listener, selectors.EVENT_READ, self._accept)
        port = self._listener.getsockname()[1]
        self.variables = {
            _JOB_VARIABLE: f"{address} {port} {base64.b16encode(certificate).decode()}"
        }

    def read_announcements(self, line: str) -> str:
        """Take those in a line of `mpirun`'s output, and return the rest. Any thread may call."""
        pattern = re.compile(_ANNOUNCEMENT + "([0-9a-f]{64})")
        self._announced.update(pattern.findall(line))
        return pattern.sub("", line)

    def admitted(self) -> Iterator[tuple[Channel, str, Message]]:
        """Each new supervisor's channel, address and first message. A token works once."""
        for channel, (address, hello) in list(self._strangers.items()):
            if hello and (digest := _digest(str(hello.get("token")))) in self._announced:
                self._announced.remove(digest)
                self._forget(channel)
                yield channel, address, hello

    def close(self) -> None:
        if self._listener.fileno() >= 0:
            self._selector.unregister(self._listener)
            self._listener.close()
        for channel in list(self._strangers):
            self._forget(channel)
            channel.close()

    def _accept(self) -> None:
        with contextlib.suppress(ConnectionError):
            connection, (address, _) = self._listener.accept()
            channel = Channel(connection, self._context)
            self._strangers[channel] = address, None
            self._selector.register(channel, selectors.EVENT_READ, lambda: self._greet(channel))

    def _greet(self, channel: Channel) -> None:
        try:
            for hello in channel.receive()[:1]:
                self._strangers[channel] = self._strangers[channel][0], hello
        except (EOFError, OSError):
            self._forget(channel)
            channel.close()

    def _forget(self, channel: Channel) -> None:
        self._selector.unregister(channel)
        del self._strangers[channel]


def call_launcher(**hello: Any) -> tuple[Channel, str]:
    """A supervisor's channel to the launcher, and its own address on the way there."""
    address, port, certificate = os.environ.pop(_JOB_VARIABLE).split()
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname = False  # It trusts this one certificate, whatever the host.
    context.load_verify_locations(cadata=base64.b16decode(certificate))
    token = secrets.token_hex(32)
    print(_ANNOUNCEMENT + _digest(token), flush=True)
    try:
        connection = socket.create_connection((address, int(port)), TIMEOUT_SECONDS)
        channel = Channel(connection, context)
        channel.shake_hands()
    except (OSError, EOFError) as error:
        cause = str(error) or "it did not show this job's certificate"
        raise ConnectionError(f"cannot connect to plait run at {address}: {cause}") from None
    channel.send(token=token, **hello)
    return channel, connection.getsockname()[0]


def _digest(token: str) -> str:
    return hashlib.sha256(token.encode(errors="replace")).hexdigest()

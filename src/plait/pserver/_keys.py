"""A key file is a private key and its own certificate. Each side shows it, and trusts no other."""

import datetime
import os
import secrets
import ssl
from typing import TypeAlias

PathLike: TypeAlias = str | os.PathLike[str]


def keygen(path: PathLike) -> None:
    """Write a new key, readable by its owner alone. Every server and trainer needs a copy."""
    key = new_key()
    with open(path, "xb", opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
        file.write(key.encode())


def new_key() -> str:
    try:
        from cryptography import x509
        from cryptography.hazmat.primitives import serialization
        from cryptography.hazmat.primitives.asymmetric import ed25519
    except ImportError:
        raise ImportError("[keygen] needs cryptography: pip install 'plait[cluster]'") from None

    key = ed25519.Ed25519PrivateKey.generate()
    name = x509.Name(
        [x509.NameAttribute(x509.NameOID.COMMON_NAME, f"plait {secrets.token_hex(8)}")]
    )
    certificate = x509.CertificateBuilder(
        issuer_name=name,
        subject_name=name,
        public_key=key.public_key(),
        serial_number=x509.random_serial_number(),
        # Valid at any time, so that no host's clock can end a job.
        not_valid_before=datetime.datetime(1970, 1, 1),
        not_valid_after=datetime.datetime(9999, 12, 31),
    ).sign(key, None)
    pem = serialization.Encoding.PEM
    secret = key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    return (secret + certificate.public_bytes(pem)).decode()


def tls_context(key: PathLike, *, server: bool) -> ssl.SSLContext:
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER if server else ssl.PROTOCOL_TLS_CLIENT)
    context.minimum_version = ssl.TLSVersion.TLSv1_3
    context.check_hostname = False  # The certificate stands for the job, whatever its hosts are.
    context.verify_mode = ssl.CERT_REQUIRED
    if server:
        context.num_tickets = 0
    expected = "[pserver] expected a key file from `plait pserver keygen`"
    try:
        context.load_cert_chain(key, password="")  # With none, OpenSSL would ask the terminal.
        context.load_verify_locations(key)
    except ssl.SSLError:
        raise ValueError(f"{expected}, got something else in {os.fspath(key)}") from None
    except OSError as error:
        raise OSError(error.errno, f"{expected}: {error.strerror}", os.fspath(key)) from None
    return context

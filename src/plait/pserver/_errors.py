"""What can go wrong, and how an error travels from a shard to its client."""

from typing import Any

from plait.optim.internal import NonFiniteGradientError


class ServerError(RuntimeError):
    """A server failed, or could not do what it was asked."""


class ProtocolError(ServerError):
    """The other side sent something that is not a frame of this version of the protocol."""


class RestoredError(ServerError):
    """The servers went back to a checkpoint. The client is usable again, and is at `step`."""

    def __init__(self, step: int) -> None:
        super().__init__(step)
        self.step = step

    def __str__(self) -> str:
        return (
            f"[pserver] the servers were restored, and this trainer is back at step {self.step}; "
            "pull the weights, and go on from there"
        )


class CutOffError(ProtocolError, ConnectionError):
    """The connection ended before its frame did."""


class DisconnectedError(ConnectionError):
    """A connection is gone, or is of no more use. Joining again may fix that."""


class NobodyListensError(DisconnectedError):
    """The host answers, but no server is at that port."""


# An error travels as the first of these that it is an instance of.
_KINDS: dict[str, type[Exception]] = {
    "non-finite": NonFiniteGradientError,
    "protocol": ProtocolError,
    "timeout": TimeoutError,
    "key": PermissionError,
    "full": ConnectionRefusedError,
    "value": ValueError,
    "memory": MemoryError,
    "server": ServerError,
}
REPORTABLE = tuple(_KINDS.values())


def to_reply(error: Exception) -> dict[str, Any]:
    kind = next(name for name, kind in _KINDS.items() if isinstance(error, kind))
    text = str(error)
    if isinstance(error, MemoryError):
        text = f"[pserver] the server is out of memory. {text}".strip()
    return {"error": kind, "text": text}


def from_reply(reply: dict[str, Any], shard: str) -> Exception:
    return _KINDS.get(reply["error"], ServerError)(f"{reply['text']} (from {shard})")


def dropped(table: str) -> ValueError:
    return ValueError(
        f"[pserver] expected a table that exists, but this {table!r} has been dropped, or was lost "
        "in a restore; declare or open it again"
    )


def non_finite(table: str) -> NonFiniteGradientError:
    return NonFiniteGradientError(
        f"[push] expected finite gradients, got NaN or infinity for table {table!r}; "
        "no weight has changed"
    )


def non_finite_weights(owner: str, table: str) -> ValueError:
    return ValueError(f"[{owner}] expected finite values for {table!r}, got NaN or infinity")


def too_large(table: str, size: float) -> NonFiniteGradientError:
    return NonFiniteGradientError(
        f"[push] expected gradients whose update fits in float32, got {size:.3g} for table "
        f"{table!r}; no weight has changed"
    )

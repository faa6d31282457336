import dataclasses

from plait._base import describe, real_number, whole_number

_MAX_TRAINERS = 4096
_MAX_COMMENT_LENGTH = 10_000
LONGEST_WAIT = 1e6  # In seconds. Sockets and locks cannot wait for every float.


@dataclasses.dataclass
class Settings:
    """The arguments of `start` that the server's process needs, checked."""

    trainers: int
    comment: str
    mode: str
    reduce: str
    staleness: int | None
    rejoin_timeout: float
    stop_when_done: bool
    key: str | None
    checkpoint_dir: str | None
    checkpoint_every: int | None
    max_frame: int
    resume_rounds: bool = True

    def __post_init__(self) -> None:
        self.trainers = whole_number("start", "num_gradient_servers", self.trainers, 1)
        if self.trainers > _MAX_TRAINERS:
            raise ValueError(
                f"[start] expected up to {_MAX_TRAINERS} trainers, got {self.trainers}"
            )
        if not isinstance(self.comment, str) or len(self.comment) > _MAX_COMMENT_LENGTH:
            raise ValueError(
                f"[start] expected a comment of up to {_MAX_COMMENT_LENGTH:,} characters, "
                f"got {describe(self.comment)}"
            )
        if self.mode not in ("sync", "async"):
            raise ValueError(f"[start] expected mode 'sync' or 'async', got {self.mode!r}")
        if self.reduce not in ("mean", "sum"):
            raise ValueError(f"[start] expected reduce 'mean' or 'sum', got {self.reduce!r}")
        if self.staleness is not None:
            self.staleness = whole_number("start", "staleness", self.staleness, 1)
            if self.mode == "sync":
                raise ValueError("[start] expected staleness with mode 'async', got mode 'sync'")
        if self.checkpoint_every is not None:
            self.checkpoint_every = whole_number(
                "start", "checkpoint_every", self.checkpoint_every, 1
            )
        self.rejoin_timeout = real_number(
            "start", "rejoin_timeout", self.rejoin_timeout, 0, LONGEST_WAIT
        )
        self.max_frame = whole_number("start", "max_frame", self.max_frame, 1024)

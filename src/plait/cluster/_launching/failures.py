"""Finding the rank that made a job fail. One failure causes others, and they come in any order."""

import enum
import signal
from typing import NamedTuple


class Certainty(enum.IntEnum):
    """How sure it is that a rank's failure is what made the job fail."""

    IF_OTHERS_HANG = enum.auto()  # It left with code 0, but without waiting for the others.
    LIKELY = enum.auto()  # MPI may have aborted this rank because another one died.
    REPORTED = enum.auto()  # The rank said so itself.
    KILLED = enum.auto()


class Failure(NamedTuple):
    rank: int
    code: int
    how: str
    certainty: Certainty


def failure_at_exit(rank: int, code: int, announced: bool) -> Failure | None:
    """`code` is as `subprocess` gives it. `announced` is whether the rank said it would exit."""
    if code < 0:
        return Failure(rank, 128 - code, _killed_by(-code), Certainty.KILLED)
    if code > 0:
        return Failure(rank, code, f"exited with code {code}", Certainty.LIKELY)
    if not announced:
        how = "left by os._exit or exec, without waiting for the others"
        return Failure(rank, 1, how, Certainty.IF_OTHERS_HANG)
    return None


def likelier_cause(first: Failure | None, second: Failure) -> Failure:
    if first is None:
        return second
    if {first.certainty, second.certainty} == {Certainty.IF_OTHERS_HANG, Certainty.LIKELY}:
        unannounced = first if first.certainty < second.certainty else second
        return unannounced._replace(certainty=Certainty.REPORTED)  # MPI aborted the other.
    if first.rank == second.rank and first.certainty == second.certainty:
        return first._replace(code=second.code)  # It gave up in an exchange, and then exited.
    return second if second.certainty > first.certainty else first


def _killed_by(number: int) -> str:
    names = {member.value: member.name for member in signal.Signals}
    hint = ", perhaps for lack of memory" if number == signal.SIGKILL else ""
    return f"was killed by {names.get(number, f'signal {number}')}{hint}"

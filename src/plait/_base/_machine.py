"""What plait uses of the machine."""

from plait import _core
from plait._base._checks import whole_number


def set_num_threads(count: int | None) -> None:
    """Bound the threads that large kernels keep busy, counting those that the program runs itself.

    The default, `None`, is one for each core in the process's affinity, which always bounds it.
    """
    limit = 0 if count is None else whole_number("set_num_threads", "a count", count, least=1)
    _core.set_thread_limit(min(limit, 1 << 16))


def get_num_threads() -> int:
    """The most threads that a kernel may spread over."""
    return _core.thread_limit()


def instruction_set() -> str:
    """The kernels in use: "avx512", "avx2" or "baseline". `PLAIT_ISA` can force a lower one."""
    return _core.instruction_set

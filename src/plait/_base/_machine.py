"""What plait uses of the machine."""

from typing import Literal

from plait import _core
from plait._base._checks import whole_number


def set_num_threads(count: int | None) -> None:
    """Bound the threads that large kernels keep busy, counting those that the program runs itself.

    The default, `None`, is one for each core that the process's affinity and its container's quota
    allow. Those always bound it.
    """
    limit = 0 if count is None else whole_number("set_num_threads", "a count", count, least=1)
    _core.set_thread_limit(min(limit, 1 << 16))


def get_num_threads() -> int:
    """The most threads that a kernel may spread over."""
    return _core.thread_limit()


def instruction_set(numbers: Literal["float32", "bfloat16", "int8", "int4"] = "float32") -> str:
    """The kernels in use: "avx512", "avx2" or "baseline". `PLAIT_ISA` can force a lower one.

    Args:
        numbers: Asks about the kernels for narrow numbers instead. With the processor's own
            instructions, those for bfloat16 are "avx512_bf16" or "bfdot", and those for int8 and
            int4 are "avx512_vnni", "avx_vnni" or "dotprod".
    """
    in_use = {
        "float32": _core.instruction_set,
        "bfloat16": _core.bfloat16_instruction_set,
        "int8": _core.int8_instruction_set,
        "int4": _core.int8_instruction_set,
    }
    if not isinstance(numbers, str) or numbers not in in_use:
        raise ValueError(
            f'[instruction_set] expected "float32", "bfloat16", "int8" or "int4", got {numbers!r}'
        )
    return in_use[numbers]

"""PyTorch's modes, such as `no_grad` and `autocast`. They belong to a thread, not to an example."""

import contextlib
import sys
from collections.abc import Iterator
from typing import Any, NamedTuple

_DEVICES = ("cpu", "cuda")


class Modes(NamedTuple):
    grad: bool = True
    inference: bool = False
    autocast: tuple[tuple[str, Any], ...] = ()  # Each device that has it on, with its dtype.
    others: int = 0  # How many modes such as `with torch.device(...)` are open.


_DEFAULT = Modes()


def current_modes() -> tuple[Any, ...]:
    """The fields of `Modes`. This runs at every read, so it spares itself the class."""
    torch: Any = sys.modules.get("torch")
    if torch is None or not hasattr(torch, "autocast"):  # It may not be imported in full yet.
        return _DEFAULT
    autocast: tuple[tuple[str, Any], ...] = ()
    if torch._C._is_any_autocast_enabled():
        autocast = tuple(
            (name, torch.get_autocast_dtype(name))
            for name in _DEVICES
            if torch.is_autocast_enabled(name)
        )
    others = torch._C._len_torch_function_stack() + torch._C._len_torch_dispatch_stack()
    return torch.is_grad_enabled(), torch.is_inference_mode_enabled(), autocast, others


@contextlib.contextmanager
def entered(modes: Modes) -> Iterator[None]:
    """Gives a new thread the modes of the one that started it."""
    with contextlib.ExitStack() as stack:
        if modes != _DEFAULT:
            torch = sys.modules["torch"]
            stack.enter_context(torch.inference_mode(modes.inference))
            stack.enter_context(torch.set_grad_enabled(modes.grad))
            for name, dtype in modes.autocast:
                stack.enter_context(torch.autocast(name, dtype))
        yield

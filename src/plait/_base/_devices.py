"""From the names of devices to the core's numbers for them, which differ between processes."""

import functools
import importlib.util
import os
import re

from plait import _core
from plait._base._arrays import describe
from plait._base._rank import size

CPU = 0


def device_number(owner: str, device: object) -> int:
    """Opens a GPU if need be, or raises `RuntimeError` with the reason why it cannot."""
    if not isinstance(device, str):
        raise TypeError(f"[{owner}] expected a device such as 'cuda:0', got {describe(device)}")
    if device == "cpu":
        return CPU
    match = re.fullmatch(r"cuda(?::([0-9]{1,9}))?", device)
    if not match:
        raise ValueError(f"[{owner}] expected 'cpu', 'cuda' or 'cuda:N', got {describe(device)}")
    try:
        ordinal = int(match[1]) if match[1] else _own_gpu()
        return _core.open_gpu(ordinal, _library_folders())
    except _core.GraphError as error:
        raise RuntimeError(f"[{owner}] {error}") from None


def cuda_ordinal(number: int) -> int:
    """The N of a device whose name is "cuda:N"."""
    return int(_core.device_name(number).removeprefix("cuda:"))


def _own_gpu() -> int:
    """The ranks of one host take its cards in turn."""
    return int(os.environ.get("LOCAL_RANK", 0)) % max(_core.gpu_count(), 1) if size() > 1 else 0


@functools.cache
def _library_folders() -> list[bytes]:
    """Where NVIDIA's wheels put their libraries."""
    wheels = importlib.util.find_spec("nvidia")
    folders = wheels.submodule_search_locations if wheels else None
    return [os.fsencode(os.path.join(folder, "cu13", "lib")) for folder in folders or ()]

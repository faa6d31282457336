"""The devices that the flags have asked for, under DyNet's names: "CPU" and "GPU:N"."""

from collections.abc import Iterable

from plait._base import CPU, cuda_ordinal, device_number

# The core's number for each. The first is the default.
numbers = {"CPU": CPU}


def use_gpus(owner: str, cards: Iterable[str]) -> None:
    """Takes plait's names for them. On an error, nothing changes."""
    opened = [device_number(owner, card) for card in cards]
    numbers.clear()
    numbers.update({f"GPU:{cuda_ordinal(number)}": number for number in opened}, CPU=CPU)


def default_device() -> int:
    return next(iter(numbers.values()))


def check_device(owner: str, device: str | bytes) -> int:
    """The core's number for a device. An empty name means the default."""
    name = device.decode() if isinstance(device, bytes) else device
    if name == "":
        return default_device()
    if not isinstance(name, str) or name not in numbers:
        raise RuntimeError(f"[{owner}] expected one of the devices {list(numbers)}, got {device!r}")
    return numbers[name]

"""The `--dynet-*` flags and `dynet_config`. Those for memory and batching have no effect."""

import re
import sys
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from plait import dynet_config
from plait.dynet._expressions.arguments import as_number, as_whole, check_device
from plait.dynet._operations.random import reset_random_seed

HAVE_CUDA = False


@dataclass
class _Process:
    """DyNet's settings belong to the process."""

    weight_decay: float = 0.0
    shared_parameters: bool = False
    initialised: bool = False
    given_params: bool = False


process = _Process()


def as_weight_decay(owner: str, decay: float) -> float:
    if as_number(owner, "a weight decay", decay, 0, 1) == 1:
        raise ValueError(f"[{owner}] expected a weight decay below 1, got {decay}")
    return float(decay)


class DynetParams:
    """Settings, which `init` puts into effect."""

    def __init__(self) -> None:
        self._seed, self._weight_decay, self._shared_parameters = 0, 0.0, False

    def init(self) -> None:
        if process.given_params:
            warnings.warn("[init] DyNet is initialised already; nothing changes", stacklevel=2)
            return
        process.given_params = True
        self._apply()

    def _apply(self) -> None:
        process.weight_decay, process.initialised = self._weight_decay, True
        process.shared_parameters = self._shared_parameters
        if self._seed:
            reset_random_seed(self._seed)

    def from_args(self, shared_parameters: bool | None = None) -> None:
        """Read `sys.argv`, and leave it as it is."""
        if shared_parameters is not None:
            self.set_shared_parameters(shared_parameters)
        for at, word in enumerate(sys.argv):
            if match := re.fullmatch(r"--dynet[-_]([-\w]+)(?:=(.*))?", word):
                following = sys.argv[at + 1] if at + 1 < len(sys.argv) else ""
                value = following if match[2] is None else match[2]
                self._take_flag(match[1].replace("_", "-"), value)

    def _take_flag(self, name: str, value: str) -> None:
        if name in ("gpu", "gpus") or (name == "devices" and "GPU" in value):
            raise RuntimeError(f"[dynet] expected to run on the CPU, got a GPU from --dynet-{name}")
        readers: dict[str, Callable[[str], object]] = {
            "seed": lambda text: self.set_random_seed(int(text)),
            "weight-decay": lambda text: self.set_weight_decay(float(text)),
            "mem": lambda text: [int(part) for part in text.split(",")],
            "autobatch": int,
            "profiling": int,
        }
        try:
            readers.get(name, str)(value)
        except ValueError as error:
            raise ValueError(
                f"[dynet] expected a valid number after --dynet-{name}, got {value!r}"
            ) from error

    def from_config(self, conf: Mapping[str, Any]) -> None:
        """Take what `dynet_config.get()` gives. Its defaults override nothing."""
        self.set_random_seed(conf["seed"] or self._seed)
        self.set_weight_decay(conf["weight_decay"] or self._weight_decay)
        self.set_shared_parameters(conf.get("shared_params") or self._shared_parameters)

    def set_random_seed(self, random_seed: int) -> None:
        """Zero leaves the draws unseeded."""
        self._seed = as_whole("set_random_seed", "a seed", random_seed, 0)

    def set_weight_decay(self, weight_decay: float) -> None:
        self._weight_decay = as_weight_decay("set_weight_decay", weight_decay)

    def set_autobatch(self, autobatch: bool) -> None:
        """Batching is always on."""

    def set_mem(self, mem: int | str) -> None:
        """Memory grows as it is needed."""

    def set_profiling(self, profiling: int) -> None:
        """Accepted, without effect."""

    def set_shared_parameters(self, shared_parameters: bool) -> None:
        """Whether forked processes share the weights of parameters that are made from now on."""
        self._shared_parameters = bool(shared_parameters)

    def set_cpu_mode(self) -> None:
        """The CPU is the only device."""

    def set_requested_gpus(self, requested_gpus: int) -> None:
        """The CPU is the only device."""

    def set_gpu_mask(self, gpu_mask: Sequence[int]) -> None:
        """The CPU is the only device."""


def init(shared_parameters: bool | None = None) -> None:
    """Put the flags and `dynet_config` into effect. Importing the module does this."""
    if process.initialised and shared_parameters and not process.given_params:
        process.shared_parameters = True  # A program that imports `_dynet` calls this itself.
        return
    if process.initialised:
        warnings.warn("[init] DyNet is initialised already; nothing changes", stacklevel=2)
        return
    params = DynetParams()
    params.from_args(shared_parameters)
    if (config := dynet_config.get()) is not None:
        params.from_config(config)
    params._apply()


def read_settings_again() -> None:
    """For `import dynet`: a program may have called `dynet_config.set` since plait was imported."""
    if not process.given_params:
        process.initialised = False
        init()


def init_from_params(params: DynetParams) -> None:
    params.init()


class DeviceInfo:
    def __init__(self, name: bytes, id: int, dtype: int) -> None:
        self.name, self.type, self.id = name, dtype, id


def available_devices() -> list[bytes]:
    return [b"CPU"]


def get_device_info(name: str | bytes) -> DeviceInfo:
    check_device("get_device_info", name)
    return DeviceInfo(b"CPU", 0, -1)

"""The `--dynet-*` flags and `dynet_config`. Those for memory and batching have no effect."""

import re
import sys
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from plait import dynet_config
from plait._base import CPU, cuda_ordinal
from plait.dynet._expressions import devices
from plait.dynet._expressions.arguments import as_number, as_whole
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
        self._cards: list[str] = []
        self._needs_cards = False  # A flag is an order. Programs make the calls just in case.

    def init(self) -> None:
        if process.given_params:
            warnings.warn("[init] DyNet is initialised already; nothing changes", stacklevel=2)
            return
        process.given_params = True
        self._apply()

    def _apply(self) -> None:
        try:
            devices.use_gpus("dynet", self._cards)
        except RuntimeError as error:
            if self._needs_cards:
                raise
            warnings.warn(f"{error}; the program runs on the CPU", stacklevel=3)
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
        self._needs_cards |= name in ("gpu", "gpus", "devices")
        readers: dict[str, Callable[[str], object]] = {
            "seed": lambda text: self.set_random_seed(int(text)),
            "weight-decay": lambda text: self.set_weight_decay(float(text)),
            "gpu": lambda _: self.set_requested_gpus(1),
            "gpus": lambda text: self.set_requested_gpus(int(text)),
            "devices": self._set_devices,
            "mem": lambda text: [int(part) for part in text.split(",")],
            "autobatch": int,
            "profiling": int,
        }
        try:
            readers.get(name, str)(value)
        except ValueError as error:
            raise ValueError(
                f"[dynet] expected a valid value after --dynet-{name}, got {value!r}"
            ) from error

    def _set_devices(self, text: str) -> None:
        if not re.fullmatch(r"(CPU|GPU:[0-9]+)(,(CPU|GPU:[0-9]+))*", text):
            raise ValueError(text)
        self._cards = [f"cuda:{card}" for card in re.findall("[0-9]+", text)]

    def from_config(self, conf: Mapping[str, Any]) -> None:
        """Take what `dynet_config.get()` gives. Its defaults override nothing."""
        self.set_random_seed(conf["seed"] or self._seed)
        self.set_weight_decay(conf["weight_decay"] or self._weight_decay)
        self.set_shared_parameters(conf.get("shared_params") or self._shared_parameters)
        if not self._needs_cards:
            self.set_requested_gpus(conf.get("requested_gpus", 0))
            self.set_gpu_mask(conf.get("gpu_mask", []))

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
        self._cards = []

    def set_requested_gpus(self, requested_gpus: int) -> None:
        """If it is one, each rank of a job gets its own card."""
        count = as_whole("set_requested_gpus", "a count", requested_gpus, 0)
        self._cards = ["cuda"] if count == 1 else [f"cuda:{card}" for card in range(count)]

    def set_gpu_mask(self, gpu_mask: Sequence[int]) -> None:
        """Use each card whose entry is 1."""
        self._cards = [f"cuda:{card}" for card, used in enumerate(gpu_mask) if used] or self._cards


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
    return [name.encode() for name in devices.numbers]


def get_device_info(name: str | bytes) -> DeviceInfo:
    if (number := devices.check_device("get_device_info", name)) == CPU:
        return DeviceInfo(b"CPU", 0, -1)
    return DeviceInfo(f"GPU:{cuda_ordinal(number)}".encode(), 1, cuda_ordinal(number))

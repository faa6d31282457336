"""The `--dynet-*` flags and `dynet_config`. Those for memory and batching have no effect."""

import contextlib
import itertools
import re
import sys
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from plait import dynet_config
from plait._base import CPU, calling_frames, cuda_ordinal
from plait.dynet._expressions import devices
from plait.dynet._expressions.arguments import as_number, as_whole
from plait.dynet._operations.random import reset_random_seed

HAVE_CUDA = False


@dataclass
class _Process:
    """DyNet's settings belong to the process."""

    weight_decay: float = 0.0
    shared_parameters: bool = False
    # What `import plait.dynet` has put into effect. It stands for `import _dynet` too, after which
    # a program initialises DyNet itself, so this may yet be replaced.
    provisional: "DynetParams | None" = None
    initialised: bool = False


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
        if process.initialised:
            message = "[init] DyNet is initialised already; nothing changes"
            return warnings.warn(message, stacklevel=len(calling_frames()))
        self._apply()
        process.initialised = True

    def _apply(self) -> None:
        try:
            devices.use_gpus("dynet", self._cards)
        except RuntimeError as error:
            if self._needs_cards:
                raise
            warnings.warn(f"{error}; the program runs on the CPU", stacklevel=len(calling_frames()))
        process.weight_decay = self._weight_decay
        process.shared_parameters = self._shared_parameters
        if self._seed:
            reset_random_seed(self._seed)

    def from_args(self, shared_parameters: bool | None = None) -> None:
        """Read `sys.argv`, and leave it as it is."""
        if shared_parameters is not None:
            self.set_shared_parameters(shared_parameters)
        for flag in _flags():
            self._take_flag(*flag)

    def _take_flag(self, word: str, name: str, value: str) -> None:
        readers: dict[str, Callable[[str], object]] = {
            "seed": lambda text: self.set_random_seed(_seed_in(text)),
            "weight-decay": lambda text: self.set_weight_decay(float(text)),
            "gpu": lambda _: self.set_requested_gpus(1),
            "gpus": lambda text: self.set_requested_gpus(int(text)),
            "devices": self._set_devices,
        }
        # With no GPU, DyNet refuses these spellings, and runs on the CPU after any other.
        self._needs_cards |= word in ("--dynet-gpu", "--dynet-gpus", "--dynet-devices")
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


def _flags() -> Iterator[tuple[str, str, str]]:
    """Each as it was written, with its name and value. DyNet takes dashes, or else underscores."""
    for word, following in itertools.pairwise([*sys.argv, ""]):
        if match := re.fullmatch(r"--dynet([-_])([a-z]+(?:\1[a-z]+)*)(?:=(.*))?", word):
            yield word, match[2].replace("_", "-"), following if match[3] is None else match[3]


def _seed_in(text: str) -> int:
    """Scripts pass None for no seed. DyNet's seed is unsigned, so a negative one wraps around."""
    seed = 0 if text == "None" else int(re.sub(r"\.\d*$", "", text))
    return seed if seed >= 0 else seed % 2**32


def _settings_of_import() -> DynetParams:
    params = DynetParams()
    if (config := dynet_config.get()) is None:
        params.from_args()
        return params
    for flag in _flags():
        with contextlib.suppress(ValueError):  # DyNet reads no flag then, so the program may.
            params._take_flag(*flag)
    params.from_config(config)
    return params


def init_provisionally() -> None:
    """For `import plait.dynet`."""
    (params := _settings_of_import())._apply()
    process.provisional = params


def init_on_import() -> None:
    """For `import dynet`. The flags or `dynet_config` may have changed since plait's import."""
    if not process.initialised:
        _init_again(_settings_of_import())


def init(shared_parameters: bool | None = None) -> None:
    """Put the flags into effect. `import dynet` does this, and `import _dynet` does not."""
    if process.provisional is None:
        (params := DynetParams()).from_args()
    else:
        params = _settings_of_import()
    if shared_parameters is not None:
        params.set_shared_parameters(shared_parameters)
    _init_again(params)


def _init_again(params: DynetParams) -> None:
    if process.provisional and process.provisional._seed == params._seed:
        params.set_random_seed(0)  # The draws go on from where they are.
    params.init()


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

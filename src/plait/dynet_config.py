"""Settings made before `plait.dynet` is imported, as with DyNet's `dynet_config`.

A setting left at its default does not override the matching `--dynet-*` flag.
"""

from typing import Any

__all__ = ["get", "gpu", "set", "set_gpu"]

_settings: dict[str, Any] | None = None
_gpu: bool | None = None


def set(
    mem: str | int = "512",
    random_seed: int = 0,
    autobatch: int = 0,
    profiling: int = 0,
    weight_decay: float = 0,
    shared_parameters: int = 0,
    requested_gpus: int = 0,
    gpu_mask: list[int] | None = None,
) -> None:
    """`mem`, `autobatch` and `profiling` have no effect."""
    global _settings
    _settings = {
        "mem": mem,
        "seed": random_seed,
        "autobatch": autobatch,
        "profiling": profiling,
        "weight_decay": weight_decay,
        "shared_params": shared_parameters,
        "requested_gpus": requested_gpus,
        "gpu_mask": gpu_mask or [],
    }


def get() -> dict[str, Any] | None:
    """What `set` was last given, or None."""
    return _settings


def set_gpu(flag: bool = True) -> None:
    """Use a GPU if there is one. Otherwise the work stays on the CPU, with a warning."""
    global _gpu
    _gpu = flag
    if _settings is None:
        set()
    (_settings or {})["requested_gpus"] = int(flag)


def gpu() -> bool | None:
    return _gpu

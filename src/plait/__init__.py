"""Neural networks whose shape changes with every example, batched automatically."""

import importlib as _importlib
import typing as _typing

from plait import memory
from plait import pictures as _pictures  # noqa: F401  It gives graphs and pools their `to_svg`.
from plait.engine import (
    Gradients,
    Graph,
    Parameter,
    RandomState,
    Tensor,
    get_num_threads,
    grad,
    instruction_set,
    recompute,
    seed,
    set_num_threads,
    tensor,
    vjp,
)
from plait.engine import compile as compile
from plait.ops import *  # noqa: F403
from plait.ops import __all__ as _operations

if _typing.TYPE_CHECKING:
    from plait import cluster as cluster
    from plait import dynet as dynet
    from plait import io as io
    from plait import nn, optim
    from plait import pretrained as pretrained
    from plait import pserver as pserver
    from plait import recipes as recipes
    from plait import testing as testing
    from plait import torch as torch
    from plait.adapters import adapt, load_adapters, merge_adapters, save_adapters
    from plait.cluster import distribute
    from plait.parallel import Batcher, BatcherStats, imap, map
    from plait.profiling import profile
    from plait.quantization import quantize
    from plait.saving import LoadReport, load, save

__version__ = "0.2.0"
__all__ = [
    "Batcher",
    "BatcherStats",
    "Gradients",
    "Graph",
    "LoadReport",
    "Parameter",
    "RandomState",
    "Tensor",
    "adapt",
    "distribute",
    "get_num_threads",
    "grad",
    "imap",
    "instruction_set",
    "load",
    "load_adapters",
    "map",
    "memory",
    "merge_adapters",
    "nn",
    "optim",
    "profile",
    "quantize",
    "recompute",
    "save",
    "save_adapters",
    "seed",
    "set_num_threads",
    "tensor",
    "vjp",
]
# These are public too, but `from plait import *` must leave Python's own of those names alone.
_NOT_STARRED = {"all", "any", "compile"}
__all__ += [name for name in _operations if name not in _NOT_STARRED]

_LAZY_MODULES = {
    "cluster",
    "dynet",
    "io",
    "nn",
    "optim",
    "pretrained",
    "pserver",
    "recipes",
    "testing",
    "torch",
}
_LAZY_NAMES = {
    "Batcher": "parallel",
    "BatcherStats": "parallel",
    "LoadReport": "saving",
    "adapt": "adapters",
    "distribute": "cluster",
    "imap": "parallel",
    "load": "saving",
    "load_adapters": "adapters",
    "map": "parallel",
    "merge_adapters": "adapters",
    "profile": "profiling",
    "quantize": "quantization",
    "save": "saving",
    "save_adapters": "adapters",
}


def _import_lazily(name: str) -> _typing.Any:
    if name in _LAZY_MODULES:
        return _importlib.import_module(f"plait.{name}")
    if name in _LAZY_NAMES:
        return getattr(_importlib.import_module(f"plait.{_LAZY_NAMES[name]}"), name)
    raise AttributeError(f"module 'plait' has no attribute {name!r}")


if not _typing.TYPE_CHECKING:  # Or a type checker would take any misspelt name.
    __getattr__ = _import_lazily


def __dir__() -> list[str]:
    return sorted({*__all__, *_NOT_STARRED, *_LAZY_MODULES})

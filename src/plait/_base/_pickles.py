"""The names in pickles that are not public, and where each is found now.

A pickle stores a public class or function under its public name, which needs nothing here.
"""

import importlib
import sys
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any, TypeVar

_Hook = TypeVar("_Hook", bound=Callable[..., Any])

# By the module that has them now. If one moves, its old module must still give it, or be in `GONE`.
PRIVATE_NAMES = {
    "plait._base._locks": "Lock",
    "plait.dynet._expressions.errors": (
        "EmptyListError IndexTypeError ModelError OperandError UnreadableFileError"
    ),
    "plait.dynet._expressions.expression": "from_core",
    "plait.dynet._expressions.pending": "Pending",
    "plait.dynet._model.parameters": "_restore",
    "plait.engine._gradients": "Entry",
    "plait.engine._parameter": "Int8Parameter _from_stored",
    "plait.engine._tensor": "tied_view",
    "plait.optim._groups": "GroupSettings",
    "plait.optim._stepper": "Stepper",
    "plait.optim._update_rules": "AdagradRule AdamRule AdamWRule RMSPropRule SGDRule",
    "plait.pretrained._decoder_network": "Architecture DecoderLayer",
    "plait.pretrained._encoder_layers": "BiasedLayer RotaryLayer",
    "plait.pretrained._heads": "Head HeadSettings",
    "plait.pretrained._settings": "DecoderSettings Settings gelu_by_tanh",
    "plait.pretrained._tokenizer": "Tokenizer",
    "plait.torch._autograd": "Wrapped",
    "plait.torch._sharing": "Holder _Link",
}

_GONE_FROM_DYNET = (
    "birnn collection convolutions coupled_lstms elementwise errors expression initializers inputs "
    "linear_algebra losses lstm lstm_steps native parameters pending plain_rnns random reductions "
    "rnn selection shapes softmax softmax_builders special tensor trainers"
)
# The modules that pickles name and that are no more, each with the package of its public names.
GONE = {
    **{f"plait.dynet._{name}": "plait.dynet" for name in _GONE_FROM_DYNET.split()},
    "plait.cluster._collectives": "plait.cluster",
    "plait.cluster._distribute": "plait.cluster",
    "plait.engine._array_executor": "plait.testing",
    "plait.engine._locks": "plait",
    "plait.engine._machine": "plait",
    "plait.engine._rank": "plait.cluster",
    "plait.engine._saving": "plait",
    "plait.nn._vector_files": "plait.io",
    "plait.optim._rules": "plait.optim",
    "plait.pserver._links": "plait.pserver",
}


def pickle_hook(hook: _Hook) -> _Hook:
    """For a function that a `__reduce__` gives. Pickles look for it here, wherever it moves."""
    hook.__module__ = __name__
    return hook


def __getattr__(name: str, package: str | None = None) -> Any:
    home = next((home for home, names in PRIVATE_NAMES.items() if name in names.split()), package)
    if home is None or name.startswith("__"):
        raise AttributeError(name)
    return getattr(importlib.import_module(home), name)


class _GoneModules:
    """A finder and loader. It does not derive from `importlib.abc`, which is slow to import."""

    def find_spec(
        self, fullname: str, path: Sequence[str] | None = None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        return ModuleSpec(fullname, self) if fullname in GONE else None  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        """Python makes an empty module."""

    def exec_module(self, module: ModuleType) -> None:
        vars(module)["__getattr__"] = lambda name: __getattr__(name, GONE[module.__name__])


sys.meta_path.append(_GoneModules())

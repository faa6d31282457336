"""Makes DyNet's module names mean plait's."""

import importlib
import sys
from collections.abc import Sequence
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from types import ModuleType

from plait.dynet._settings import init, process

_ALIASES = {"dynet": "plait.dynet", "_dynet": "plait.dynet", "dynet_config": "plait.dynet_config"}


class _Aliases(MetaPathFinder, Loader):
    def find_spec(
        self, fullname: str, path: Sequence[str] | None = None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        return ModuleSpec(fullname, self) if fullname in _ALIASES else None

    def exec_module(self, module: ModuleType) -> None:
        # Programs call dynet_config.set between `install` and this import, so the settings are
        # read again here.
        if module.__name__ == "dynet" and not process.given_params:
            process.initialised = False
            init()
        sys.modules[module.__name__] = importlib.import_module(_ALIASES[module.__name__])


_finder = _Aliases()


def install() -> None:
    """Make `import dynet`, `import _dynet` and `import dynet_config` give plait's modules.

    Call it before anything imports the real DyNet.
    """
    for name, target in _ALIASES.items():
        if (module := sys.modules.get(name)) is not None and module.__name__ != target:
            raise RuntimeError(f"[install] expected to come before `import {name}`, got it after")
    if _finder not in sys.meta_path:
        sys.meta_path.insert(0, _finder)

"""What `plait.compile` and `plait.recompute` give: a stand-in for a function or a module."""

import sys
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from plait.engine._shared import Shared


class Wrapper:
    """A wrapped module still has its parameters, under their names, and its methods."""

    __wrapped__: Callable[..., Any]

    if not TYPE_CHECKING:

        def __getattr__(self, name):
            if name.startswith("__"):
                raise AttributeError(name)
            return getattr(self.__wrapped__, name)

        def __setattr__(self, name, value):
            inner = unwrapped(vars(self).get("__wrapped__"))
            if isinstance(inner, Shared) and not name.startswith("_"):
                setattr(inner, name, value)
            else:
                super().__setattr__(name, value)

    def _own_name(self) -> str | None:
        """A decorated function is pickled by its name, as functions are."""
        name = vars(self).get("__qualname__", "")
        found: object = sys.modules.get(self.__module__)
        for part in name.split("."):
            found = getattr(found, part, None)
        return name if found is self else None


def unwrapped(value: Any) -> Any:
    """The module or the function itself, if it has been wrapped."""
    while issubclass(type(value), Wrapper):
        value = value.__wrapped__
    return value

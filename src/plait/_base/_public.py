"""Gives public classes and functions the name of the module that users import them from."""

import inspect
from collections.abc import Mapping
from typing import Any


def publish(namespace: Mapping[str, Any], module: str | None = None) -> None:
    """Set `__module__` on all that a package's `__all__` lists. Call it with `globals()`.

    Pickles, tracebacks and `help` then use the public name, which outlives any move of a file.
    The cost is that `inspect.getsource` finds a class's methods but not the class itself, which it
    looks for in the file of its `__module__`.

    Args:
        module: The public module, if it is not the package itself.
    """
    public = module or namespace["__name__"]
    for name in namespace["__all__"]:
        thing = namespace[name]
        private = getattr(thing, "__module__", "")
        # An alias, or a name that another package has published, is left as it is.
        if getattr(thing, "__qualname__", None) != name or "._" not in private:
            continue
        thing.__module__ = public
        # doctest skips a method whose module is not its class's.
        for member in vars(thing).values() if inspect.isclass(thing) else ():
            function = getattr(member, "__func__", None) or getattr(member, "fget", member)
            if inspect.isfunction(inspect.unwrap(function)) and function.__module__ == private:
                function.__module__ = public

"""The base of modules, which all examples and all graphs have in common."""

from typing import TYPE_CHECKING

from plait import _core
from plait.engine._isolation import current_example, is_holder, note_containers
from plait.engine._parameter import Parameter

_MOST_ITEMS = 256  # A longer list holds data, and is looked at only when the weights are listed.


class Shared:
    if not TYPE_CHECKING:  # A type checker would let any misspelt attribute be assigned.

        def __new__(cls, *args, **kwargs):
            if (args or kwargs) and cls.__init__ is object.__init__:
                raise TypeError(f"{cls.__name__}() takes no arguments")
            module = super().__new__(cls)
            if example := current_example():
                example.note_made(module)
            else:
                note_containers(module)
            return module

        def __setattr__(self, name, value):
            if example := current_example():
                example.before_setting(self, name, value)
            _adopt(value)
            super().__setattr__(name, value)
            if is_holder(value) and not (example and example.has_made(self)):
                note_containers(self)

        def __delattr__(self, name):
            if example := current_example():
                example.before_setting(self, name, NotImplemented)
            super().__delattr__(name)


def _adopt(value: object) -> None:
    is_small = isinstance(value, list | tuple | dict) and len(value) <= _MOST_ITEMS
    items = (value.values() if isinstance(value, dict) else value) if is_small else [value]
    for item in items:  # type: ignore[attr-defined]
        if isinstance(item, Parameter):
            item._has_module = True
        elif isinstance(item, _core.Handle):
            _core.tie(item)  # `embed.weight.T` must not be left behind by a step.

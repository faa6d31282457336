"""Users' subclasses of DyNet's classes, which need not pass their arguments on to their base."""

import contextlib
import functools
import inspect
from collections.abc import Callable
from typing import Any, ClassVar

from plait.dynet._model.hidden_state import HidesState

_Init = Callable[..., None]


class Subclassable(HidesState):
    """DyNet sets an object up from its constructor's arguments before any `__init__` runs.

    So a subclass's `__init__` may call `super().__init__()` with no arguments, or not call it.
    """

    # Setting a builder up twice would add its parameters twice. So it waits for a subclass's
    # `__init__` that calls its base's, since that may pass other arguments.
    _may_set_up_twice: ClassVar[bool] = False
    # For a user's subclass, this is the name of the class of DyNet's that it derives from.
    _dynet_name: ClassVar[str]

    def __init_subclass__(cls, **keywords: Any) -> None:
        super().__init_subclass__(**keywords)
        base: Any = next(each for each in cls.__mro__ if each.__module__.startswith("plait."))
        cls._dynet_name = base.__name__
        if (own := vars(cls).get("__init__")) is not None:
            cls.__init__ = _of_base(own) if base is cls else _of_subclass(own, base)  # type: ignore[method-assign]


def _of_base(own: _Init) -> _Init:
    @functools.wraps(own)
    def init(self: Subclassable, *arguments: Any, **keywords: Any) -> None:
        set_up = vars(self).get("_set_up")
        if arguments or keywords or set_up is None:
            own(self, *arguments, **keywords)
        else:
            set_up()

    return init


def _calls_an_init(cls: type) -> bool:
    """Whether any method that the user wrote for the class names `__init__`."""
    users = [each for each in cls.__mro__ if not each.__module__.startswith("plait.")]
    methods = [m for each in users for m in vars(each).values() if inspect.isfunction(m)]
    written = filter(inspect.isfunction, map(inspect.unwrap, methods))
    return any("__init__" in method.__code__.co_names for method in written)


def _of_subclass(own: _Init, base: Any) -> _Init:
    plain_init = inspect.unwrap(base.__init__)

    @functools.wraps(own)
    def init(self: Subclassable, *arguments: Any, **keywords: Any) -> None:
        if "_set_up" in vars(self):  # A subclass of this one is being made.
            return own(self, *arguments, **keywords)
        set_up = functools.cache(lambda: plain_init(self, *arguments, **keywords))
        vars(self)["_set_up"] = set_up
        try:
            if self._may_set_up_twice or not _calls_an_init(type(self)):
                # It may take other arguments, or need its own attributes, and then calls it itself.
                with contextlib.suppress(TypeError, ValueError, AttributeError):
                    set_up()
            own(self, *arguments, **keywords)
        finally:
            del vars(self)["_set_up"]

    return init

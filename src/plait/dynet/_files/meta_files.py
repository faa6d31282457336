"""The `.meta` files of `save` and `load`: pickles, which must not be able to run code."""

import inspect
import io
import pickle
import pickletools
import sys
from typing import Any

from plait.dynet._expressions.errors import ModelError

_PACKAGE = "plait.dynet"


def pickled(description: tuple[Any, ...]) -> bytes:
    """Pickle `description` with plait's classes named as DyNet's, so that DyNet can load it."""
    data = pickle.dumps(description, protocol=4)
    steps = list(pickletools.genops(data))
    starts = [*(start for _, _, start in steps), None]
    pieces = []
    for at, (opcode, argument, _) in enumerate(steps):
        if opcode.name == "SHORT_BINUNICODE" and argument == _PACKAGE:
            pieces.append(pickle.SHORT_BINUNICODE + b"\x06_dynet")
        elif opcode.name != "FRAME":  # Frames are optional, and their lengths would be wrong.
            pieces.append(data[starts[at] : starts[at + 1]])
    return b"".join(pieces)


def _saveable_class(module: str, name: str) -> type:
    """Looks only in what is imported already, and triggers no lazy attribute."""
    found: Any = sys.modules.get(_PACKAGE if module in ("dynet", "_dynet") else module)
    for part in name.split("."):
        found = inspect.getattr_static(found, part, None)
    if not isinstance(found, type) or inspect.getattr_static(found, "from_spec", None) is None:
        raise pickle.UnpicklingError(
            f"{module}.{name} is not a class with `from_spec`, in a module that is imported already"
        )
    return found


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> object:
        return _saveable_class(module, name)


class _DryRunUnpickler(pickle.Unpickler):
    """Puts inert objects in place of classes. It fails if the pickle calls or changes one."""

    def find_class(self, module: str, name: str) -> object:
        _saveable_class(module, name)
        return object()


def _check_opcodes(stream: io.BytesIO) -> None:
    """Scan the opcodes, to catch a false length before the unpickler allocates that much."""
    size = len(stream.getbuffer())
    for opcode, argument, _ in pickletools.genops(stream):
        if opcode.name.startswith("EXT"):  # These can bypass `find_class`, through a cache.
            raise pickle.UnpicklingError("it names an object by an extension code")
        if opcode.name.endswith("PUT") and isinstance(argument, int) and argument > size:
            raise pickle.UnpicklingError("its memo is larger than itself")


def unpickled(data: bytes, path: str) -> list[Any]:
    """Load the pickles that are concatenated in `data`."""
    stream, found = io.BytesIO(data), []
    try:
        while (start := stream.tell()) < len(data):
            _check_opcodes(stream)
            one = data[start : stream.tell()]
            _DryRunUnpickler(io.BytesIO(one), encoding="utf-8").load()
            found.append(_Unpickler(io.BytesIO(one), encoding="utf-8").load())
    except Exception as error:  # A damaged pickle can raise nearly anything.
        raise ModelError(
            f"[load] expected only plain values and saveable classes in {path}, got: {error}"
        ) from error
    return found

"""The `.meta` files of `save` and `load`: pickles, which run no code unless they are trusted."""

import io
import pickle
import pickletools
from typing import Any

from plait.dynet._expressions.errors import ModelError
from plait.dynet._files.plain_objects import Rebuilder, current_module, stand_in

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


class _InertUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> object:
        return stand_in(module, name)


class _TrustingUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> object:
        return super().find_class(current_module(module), name)


def _check_opcodes(stream: io.BytesIO) -> None:
    """Scan the opcodes, to catch a false length before the unpickler allocates that much."""
    size = len(stream.getbuffer())
    for opcode, argument, _ in pickletools.genops(stream):
        if opcode.name.startswith("EXT"):  # These can bypass `find_class`, through a cache.
            raise pickle.UnpicklingError("it names an object by an extension code")
        if opcode.name.endswith("PUT") and isinstance(argument, int) and argument > size:
            raise pickle.UnpicklingError("its memo is larger than itself")


def unpickled(data: bytes, path: str, trusted: bool = False) -> list[Any]:
    """Load the pickles that are concatenated in `data`."""
    stream, found = io.BytesIO(data), []
    try:
        while (start := stream.tell()) < len(data):
            _check_opcodes(stream)
            one = io.BytesIO(data[start : stream.tell()])
            if trusted:
                found.append(_TrustingUnpickler(one, encoding="utf-8").load())
            else:
                found.append(Rebuilder().rebuild(_InertUnpickler(one, encoding="utf-8").load()))
    except Exception as error:  # A damaged pickle can raise nearly anything.
        if trusted:
            raise ModelError(
                f"[load] expected pickles that load in {path}, got: {error}"
            ) from error
        raise ModelError(
            f"[load] expected only plain values, plain objects and saveable classes in {path}, "
            f"got: {error}; if you trust the file to run any code, use load(..., trusted=True)"
        ) from error
    return found

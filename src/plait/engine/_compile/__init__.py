"""`plait.compile`: a function is traced only if all that it depends on can be checked at a call."""

from plait.engine._compile.bytecode import Untraceable
from plait.engine._compile.compiled import CompiledCell, compile
from plait.engine._compile.tracing import leaves_of
from plait.engine._compile.wrapper import Wrapper, unwrapped

__all__ = ["CompiledCell", "Untraceable", "Wrapper", "compile", "leaves_of", "unwrapped"]

"""`plait.compile`: a function is traced only if all that it depends on can be checked at a call."""

from plait.engine._compile.bytecode import Untraceable
from plait.engine._compile.compiled import CompiledCell, compile
from plait.engine._compile.purity import is_pure
from plait.engine._compile.tracing import leaves_of
from plait.engine._compile.wrapper import Wrapper, unwrapped

__all__ = ["CompiledCell", "Untraceable", "Wrapper", "compile", "is_pure", "leaves_of", "unwrapped"]

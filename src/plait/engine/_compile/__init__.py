"""`plait.compile`: a function is traced only if all that it depends on can be checked at a call."""

from plait.engine._compile.compiled import Compiled, CompiledCell, compile
from plait.engine._compile.purity import is_pure
from plait.engine._compile.tracing import leaves_of

__all__ = ["Compiled", "CompiledCell", "compile", "is_pure", "leaves_of"]

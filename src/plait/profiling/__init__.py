"""Where a program's time goes. `plait` exports `profile`."""

from plait import _base
from plait.profiling._profile import Profile, profile

__all__ = ["Profile", "profile"]

_base.publish(globals())

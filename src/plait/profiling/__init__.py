"""Where a program's time goes. `plait` exports `profile`."""

from plait.profiling._profile import Profile, profile

__all__ = ["Profile", "profile"]

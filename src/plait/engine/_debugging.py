"""What tells users which of their lines went wrong."""

from typing import Any

from plait._base import calling_frames, describe_line


def check_finite(made: Any) -> None:
    """What `Graph(check_finite=True)` calls with the result of each operation."""
    _, *inside_plait, user = calling_frames()
    inside = inside_plait[-1].f_code.co_qualname.removesuffix(".__call__") if inside_plait else ""
    origin = f"recorded at {describe_line(user.f_code.co_filename, user.f_lineno, inside)}"
    (made[0] if isinstance(made, tuple) else made)._graph._check_finite(origin)

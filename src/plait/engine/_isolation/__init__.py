from plait.engine._isolation.containers import is_holder, note_containers
from plait.engine._isolation.examples import (
    Changes,
    Company,
    Isolation,
    current_example,
    set_requires_grad,
)

__all__ = [
    "Changes",
    "Company",
    "Isolation",
    "current_example",
    "is_holder",
    "note_containers",
    "set_requires_grad",
]

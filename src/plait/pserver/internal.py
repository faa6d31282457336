"""What the other packages of plait use of this one. None of it is public."""

from plait.pserver._server.listeners import hosts_of
from plait.pserver._server.storage import SparseStorage
from plait.pserver._spec import COUNTER, Spec, check_name

__all__ = ["COUNTER", "SparseStorage", "Spec", "check_name", "hosts_of"]

"""What the other packages of plait use of this one. None of it is public."""

from plait.pserver._listeners import hosts_of
from plait.pserver._spec import Spec, check_name
from plait.pserver._storage import SparseStorage

__all__ = ["SparseStorage", "Spec", "check_name", "hosts_of"]

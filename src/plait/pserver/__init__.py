"""A parameter server: tables of weights that many trainers push gradients to and pull from."""

from plait.pserver._client import Client, Ticket, connect
from plait.pserver._errors import ProtocolError, RestoredError, ServerError
from plait.pserver._keys import keygen
from plait.pserver._links import status
from plait.pserver._optimizer import Optimizer, Rows
from plait.pserver._server import Server, start, stop, wait
from plait.pserver._tables import DenseTable, SparseTable

__all__ = [
    "Client",
    "DenseTable",
    "Optimizer",
    "ProtocolError",
    "RestoredError",
    "Rows",
    "Server",
    "ServerError",
    "SparseTable",
    "Ticket",
    "connect",
    "keygen",
    "start",
    "status",
    "stop",
    "wait",
]

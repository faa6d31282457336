"""A parameter server: tables of weights that many trainers push gradients to and pull from."""

from plait import _base
from plait.pserver._client.client import Client, connect
from plait.pserver._client.links import status
from plait.pserver._client.optimizer import Optimizer, Rows
from plait.pserver._client.tables import DenseTable, SparseTable
from plait.pserver._client.tickets import Ticket
from plait.pserver._errors import ProtocolError, RestoredError, ServerError
from plait.pserver._export import export
from plait.pserver._keys import keygen
from plait.pserver._server.handle import Server, start, stop, wait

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
    "export",
    "keygen",
    "start",
    "status",
    "stop",
    "wait",
]

_base.publish(globals())

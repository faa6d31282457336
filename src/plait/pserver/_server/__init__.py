"""The server's side: starting its process, and the shards that run in it."""

from plait.pserver._server.handle import start, stop, wait

__all__ = ["start", "stop", "wait"]  # Pickles from the first release look for them here.

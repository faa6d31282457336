"""The trainer's side: connections, tables, and an optimizer for plait models."""

from plait.pserver._client.client import connect

__all__ = ["connect"]  # Pickles from the first release look for it here.

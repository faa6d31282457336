"""The `plait` command, one file a subcommand."""

from plait.cli._app import main

__all__ = ["main"]

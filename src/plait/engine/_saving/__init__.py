"""Saving and loading. `files` has `plait.save` and `plait.load`, and the other modules serve it."""

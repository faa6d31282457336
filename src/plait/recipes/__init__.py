"""Whole programs on the public API. The command line runs them."""

__all__: list[str] = []

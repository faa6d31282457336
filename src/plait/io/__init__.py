"""Files of named arrays. Programs use them through `plait.save` and `plait.load`."""

__all__: list[str] = []

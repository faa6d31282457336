"""How a graph or a pool draws itself without importing `plait.pictures`, which lies above it."""

import functools


@functools.singledispatch
def to_svg(thing: object, *options: object) -> str:
    raise TypeError(f"[to_svg] expected a graph or a snapshot, got {type(thing).__name__}")


@functools.singledispatch
def to_dot(thing: object, *options: object) -> str:
    raise TypeError(f"[to_dot] expected a graph, got {type(thing).__name__}")

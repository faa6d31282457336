"""DyNet's `Expression`, its graph, and the helpers that operations are written with."""

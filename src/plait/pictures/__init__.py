"""Pictures of graphs and pools. Importing it registers them with `to_svg` and `to_dot`."""

from plait._base import to_dot, to_svg
from plait.engine import Graph
from plait.memory import Snapshot
from plait.pictures import _graph_dot, _graph_svg, _pool_svg

__all__: list[str] = []

to_dot.register(Graph, _graph_dot.write)
to_svg.register(Graph, _graph_svg.draw)
to_svg.register(Snapshot, _pool_svg.draw)

"""Pictures of graphs and pools. Importing it registers them with `to_svg` and `to_dot`.

`plait` always imports this file, so the drawing code is loaded only when a picture is asked for.
"""

from plait._base import to_dot, to_svg
from plait.engine import Graph
from plait.engine.internal import Model
from plait.memory import Snapshot

__all__: list[str] = []


@to_dot.register(Graph)
def _graph_to_dot(graph: Graph, model: Model | None) -> str:
    from plait.pictures._graph_dot import write

    return write(graph, model)


@to_svg.register(Graph)
def _graph_to_svg(graph: Graph, model: Model | None) -> str:
    from plait.pictures._graph_svg import draw

    return draw(graph, model)


@to_svg.register(Snapshot)
def _snapshot_to_svg(snapshot: Snapshot) -> str:
    from plait.pictures._pool_svg import draw

    return draw(snapshot)

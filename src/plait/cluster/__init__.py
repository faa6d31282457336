"""Jobs of several processes, which `plait run` starts. Outside one, a script is rank 0 of 1."""

from plait import _base
from plait.cluster._training.collectives import barrier, broadcast, gather, rank, shard, size
from plait.cluster._training.distribute import distribute
from plait.cluster._training.embedding import Embedding

__all__ = ["Embedding", "barrier", "broadcast", "distribute", "gather", "rank", "shard", "size"]

_base.publish(globals())

"""Jobs of several processes, which `plait run` starts. Outside one, a script is rank 0 of 1."""

from plait.cluster._collectives import barrier, broadcast, gather, shard
from plait.cluster._distribute import distribute
from plait.cluster._embedding import Embedding
from plait.engine._rank import rank, size

__all__ = ["Embedding", "barrier", "broadcast", "distribute", "gather", "rank", "shard", "size"]

"""Where a replicated job keeps its copies, and which of them are current."""

import collections
import dataclasses
from collections.abc import Sequence
from typing import Any

from plait.pserver._errors import ProtocolError


@dataclasses.dataclass(frozen=True)
class View:
    """Each push goes to every member of one view. Of two views, the higher number holds.

    Attributes:
        run: The number of the view that began from `base`, which is a checkpoint's name or empty.
        job: A random name, which lasts through restores.
        holders: For each part, the shards that should have a copy. The first is its own shard.
        members: For each shard, the `boot` of its process if its copies are current, or else "".
    """

    number: int
    run: int
    base: str
    job: str
    addresses: list[str]
    holders: list[list[int]]
    members: list[str]

    @classmethod
    def from_json(cls, fields: Any) -> "View":
        try:
            return cls(**fields)
        except TypeError as error:
            raise ProtocolError(f"[pserver] expected a view of the replicas: {error}") from None

    def to_json(self) -> dict[str, Any]:
        return vars(self)

    @property
    def replicas(self) -> int:
        return len(self.holders[0])

    @property
    def shards(self) -> list[int]:
        """The members. The first is the *leader*, which puts concurrent commits in order."""
        return [shard for shard, boot in enumerate(self.members) if boot]

    def copies(self, part: int) -> list[int]:
        """The members that have this part. Pulls read it from the first."""
        return [shard for shard in self.holders[part] if self.members[shard]]

    def parts_of(self, shard: int) -> list[int]:
        return [part for part, holders in enumerate(self.holders) if shard in holders]

    def partners(self, shard: int) -> set[int]:
        """The other shards that hold a part in common with this one."""
        return {other for part in self.parts_of(shard) for other in self.holders[part]} - {shard}

    def served_by(self, shard: int) -> list[int]:
        return [part for part in self.parts_of(shard) if self.copies(part)[0] == shard]


def place_copies(hosts: Sequence[str], servers: Sequence[str], replicas: int) -> list[list[int]]:
    """Each part's holders, given each shard's host and server process."""
    count = len(servers)
    if len(set(servers)) < replicas:
        raise ValueError(
            f"[connect] expected at least {replicas} servers for replicas={replicas}, got "
            f"{len(set(servers))}; the ports of one server would all die together"
        )
    holders, loads = [[part] for part in range(count)], collections.Counter[int]()
    for _ in range(1, replicas):
        for part, chosen in enumerate(holders):
            used_hosts, used_servers = {hosts[s] for s in chosen}, {servers[s] for s in chosen}
            *_, best = min(
                (hosts[shard] in used_hosts, loads[shard], (shard - part) % count, shard)
                for shard in range(count)
                if servers[shard] not in used_servers
            )
            chosen.append(best)
            loads[best] += 1
    return holders

"""A shard's tables as one session sees them."""

from plait._base import Array, describe
from plait.pserver._errors import ProtocolError, dropped
from plait.pserver._server.shard import Run
from plait.pserver._server.storage import DenseStorage, Storage, make_storage
from plait.pserver._spec import Spec


class Catalog:
    """What a reader declares before any trainer has is private to it, until a trainer does."""

    def __init__(self, run: Run, rank: int | None) -> None:
        self._run, self._rank = run, rank
        self._private: dict[tuple[str, int], Storage] = {}  # By name and part.

    def __contains__(self, name: str) -> bool:
        return name in self._run.tables or (name, self._run.place.shard) in self._private

    def names(self) -> list[str]:
        return [*self._run.tables, *(name for name, _ in self._private)]

    def find(self, name: str, drops: int, part: int) -> Storage:
        """The table that was declared after its name had been dropped that often."""
        if (tables := self._run.parts.get(part)) is None:
            raise ProtocolError(f"[pserver] expected a part that this shard holds, got {part}")
        if tables.drops.get(name, 0) != drops:
            raise dropped(name)
        table = tables.get(name)
        if table is not None and not self._private:
            return table
        private = self._private.get((name, part))
        if table is not None and private is not None:
            table.spec.check_same_shape(private.spec)
        if (found := table or private) is None:
            raise ValueError(f"[pserver] expected a table that is declared, got {describe(name)}")
        return found

    def latest(self, name: str, part: int | None = None) -> Storage:
        """By default, the shard's own part."""
        run = self._run
        return self.find(name, run.tables.drops[name], run.place.shard if part is None else part)

    def check_not_dropped(self, table: Storage) -> None:
        is_private = self._private.get((table.spec.name, table.part)) is table
        if not self._run.parts[table.part].has(table) and not is_private:
            raise dropped(table.spec.name)

    def add(self, spec: Spec, drops: int, initial: list[Array]) -> Storage:
        """Make all of this shard's parts of a table, or none."""
        run = self._run
        made = [make_storage(spec, part, run.place.shards) for part in run.parts]
        for table, values in zip(made, initial, strict=True):
            if isinstance(table, DenseStorage):
                table.assign(None, values)
        for table in made:
            if self._rank is None:
                self._private.setdefault((spec.name, table.part), table)
                continue
            run.parts[table.part][spec.name] = table
            if drops:  # A restore may have lost the drops before it.
                run.parts[table.part].drops[spec.name] = drops
            if spec.is_counter and run.uncounted_steps:
                table.updates = run.uncounted_steps[self._rank]
        return made[0]

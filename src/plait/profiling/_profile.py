import json
import os
from typing import Self

from plait import _core
from plait.io.internal import replacing
from plait.profiling import _summary
from plait.profiling._summary import Event, Row, Unbatched

_MOST_ROWS = 25


def profile() -> "Profile":
    """Time everything that plait does, on every thread, inside a `with` block.

    The report is filled in when the block ends:

        with plait.profile() as report:
            train_for_a_while()
        print(report)
        report.save_trace("trace.json")
    """
    return Profile()


class Profile:
    """Filled in when its `with` block ends. Printing it gives a table."""

    def __init__(self) -> None:
        self.seconds = 0.0
        self._events: list[Event] = []
        self._dropped = 0
        self._recording = Row("recording", "", 0, 0, 0)

    def __enter__(self) -> Self:
        _core.start_trace()
        return self

    def __exit__(self, *exception: object) -> None:
        events, self._dropped, nanoseconds, recording, operations = _core.stop_trace()
        self._events = [Event(*fields) for fields in events]
        self._recording = Row("recording", "", recording / 1e9, operations, operations)
        self.seconds = nanoseconds / 1e9

    def rows(self) -> list[Row]:
        """Where the time went, the most first. With several threads, their times add up."""
        rows = [*_summary.kernel_rows(self._events), self._recording]
        rest = self.seconds - sum(row.seconds for row in rows)
        if len({event.thread for event in self._events}) <= 1:
            rows.append(Row("Python and the rest", "", max(rest, 0), 0, 0))
        return sorted(rows, key=lambda row: -row.seconds)

    def unbatched(self) -> list[Unbatched]:
        """The operations that failed to batch, each with the likeliest cause."""
        return _summary.unbatched(self._events)

    def save_trace(self, path: str | os.PathLike[str]) -> None:
        """Write a Chrome trace, for Perfetto or chrome://tracing. Gaps are Python and recording."""
        events = [
            {
                "name": event.name,
                "cat": event.phase,
                "ph": "X",
                "ts": event.start / 1e3,
                "dur": event.duration / 1e3,
                "pid": os.getpid(),
                "tid": event.thread,
                "args": {"nodes": event.nodes, "shapes": event.label[1]},
            }
            for event in self._events
        ]
        with replacing(path) as file:
            file.write(json.dumps({"traceEvents": events}).encode())

    def __repr__(self) -> str:
        rows = self.rows()
        table = [("", "ms", "share", "calls", "mean batch", "largest", "GFLOP/s")]
        table += [self._cells(row) for row in rows[:_MOST_ROWS]]
        if rest := rows[_MOST_ROWS:]:
            others = Row(f"{len(rest)} others", "", sum(row.seconds for row in rest), 0, 0)
            table.append(self._cells(others))
        widths = [max(map(len, column)) for column in zip(*table, strict=True)]
        lines = [
            "  ".join([name.ljust(widths[0]), *map(str.rjust, cells, widths[1:])]).rstrip()
            for name, *cells in table
        ]
        if failed := self.unbatched():
            lines += ["", "Failed to batch:"]
            lines += [
                f"  {name}: {lone:,} of {nodes:,} nodes ran alone, because {cause}"
                for name, lone, nodes, cause in failed
            ]
        if self._dropped:
            lines += ["", f"The last {self._dropped:,} events did not fit. Profile a shorter run."]
        return "\n".join(lines)

    def _cells(self, row: Row) -> tuple[str, str, str, str, str, str, str]:
        return (
            f"{row.name} {row.shapes}".strip(),
            f"{row.seconds * 1e3:.2f}",
            f"{row.seconds / (self.seconds or 1):.1%}",
            f"{row.calls:,}" if row.calls else "",
            f"{row.nodes / row.calls:,.1f}" if row.largest_batch else "",
            f"{row.largest_batch:,}" if row.largest_batch else "",
            "" if row.gflops is None else f"{row.gflops:.1f}",
        )

"""How `plait cluster` shows findings and plans. Hosts with the same result share a line."""

from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import TypeVar

from rich.console import Console
from rich.table import Table
from rich.text import Text

from plait._base import printable
from plait.cluster.internal import Cluster, Finding, Step, listed

_Item = TypeVar("_Item", Finding, Step)

_COLOURS = {"ok": "green", "warning": "yellow", "failed": "bold red", "skipped": "dim"}


def show_findings(cluster: Cluster, findings: Sequence[Finding]) -> None:
    table = Table(box=None, pad_edge=False)
    for header in ("Check", "Hosts", "Result", "Found"):
        table.add_column(header, overflow="fold")
    for finding, hosts in _grouped(findings, lambda it: (it.check, it.state, it.found)):
        names = "all" if len(hosts) == len(cluster.hosts) > 1 else listed(hosts)
        state = Text(finding.state, _COLOURS[finding.state])
        table.add_row(finding.check, Text(names), state, Text(printable(finding.found)))
    Console(highlight=False).print(table)
    print()
    failures = [finding for finding in findings if finding.state == "failed"]
    show_problems("Warnings", [finding for finding in findings if finding.state == "warning"])
    show_problems("Failures", failures)
    if not failures:
        print(f"Ready for jobs of up to {cluster.size} rank{'' if cluster.size == 1 else 's'}.")


def show_problems(title: str, findings: Sequence[Finding]) -> None:
    """Lines are not wrapped, so that a command can be copied."""
    if not findings:
        return
    print(f"{title}:")
    for finding, hosts in _grouped(findings, lambda it: (it.check, it.cause, it.mend)):
        print(printable(f"  {listed(hosts)}: {finding.check}: {finding.cause}"))
        if mend := finding.mend:
            _show_script(f"On {mend.host}" if mend.host else "Run", mend.command)
    print()


def show_steps(title: str, steps: Sequence[Step]) -> None:
    if not steps:
        return
    print(f"{title}:")
    for step, hosts in _grouped(steps, lambda it: (it.what, it.as_root)):
        print(printable(f"  {listed(hosts, len(hosts))}: {step.what}"))
        if step.as_root:
            _show_script("As root", step.as_root)
    print()


def show_outcome(step: Step, failure: str | None) -> None:
    line = f"{step.host}: {step.what}"
    print(
        printable(f"done    {line}" if failure is None else f"FAILED  {line}: {failure}"),
        flush=True,
    )


def _show_script(label: str, script: str) -> None:
    lines = [printable(line) for line in script.split("\n")]
    print(f"    {label}:", *lines, sep=" " if len(lines) == 1 else "\n      ")


def _grouped(
    items: Iterable[_Item], key: Callable[[_Item], Hashable]
) -> Iterable[tuple[_Item, list[str]]]:
    groups: dict[Hashable, tuple[_Item, list[str]]] = {}
    for item in items:
        _, hosts = groups.setdefault(key(item), (item, []))
        hosts += [] if item.host in hosts else [item.host]
    return groups.values()

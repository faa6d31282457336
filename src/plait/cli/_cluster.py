import contextlib
import dataclasses
import json
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated

import typer

from plait._base import printable

app = typer.Typer(no_args_is_help=True, help="Prepare hosts for jobs, and check them.")

_File = Annotated[str, typer.Argument(help="A cluster.toml, or an MPI hostfile.")]
_BAD_INPUT = 2


@app.command()
def check(
    file: _File = "cluster.toml",
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON, for programs.")] = False,
) -> None:
    """Check that a job would run on these hosts, and say how to fix what would stop it."""
    from plait.cli import _cluster_display as display
    from plait.cluster.internal import check_cluster, read_cluster

    with _reporting():
        cluster = read_cluster(file)
        findings = check_cluster(cluster)
    ok = all(finding.state != "failed" for finding in findings)
    if as_json:
        rows = [dataclasses.asdict(finding) for finding in findings]
        print(json.dumps({"version": 1, "ok": ok, "findings": rows}, indent=2))
    else:
        display.show_findings(cluster, findings)
    raise typer.Exit(0 if ok else 1)


@app.command()
def setup(
    file: _File = "cluster.toml",
    apply: Annotated[bool, typer.Option("--apply", help="Carry out the plan.")] = False,
    wheel: Annotated[
        Path | None, typer.Option(help="A wheel of plait. Without it, one is built if needed.")
    ] = None,
) -> None:
    """Plan the keys, the shared folder and the software that these hosts lack."""
    from plait.cli import _cluster_display as display
    from plait.cluster.internal import planner, read_cluster

    with _reporting(), planner(read_cluster(file), wheel, sys.stdin.isatty()) as make_plan:
        plan = make_plan()
        display.show_steps("Plan", plan.steps)
        failed = applied = False
        if apply and plan.steps:
            for step, failure in plan.apply():
                display.show_outcome(step, failure)
                failed |= failure is not None
            plan, applied = make_plan(), True
            display.show_steps("Still to do", [] if failed else plan.steps)
    display.show_problems("Left to you", plan.manual)
    if failed or plan.manual or (applied and plan.steps):
        if plan.steps and not apply:
            print("Nothing was changed. With --apply, setup does the plan, and leaves the rest.")
        raise typer.Exit(1)
    if plan.steps:
        print("Nothing was changed. With --apply, setup does this.")
    else:
        print(f"{'Done' if applied else 'Nothing to change'}. Next: plait cluster check")


@contextlib.contextmanager
def _reporting() -> Iterator[None]:
    from plait.cluster.internal import HostError

    try:
        yield
    except (OSError, ValueError, HostError) as error:
        typer.echo(printable(str(error)), err=True)
        raise typer.Exit(1 if isinstance(error, HostError) else _BAD_INPUT) from None

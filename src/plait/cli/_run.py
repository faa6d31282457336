import enum
import os
import queue
import resource
import signal
from pathlib import Path
from typing import Annotated

import typer

from plait._base import printable


class _Mode(enum.StrEnum):
    SYNC = "sync"
    ASYNC = "async"


def run(
    script: Annotated[str, typer.Argument(help="A Python script; with -m, a module.")],
    arguments: Annotated[list[str] | None, typer.Argument(help="The script's own.")] = None,
    ranks: Annotated[
        int | None,
        typer.Option("-n", "--ranks", min=1, help="By default, all the slots or Slurm tasks."),
    ] = None,
    cluster: Annotated[Path | None, typer.Option(help="A cluster.toml or a hostfile.")] = None,
    module: Annotated[bool, typer.Option("-m", "--module", help="As for python -m.")] = False,
    env: Annotated[
        list[str] | None, typer.Option(help="NAME=VALUE for every rank, or NAME to copy it.")
    ] = None,
    restarts: Annotated[
        int, typer.Option(min=0, help="How often to start a failed job again.")
    ] = 0,
    servers: Annotated[int, typer.Option(min=0, max=256, help="Parameter servers to start.")] = 0,
    server_replicas: Annotated[
        int, typer.Option(min=1, help="How many servers keep each row. With 2, any one may die.")
    ] = 1,
    server_mode: Annotated[
        _Mode, typer.Option(help="With async, ranks do not wait for each other's steps.")
    ] = _Mode.SYNC,
    server_checkpoints: Annotated[
        Path | None, typer.Option(help="A shared folder where servers save, and restore from.")
    ] = None,
    server_checkpoint_every: Annotated[
        int | None, typer.Option(min=1, help="In steps; 1,000 by default.")
    ] = None,
) -> None:
    """Run a script as a job: on this machine, on a cluster, or in a Slurm allocation."""
    from plait.cluster.internal import Job, Launch, find_program, place, read_cluster

    try:
        given = {
            "--server-checkpoints": server_checkpoints is not None,
            "--server-mode": server_mode is not _Mode.SYNC,
            "--server-replicas": server_replicas > 1,
        }
        options = " and ".join(name for name in given if given[name])
        if options and not servers:
            raise ValueError("expected --servers N with the other --server options")
        if server_replicas > max(servers, 1):
            raise ValueError(
                f"expected --servers {server_replicas} or more for --server-replicas "
                f"{server_replicas}, got {servers}"
            )
        if server_checkpoint_every and not server_checkpoints:
            raise ValueError("expected --server-checkpoints FOLDER with --server-checkpoint-every")
        hosts = None if cluster is None else read_cluster(cluster)
        variables = dict(map(_variable, env or []))
        shared = hosts.shared if hosts else None
        program = find_program(script, module, arguments or [], variables, shared)
        if not os.path.samefile(program.folder, "."):
            _say(f"working in the shared folder {program.folder}")
        settings = {
            "mode": server_mode.value,
            "checkpoint_dir": server_checkpoints
            and os.path.join(program.folder, server_checkpoints),
            "checkpoint_every": server_checkpoint_every or 1000,
        }
        job = Job(program, place(ranks, hosts), servers, settings, server_replicas, options)
        _allow_connections(job.placement.size)
        signals = _catch_signals()
        for restart in range(restarts + 1):
            outcome = Launch(job, restart, signals).run()
            for cause in outcome.causes:
                _say(cause)
            # If the first attempt could not even start, a restart would fail in the same way.
            hopeless = restart == 0 and not outcome.started
            if not outcome.code or outcome.interrupted or hopeless or restart == restarts:
                raise typer.Exit(outcome.code)
            _say(f"restart {restart + 1} of {restarts}")
    except (OSError, ValueError, ImportError) as error:
        _say(str(error))
        raise typer.Exit(1) from None


def _variable(setting: str) -> tuple[str, str]:
    name, equals, value = setting.partition("=")
    if not name or not (equals or name in os.environ):
        raise ValueError(f"expected --env NAME=VALUE, or a NAME that is set here, got {setting!r}")
    return name, value if equals else os.environ[name]


def _allow_connections(ranks: int) -> None:
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if 0 <= soft < (wanted := 8 * ranks + 256):
        resource.setrlimit(
            resource.RLIMIT_NOFILE, (wanted if hard < 0 else min(wanted, hard), hard)
        )


def _catch_signals() -> queue.SimpleQueue[int]:
    signals: queue.SimpleQueue[int] = queue.SimpleQueue()
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:  # Respect nohup.
            signal.signal(number, lambda number, frame: signals.put(number))
    return signals


def _say(text: str) -> None:
    typer.echo(f"plait run: {printable(text)}", err=True)

import contextlib
import json
import signal
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any

import typer
from rich import filesize
from rich.console import Console
from rich.table import Table

import plait
from plait._base import printable

app = typer.Typer(
    no_args_is_help=True, help="Run and watch parameter servers, and export their tables."
)

_Key = Annotated[Path | None, typer.Option(help="A file from `keygen`. It turns on mutual TLS.")]


@app.command()
def start(
    nics: Annotated[
        str, typer.Option(help="Interfaces, with commas. Any but lo needs --key.")
    ] = "lo",
    port: Annotated[int, typer.Option(help="The first port. With 0, the kernel picks each.")] = 0,
    ports_num: Annotated[int, typer.Option(help="The number of shards.")] = 1,
    num_gradient_servers: Annotated[
        int, typer.Option("--num-gradient-servers", "--trainers", help="The number of trainers.")
    ] = 1,
    comment: Annotated[str, typer.Option(help="Shown by `status`.")] = "",
    mode: Annotated[str | None, typer.Option(help="sync, the default, or async.")] = None,
    reduce: Annotated[str, typer.Option(help="mean or sum, of a sync round's gradients.")] = "mean",
    staleness: Annotated[
        int | None, typer.Option(help="How many steps a trainer may lead by. Implies async.")
    ] = None,
    rejoin_timeout: Annotated[
        float, typer.Option(help="Seconds to wait for a trainer that has died.")
    ] = 30.0,
    stop_when_done: Annotated[bool, typer.Option(help="Stop once every trainer has left.")] = False,
    key: _Key = None,
    checkpoint_dir: Annotated[Path | None, typer.Option(help="Where to save and restore.")] = None,
    checkpoint_every: Annotated[int, typer.Option(help="Steps between checkpoints.")] = 1000,
    max_frame: Annotated[int, typer.Option(help="The most bytes in one request.")] = 1 << 30,
) -> None:
    """Start a server, print its addresses, and serve until Ctrl-C."""
    settings = dict(locals())
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with _reporting(), plait.pserver.start(**settings) as server:  # noqa: SIM117
        with contextlib.suppress(KeyboardInterrupt):
            print(",".join(server.addresses), flush=True)
            server.wait()


@app.command()
def status(
    addresses: Annotated[list[str], typer.Argument(help="Each shard's host:port.")],
    key: _Key = None,
    timeout: Annotated[float, typer.Option(help="Seconds to wait for each shard.")] = 10.0,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON, for programs.")] = False,
) -> None:
    """Show the comment, the tables, each trainer's step, latency, traffic and memory."""
    with _reporting():
        shards = plait.pserver.status(",".join(addresses), key=key, timeout=timeout)
    if as_json:
        print(json.dumps(shards, indent=2))
        return
    console = Console(highlight=False, markup=False, emoji=False)
    for comment in dict.fromkeys(shard["comment"] for shard in shards if shard["comment"]):
        console.print(printable(comment))
    shards.sort(key=lambda shard: shard["catching_up"])  # Those know nothing of the job yet.
    first = shards[0]
    staleness = "" if first["staleness"] is None else f", staleness {first['staleness']}"
    saved = first["checkpoint_step"]
    checkpoint = "no checkpoint" if saved is None else f"last checkpoint at step {saved:,}"
    console.print(f"Mode {first['mode']}{staleness}; {checkpoint}")
    if (replicas := max(shard["replicas"] for shard in shards)) > 1:
        console.print(f"Copies of each row: {min(s['copies'] for s in shards)} of {replicas}")
    for shard in (shard for shard in shards if shard["catching_up"] or shard["problem"]):
        reason = shard["problem"] or "it is catching up"
        console.print(printable(f"{shard['address']} is not current: {reason}"))
    for table in (_shards(shards), _tables(shards), _trainers(shards)):
        console.print()
        console.print(table)


@app.command()
def export(
    source: Annotated[
        str, typer.Argument(help="Every shard's host:port, with commas; or a checkpoint folder.")
    ],
    path: Annotated[Path, typer.Argument(help="The safetensors file to write.")],
    table: Annotated[
        list[str] | None, typer.Option(help="A table to export. Repeat it, or omit it for all.")
    ] = None,
    key: _Key = None,
    timeout: Annotated[float, typer.Option(help="Seconds to wait for each shard.")] = 60.0,
) -> None:
    """Write tables to a safetensors file, from running servers or from a checkpoint."""
    with _reporting():
        counts = plait.pserver.export(source, path, table or None, key=key, timeout=timeout)
    for name, rows in counts.items():
        print(f"{printable(name)}: {rows:,} rows")


@app.command()
def keygen(path: Annotated[Path, typer.Argument(help="The file to write.")]) -> None:
    """Make a key. Give a copy to every server and every trainer of a job, and to nobody else."""
    with _reporting():
        plait.pserver.keygen(path)


@contextlib.contextmanager
def _reporting() -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError, ImportError, MemoryError, plait.pserver.ServerError) as error:
        typer.echo(printable(str(error)), err=True)
        raise typer.Exit(1) from None


def _shards(shards: list[dict[str, Any]]) -> Table:
    table = _grid("Shard", "Step", "Round (worst)", "Received", "Sent", "Process", "Peak memory")
    for shard in shards:
        received, sent, memory = (
            filesize.decimal(shard[name])
            for name in ("bytes_received", "bytes_sent", "peak_memory")
        )
        latency = shard["latency"]
        rounds = latency and f"{1e3 * latency['median']:.1f} ({1e3 * latency['max']:.1f}) ms"
        cells = f"{shard['step']:,}", rounds or "-", received, sent, str(shard["pid"]), memory
        table.add_row(shard["address"], *cells)
    return table


def _tables(shards: list[dict[str, Any]]) -> Table:
    table = _grid("Table", "Kind", "Shape", "Optimizer", "Updates", "Memory")
    for name in dict.fromkeys(name for shard in shards for name in shard["tables"]):
        parts = [shard["tables"][name] for shard in shards if name in shard["tables"]]
        first, rows = parts[0], sum(part["rows"] for part in parts)
        shape = tuple(first["shape"] if first["kind"] == "dense" else [rows, *first["shape"]])
        memory = filesize.decimal(sum(part["bytes"] for part in parts))
        cells = first["kind"], str(shape), first["optimizer"], f"{first['updates']:,}", memory
        table.add_row(printable(name), *cells)
    return table


def _trainers(shards: list[dict[str, Any]]) -> Table:
    table = _grid("Rank", "State", "Step", "Kept others waiting")
    waits = zip(*(shard["kept_waiting"] for shard in shards), strict=False)
    for trainer, seconds in zip(shards[0]["trainers"], map(max, waits), strict=False):
        step = f"{trainer['step']:,}"
        table.add_row(str(trainer["rank"]), trainer["state"], step, f"{seconds:,.1f} s")
    return table


def _grid(*headers: str) -> Table:
    table = Table(box=None, pad_edge=False)
    for header in headers:
        table.add_column(header, overflow="fold")
    return table

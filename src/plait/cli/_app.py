from typing import Annotated

import typer

import plait
from plait.cli._cluster import app as cluster
from plait.cli._convert import convert
from plait.cli._demo import demo
from plait.cli._pserver import app as pserver
from plait.cli._run import run
from plait.cli._tagger import app as tagger

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)
app.command()(demo)
app.add_typer(tagger, name="tagger")
app.add_typer(pserver, name="pserver")
app.add_typer(cluster, name="cluster")
app.command()(convert)
app.command(context_settings={"allow_interspersed_args": False})(run)


def _show_version(wanted: bool) -> None:
    if wanted:
        print(f"plait {plait.__version__}, on {plait.instruction_set()} kernels")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, help="Show the version and exit.")
    ] = False,
) -> None:
    """Neural networks whose shape changes with every example, batched automatically."""


def main() -> None:
    app(prog_name="plait")

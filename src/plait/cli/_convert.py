from pathlib import Path
from typing import Annotated

import typer

_SUFFIX = ".safetensors"


def convert(
    source: Annotated[Path, typer.Argument(help="A DyNet text model, or a .safetensors file.")],
    target: Annotated[Path, typer.Argument(help="Where to write it in the other format.")],
    table: Annotated[
        list[str] | None,
        typer.Option(help="An array to write as a lookup table, if the source is not DyNet's."),
    ] = None,
) -> None:
    """Convert a model between DyNet's text format and safetensors."""
    from plait.dynet.internal import safetensors_to_text, text_to_safetensors

    to_text = source.suffix.lower() == _SUFFIX
    if to_text == (target.suffix.lower() == _SUFFIX):
        raise typer.BadParameter(f"exactly one of the two names must end in {_SUFFIX}")
    try:
        if to_text:
            count = safetensors_to_text(source, target, table or ())
        else:
            count = text_to_safetensors(source, target)
    except (OSError, ValueError) as error:
        typer.echo(error, err=True)
        raise typer.Exit(1) from None
    typer.echo(f"Wrote {count} parameter{'' if count == 1 else 's'} to {target}")

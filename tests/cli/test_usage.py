"""Every command explains itself, and answers a mistake without a traceback."""

import subprocess
import sys

import pytest
import typer
from typer.testing import CliRunner

from plait.cli._app import app


def paths(command, path=()):
    yield path
    for name, child in getattr(command, "commands", {}).items():
        yield from paths(child, (*path, name))


@pytest.mark.parametrize("path", list(paths(typer.main.get_command(app))), ids=" ".join)
def test_help_and_an_unknown_option(path):
    for option, code, said in [("--help", 0, "Usage:"), ("--no-such", 2, "No such option")]:
        result = CliRunner().invoke(app, [*path, option], catch_exceptions=False)
        assert result.exit_code == code and said in result.output


@pytest.mark.parametrize(
    ("arguments", "said"),
    [
        ([], "Usage:"),
        (["--version"], "kernels"),
        (["no-such"], "No such command"),
        (["tagger"], "Usage:"),
        (["tagger", "train"], "Missing argument"),
        (["run", "-n", "many", "x.py"], "Invalid value"),
    ],
    ids=str,
)
def test_the_program_itself(arguments, said):
    command = [sys.executable, "-m", "plait", *arguments]
    done = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    assert said in done.stdout and "Traceback" not in done.stdout

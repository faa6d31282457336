"""Print constraints for pip that hold each requirement in pyproject.toml at its lower bound."""

import re
import tomllib
from pathlib import Path

LOWER_BOUND = re.compile(r"(?P<name>[\w.-]+)>=(?P<version>[\w.]+)[^;]*(?P<marker>;.*)?")


def main() -> None:
    settings = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text("utf-8"))
    project = settings["project"]
    lists = [settings["build-system"]["requires"], project["dependencies"]]
    lists += project["optional-dependencies"].values()
    for requirement in sorted({requirement for each in lists for requirement in each}):
        if bound := LOWER_BOUND.fullmatch(requirement):
            print(bound.expand(r"\g<name>==\g<version>\g<marker>"))


if __name__ == "__main__":
    main()

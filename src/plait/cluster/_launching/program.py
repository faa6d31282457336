"""The script or module that a job runs, and checking that each host has the same one."""

import dataclasses
import hashlib
import importlib.machinery
import importlib.util
import os
import sys


@dataclasses.dataclass(frozen=True)
class Program:
    target: str  # A script's absolute path, or a module's name.
    is_module: bool
    arguments: list[str]
    folder: str
    variables: dict[str, str]
    digest: str | None = None

    def command(self, supervisor_socket: int) -> list[str]:
        kind = "module" if self.is_module else "script"
        runner = [sys.executable, "-P", "-u", "-m", "plait.cluster._launching.rank"]
        return [*runner, str(supervisor_socket), kind, self.target, *self.arguments]

    def why_not_runnable(self) -> str | None:
        """Why this host cannot run it."""
        if importlib.util.find_spec("mpi4py") is None:
            return f"{sys.executable} lacks mpi4py; pip install 'plait[cluster]' brings it"
        if not (os.path.isdir(self.folder) and os.access(self.folder, os.X_OK)):
            return f"cannot enter the working folder {self.folder}"
        if self.is_module:
            return None if self._finds_module() else f"cannot find the module {self.target}"
        try:
            digest = digest_of(self.target)
        except OSError as error:
            return f"cannot read {self.target}: {error.strerror}"
        return None if digest == self.digest else f"has a different file at {self.target}"

    def _finds_module(self) -> bool:
        package = self.target.partition(".")[0]
        folders = [self.folder, *self.variables.get("PYTHONPATH", "").split(os.pathsep)]
        folders = [os.path.join(self.folder, folder) for folder in folders]
        return bool(package) and bool(
            importlib.machinery.PathFinder.find_spec(package, folders)
            or importlib.util.find_spec(package)
        )


def find_program(
    target: str,
    is_module: bool,
    arguments: list[str],
    variables: dict[str, str],
    shared: str | None,
) -> Program:
    """The working folder is the current one, or the shared one if the current is outside that."""
    folder = os.getcwd()
    if shared is not None:
        if not os.path.isdir(shared):
            raise ValueError(f"expected the shared folder {shared} on this machine, found none")
        folder = _in_shared(folder, shared) or shared
    if is_module:
        return Program(target, True, arguments, folder, variables)
    for start in (os.getcwd(), folder):
        if os.path.isfile(script := os.path.abspath(os.path.join(start, target))):
            script = (shared and _in_shared(script, shared)) or script
            return Program(script, False, arguments, folder, variables, digest_of(script))
    raise ValueError(f"expected a Python script, or -m and a module, but there is no file {target}")


def digest_of(script: str) -> str:
    with open(script, "rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _in_shared(path: str, shared: str) -> str | None:
    """`path` as the other hosts see it, since the shared folder may be a symbolic link here."""
    real = os.path.realpath(shared)
    if os.path.commonpath([path, real]) != real:
        return None
    return os.path.normpath(os.path.join(shared, os.path.relpath(path, real)))

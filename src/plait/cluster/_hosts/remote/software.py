"""What the cluster's own Python has. It runs in that Python."""

from __future__ import annotations

import contextlib
import hashlib
import importlib
import importlib.metadata
import importlib.util
import json
import os
import platform
import re
import shutil
import subprocess
import sys
import sysconfig
from collections.abc import Mapping
from pathlib import Path
from typing import TypedDict


class Plait(TypedDict):
    version: str
    sources: str
    core: str
    editable: bool


class Software(TypedDict):
    python: str
    abi: str
    writable: bool
    plait: Plait | None
    versions: dict[str, str]
    errors: dict[str, str]


def describe(bundled_mpi: bool) -> Software:
    """Each of plait, mpi4py, cryptography and mpirun is in `versions`, or else in `errors`."""
    versions, errors = {}, {}
    for name in ("plait", "mpi4py", "cryptography", "mpirun"):
        try:
            is_program = name == "mpirun"
            versions[name] = _mpirun_version(bundled_mpi) if is_program else imported_version(name)
        except Exception as error:
            errors[name] = str(error)
    packages = sysconfig.get_path("purelib")
    managed = Path(sysconfig.get_path("stdlib"), "EXTERNALLY-MANAGED").exists()
    return {
        "python": platform.python_version(),
        "abi": abi(),
        "writable": os.access(packages, os.W_OK) and (sys.prefix != sys.base_prefix or not managed),
        "plait": installed_plait() if "plait" in versions else None,
        "versions": versions,
        "errors": errors,
    }


def abi() -> str:
    """The Python that a wheel must be built for, such as 3.11 or 3.14t."""
    free_threaded = "t" if sysconfig.get_config_var("Py_GIL_DISABLED") else ""
    return ".".join(platform.python_version_tuple()[:2]) + free_threaded


def installed_plait() -> Plait:
    package, core = (importlib.import_module(name) for name in ("plait", "plait._core"))
    folder = Path(str(package.__file__)).parent
    sources = {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*.py")}
    return {
        "version": package.__version__,
        "sources": digest(sources),
        "core": digest({"": Path(str(core.__file__)).read_bytes()}),
        "editable": bool(json.loads(origin()).get("dir_info", {}).get("editable")),
    }


def origin() -> str:
    """Where pip took plait from, as PEP 610's JSON."""
    with contextlib.suppress(importlib.metadata.PackageNotFoundError):
        return importlib.metadata.distribution("plait").read_text("direct_url.json") or "{}"
    return "{}"


def digest(files: Mapping[str, bytes]) -> str:
    total = hashlib.sha256()
    for name in sorted(files):
        total.update(name.encode() + hashlib.sha256(files[name]).digest())
    return total.hexdigest()[:8]


def imported_version(module: str) -> str:
    return str(importlib.import_module(module).__version__)


def listed_versions(modules: list[str]) -> dict[str, str]:
    """The versions of the installed `modules`, found without the seconds that an import takes."""
    present = [module for module in modules if importlib.util.find_spec(module)]
    owners = importlib.metadata.packages_distributions() if present else {}
    return {
        module: importlib.metadata.version(owners[module][0])
        for module in present
        if module in owners
    }


def _mpirun_version(bundled: bool) -> str:
    folder = os.path.dirname(sys.executable) if bundled else None
    mpirun = shutil.which("mpirun", path=folder)
    if not mpirun:
        raise RuntimeError(f"no mpirun in {folder or 'the PATH'}")
    result = subprocess.run([mpirun, "--version"], capture_output=True, errors="replace")
    version = re.search(r"\((?:Open MPI|OpenRTE)\) (\S+)", result.stdout)
    if not version:
        said = (result.stdout + result.stderr).strip().partition("\n")[0]
        raise RuntimeError(f"expected Open MPI, but {mpirun} says: {said}")
    return version[1]

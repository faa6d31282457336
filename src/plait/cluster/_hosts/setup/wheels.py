"""The wheels of plait and all that it needs, gathered here so that hosts need no internet."""

import importlib.metadata
import json
import re
import subprocess
import sys
import urllib.parse
import zipfile
import zlib
from pathlib import Path

from plait.cluster._hosts.remote import software
from plait.cluster._hosts.remote.software import Plait
from plait.cluster._hosts.session import HostError

_MOST_BYTES = 1 << 28
_WITHOUT_MPI = ["mpi4py", "cryptography"]


class Wheels:
    """The wheels to install. plait's is `wheel`, or is built from this installation's source."""

    def __init__(self, wheel: Path | None, bundled_mpi: bool, folder: Path) -> None:
        self._folder = folder
        self._extra, self._others = ("[cluster]", []) if bundled_mpi else ("", _WITHOUT_MPI)
        self.source = wheel.resolve() if wheel else installed_from(software.origin())
        self._core: str | None = None
        if wheel:
            self._sources, self._core = digests_of(wheel)
        else:
            self._sources = software.installed_plait()["sources"]

    @property
    def requirements(self) -> list[str]:
        return [f"plait{self._extra}", *self._others, "pip"]

    def match_installed(self, plait: Plait | None) -> bool:
        """Compiled cores are compared only if a wheel was given, since two builds always differ."""
        return bool(
            plait and plait["sources"] == self._sources and self._core in (None, plait["core"])
        )

    def gather(self) -> None:
        """Build or download the wheels, at the versions that this machine has."""
        pins = self._folder / "constraints.txt"
        pins.write_text("".join(f"{pin}\n" for pin in _versions_here()), encoding="utf-8")
        source = self.source.as_uri() if isinstance(self.source, Path) else self.source
        command = [sys.executable, "-m", "pip", "wheel", "--constraint", str(pins)]
        command += ["--wheel-dir", str(self._folder)]
        if isinstance(self.source, Path) and self.source.is_file():
            command += ["--find-links", self.source.parent.as_uri()]
        command += [f"plait{self._extra} @ {source}", *self.requirements[1:]]
        result = subprocess.run(command, input="", capture_output=True, errors="replace")
        if result.returncode:
            raise HostError(_pip_error(result.stdout, result.stderr))

    def files(self) -> list[Path]:
        return sorted(self._folder.glob("*.whl"))


def installed_from(origin: str) -> Path | str | None:
    """A clone, a wheel or a URL. Never the bare name: on an index, it may be another project."""
    record = json.loads(origin)
    url: str | None = record.get("url")
    if url and "vcs_info" in record:
        return f"{record['vcs_info']['vcs']}+{url}@{record['vcs_info']['commit_id']}"
    if url and url.startswith("file:"):
        path = Path(urllib.parse.unquote(urllib.parse.urlsplit(url).path))
        return path if path.exists() else None
    return url


def digests_of(wheel: Path) -> tuple[str, str]:
    """Digests of a wheel's Python sources and core, as `software.installed_plait` computes them."""
    expected = f"{wheel}: expected a wheel of plait, such as `pip wheel --no-deps .` builds"
    try:
        with zipfile.ZipFile(wheel) as archive:
            members = [it for it in archive.infolist() if it.filename.startswith("plait/")]
            if sum(member.file_size for member in members) > _MOST_BYTES:
                raise ValueError(f"{expected}, of up to 256 MiB")
            files = {it.filename.removeprefix("plait/"): archive.read(it) for it in members}
    except (zipfile.BadZipFile, zlib.error) as error:
        raise ValueError(f"{expected}: {error}") from None
    cores = [data for name, data in files.items() if re.fullmatch(r"_core\..*so", name)]
    if not cores:
        raise ValueError(f"{expected}, but it has no plait/_core")
    if not re.fullmatch(r"plait(-[^-\s]+){4,5}\.whl", wheel.name):
        raise ValueError(f"{expected}, under the name that it was built with")
    sources = {name: data for name, data in files.items() if name.endswith(".py")}
    return software.digest(sources), software.digest({"": cores[0]})


def _pip_error(output: str, errors: str) -> str:
    """Why pip failed. It reports a missing pinned version as a conflict, on standard output."""
    if conflict := re.search(r"conflict is caused by:\n((?: +.*\n)+)", output):
        clauses = "; ".join(line.strip() for line in conflict[1].splitlines())
        return f"pip found no wheel of the version that this machine has: {clauses}"
    first = re.search(r"(?m)^ERROR: (.*)", errors)
    return f"pip: {first[1]}" if first else errors


def _versions_here() -> list[str]:
    versions: dict[str, str] = {}
    for package in importlib.metadata.distributions():
        if name := package.metadata["Name"]:
            versions.setdefault(re.sub(r"[-_.]+", "-", name.lower()), package.version)
    return [
        f"{name}=={version}"
        for name, version in versions.items()
        # A local version, such as 2.1+cpu, is on no index, so it is not pinned.
        if name not in ("plait", "pip") and re.fullmatch(r"[\d.]+((a|b|rc|\.post)\d+)?", version)
    ]

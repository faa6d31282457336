"""Sessions, with a Python of this machine in place of a host."""

import ast
import contextlib
import os
import sys
from pathlib import Path

import pytest

from plait.cluster._hosts import remote as _remote
from plait.cluster._hosts.remote import folders, machine, software
from plait.cluster._hosts.session import HostError, Session, local_session


@pytest.fixture
def session():
    with contextlib.closing(local_session()) as session:
        yield session


def test_arguments_stay_text(session):
    words = ["a b", "'\"", "-n", "$(false)", "é\\", "\nplait-reply:{}\n", ""]
    assert session.run(["printf", "%s|", *words]) == "|".join(words) + "|"
    assert session.call_in(sys.executable, software.digest, {}) == software.digest({})


def test_a_failure_gives_its_last_line_with_no_control_characters(session):
    with pytest.raises(HostError, match=r"^\\x1b\[2Jlast$"):
        session.run(["sh", "-c", r"printf 'first\n\033[2Jlast\n' >&2; exit 3"])
    with pytest.raises(HostError, match="true does not answer as Python does"):
        session.call_in("true", software.abi)


def test_a_call_that_hangs_holds_up_no_other(session, tmp_path):
    os.mkfifo(tmp_path / "pipe")
    with pytest.raises(HostError, match=r"no answer in 0\.1 s"):
        session.call(machine.read, str(tmp_path / "pipe"), seconds=0.1)
    with pytest.raises(HostError, match=r"not finished after 0\.1 s"):
        session.run(["sleep", "60"], seconds=0.1)
    assert session.call(machine.describe) == machine.describe()


def test_its_files_go_when_it_ends(session, tmp_path):
    session.call(folders.write_probe, str(tmp_path / "note"))
    made = [tmp_path / "note", Path(session.call(folders.scratch_folder))]
    assert all(path.exists() for path in made)
    session.close()
    assert not any(path.exists() for path in made)


def test_a_session_that_ends_says_why(session):
    with pytest.raises(HostError, match="no entry"):
        Session(["sh", "-c", "echo no entry >&2"])
    for _ in range(2):
        with pytest.raises(HostError, match="the connection closed"):
            session.run(["sh", "-c", "kill -9 $PPID"])


@pytest.mark.parametrize(
    "path", sorted(Path(_remote.__file__).parent.glob("*.py")), ids=lambda it: it.stem
)
def test_remote_code_needs_only_an_old_pythons_own_library(path):
    for node in ast.parse(path.read_text(), feature_version=(3, 8)).body:
        if isinstance(node, ast.Import | ast.ImportFrom):
            module = getattr(node, "module", node.names[0].name)
            assert module.partition(".")[0] in sys.stdlib_module_names

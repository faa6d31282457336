import socket
import subprocess
from pathlib import Path

import pytest
from namespace_hosts import ONLY_INSIDE, Lab


def test_a_hosts_command_refuses_to_run_outside_it():
    result = subprocess.run(["sh", "-c", ONLY_INSIDE, "sh", "echo", "ran"], capture_output=True)
    assert (result.returncode, result.stdout) == (125, b"")


@pytest.mark.hosts
def test_hosts_change_nothing_outside_and_leave_nothing(needs, tmp_path):
    def outside():
        files = [Path(name).read_text() for name in ("/etc/passwd", "/etc/hosts", "/proc/mounts")]
        return files, socket.gethostname(), socket.if_nameindex(), list(tmp_path.iterdir())

    needs()
    before = outside()
    with Lab(("h1",)) as lab:
        lab.h1.sh('mkdir -p "$1"; touch "$1/file"; ln -s /etc /srv/link', tmp_path)
        lab.h1.sh("sleep 600 >/dev/null 2>&1 &", root=False)
        processes = list(lab.h1.processes())
        assert processes
        assert outside() == before
        with pytest.raises(AssertionError, match="could lead out of the host"):
            lab.h1.path("/srv/link/hosts")
    assert not any(Path(f"/proc/{pid}").exists() for pid in processes)
    assert not lab.shared.exists()

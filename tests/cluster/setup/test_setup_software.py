import os
import sys
import zipfile

import pytest
from cluster_commands import bring, setup, snapshot, write

import plait

pytestmark = pytest.mark.hosts

LOCAL_REPOSITORY = """
    rm -f /usr/bin/mpirun /etc/apt/sources.list.d/* /var/lib/apt/lists/*Packages*
    : >/var/lib/dpkg/status
    cd /srv
    dpkg-deb --build package openmpi.deb
    (cat package/DEBIAN/control; echo "Filename: ./openmpi.deb"
     echo "Size: $(stat -c %s openmpi.deb)"; echo "SHA256: $(sha256sum <openmpi.deb | cut -c -64)"
    ) >Packages
    echo 'deb [trusted=yes] file:/srv ./' >/etc/apt/sources.list
"""


def test_the_systems_mpi_is_installed_with_sudo(lab, needs):
    """apt is real, and the package is a small one of that name."""
    needs("sudo", "apt-get", "dpkg-deb")
    control = "Package: openmpi-bin\nVersion: 4.1.4\nArchitecture: all\nDescription: MPI\n"
    write(lab.h2, "/srv/package/DEBIAN/control", control)
    write(lab.h2, "/srv/package/usr/bin/mpirun", "#!/bin/sh\necho '(Open MPI) 4.1.4'\n", "755")
    lab.h2.sh(LOCAL_REPOSITORY)
    output = setup(lab.h1, lab.cluster_file(hosts=["h2"], mpi="system"), "--apply")
    assert output.endswith("done    h2: install openmpi-bin\nDone. Next: plait cluster check\n")
    assert lab.h2.sh("mpirun") == "(Open MPI) 4.1.4\n"


def test_an_environment_in_the_shared_folder_is_installed_once_and_upgraded(lab, wheel):
    prefix = f"{lab.SHARED}/it's an env"
    options = [lab.cluster_file(python=f"{prefix}/bin/python"), "--wheel", bring(wheel, lab.h1)]
    output = setup(lab.h1, *options, "--apply")
    assert f"\n  h1: install plait and Open MPI into {prefix}\n" in output

    with zipfile.ZipFile(lab.h1.path(options[-1]), "a") as archive:
        archive.writestr("plait/_newer.py", "print('newer')\n")
    assert "environment" not in setup(lab.h1, *options, "--apply")
    assert lab.h3.run([f"{prefix}/bin/python", "-m", "plait._newer"]).stdout == "newer\n"


def test_a_wheel_that_pip_refuses_installs_nothing(lab, wheel):
    path = bring(wheel, lab.h1)
    lab.h1.sh("rm /srv/wheels/numpy*; rm -f /etc/pip.conf /etc/xdg/pip/pip.conf")
    file = lab.cluster_file(hosts=["h2"], python="/home/lab/env/bin/python")
    output = setup(lab.h1, file, "--wheel", path, "--apply", code=1)
    assert "FAILED  this machine: gather" in output
    assert "numpy" in output
    assert "not tried, since it needs a step that failed" in output


def test_what_is_not_the_users_is_not_installed_into(lab):
    lab.h2.sh('echo "# An edit." >>"$1"', plait.__file__)
    lab.h3.sh('rm "$1"', sys.executable)
    file, before = lab.cluster_file(), snapshot(lab)
    output = setup(lab.h1, file, "--apply", code=1)
    assert f"h2: plait: {sys.executable} is not the user's to install into" in output
    assert f"h3: python: cannot run {sys.executable}" in output
    assert not os.path.lexists(lab.h3.path(sys.executable))
    assert snapshot(lab) == before

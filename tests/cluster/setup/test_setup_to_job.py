"""From hosts that know nothing of each other to a training job."""

import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from cluster_commands import MEMBERS, bring, check, having, setup, snapshot
from safetensors.numpy import load_file

pytestmark = pytest.mark.hosts

TRAIN = Path(__file__).parents[1] / "scripts/train.py"


def test_setup_then_check_then_a_job_that_equals_one_process(strangers, needs, wheel, tmp_path):
    needs("sshfs", "ganesha.nfsd", "rpcbind")
    lab, desk = strangers, strangers.desk
    file = lab.cluster_file(hosts=MEMBERS, python="/opt/plait/bin/python")
    options = [file, "--wheel", bring(wheel, desk)]

    before = snapshot(lab)
    failures = having("failed", check(desk, file))
    assert set(failures) == {(it, host) for it in ("trust", "python", "shared") for host in MEMBERS}
    plan = setup(desk, *options)
    assert "h1, h2, h3: install plait and Open MPI into /opt/plait\n" in plan
    assert snapshot(lab) == before

    assert setup(desk, *options, "--apply").endswith("Done. Next: plait cluster check\n")
    assert {finding["state"] for finding in check(desk, file)} == {"ok"}
    after = snapshot(lab)
    assert setup(desk, *options, "--apply").startswith("Nothing to change.")
    assert snapshot(lab) == after

    subprocess.run([sys.executable, TRAIN, tmp_path / "alone", "--as-ranks", "3"], check=True)
    expected = load_file(tmp_path / "alone")
    shutil.copy(TRAIN, lab.h1.path(lab.SHARED))
    for via, servers in [("mpi", []), ("pserver", ["--servers", "1"])]:
        job = ["/opt/plait/bin/plait", "run", "--cluster", file, *servers, "train.py", via]
        lab.h2.run([*job, "--via", via], cwd=lab.SHARED, check=True)
        weights = load_file(shutil.copy(lab.h1.path(f"{lab.SHARED}/{via}"), tmp_path))
        assert weights.keys() == expected.keys()
        for name, array in weights.items():
            np.testing.assert_allclose(array, expected[name], atol=1e-5, err_msg=f"{via} {name}")

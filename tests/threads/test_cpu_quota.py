"""A container's CPU quota bounds the cores. Its files are mocked in a private mount namespace."""

import os
import shutil
import subprocess
import sys

import pytest
from concurrency import on_linux, unsanitized

pytestmark = [on_linux, unsanitized]

ISOLATED = ["unshare", "--mount", "--propagation", "private", "sh", "-ec"]
COUNT_CORES = """
    mount --bind fs /sys/fs
    mount --bind membership /proc/$$/cgroup
    exec "$0" -c 'import plait; print(plait.get_num_threads())'
"""
UNLIMITED = sys.maxsize


def version_1(group, quota):
    return {f"cpu/{group}/cpu.cfs_quota_us": quota, f"cpu/{group}/cpu.cfs_period_us": 100_000}


@pytest.mark.parametrize(
    ("membership", "files", "cores"),
    [
        ("0::/", {"cpu.max": "max 100000"}, UNLIMITED),
        ("0::/", {"cpu.max": "100000 50000"}, 2),
        ("0::/", {"cpu.max": "190000 100000"}, 1),
        ("0::/", {"cpu.max": "20000 100000"}, 1),
        ("0::/a/b", {"a/cpu.max": "100000 100000", "a/b/cpu.max": "800000 100000"}, 1),
        ("0::/a", {"a/cpu.max": "max 100000", "other/cpu.max": "100000 100000"}, UNLIMITED),
        ("2:memory:/\n1:cpu,cpuacct:/a", version_1("a", 100_000), 1),
        ("1:cpu:/hidden/by/the/container", version_1(".", 100_000), 1),
        ("1:cpu:/a", version_1("a", -1), UNLIMITED),
        ("2:cpuset:/a\n1:cpu:/", version_1("a", 100_000), UNLIMITED),
    ],
)
def test_the_least_quota_of_a_group_and_its_parents_binds(tmp_path, membership, files, cores):
    if not shutil.which("unshare") or subprocess.run([*ISOLATED, "true"]).returncode:
        pytest.skip("needs root and unshare")
    (tmp_path / "membership").write_text(f"{membership}\n")
    for name, content in files.items():
        path = tmp_path / "fs/cgroup" / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(f"{content}\n")
    found = subprocess.check_output([*ISOLATED, COUNT_CORES, sys.executable], cwd=tmp_path)
    assert int(found) == min(cores, len(os.sched_getaffinity(0)))

"""The parts of setup that need no hosts."""

import json
import zipfile

import pytest

from plait.cluster._hosts.remote.folders import network_mount
from plait.cluster._hosts.setup.export import exported_folders, exports_line, ganesha_block
from plait.cluster._hosts.setup.wheels import digests_of, installed_from

MOUNTS = r"""/dev/sda1 / ext4 rw 0 0
auto.data /my\040data autofs rw 0 0
files:/pool /my\040data nfs4 rw,clientaddr=10.0.0.2,addr=10.0.0.9 0 0
/dev/sdb1 /my\040data/local xfs rw 0 0
ml@node1:/srv /srv fuse.sshfs rw 0 0
"""


@pytest.mark.parametrize(
    ("path", "server"),
    [("/my data/jobs", "10.0.0.9"), ("/srv", "node1"), ("/srv2", None), ("/my data/local/a", None)],
)
def test_the_server_of_a_folder(path, server):
    mount = network_mount(path, MOUNTS)
    assert (mount and mount["server"]) == server


def test_the_folders_that_a_user_exports():
    text = '# /old *(rw)\n/a *(rw) \\\n b(ro)\n"/b c/" x\n'
    text += "EXPORT { path=/d; Pseudo = /e; }\n#Path = /f;"
    assert exported_folders(text) == ["/a", "/b c", "/d"]
    assert exported_folders(exports_line('/a "b" #é\\', ["10.0.0.1"])) == ['/a "b" #é\\']
    assert exported_folders(ganesha_block("/a b", ["10.0.0.1"])) == ["/a b"]


def test_plait_is_never_fetched_by_its_name(tmp_path):
    (clone := tmp_path / "my clone").mkdir()
    git = {"url": "https://example.org/plait", "vcs_info": {"vcs": "git", "commit_id": "ab12"}}
    assert installed_from(json.dumps({"url": clone.as_uri(), "dir_info": {}})) == clone
    assert installed_from(json.dumps(git)) == "git+https://example.org/plait@ab12"
    assert installed_from(json.dumps({"url": (tmp_path / "gone.whl").as_uri()})) is None
    assert installed_from("{}") is None


@pytest.mark.parametrize(
    ("name", "member", "message"),
    [
        ("plait-1-cp311-cp311-linux_x86_64.whl", None, "not a zip file"),
        ("numpy-2-cp311-cp311-linux_x86_64.whl", "numpy/_core.so", "it has no plait/_core"),
        ("plait-1-cp311-cp311-linux_x86_64 (1).whl", "plait/_core.so", "under the name"),
    ],
)
def test_a_bad_wheel_is_refused(tmp_path, name, member, message):
    (tmp_path / name).write_text("text")
    if member:
        with zipfile.ZipFile(tmp_path / name, "w") as archive:
            archive.writestr(member, "")
    with pytest.raises(ValueError, match=f"expected a wheel of plait.*{message}"):
        digests_of(tmp_path / name)

"""The export is read from a real server with libnfs. A kernel may have no NFS, so sshfs mounts."""

import json
import time

import pytest
from cluster_commands import MEMBERS, setup, snapshot, write

pytestmark = pytest.mark.hosts

ODD = '/srv/it\'s a, "b" #$(c) \\d é'


@pytest.fixture
def lab(strangers, needs):
    """Hosts whose kernels seem to have no NFS, whatever this machine's has."""
    needs("sshfs", "ganesha.nfsd", "rpcbind", "nfs-ls", "nfs-cp", "nfs-cat", "exportfs")
    for name in MEMBERS:
        strangers[name].sh("echo ext4 >/run/kinds; mount --bind /run/kinds /proc/filesystems")
        write(strangers[name], "/usr/local/bin/modprobe", "#!/bin/sh\nexit 1\n", "755")
    return strangers


def claim_kernel_nfs(host):
    host.sh("printf 'nodev nfs\\nnodev nfsd\\n' >/run/kinds")


def url(path, uid=0):
    return f"nfs://h1{path}?version=4&uid={uid}&gid={uid}"


def wait_to_list(host, path):
    deadline = time.monotonic() + 30
    while (result := host.run(["nfs-ls", url(path)], root=True)).returncode:
        assert time.monotonic() < deadline, result.stdout + result.stderr
        time.sleep(0.1)


def test_the_export_is_for_the_listed_hosts_with_root_squashed(lab):
    # Or it would open no file for its first 90 s.
    lab.h1.sh("echo 'NFSV4 { Graceless = true; }' >>/etc/ganesha/ganesha.conf")
    settings = lab.h1.sh("cat /etc/ganesha/ganesha.conf")
    setup(lab.desk, lab.cluster_file(hosts=["h1", "h2"], shared=ODD), "--apply")
    assert lab.h1.sh("cat /etc/ganesha/ganesha.conf").startswith(settings)
    lab.h2.sh('cd "$1"; echo by sshfs >note; chmod 600 note; mkdir -m 777 open', ODD, root=False)

    wait_to_list(lab.h2, ODD)
    read = ["nfs-cat", url(f"{ODD}/note", uid=1500)]
    assert lab.h2.run(read, root=True).stdout == "by sshfs\n"
    assert "ACCESS" in lab.h2.run(["nfs-cat", url(f"{ODD}/note")], root=True).stderr
    lab.h2.run(["nfs-cp", "/etc/hosts", url(f"{ODD}/open/by root")], root=True)
    assert lab.h1.path(f"{ODD}/open/by root").stat().st_uid >= 65534
    assert lab.h3.run(read, root=True).returncode
    assert lab.h2.run(read).returncode, "only root's ports are believed about user ids"

    output = setup(lab.desk, lab.cluster_file(hosts=MEMBERS, shared=ODD), "--apply")
    assert "h2: mount" not in output
    wait_to_list(lab.h3, ODD)
    assert lab.h3.run(read, root=True).stdout == "by sshfs\n"
    assert lab.h3.sh('cat "$1/note"', ODD, root=False) == "by sshfs\n"
    assert lab.h1.sh("grep -c plait /etc/ganesha/ganesha.conf") == "1\n"


def test_the_host_with_files_serves_and_no_files_are_hidden(lab):
    for host in (lab.h2, lab.h3):
        host.sh("install -d -o lab /srv/shared; hostname >/srv/shared/data")
    file = lab.cluster_file(hosts=MEMBERS, ssh_options=['SetEnv=NOTE="a, b\\c"'])
    output = setup(lab.desk, file, "--apply", code=1)
    assert "h3: shared: /srv/shared has files of its own, which a mount would hide" in output
    seen = [lab[name].sh("cat /srv/shared/data", root=False) for name in MEMBERS]
    assert seen == ["h2\n", "h2\n", "h3\n"]


def test_a_share_that_exists_is_used(lab):
    lab.trust(lab.hosts, lab.hosts)
    lab.desk.sh("install -d -o lab /srv/pool")
    for name in MEMBERS:
        lab[name].sh("install -d -o lab /srv/pool")
    for name in MEMBERS[:2]:
        lab[name].sh("sshfs desk:/srv/pool /srv/pool", root=False)
    file = lab.cluster_file(hosts=MEMBERS, shared="/srv/pool/jobs")
    assert "h3: shared: h1 has /srv/pool from desk:/srv/pool" in setup(lab.desk, file, code=1)
    lab.h3.sh("sshfs desk:/srv/pool /srv/pool", root=False)
    output = setup(lab.desk, file, "--apply")
    assert output.startswith("Plan:\n  h1: make /srv/pool/jobs\n\n")
    assert lab.desk.path("/srv/pool/jobs").is_dir()


def test_without_sudo_the_commands_are_printed_and_work(lab):
    lab.trust(lab.hosts, lab.hosts)
    lab.h2.sh("mv /etc/sudoers.d/lab /root")
    file, before = lab.cluster_file(hosts=["h1", "h2"]), snapshot(lab)
    output = setup(lab.desk, file, code=1)
    assert "h2: folder: `sudo -n` is refused, so setup cannot make /srv/shared" in output
    assert "h2: mount" not in output
    assert snapshot(lab) == before
    lab.h2.sh(output.partition("On h2: ")[2].splitlines()[0])
    assert "done    h2: mount" in setup(lab.desk, file, "--apply")


def test_the_kernels_export_and_mount_as_far_as_they_go_without_it(lab):
    """The real `exportfs` reads the export, and `findmnt` the entry. The mount is a stand-in."""
    lab.trust(lab.hosts, lab.hosts)
    for host in (lab.h1, lab.h2):
        claim_kernel_nfs(host)
    write(lab.h1, "/usr/local/sbin/service", "#!/bin/sh\n", "755")
    write(lab.h2, "/usr/sbin/mount.nfs", "#!/bin/sh\necho 'access denied' >&2; exit 32\n", "755")
    file = lab.cluster_file(hosts=["h1", "h2"], shared=ODD)
    assert "each boot: access denied\n" in setup(lab.desk, file, "--apply", code=1)
    assert not lab.h2.sh("cat /etc/fstab")
    table = [line.split("\t")[1] for line in lab.h1.sh("cat /var/lib/nfs/etab").splitlines()]
    assert sorted(entry.partition("(")[0] for entry in table) == ["10.77.0.1", "10.77.0.2"]
    assert all(",root_squash," in entry and "(rw,sync," in entry for entry in table)

    write(lab.h2, "/usr/sbin/mount.nfs", '#!/bin/sh\nprintf "%s\\n" "$@" >/run/mounted\n', "755")
    assert "export" not in setup(lab.desk, file, "--apply", code=1)
    assert lab.h2.sh("cat /run/mounted").splitlines()[:2] == [f"10.77.0.1:{ODD}", ODD]
    [entry] = json.loads(lab.h2.sh("findmnt --fstab --json"))["filesystems"]
    assert (entry["source"], entry["target"], entry["fstype"]) == (f"10.77.0.1:{ODD}", ODD, "nfs")


def test_the_users_own_export_is_used(lab):
    claim_kernel_nfs(lab.h1)
    lab.h1.sh("echo '/srv 10.77.0.0/24(rw)' >>/etc/exports")
    plan = setup(lab.desk, lab.cluster_file(hosts=MEMBERS))
    assert "h2, h3: mount" in plan
    assert "export" not in plan

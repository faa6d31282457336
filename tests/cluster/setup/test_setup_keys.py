import os
import pty
import subprocess
import sys

import pytest
from cluster_commands import MEMBERS, restart_sshd, setup, snapshot
from namespace_hosts import UID, Lab

pytestmark = pytest.mark.hosts


def assert_all_log_in(sources, targets, *options):
    script = f'for host; do ssh -o BatchMode=yes {" ".join(options)} "$host" hostname; done'
    for source in sources:
        assert source.sh(script, *targets, root=False).split() == targets


def test_the_users_own_keys_and_entries_stay(strangers):
    lab = strangers
    lab.h1.make_key()
    lab.h1.sh("chmod 644 .ssh/id_ed25519", root=False)
    lab.h2.sh("ssh-keygen -q -t ed25519 -N secret -f ~/.ssh/id_ed25519", root=False)
    lab.h3.sh(
        "printf '# With no line break' | tee .ssh/known_hosts >>.ssh/authorized_keys\n"
        "echo 'IdentityFile \"~/.ssh/my key\"' >.ssh/config",
        root=False,
    )
    folders = {name: lab[name].path("/home/lab/.ssh") for name in MEMBERS}
    old = {path: path.read_text() for it in folders.values() for path in it.iterdir()}
    file = lab.cluster_file(hosts=MEMBERS, shared=None)

    output = setup(lab.desk, file, "--apply")
    assert "h1: set the mode of /home/lab/.ssh/id_ed25519 to 600\n" in output
    assert "h2: make the key /home/lab/.ssh/id_ecdsa\n" in output
    assert "h3: make the key /home/lab/.ssh/my key\n" in output
    assert_all_log_in(lab.hosts[:3], MEMBERS)
    for path, text in old.items():
        grows = path.name in ("known_hosts", "authorized_keys")
        assert (
            path.read_text().startswith(text.rstrip() + "\n") if grows else path.read_text() == text
        )
    files = [path for folder in folders.values() for path in folder.iterdir()]
    private = [path for path in files if "PRIVATE KEY" in path.read_text()]
    assert len(private) == len({path.read_text() for path in private}) == 4
    made = [path for path in files if path not in old and path.suffix != ".pub"]
    assert {path.stat().st_mode & 0o777 for path in private + made} == {0o600}


def test_a_stolen_key_is_useless_outside_the_cluster(strangers):
    lab = strangers
    file = lab.cluster_file(hosts=MEMBERS, shared=None)
    setup(lab.desk, file, "--apply")
    key = lab.h1.path("/home/lab/.ssh/id_ed25519").read_text()
    lab.desk.sh("umask 077; cat >.ssh/id_ed25519; rm .ssh/id_ed25519.pub", root=False, input=key)

    def logs_in_from_the_desk():
        return lab.desk.run(["ssh", "-o", "BatchMode=yes", "h2", "true"]).returncode == 0

    assert not logs_in_from_the_desk()
    # Earlier releases wrote no addresses.
    lab.h2.sh("sed -i 's/^from=[^ ]* //' .ssh/authorized_keys", root=False)
    assert logs_in_from_the_desk()
    assert "h2: let the keys of h1, h2, h3 in" in setup(lab.h1, file, "--apply")
    assert not logs_in_from_the_desk()
    assert_all_log_in(lab.hosts[:3], MEMBERS)


def test_another_port_and_another_user(strangers):
    lab = strangers
    for name in MEMBERS:
        restart_sshd(lab[name], "Port 2222")
    lab.desk.sh("cp -r /home/lab/.ssh /root; sed -i 's/^h./[&]:2222/' /root/.ssh/known_hosts")
    file = lab.cluster_file(hosts=MEMBERS, shared=None, user="lab", ssh_options=["Port=2222"])
    result = lab.desk.plait("cluster", "setup", file, "--apply", root=True)
    assert result.returncode == 0, result.stdout + result.stderr
    assert_all_log_in(lab.hosts[:3], MEMBERS, "-p", "2222")


def test_what_is_left_to_a_person_is_named_and_not_touched(lab):
    lab.h3.sh("usermod --uid 1600 lab")
    lab.h2.sh("sed -i /^h3/d .ssh/known_hosts", root=False)
    lab.h2.add_lines("known_hosts", [f"h3 {lab.h1.host_key()}"])
    lab.h1.sh("""sed -i '/lab@h3/s/^/from="10.77.0.9" /' .ssh/authorized_keys""", root=False)
    file, before = lab.cluster_file(shared=None), snapshot(lab)
    output = setup(lab.h1, file, "--apply", code=1)
    assert f"On h3: sudo usermod --uid {UID} lab\n" in output
    assert "h2: trust: cannot log in to h3: the host key has changed" in output
    assert "h1: trust: it refuses the key of h3" in output
    assert snapshot(lab) == before


def test_one_host_out_of_reach_stops_everything(strangers):
    lab = strangers
    lab.desk.sh("sed -i /^h3/d .ssh/known_hosts", root=False)
    file, before = lab.cluster_file(hosts=MEMBERS), snapshot(lab)
    output = setup(lab.desk, file, "--apply", code=1)
    assert "h3: login: from this machine: the host key is not known" in output
    assert "Run: ssh-copy-id h3\n" in output
    assert snapshot(lab) == before


@pytest.mark.parametrize("members", [["h1", "h2"], ["h2"]], ids=["from a host", "from outside"])
def test_a_password_is_asked_for_once_a_host(needs, members):
    needs("chpasswd", "setsid")
    with Lab(("h1", "h2"), trusted=False) as lab:
        for host in lab.hosts:
            host.sh("chpasswd --crypt-method SHA256", input="lab:sesame\n")
        file = lab.cluster_file(hosts=members, shared=None)
        ours, theirs = pty.openpty()
        process = lab.h1.start(
            [
                "setsid",
                "--ctty",
                sys.executable,
                "-m",
                "plait",
                "cluster",
                "setup",
                file,
                "--apply",
            ],
            stdin=theirs,
            stdout=subprocess.PIPE,
            text=True,
            start_new_session=False,
        )
        for _ in members:
            for question, answer in [(b"(yes/no", b"yes\n"), (b"password:", b"sesame\n")]:
                said = b""
                while question not in said:
                    said += os.read(ours, 1024)
                os.write(ours, answer)
        output, _ = process.communicate(timeout=60)
        os.close(ours)
        os.close(theirs)
        assert process.returncode == 0, output
        assert ("this machine: make the key" in output) == ("h1" not in members)
        assert_all_log_in(lab.hosts, members)


def test_hosts_that_share_a_home_share_a_key(lab, needs):
    needs("sshfs")
    lab.h2.sh("cp -a /home/lab/.ssh /root; chown -R root: /root/.ssh")
    lab.h2.sh("sshfs -o allow_other,dir_cache=no,attr_timeout=0 lab@h1:/home/lab /home/lab")
    lab.h1.sh("rm .ssh/id_* .ssh/known_hosts", root=False)
    output = setup(lab.h3, lab.cluster_file(hosts=["h1", "h2"], shared=None), "--apply")
    assert_all_log_in([lab.h1, lab.h2], ["h1", "h2"])
    entries = lab.h1.sh("grep plait@ .ssh/authorized_keys", root=False).splitlines()
    assert sorted(entry.split()[0] for entry in entries) == [f'from="10.77.0.{n}"' for n in (1, 2)]
    assert len({entry.split()[2] for entry in entries}) == 1, output
    assert lab.h1.sh("cut -d ' ' -f 1 .ssh/known_hosts", root=False) == "h1\nh2\n"

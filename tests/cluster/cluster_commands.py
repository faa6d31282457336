"""`plait cluster check` and `setup` on test hosts, and what tests ask of their output."""

import json
import shutil
import sysconfig

MEMBERS = ["h1", "h2", "h3"]
PACKAGES = sysconfig.get_path("purelib")


def check(host, file):
    """The findings."""
    result = host.plait("cluster", "check", file, "--json")
    assert result.stdout, result.stderr
    report = json.loads(result.stdout)
    assert result.returncode == (0 if report["ok"] else 1)
    assert report["ok"] == (not having("failed", report["findings"]))
    return report["findings"]


def having(state, findings):
    return {(it["check"], it["host"]): it for it in findings if it["state"] == state}


def only_failure(findings, check, host):
    failures = having("failed", findings)
    assert list(failures) == [(check, host)], failures
    return failures[check, host]


def setup(host, file, *options, code=0):
    result = host.plait("cluster", "setup", file, *options, env={"PIP_NO_INDEX": "1"})
    assert result.returncode == code, result.stdout + result.stderr
    return result.stdout


def bring(wheel, host):
    """Copy the wheel's folder to the host, and return the wheel's path there."""
    shutil.copytree(wheel.parent, host.path("/srv/wheels"))
    host.path("/srv/wheels").chmod(0o755)
    return f"/srv/wheels/{wheel.name}"


def write(host, path, text, mode="644"):
    host.sh('mkdir -p "$(dirname "$1")"; cat >"$1"; chmod "$2" "$1"', path, mode, input=text)


def restart_sshd(host, *lines):
    """With these lines added to its settings."""
    script = """
        cat >>/etc/ssh/sshd_config
        kill "$(cat /run/sshd.pid)"
        while [ -e /run/sshd.pid ]; do sleep 0.01; done
        /usr/sbin/sshd
        until [ -s /run/sshd.pid ]; do sleep 0.01; done
    """
    host.sh(script, input="".join(f"{line}\n" for line in lines))


def snapshot(lab):
    """Each file that setup might touch, with the time of its last change, and the mounts."""
    script = """
        find /etc /home /opt/plait /srv -xdev -name __pycache__ -prune -o \
            ! -type d -printf '%p %C@\n' -o -printf '%p %m %U\n' 2>/dev/null | sort
        cat /proc/self/mounts
    """
    return {host.name: host.sh(script).splitlines() for host in lab.hosts}

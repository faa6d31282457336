"""Test hosts on one machine, each with its own sshd, home, processes and network. Needs root.

A host sees this machine's files through an overlay, so whatever it writes stays its own. Its
namespaces have no names, and belong to a first process that ends when a pipe from this one closes.
So nothing outlives a `Lab`, even if the test is killed.
"""

import contextlib
import ctypes
import json
import os
import shlex
import shutil
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

USER, UID, HOME = "lab", 1500, "/home/lab"
PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
_PROGRAMS = ("ip", "tc", "unshare", "nsenter", "setpriv", "ssh", "sshd", "ssh-keygen")
_CHECKOUT = Path(__file__).resolve().parents[2]
_NEEDED = sorted({_CHECKOUT, Path(sys.prefix).resolve(), Path(sys.base_prefix).resolve()})
_NAMESPACES = ("net", "mnt", "uts", "ipc", "pid")

# Arguments: the host's name, its folder, the folder to share, the test's own namespaces, then
# folders that it must see.
_BOOT = r"""
name=$1 folder=$2 shared=$3 outside=$4; shift 4
test $$ = 1
for namespace in $outside; do
    own=$(readlink "/proc/self/ns/${namespace%%:*}")
    test "$own" != "$namespace"
done
test -z "$(grep ' shared:' /proc/self/mountinfo)"
hostname "$name"
cd "$folder"
mount -t tmpfs tmpfs layers
overlay() {
    layer=$(mktemp -d -p "$folder/layers")
    mkdir -p "$layer/upper" "$layer/work" "$2"
    mount -t overlay overlay -o "lowerdir=$1,upperdir=$layer/upper,workdir=$layer/work" "$2"
}
overlay / layers/root
cd layers/root
for place in tmp run dev; do mount -t tmpfs -o mode=755 tmpfs $place; done
chmod 1777 tmp
mkdir -p run/sshd dev/pts srv "${HOME#/}"
mkdir -m 1777 dev/shm
for device in null zero full random urandom tty fuse; do
    if [ -e /dev/$device ]; then cp -a /dev/$device dev; fi
done
if [ -e dev/fuse ]; then chmod 666 dev/fuse; fi
mount -t devpts -o newinstance,ptmxmode=666 devpts dev/pts
ln -s pts/ptmx dev/ptmx
ln -s /proc/self/fd dev/fd
mount -t proc proc proc
mount --bind -o ro proc/sys proc/sys
mount -t sysfs -o ro sysfs sys
mount --bind "$folder/disk" srv
if [ -n "$shared" ]; then mkdir srv/shared; mount --bind "$shared" srv/shared; fi
for needed; do
    case $needed in /usr | /usr/*) continue ;; esac
    overlay "$needed" ".$needed"
    while needed=${needed%/*}; [ -n "$needed" ]; do chmod o+x ".$needed"; done
done
mkdir old
pivot_root . old
cd /
umount -l /old
: >/run/test-host
echo ready
while read -r _; do :; done
"""

# Every command passes this first. Only a host's root has the file, and its process 1 is _BOOT.
ONLY_INSIDE = f"""
for kind in {" ".join(_NAMESPACES)}; do
    if ! [ -e /run/test-host -a /proc/self/ns/$kind -ef /proc/1/ns/$kind ]; then
        echo "not inside a test host" >&2
        exit 125
    fi
done
exec "$@"
"""
# The clock, the kernel and the power are the machine's, whatever the namespace.
_WITHOUT_POWERS = "--bounding-set=-sys_time,-sys_module,-sys_boot,-sys_rawio,-mknod"

_INSTALL = f"""
ip link set lo up
ip address add "$2/24" dev eth0
ip link set eth0 up
printf '127.0.0.1 localhost\\n%s\\n' "$1" >/etc/hosts
: >/etc/resolv.conf
: >/etc/fstab
sed -i '/^{USER}:/d; /^[^:]*:[^:]*:{UID}:/d' /etc/passwd /etc/group /etc/shadow
echo '{USER}:x:{UID}:{UID}::{HOME}:/bin/sh' >>/etc/passwd
echo '{USER}:x:{UID}:' >>/etc/group
echo '{USER}:*:20000::::::' >>/etc/shadow
mkdir -p /etc/sudoers.d
echo '{USER} ALL=(ALL) NOPASSWD: ALL' >/etc/sudoers.d/{USER}
chown {USER}: {HOME}
rm -rf /etc/ssh/*
ssh-keygen -q -t ed25519 -N '' -f /etc/ssh/ssh_host_ed25519_key
echo 'Subsystem sftp internal-sftp' >/etc/ssh/sshd_config
echo 'KexAlgorithms curve25519-sha256' >>/etc/ssh/sshd_config  # The default takes far longer.
/usr/sbin/sshd
until [ -s /run/sshd.pid ]; do sleep 0.01; done
"""


def what_is_missing(*programs):
    """Why test hosts that run these programs cannot be made here, or None if they can."""
    if sys.platform != "linux" or os.geteuid():
        return "needs root on Linux"
    if absent := [name for name in (*_PROGRAMS, *programs) if not shutil.which(name, path=PATH)]:
        return f"needs {', '.join(absent)}"
    if subprocess.run(["unshare", "--net", "--mount", "true"], capture_output=True).returncode:
        return "needs the right to make namespaces"
    return None


class Host:
    def __init__(self, name, address, folder, shared):
        self.name, self.address = name, address
        self._started = []
        for part in ("layers", "disk"):
            (folder / part).mkdir(parents=True)
        namespaces = ["--net", "--mount", "--uts", "--ipc", "--pid", "--fork"]
        outside = " ".join(_namespaces("self"))
        script = ["bash", "-fec", _BOOT, "boot", name, folder, shared or "", outside, *_NEEDED]
        self._keeper = _keep(*namespaces, *script)
        children = Path(f"/proc/{self._keeper.pid}/task/{self._keeper.pid}/children")
        self.pid = int(children.read_text())
        self._namespaces = _namespaces(self.pid)
        self._verify()

    def _verify(self):
        """That `pid` is still this host, and has a root and namespaces of its own."""
        assert _namespaces(self.pid) == self._namespaces
        assert self._namespaces.isdisjoint(_namespaces("self"))
        assert not os.path.samefile(f"/proc/{self.pid}/root", "/")

    def start(self, argv, *, root=False, cwd=None, env=None, **popen):
        """A `Popen` of the program itself, so that signals reach it."""
        self._verify()
        command = ["nsenter", f"--target={self.pid}", "--net", "--mount", "--uts", "--ipc"]
        command += ["/bin/sh", "-c", ONLY_INSIDE, "sh", shutil.which("setpriv", path=PATH)]
        command += [_WITHOUT_POWERS]
        if not root:
            command += [f"--reuid={USER}", f"--regid={USER}", "--init-groups"]
        command += ["env", "--chdir", cwd or ("/" if root else HOME), "--", *argv]
        user, home = ("root", "/root") if root else (USER, HOME)
        env = {"PATH": PATH, "HOME": home, "USER": user, "LANG": "C.UTF-8", **(env or {})}
        popen = {"stdin": subprocess.DEVNULL, "start_new_session": True, **popen}

        def enter_and_start():
            # nsenter would stand between as a parent. A thread can enter for its children alone.
            with open(f"/proc/{self.pid}/ns/pid") as namespace:
                assert ctypes.CDLL(None).setns(namespace.fileno(), 0) == 0
            return subprocess.Popen(command, env=env, **popen)

        with ThreadPoolExecutor(1) as thread:
            self._started.append(thread.submit(enter_and_start).result())
        return self._started[-1]

    def run(self, argv, *, input=None, timeout=120, check=False, **options):
        pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        process = self.start(argv, errors="replace", **pipes, **options)
        output, errors = process.communicate(input, timeout)
        assert not (check and process.returncode), f"{self.name}: {argv}\n{output}{errors}"
        return subprocess.CompletedProcess(argv, process.returncode, output, errors)

    def plait(self, *arguments, **options):
        return self.run([sys.executable, "-m", "plait", *arguments], **options)

    def sh(self, script, *arguments, root=True, **options):
        """The output of a script that must succeed."""
        argv = ["sh", "-ec", script, "sh", *arguments]
        return self.run(argv, root=root, check=True, **options).stdout

    def path(self, inside):
        """One of the host's files, as this process can open it. Never `resolve` it."""
        self._verify()
        path = Path(f"/proc/{self.pid}/root")
        for part in Path(inside).relative_to("/").parts:
            path /= part
            assert not path.is_symlink(), f"{path} could lead out of the host"
        return path

    def processes(self):
        """The command line of each of the user's live processes, by its id outside the host."""
        namespace, found = os.readlink(f"/proc/{self.pid}/ns/pid"), {}
        for process in Path("/proc").glob("[0-9]*"):
            with contextlib.suppress(OSError):
                if process.stat().st_uid == UID and os.readlink(process / "ns/pid") == namespace:
                    words = (process / "cmdline").read_text(errors="replace")
                    found[int(process.name)] = words.replace("\0", " ").strip()
        return {pid: words for pid, words in found.items() if words}

    def cut(self):
        """Drop all that it sends and receives, with no word to either side."""
        self._switch(f"ip link set {self.name} nomaster")

    def reconnect(self):
        self._switch(f"ip link set {self.name} master bridge")

    def shape(self, rate):
        """Limit what it sends to a rate such as "1gbit"."""
        self.sh(f"tc qdisc replace dev eth0 root tbf rate {rate} burst 256kb latency 50ms")

    def plug_into(self, switch, hosts_file):
        self._switch = switch
        switch(
            f"ip link add {self.name} type veth peer name eth0 netns {self.pid}\n"
            f"ip link set {self.name} master bridge up"
        )
        self.sh(_INSTALL, hosts_file, self.address)

    def host_key(self):
        return " ".join(self.path("/etc/ssh/ssh_host_ed25519_key.pub").read_text().split()[:2])

    def make_key(self):
        """The public half of the user's key, which is made if there is none."""
        script = """
            test -e .ssh/id_ed25519 || ssh-keygen -q -t ed25519 -N '' -f ~/.ssh/id_ed25519
            cat .ssh/id_ed25519.pub
        """
        return self.sh(script, root=False).strip()

    def add_lines(self, name, lines):
        """Append to a file of the user's ~/.ssh."""
        script = 'umask 077; mkdir -p .ssh; cat >>".ssh/$1"'
        self.sh(script, name, root=False, input="".join(f"{line}\n" for line in lines))

    def close(self):
        self._keeper.stdin.close()
        for process in self._started:  # A namespace cannot end before these are reaped.
            process.wait()
        self._keeper.wait()
        self._keeper.stdout.close()


class Lab:
    """Hosts on one switch, as a context manager. `lab.h1` and `lab["h1"]` are the first.

    With `trusted`, the user can log in from each to each, and all have the folder `SHARED`, which
    is `lab.shared` from outside. Without it, they know nothing of each other but their names.
    """

    SHARED = "/srv/shared"
    network = "10.77.0.0/24"

    def __init__(self, names=("h1", "h2", "h3"), *, trusted=True):
        with contextlib.ExitStack() as cleanup:
            folder = Path(cleanup.enter_context(tempfile.TemporaryDirectory(prefix="plait-lab-")))
            self.shared = folder / "shared" if trusted else None
            if trusted:
                self.shared.mkdir()
                os.chown(self.shared, UID, UID)
            self._keeper = cleanup.enter_context(_keep("--net", "sh", "-c", "echo ready; cat"))
            self._switch("ip link add bridge type bridge; ip link set bridge up")
            self.hosts = []
            for number, name in enumerate(names, 1):
                self.hosts.append(Host(name, f"10.77.0.{number}", folder / name, self.shared))
                cleanup.callback(self.hosts[-1].close)
                setattr(self, name, self.hosts[-1])
            for host in self.hosts:
                host.plug_into(self._switch, "\n".join(f"{h.address} {h.name}" for h in self.hosts))
            if trusted:
                self.trust(self.hosts, self.hosts)
            self._cleanup = cleanup.pop_all()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._cleanup.close()

    def __getitem__(self, name):
        return getattr(self, name)

    def trust(self, sources, targets):
        """Let the user log in from each of `sources` to each of `targets`."""
        keys = [source.make_key() for source in sources]
        for source in sources:
            source.add_lines("known_hosts", [f"{h.name} {h.host_key()}" for h in targets])
        for target in targets:
            target.add_lines("authorized_keys", keys)

    def shape(self, rate):
        for host in self.hosts:
            host.shape(rate)

    def cluster_file(self, **keys):
        """Write a cluster file, and return its path on the hosts. `None` leaves a key out."""
        names = [host.name for host in self.hosts]
        keys = {"hosts": names, "shared": self.SHARED, "network": self.network, **keys}
        text = "".join(
            f"{key} = {_toml(value)}\n" for key, value in keys.items() if value is not None
        )
        path = f"{self.SHARED if self.shared else HOME}/cluster.toml"
        for host in self.hosts:
            host.path(path).write_text(text, encoding="utf-8")
        return path

    def _switch(self, script):
        assert os.readlink(f"/proc/{self._keeper.pid}/ns/net") not in _namespaces("self")
        command = ["nsenter", f"--target={self._keeper.pid}", "--net", "sh", "-ec", script]
        subprocess.run(command, check=True, env={"PATH": PATH})


def _namespaces(process):
    return {os.readlink(f"/proc/{process}/ns/{kind}") for kind in _NAMESPACES}


def _keep(*arguments):
    """A process in new namespaces, which says when it is ready and ends when its input does."""
    command = ["unshare", *map(str, arguments)]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    keeper = subprocess.Popen(command, env={"PATH": PATH, "HOME": HOME}, umask=0o022, **pipes)
    if keeper.stdout.readline() != b"ready\n":
        raise RuntimeError(f"exit code {keeper.wait()} from {shlex.join(command[:2])} ...")
    return keeper


def _toml(value):
    if isinstance(value, dict):
        return "{" + ", ".join(f"{key} = {_toml(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list):
        return "[" + ", ".join(map(_toml, value)) + "]"
    return json.dumps(value, ensure_ascii=False)

"""What a job lets the network see, and whom it lets in."""

import contextlib
import ipaddress
import json
import os
import selectors
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
from jobs import lines_of, run

from plait.cluster._launching.admission import Admission, call_launcher

LISTENING = """
import json, os, pathlib, socket, sys
from plait import cluster
if cluster.rank() == 0:  # As PyTorch's store does.
    store = socket.create_server(("", int(os.environ["MASTER_PORT"])))
cluster.barrier()
held, pid = set(), os.getpid()
for _ in ("rank", "supervisor", "mpirun", "plait run"):
    held |= {os.readlink(fd) for fd in pathlib.Path(f"/proc/{pid}/fd").iterdir() if fd.exists()}
    pid = pathlib.Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[1]
tables = pathlib.Path("/proc/net").glob("tcp*")
rows = [row.split() for table in tables for row in table.read_text().splitlines()[1:]]
hosts = [row[1].split(":")[0] for row in rows if row[3] == "0A" and f"socket:[{row[9]}]" in held]
with socket.socket() as own:
    own.bind(("", 0))
    print(json.dumps([hosts, own.getsockname()[0], os.environ.get("LD_PRELOAD")]))
cluster.barrier()
"""

# It writes out all the packets that its test host sends or receives, until its input ends.
CAPTURE = """
import select, socket, sys
packets = socket.socket(socket.AF_PACKET, socket.SOCK_RAW, socket.htons(3))
packets.setsockopt(socket.SOL_SOCKET, 33, 1 << 26)  # SO_RCVBUFFORCE
packets.bind(("eth0", 0))
print("ready", flush=True)
with open("/tmp/packets", "wb") as file:
    while packets in select.select([packets, sys.stdin], [], [])[0]:
        file.write(packets.recv(1 << 17))
"""


def assert_only_on_loopback(job, preload=None):
    assert job.returncode == 0, job.stderr
    hosts, scripts_own, own_preload = json.loads(*lines_of(0, job.stdout))
    assert hosts and (scripts_own, own_preload) == ("0.0.0.0", preload)
    for host in hosts:  # The kernel prints each 32 bits in the machine's byte order.
        words = [int(host[at : at + 8], 16) for at in range(0, len(host), 8)]
        address = ipaddress.ip_address(b"".join(word.to_bytes(4, sys.byteorder) for word in words))
        assert address.is_loopback


@pytest.mark.skipif(sys.platform != "linux", reason="needs Linux")
def test_a_job_on_one_machine_listens_only_on_loopback(tmp_path):
    (tmp_path / "job.py").write_text(LISTENING)
    job = run("-n", 2, "--env", "LD_PRELOAD=libm.so.6", "job.py", cwd=tmp_path)
    assert_only_on_loopback(job, "libm.so.6")


@pytest.mark.hosts
def test_so_does_a_cluster_of_this_host_alone_even_without_ipv6(lab):
    lab.h1.sh("ip -6 address flush dev lo")
    (lab.shared / "job.py").write_text(LISTENING)
    job = lab.h1.plait("run", "--cluster", lab.cluster_file(slots=2), "-n2", "job.py")
    assert_only_on_loopback(job)


@pytest.mark.hosts
def test_no_secret_crosses_the_network_in_the_clear(lab):
    (lab.shared / "job.py").write_text(
        "import os, plait\n"
        "print(os.environ['PASSWORD'], open(os.environ['PLAIT_SERVER_KEY']).read().split()[3])\n"
        "plait.cluster.gather('sent by MPI')"
    )
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with lab.h2.start([sys.executable, "-c", CAPTURE], root=True, **pipes) as capture:
        capture.stdout.readline()
        options = ["--cluster", lab.cluster_file(), "--servers=2", "--env=PASSWORD"]
        job = lab.h1.plait("run", *options, "job.py", env={"PASSWORD": "open-sesame"})
    password, key = lines_of(1, job.stdout)[0].encode().split()
    packets = lab.h2.path("/tmp/packets").read_bytes()
    assert password == b"open-sesame" and b"sent by MPI" in packets
    assert password not in packets and key not in packets


@contextlib.contextmanager
def launcher():
    with (
        selectors.DefaultSelector() as selector,
        contextlib.closing(Admission("127.0.0.1", 1, selector)) as admission,
    ):

        def serve_until(done):
            while not done():
                for key, _ in selector.select(0.01):
                    key.data()

        yield admission, serve_until


def test_the_launcher_admits_only_the_supervisors_that_mpirun_announces(monkeypatch, capsys):
    with launcher() as (admission, serve_until), ThreadPoolExecutor() as pool:
        monkeypatch.setattr(os, "environ", dict(admission.variables))
        host, port, _ = admission.variables["PLAIT_JOB"].split()
        with socket.create_connection((host, int(port))) as silent:
            silent.sendall(b"\x16\x03")  # A handshake that never ends holds up nobody.
            call = pool.submit(call_launcher, rank=0)
            serve_until(lambda: any(hello for _, hello in admission._strangers.values()))
        assert not list(admission.admitted())
        assert admission.read_announcements(capsys.readouterr().out) == "\n"
        ((channel, _, hello),) = admission.admitted()
        assert hello["rank"] == 0
        channel.close()
        call.result()[0].close()


def test_a_supervisor_talks_only_to_its_own_launcher(monkeypatch):
    with launcher() as (own, _), launcher() as (other, serve_until), ThreadPoolExecutor() as pool:
        job = [*other.variables["PLAIT_JOB"].split()[:2], own.variables["PLAIT_JOB"].split()[2]]
        monkeypatch.setattr(os, "environ", {"PLAIT_JOB": " ".join(job)})
        serve_until((call := pool.submit(call_launcher)).done)
        with pytest.raises(ConnectionError, match="this job's certificate"):
            call.result()

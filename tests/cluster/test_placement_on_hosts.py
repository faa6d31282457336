"""Jobs land where they were asked to, with the real Slurm and sshd and clusters' usual habits."""

import sys

import pytest
from cluster_commands import restart_sshd
from jobs import RUN, SCRIPTS, await_nothing, left_behind, lines_of, reports
from namespace_hosts import Lab

pytestmark = pytest.mark.hosts

FAIL, REPORT = (str(SCRIPTS / f"{name}.py") for name in ("fail", "report"))

SLURM = r"""
head -c 128 /dev/zero >/run/munge.key
chmod 600 /run/munge.key
mkdir -p /run/munge /run/slurm /etc/slurm
munged --force --key-file /run/munge.key
echo CgroupPlugin=cgroup/v1 >/etc/slurm/cgroup.conf
printf '%s\n' ClusterName=lab SlurmctldHost=h1 SlurmUser=root MpiDefault=none \
    ProctrackType=proctrack/linuxproc TaskPlugin=task/none SelectType=select/cons_tres \
    SlurmdParameters=config_overrides SlurmdSpoolDir=/run/slurm/d StateSaveLocation=/run/slurm \
    'NodeName=h[1-3] CPUs=4' 'PartitionName=all Nodes=ALL Default=YES' >/etc/slurm/slurm.conf
if [ "$(hostname)" = h1 ]; then slurmctld; fi
slurmd
"""

# It starts `argv[2:]` on the hosts of a cluster file, as `plait run` starts its supervisors. Like
# `plait run`, it does not rely on mpirun to end, which with many hosts sometimes lingers.
UNDER_MPI = """
import sys
from plait.cluster._hosts.file import read_cluster
from plait.cluster._hosts.mpirun import mpirun
cluster = read_cluster(sys.argv[1])
with mpirun(cluster, cluster.size, sys.argv[2:]) as process:
    lines = [process.stdout.readline().decode() for _ in range(cluster.size)]
    sys.exit(print(*lines) if all(lines) else process.stderr.read().decode())
"""

TORCH = """
import torch, torch.distributed as distributed
distributed.init_process_group("gloo")
distributed.all_reduce(total := torch.ones(1))
print(total.item())
distributed.destroy_process_group()
"""


def hosts_of(job, count):
    return " ".join(report["host"] for report in reports(job, count))


def pose_as_many(lab, count):
    """Names that all lead to h2, where each login gets a host name of its own from the kernel."""
    names = [f"node{number}" for number in range(count)]
    login = "exec sudo -E unshare --uts setpriv --reuid=lab --regid=lab --init-groups"
    login += (
        " --inh-caps=+sys_admin --ambient-caps=+sys_admin sh -c 'hostname login$$; eval \"$0\"'"
    )
    restart_sshd(lab.h2, "MaxStartups 200", f'ForceCommand {login} "$SSH_ORIGINAL_COMMAND"')
    lab.h1.add_lines("config", ["Host node*", "HostName h2"])
    return names


def started_on(lab, file):
    job = lab.h1.run([sys.executable, "-c", UNDER_MPI, file, "hostname"], check=True)
    return set(job.stdout.split())


def test_a_slurm_allocation_gives_the_hosts_and_the_ranks(lab, needs):
    needs("munged", "slurmctld", "slurmd", "salloc")
    for host in lab.hosts:
        host.sh("exec >/run/slurm.log 2>&1" + SLURM)
        host.path("/home/lab/.ssh/authorized_keys").unlink()  # Slurm needs no SSH.
    await_nothing(lambda: lab.h1.run(["sinfo", "-h", "-o%D %t"]).stdout != "3 idle\n")

    def slurm(command, *arguments):
        env = {"PASSWORD": "sesame"}
        return lab.h1.run([*command.split(), *RUN, *arguments], cwd=lab.SHARED, env=env)

    assert hosts_of(slurm("salloc -N2 -n5 -wh2,h3", REPORT), 5) == "h2 h2 h2 h2 h3"
    assert hosts_of(slurm("salloc -N3 --exclusive", REPORT), 3) == "h1 h2 h3"
    # As in a batch script, `plait run` is itself started by Slurm, and not on the first node.
    inside = "salloc -N3 --exclusive srun -N1 -n1 -wh2 --overlap --preserve-env"
    assert hosts_of(slurm(inside, "-n4", REPORT), 4) == "h1 h1 h2 h3"

    # What the supervisor has in its environment, srun has sent in the clear.
    sent = "os.environ['PASSWORD'] in open(f'/proc/{os.getppid()}/environ').read()"
    job = slurm("salloc -N3", "--env=PASSWORD", FAIL, f"sys.exit(5 + ({sent}))")
    assert job.returncode == 5 and "rank 2 on h3" in job.stderr
    await_nothing(lambda: left_behind(lab), 10)

    job = slurm("srun -N2", REPORT)
    assert job.returncode == 1 and "not by srun" in job.stderr


def test_hosts_whose_names_differ_only_after_a_dot_are_different_hosts(needs):
    needs()
    with Lab(["gpu.east", "gpu.west", "gpu.north"]) as lab:
        job = lab["gpu.west"].plait("run", "--cluster", lab.cluster_file(), REPORT)
        assert hosts_of(job, 3) == "gpu.east gpu.west gpu.north"


def test_a_job_is_refused_if_two_names_lead_to_one_host(lab):
    lab.h1.add_lines("config", ["Host h3", "HostName h2"])
    job = lab.h1.plait("run", "--cluster", lab.cluster_file(), REPORT)
    assert job.returncode == 1 and not job.stdout
    assert "to be different hosts, but both are h2 (10.77.0.2)" in job.stderr
    await_nothing(lambda: left_behind(lab), 10)


def test_each_host_has_its_own_user_and_a_remote_command_is_left_out(lab):
    lab.h3.sh("sed -i 's/^lab:/ann:/' /etc/passwd /etc/shadow")
    lab.h1.add_lines("config", ["RemoteCommand tmux attach", "RequestTTY yes", "User nobody"])
    (lab.shared / "hosts").write_text("lab@h2\nann@h3 slots=2\n")
    job = lab.h1.plait("run", "--cluster", "hosts", REPORT, cwd=lab.SHARED)
    assert hosts_of(job, 3) == "h2 h3 h3"


def test_more_than_128_hosts_start(lab, needs):
    needs("sudo")
    assert len(started_on(lab, lab.cluster_file(hosts=pose_as_many(lab, 130)))) == 130


def test_logins_through_a_jump_host_take_turns(lab, needs):
    needs("sudo")
    file = lab.cluster_file(hosts=pose_as_many(lab, 12), ssh_options=["ProxyJump=h3"])
    restart_sshd(lab.h3, "MaxStartups 5")
    assert len(started_on(lab, file)) == 12


def test_pytorch_connects_although_each_host_has_its_name_on_loopback(lab):
    pytest.importorskip("torch")
    for host in lab.hosts:
        host.sh('sed -i "s/.* $1$/127.0.1.1 $1/" /etc/hosts', host.name)
    (lab.shared / "job.py").write_text(TORCH)
    job = lab.h1.plait("run", "--cluster", lab.cluster_file(), "-n2", "job.py")
    assert lines_of(1, job.stdout) == ["2.0"], job.stderr

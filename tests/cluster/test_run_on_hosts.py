"""`plait run` over SSH, on hosts in namespaces."""

import os
import shutil
import signal
import subprocess
import time

import pytest
from jobs import (
    AWKWARD,
    RUN,
    SCRIPTS,
    assert_same_weights,
    await_nothing,
    await_ranks,
    left_behind,
    lines_of,
    reports,
    train_alone,
)

pytestmark = pytest.mark.hosts

FAIL, REPORT, TRAIN = (str(SCRIPTS / f"{name}.py") for name in ("fail", "report", "train"))


def start(lab, *arguments):
    command = [*RUN, "--cluster", lab.cluster_file(), *arguments]
    return lab.h1.start(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)


def test_three_hosts_train_as_one_process_does(lab, tmp_path):
    job = lab.h1.plait("run", "--cluster", lab.cluster_file(), TRAIN, "job")
    assert job.returncode == 0, job.stderr
    assert_same_weights(lab.shared / "job", train_alone(tmp_path / "alone", 3))
    await_nothing(lambda: left_behind(lab))


def test_a_restarted_job_resumes_from_its_servers(lab, tmp_path):
    options = ["--cluster", lab.cluster_file(), "--restarts=1"]
    options += ["--servers=2", "--server-checkpoints=kept"]
    job = lab.h1.plait("run", *options, TRAIN, "job", "--via=pserver", "--die-at=4")
    assert job.returncode == 0, job.stderr
    assert lines_of(0, job.stdout) == ["from step 0", "from step 4"]
    assert_same_weights(lab.shared / "job", train_alone(tmp_path / "alone", 3))
    await_nothing(lambda: left_behind(lab))


@pytest.mark.parametrize(
    ("servers", "kills"),
    [(3, ["1:1:1", "2:4:1"]), (6, ["1:1:2", "0:4:2"])],
    ids=["a server", "all of a host's servers"],
)
def test_a_job_that_loses_servers_ends_with_the_weights_of_one_that_lost_none(lab, servers, kills):
    options = [
        "--cluster",
        lab.cluster_file(),
        f"--servers={servers}",
        "--server-replicas=2",
        TRAIN,
    ]
    whole = lab.h1.plait("run", *options, "whole", "--via=pserver")
    job = lab.h1.plait("run", *options, "job", "--via=pserver", "--kill", *kills)
    assert (whole.returncode, job.returncode) == (0, 0), whole.stderr + job.stderr
    assert "a parameter server on h2 (10.77.0.2) died, and has been replaced" in job.stderr
    assert_same_weights(lab.shared / "job", lab.shared / "whole", tolerance=0)
    await_nothing(lambda: left_behind(lab))


def test_names_and_arguments_stay_text(lab):
    folder = lab.shared / 'a "b" $c'
    folder.mkdir()
    shutil.copy(REPORT, folder / "-it's here.py")
    inside = f"{lab.SHARED}/{folder.name}"
    lab.h1.sh("mv .ssh/id_ed25519 '.ssh/my: key'", root=False)
    options = ['IdentityFile="~/.ssh/my: key"']
    file = lab.cluster_file(hosts=[{"name": "h2", "slots": 2}, "h3"], ssh_options=options)
    arguments = ["--cluster", file, "--env", "GREETING", "--", "-it's here.py", *AWKWARD]
    job = lab.h1.plait("run", *arguments, cwd=inside, env={"GREETING": "$HOME 'x'"})
    found = reports(job, 3)
    assert [(r["host"], r["LOCAL_RANK"]) for r in found] == [("h2", "0"), ("h2", "1"), ("h3", "0")]
    for report in found:
        assert report["argv"] == [f"{inside}/-it's here.py", *AWKWARD]
        assert (report["folder"], report["GREETING"]) == (inside, "$HOME 'x'")


def test_a_hostfile_will_do(lab):
    (lab.shared / "hosts").write_text("h1\nh2 slots=2\nh3\n")
    job = lab.h1.plait("run", "--cluster", "hosts", "-n", "2", REPORT, cwd=lab.SHARED)
    assert [(r["host"], r["WORLD_SIZE"]) for r in reports(job, 2)] == [("h1", "2"), ("h2", "2")]


def test_a_script_that_a_host_cannot_see_starts_nowhere(lab):
    lab.h1.path("/tmp/own.py").write_text("open('started', 'w')")
    lab.h2.path("/tmp/own.py").write_text("open('started', 'w')  # An older copy.")
    job = lab.h1.plait("run", "--cluster", lab.cluster_file(), "--restarts=2", "/tmp/own.py")
    assert job.returncode == 1 and "restart" not in job.stderr
    assert "h2 (10.77.0.2): has a different file at /tmp/own.py" in job.stderr
    assert "h3 (10.77.0.3): cannot read /tmp/own.py: No such file" in job.stderr
    assert not (lab.shared / "started").exists()


def test_a_host_that_refuses_the_login_is_named(lab):
    lab.h3.path("/home/lab/.ssh/authorized_keys").unlink()
    job = lab.h1.plait("run", "--cluster", lab.cluster_file(), REPORT)
    assert job.returncode and "cannot log in to h3: lab@h3: Permission denied" in job.stderr
    await_nothing(lambda: left_behind(lab))


@pytest.mark.parametrize(
    ("fault", "code"),
    [("1 / 0", 1), ("os.kill(os.getpid(), 9)", 137), ("os._exit(0)", 1)],
    ids=["exception", "killed", "slipped away"],
)
def test_a_failed_rank_ends_the_job_on_every_host(lab, fault, code):
    job = start(lab, FAIL, fault)
    await_ranks(job, 3)
    errors = job.communicate(timeout=30)[1]
    assert job.returncode == code and "rank 2 on h3 (10.77.0.3)" in errors, errors
    await_nothing(lambda: left_behind(lab), 5)


def test_a_killed_server_ends_the_job(lab):
    job = start(lab, "--servers=2", FAIL)
    await_ranks(job, 3)
    (server,) = (pid for pid, words in lab.h2.processes().items() if "pserver._process" in words)
    os.kill(server, signal.SIGKILL)
    assert "a parameter server on h2 (10.77.0.2) died" in job.communicate(timeout=30)[1]
    assert job.returncode == 1
    await_nothing(lambda: left_behind(lab), 5)


@pytest.mark.parametrize("servers", ["0", "3"])
def test_a_cut_link_ends_the_job_on_both_sides(lab, servers):
    job = start(lab, "--servers", servers, FAIL)
    await_ranks(job, 3)
    lab.h2.cut()
    deadline = time.monotonic() + 30
    errors = job.communicate(timeout=30)[1]
    assert job.returncode == 255 and "lost the link to h2 (10.77.0.2)" in errors
    assert "h3" not in errors
    await_nothing(lambda: left_behind(lab), deadline - time.monotonic())


def test_ctrl_c_lets_every_host_save(lab):
    job = start(lab, SCRIPTS / "interrupted.py")
    await_ranks(job, 3)
    job.send_signal(signal.SIGINT)
    assert job.communicate(timeout=30)[1].endswith("plait run: stopped by SIGINT\n")
    assert len(list(lab.shared.glob("saved by *"))) == 3
    await_nothing(lambda: left_behind(lab), 5)

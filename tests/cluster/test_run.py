"""`plait run` on this machine."""

import contextlib
import json
import os
import shutil
import signal
import socket
import subprocess
import sys
from pathlib import Path

import pytest
from jobs import AWKWARD, SCRIPTS, await_nothing, await_ranks, lines_of, run, start
from typer.testing import CliRunner

from plait.cli._app import app

FAIL = SCRIPTS / "fail.py"


def alive(pids):
    found = []
    for pid in pids:
        with contextlib.suppress(OSError):
            found += [pid] if Path(f"/proc/{pid}/cmdline").read_bytes() else []
    return found


def test_a_rank_gets_its_place_and_its_arguments_as_they_were_typed(tmp_path):
    folder = tmp_path / 'a "b" $c'
    folder.mkdir()
    script = shutil.copy(SCRIPTS / "report.py", folder / "-it's here.py")
    job = run("-n", 2, "--env", "GREETING=a b='c'", "--", script.name, *AWKWARD, cwd=folder)
    assert job.returncode == 0, job.stderr
    assert sorted(job.stderr.splitlines()) == ["[0] no end of line", "[1] no end of line"]
    for rank in (0, 1):
        assert json.loads(*lines_of(rank, job.stdout)) == {
            **dict.fromkeys(["RANK", "LOCAL_RANK"], str(rank)),
            **dict.fromkeys(["WORLD_SIZE", "LOCAL_WORLD_SIZE"], "2"),
            "GREETING": "a b='c'",
            "argv": [str(script), *AWKWARD],
            "folder": str(folder),
            "host": socket.gethostname(),
        }


def test_a_module_runs_and_its_lines_arrive_whole(tmp_path):
    (tmp_path / "chatter.py").write_text(
        "import os\nfor n in range(600): print(os.environ['RANK'] * n * 10)"
    )
    job = run("-n", 2, "-m", "chatter", cwd=tmp_path)
    for rank in (0, 1):
        assert lines_of(rank, job.stdout) == [str(rank) * n * 10 for n in range(600)], job.stderr


def test_a_stalled_reader_holds_the_ranks_back_and_then_gets_everything(tmp_path):
    (tmp_path / "flood.py").write_text(
        "import os, time\n"
        "os.write(1, b'bar\\r')\n"
        "while not os.path.exists('seen'): time.sleep(0.01)\n"
        "print('x' * 20_000_000)\n"
        "open('done', 'w')"
    )
    with start("-n", 1, "flood.py", cwd=tmp_path) as job:
        assert job.stdout.buffer.read(8) == b"[0] bar\r"  # It comes before its line has ended.
        (tmp_path / "seen").touch()
        with pytest.raises(subprocess.TimeoutExpired):
            job.wait(2)
        assert not (tmp_path / "done").exists()
        assert job.stdout.buffer.read() == b"[0] " + b"x" * 20_000_000 + b"\n"
    assert job.returncode == 0


def test_one_ranks_exception_ends_the_job():
    job = run("-n", 2, FAIL, "1 / 0")
    assert job.returncode == 1
    assert lines_of(1, job.stderr)[1].startswith(f'  File "{FAIL}"')
    assert lines_of(1, job.stderr)[-1] == "ZeroDivisionError: division by zero"
    assert f"rank 1 on {socket.gethostname()} exited with code 1" in job.stderr
    pids = [word for word in job.stdout.split() if word.isdigit()]
    assert len(pids) == 6 and not alive(pids)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM], ids=lambda number: number.name)
def test_a_signal_in_a_step_lets_every_rank_save_and_is_no_cause_for_a_restart(tmp_path, number):
    with start("-n", 3, "--restarts", 3, SCRIPTS / "interrupted.py", cwd=tmp_path) as job:
        pids = await_ranks(job, 3)
        job.send_signal(number)
        assert job.communicate(timeout=60) == ("", f"plait run: stopped by {number.name}\n")
    assert job.returncode == 128 + number and not alive(pids)
    assert sorted(os.listdir(tmp_path)) == ["saved by 0", "saved by 1", "saved by 2"]


def test_an_error_that_one_rank_catches_in_a_step_is_raised_on_the_others(tmp_path):
    job = run("-n", 2, SCRIPTS / "caught.py", cwd=tmp_path)
    cause = "failed in step() with MemoryError: no room"
    assert lines_of(0, job.stdout) == [f"[cluster] rank 1 {cause}"]
    assert lines_of(1, job.stdout) == ["rank 0 was not left waiting"]
    assert job.stderr == f"plait run: rank 1 on {socket.gethostname()} {cause}\n"
    assert job.returncode == 1


def test_a_program_that_a_rank_starts_is_alone_and_a_worker_is_the_ranks():
    job = run("-n", 2, "--servers", 1, SCRIPTS / "children.py")
    assert job.returncode == 0, job.stderr
    assert lines_of(1, job.stdout) == [
        *["0 of 1 has 10 of 10"] * 2,
        *["works for 1 of 2, and for 1 of 2"] * 3,
        "1 of 2 has 5 of 10",
    ]


def test_a_job_that_never_uses_its_servers_options_fails(tmp_path):
    job = run("-n1", "--servers=1", "--server-checkpoints=kept", "-m", "this", cwd=tmp_path)
    assert job.returncode == 1 and "on the servers for --server-checkpoints" in job.stderr


def test_nothing_outlives_a_killed_launcher():
    with start("-n", 2, FAIL) as job:
        pids = await_ranks(job, 2)
        mpirun = Path(f"/proc/{pids[1]}/stat").read_text().rpartition(")")[2].split()[1]
        job.kill()
    await_nothing(lambda: alive([*pids, mpirun]))


def test_a_rank_that_finds_itself_in_too_small_a_world_does_not_train():
    command = [sys.executable, "-m", "plait.cluster._launching.rank", "2", "script", FAIL]
    environment = os.environ | {"PLAIT_SIZE": "3"}
    rank = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert rank.returncode == 1
    assert "expected an MPI world of 3 ranks, got 1" in rank.stderr


@pytest.mark.parametrize(
    ("arguments", "said"),
    [
        ([FAIL], "expected -n RANKS or --cluster FILE"),
        (["-n", 10**9, FAIL], "ranks on this machine"),
        (["-n", 2, "absent\x1b.py"], r"there is no file absent\x1b.py"),
        (["-n", 2, "--env", "PLAIT_UNSET", FAIL], "expected --env NAME=VALUE"),
        (["-n", 2, "--server-mode", "async", FAIL], "expected --servers N"),
        (["-n", 2, "--servers", 1, "--server-replicas", 2, FAIL], "expected --servers 2 or more"),
        (["-n", 2, "--servers", 1, "--server-checkpoint-every", 2, FAIL], "--server-checkpoints F"),
        (["--cluster", "absent.toml", FAIL], "absent.toml"),
        (["--cluster", "hosts", "-n", 4, FAIL], "expected up to 3 ranks"),
    ],
)
def test_a_bad_command_is_refused(arguments, said, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("SLURM_JOB_ID", raising=False)
    Path("hosts").write_text("localhost slots=3\n")
    result = CliRunner().invoke(app, ["run", *map(str, arguments)])
    assert result.exit_code == 1 and said in result.output

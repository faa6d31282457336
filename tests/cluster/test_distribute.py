import copy
import subprocess
import sys
from importlib import import_module

import numpy as np
import pytest
from closeness import assert_close
from jobs import SCRIPTS, assert_same_weights, lines_of, run, train_alone

import plait
import plait.dynet as dy
from plait import cluster

TRAIN = SCRIPTS / "train.py"


@pytest.mark.parametrize(
    ("groups", "options"),
    [
        ("Weights Batches Calls Mpi", "-n3"),
        ("WeightsOnServers Servers", "-n3 --servers=2"),
        ("AsyncServers", "-n2 --servers=1 --server-mode=async"),
    ],
)
def test_scenarios(groups, options, monkeypatch):
    monkeypatch.syspath_prepend(SCRIPTS)
    path = f"PYTHONPATH={SCRIPTS.parents[1]}"
    job = run(*options.split(), "--env", path, SCRIPTS / "agreement.py", *groups.split())
    assert job.returncode == 0, job.stderr
    scenarios = import_module("agreement").scenarios_in(groups.split())
    expected = [scenario.__name__ for scenario in scenarios]
    assert lines_of(1, job.stdout) == expected


def test_a_restarted_job_ends_with_exactly_the_weights_of_an_unbroken_one(tmp_path):
    whole = run("-n", 2, TRAIN, "whole", "--dropout=0.3", cwd=tmp_path)
    faults = ["--checkpoint=state", "--die-at=6"]
    resumed = run("-n", 2, "--restarts=1", TRAIN, "resumed", "--dropout=0.3", *faults, cwd=tmp_path)
    assert (whole.returncode, resumed.returncode) == (0, 0), whole.stderr + resumed.stderr
    assert "rank 1 on " in resumed.stderr and "restart 1 of 1" in resumed.stderr
    assert lines_of(1, resumed.stdout) == ["from step 0", "from step 6"]
    assert_same_weights(tmp_path / "resumed", tmp_path / "whole", tolerance=0)


def test_a_job_on_servers_resumes_with_each_optimizers_steps_and_settings(tmp_path):
    script, options = SCRIPTS / "resume.py", ["-n2", "--servers=1", "--server-checkpoints=kept"]
    assert run(*options, script, 3, "fail", cwd=tmp_path).returncode == 3
    job = run(*options, script, 5, cwd=tmp_path)
    assert job.returncode == 0, job.stderr
    alone = subprocess.check_output([sys.executable, script, "5"], text=True).split()
    assert alone[:2] == ["5", "3"]
    assert_close(np.array(lines_of(1, job.stdout)[0].split(), float), np.array(alone, float))
    exported = plait.pserver.export(tmp_path / "kept", tmp_path / "tables.safetensors")
    assert sorted(exported) == ["0.0", "0.1", "1.0", "rows"]


def test_a_job_outlives_a_server_and_needs_its_checkpoint_only_when_every_copy_is_lost(tmp_path):
    options = ["-n2", "--servers=2", "--server-replicas=2", "--restarts=1"]
    options += ["--server-checkpoints=kept", "--server-checkpoint-every=4"]
    job = run(*options, TRAIN, "job", "--via=pserver", "--kill", "0:1:1", "0:6:2", cwd=tmp_path)
    assert job.returncode == 0 and job.stderr.count("died, and has been replaced") == 3, job.stderr
    assert lines_of(0, job.stdout) == ["from step 0", "from step 4"]
    assert_same_weights(tmp_path / "job", train_alone(tmp_path / "alone", 2))


def test_outside_a_job_nothing_changes():
    optimizer = plait.optim.Adam([plait.Parameter([1])])
    trainer = dy.AdamTrainer(dy.ParameterCollection())
    assert plait.distribute(optimizer, via="pserver") is optimizer
    assert plait.distribute(trainer) is trainer
    assert (cluster.rank(), cluster.size()) == (0, 1)
    assert list(cluster.shard(iter("abc"))) == ["a", "b", "c"]
    assert (cluster.gather(2), cluster.broadcast(3), cluster.barrier()) == ([2], 3, None)


def test_with_no_servers_an_embedding_is_an_ordinary_one():
    embed = cluster.Embedding(5, 3, name="a")
    assert np.array_equal(copy.deepcopy(embed)(4), cluster.Embedding(9, 3, name="a")(4))
    assert not np.array_equal(embed(4), cluster.Embedding(5, 3, name="b")(4))
    with pytest.raises(ValueError, match="--servers"):
        cluster.Embedding(10**12, 3, name="huge")


def test_bad_arguments_are_refused_outside_a_job_too():
    optimizer = plait.optim.SGD([plait.Parameter([1])])
    with pytest.raises(ValueError, match="'mean' or 'sum', got 'max'"):
        plait.distribute(optimizer, reduce="max")
    with pytest.raises(ValueError, match="'mpi' or 'pserver', got 'nccl'"):
        plait.distribute(optimizer, via="nccl")
    with pytest.raises(TypeError, match="expected an optimizer"):
        plait.distribute(plait.nn.Linear(1, 1))
    with pytest.raises(ValueError, match="DyNet's rules"):
        plait.distribute(dy.AdamTrainer(dy.ParameterCollection()), via="pserver")
    with pytest.raises(TypeError, match="expected a list of batches"):
        cluster.shard(3)


@pytest.mark.parametrize(
    ("launcher", "variable"),
    [("srun", "SLURM_STEP_NUM_TASKS"), ("mpirun", "OMPI_COMM_WORLD_SIZE"), ("mpiexec", "PMI_SIZE")],
)
def test_a_script_under_another_launcher_does_not_train_alone(monkeypatch, launcher, variable):
    monkeypatch.setenv(variable, "3")
    for call in [
        lambda: plait.distribute(plait.optim.SGD([plait.Parameter([1])])),
        lambda: cluster.shard([]),
        lambda: cluster.gather(0),
        cluster.rank,
        cluster.size,
    ]:
        with pytest.raises(RuntimeError, match=f"in place of {launcher}, .* -u {variable}"):
            call()

"""Flags, `dynet_config`, `install`, `python -m plait.dynet`, and two packages run untouched."""

import importlib.util
import pickle
import subprocess
import sys
from pathlib import Path

import pytest
from dynet_oracle import assert_same

REPORT = """
pc = dy.ParameterCollection()
print(dy.__name__, pc.get_weight_decay(), pc.add_parameters(1).value())
"""


def python(*arguments, folder=None):
    return subprocess.run([sys.executable, *arguments], capture_output=True, text=True, cwd=folder)


def output(*arguments, folder=None):
    finished = python(*arguments, folder=folder)
    assert finished.returncode == 0, finished.stderr
    return finished.stdout


@pytest.fixture(scope="module")
def seeded():
    flags = ["--dynet_seed=3", "--dynet-weight-decay", "0.25", "--dynet-mem", "1,2,3,4", "--other"]
    report = output("-c", "import plait.dynet as dy" + REPORT, *flags)
    assert report.startswith("plait.dynet 0.25 ")
    return report


def test_install_lets_the_config_come_later(seeded):
    program = (
        "import plait.dynet; plait.dynet.install()\n"
        "import dynet_config; dynet_config.set(random_seed=3)\n"
        "import dynet as dy, _dynet; assert dy is _dynet is plait.dynet"
    )
    assert output("-c", program + REPORT, "--dynet-weight-decay=0.25") == seeded


def test_setting_the_seed_keeps_the_command_lines_flags(seeded):
    program = "import plait.dynet_config as c; c.set(random_seed=3); import plait.dynet as dy"
    assert output("-c", program + REPORT, "--dynet-weight-decay", "0.25") == seeded


@pytest.mark.parametrize("how", [["app/main.py"], ["-m", "app.main"]])
def test_a_program_runs_untouched(seeded, tmp_path, how):
    (tmp_path / "app").mkdir()
    (tmp_path / "app/settings.py").write_text("SEED = 3")
    (tmp_path / "app/main.py").write_text(
        f"import sys, _dynet as dy, {'app.' * (len(how) - 1)}settings as settings\n"
        "assert __name__ == '__main__' and sys.argv[1:] == ['-m', '0.25']\n"
        "params = dy.DynetParams()\n"
        "params.set_random_seed(settings.SEED)\n"
        "params.set_weight_decay(float(sys.argv[2]))\n"
        "params.init()" + REPORT
    )
    assert output("-m", "plait.dynet", *how, "-m", "0.25", folder=tmp_path) == seeded


SEEN = """
import atexit, sys
atexit.register(lambda: print("at exit", sys.modules["__main__"].__dict__.get("marker")))
marker = sorted(globals()), globals().get("__file__"), type(__loader__), type(__builtins__)
print(__name__, sys.argv, sys.path[0], sys.flags.optimize, sys.warnoptions, "numpy" in sys.modules)
raise KeyError("from the script")
"""


@pytest.mark.parametrize("how", [["main.py"], ["-m", "main"], ["-c", SEEN], ["absent.py"]])
def test_a_script_sees_what_it_sees_under_python(tmp_path, how):
    (tmp_path / "main.py").write_text(SEEN)
    plain, launched = (
        python("-O", "-W", "ignore", *launcher, *how, "--dynet-seed", "x", folder=tmp_path)
        for launcher in ([], ["-m", "plait.dynet"])
    )
    assert (launched.returncode, launched.stdout) == (plain.returncode, plain.stdout)
    assert launched.stderr == plain.stderr != ""


@pytest.mark.parametrize("launcher", [["-m", "plait.dynet"], ["-Im", "plait.dynet"]])
def test_spawned_workers_get_plait_too(tmp_path, launcher):
    (tmp_path / "main.py").write_text(
        "import multiprocessing, dynet\n"
        "def name(): print(dynet.__name__, flush=True)\n"
        "if __name__ == '__main__':\n"
        "    worker = multiprocessing.get_context('spawn').Process(target=name)\n"
        "    worker.start(), worker.join()\n"
    )
    assert output(*launcher, "main.py", folder=tmp_path) == "plait.dynet\n"


SHARED = """
import multiprocessing, numpy as np, plait.dynet_config as config
config.set(shared_parameters=True)
import plait.dynet as dy
pc = dy.ParameterCollection()
w, table = pc.add_parameters((40, 40), 0.0), pc.add_lookup_parameters((3, 40), 0.0)
w.set_value(np.ones((40, 40)))
trainer = dy.SimpleSGDTrainer(pc, 1.0)
trainer.set_clip_threshold(0)

def total():
    dy.renew_cg()
    return dy.sum_batches(dy.sum_elems(w * dy.ones(40, 8))).value() / 8 / 1600

def work():
    dy.renew_cg()
    (dy.sum_elems(w) + dy.sum_elems(table[1])).backward()
    trainer.update()
    table.init_row(2, [7] * 40)

assert [total() for _ in range(9)][-1] == 1  # Often enough for a packed copy to be worth keeping.
for _ in range(3):
    worker = multiprocessing.get_context("fork").Process(target=work)
    worker.start(), worker.join()
print(total(), table.as_array()[:, 0].tolist())
"""


def test_forked_workers_update_shared_parameters():
    assert output("-c", SHARED) == "-2.0 [0.0, -3.0, 7.0]\n"


@pytest.mark.parametrize(
    ("flags", "error"),
    [
        (["--dynet-gpus", "-1"], ValueError),
        (["--dynet-devices", "CPU,TPU:0"], ValueError),
        (["--dynet-seed"], ValueError),
        (["--dynet-seed", "lots"], ValueError),
        (["--dynet-weight-decay=2"], ValueError),
    ],
)
def test_a_bad_flag_is_named(monkeypatch, flags, error):
    import plait.dynet as dy

    monkeypatch.setattr(sys, "argv", ["program", *flags])
    with pytest.raises(error, match=flags[0].partition("=")[0]):
        dy.DynetParams().from_args()


@pytest.mark.parametrize(
    "flag",
    ["--dynet-mem 1G", "--dynet-autobatch True", "--dynet-seed None", "--dynet-weight_decay 9"],
)
def test_a_flag_that_dynet_lets_pass_is_let_pass(monkeypatch, flag):
    import plait.dynet as dy

    monkeypatch.setattr(sys, "argv", ["program", *flag.split()])
    (params := dy.DynetParams()).from_args()
    assert vars(params) == vars(dy.DynetParams())


DECAY = "; print(dy.ParameterCollection().get_weight_decay())"
PARAMS = "; p = dy.DynetParams(); p.set_weight_decay(0.5); p.init()"


@pytest.mark.parametrize(
    ("program", "flags", "decay"),
    [
        ("import _dynet as dy" + PARAMS, "--dynet-gpus 1 --dynet-seed mine", 0.5),
        (
            "import _dynet as dy, sys; sys.argv[2] = '0.25'; dy.init()",
            "--dynet-weight-decay x",
            0.25,
        ),
        ("import dynet as dy" + PARAMS, "--dynet-weight-decay 0.25", 0.25),
        ("import dynet_config as c; c.set(); import dynet as dy", "--dynet-seed mine", 0),
    ],
)
def test_flags_are_read_only_when_dynet_reads_them(program, flags, decay):
    assert float(output("-m", "plait.dynet", "-c", program + DECAY, *flags.split())) == decay


def test_without_a_gpu_a_flag_is_refused_and_a_call_only_warns(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    refused = python("-c", "import plait.dynet", "--dynet-gpu")
    assert "RuntimeError: [dynet]" in refused.stderr
    source = "import dynet_config as c; c.set_gpu(); import dynet as d; print(d.ones(1).value())"
    warned = python("-m", "plait.dynet", "-c", source)
    assert warned.stdout == "1.0\n"
    assert "the program runs on the CPU" in warned.stderr


NAGISA = """
import dynet, nagisa, nagisa.model, numpy as np, os
assert dynet.__name__ == "plait.dynet"
data, tagger = os.path.dirname(nagisa.__file__) + "/data/", nagisa.tagger

shipped = nagisa.model.Model(tagger._hp, data + "nagisa_v001.model")
features = nagisa.utils.feature_extraction(
    "Pythonで簡単に使えるツールです", tagger._uni2id, tagger._bi2id, tagger._word2id, 3
)
ours = [scores.npvalue() for scores in shipped.encode_ws(features)]
np.testing.assert_allclose(ours, tagger._model.encode_ws(features), atol=1e-4)

train, dev, test = (f"{data}sample_datasets/sample.{part}" for part in ("train", "dev", "test"))
nagisa.fit(train, dev, test, "model", epoch=5, decay=9)
"""


def test_nagisa_scores_as_its_numpy_model_does_and_learns(tmp_path):
    if importlib.util.find_spec("nagisa") is None:
        pytest.skip("needs nagisa: pip install nagisa")
    (tmp_path / "train_nagisa.py").write_text(NAGISA, "utf-8")
    finished = python("-m", "plait.dynet", "train_nagisa.py", folder=tmp_path)
    assert finished.returncode == 0, finished.stderr
    losses = [float(line.split("\t")[2]) for line in finished.stderr.splitlines()[-5:]]
    assert losses[-1] < 0.8 * losses[0]


@pytest.mark.usefixtures("oracle")
def test_the_layers_of_dynn_train_as_they_do_on_dynet(tmp_path):
    if importlib.util.find_spec("dynn") is None:
        pytest.skip("needs dynn: pip install --no-deps dynn")
    program = Path(__file__).with_name("dynn_layers.py")
    ours, theirs = tmp_path / "plait.pickle", tmp_path / "dynet.pickle"
    output("-m", "plait.dynet", program, ours)
    output(program, theirs)
    assert_same(pickle.loads(ours.read_bytes()), pickle.loads(theirs.read_bytes()), 2e-4)

"""Flags, `dynet_config`, `install`, `python -m plait.dynet`, and a package run untouched."""

import importlib.util
import subprocess
import sys

import pytest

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


def test_a_missing_script_is_explained():
    finished = python("-m", "plait.dynet", "no such script.py")
    assert (finished.returncode, "does not exist" in finished.stderr) == (1, True)


@pytest.mark.parametrize(
    ("flags", "error"),
    [
        (["--dynet-gpus", "0"], RuntimeError),
        (["--dynet-devices", "CPU,GPU:0"], RuntimeError),
        (["--dynet-seed"], ValueError),
        (["--dynet-mem", "lots"], ValueError),
        (["--dynet-weight-decay=2"], ValueError),
    ],
)
def test_a_bad_flag_is_named(monkeypatch, flags, error):
    import plait.dynet as dy

    monkeypatch.setattr(sys, "argv", ["program", *flags])
    with pytest.raises(error, match=flags[0].partition("=")[0]):
        dy.DynetParams().from_args()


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

import subprocess
import sys

import pytest
from shared_folder import ROOT, public_data


def figures(script, *arguments):
    command = [sys.executable, ROOT / "examples" / script, *arguments]
    lines = subprocess.check_output(command, text=True).splitlines()
    return [float(line.split()[-1]) for line in lines]


def test_the_recommender_beats_each_films_mean():
    ours, baseline = figures("pserver_recommender.py", public_data("ratings/ratings.csv"))
    assert ours < baseline - 0.05


def test_a_pytorch_model_learns():
    pytest.importorskip("torch")
    assert min(figures("pserver_torch.py")) > 0.95

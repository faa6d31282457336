import re
import runpy
import subprocess
import sys

from shared_folder import ROOT

import plait


def run(name, *arguments):
    command = [sys.executable, "-X", "utf8", ROOT / "examples" / name, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, encoding="utf-8")


def test_the_language_model_beats_a_uniform_guess_at_library_names():
    figure, *written = run("speller.py", "--steps", 40).stdout.splitlines()
    assert float(figure.split()[0]) < 4.2  # A uniform guess takes 4.8 bits.
    assert len(set(written)) > 5 and all(re.fullmatch("[a-z_]*", name) for name in written)


def test_the_language_model_writes_what_a_file_taught_it(tmp_path):
    path = tmp_path / "text"
    path.write_text("café $1\n\nthé $2\n" * 10, encoding="utf-8-sig", newline="\r\n")
    _, *written = run("speller.py", path, "--steps", 80).stdout.splitlines()
    assert written.count("café $1") + written.count("thé $2") >= 9
    path.write_text("\n")
    assert "expected at least two lines" in run("speller.py", path).stderr


def test_the_decoder_learns_dates():
    output = run("beam_search.py", "--steps", 300).stdout
    assert float(re.search(r"([\d.]+)% of 200", output)[1]) > 90


def test_a_beam_finds_what_a_greedy_search_misses():
    plait.seed(0)
    model = runpy.run_path(ROOT / "examples/beam_search.py")["Translator"](8)
    optimizer = plait.optim.Adam(model.parameters(), lr=0.03)
    targets = ["12", "13", "14", "567", "567"]  # The likeliest has the less likely first letter.
    for _ in range(100):
        with plait.Graph():
            optimizer.step(plait.grad(plait.add_n([model.loss("a", t) for t in targets])))
    greedy, *wider = plait.map(lambda beam: model.search("a", beam), [1, 2, 50])
    assert greedy in targets[:3] and wider == ["567", "567"]

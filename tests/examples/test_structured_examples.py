import itertools
import re
import runpy
import sys

import numpy as np
import pytest
from shared_folder import ROOT, public_data

import plait


def load(name):
    return runpy.run_path(ROOT / "examples" / name)


def run(name, *arguments, monkeypatch):
    monkeypatch.setattr(sys, "argv", [name, *map(str, arguments)])
    load(name)["main"]()


def is_tree(heads):
    ends = np.array([0, *heads])
    for _ in heads:
        ends = ends[ends]
    return heads.count(0) == 1 and not ends.any()


def test_decoding_finds_the_best_tree_with_one_root():
    best_tree, random = load("biaffine_parser.py")["best_tree"], np.random.default_rng(0)
    for length in range(1, 6):
        trees = [*filter(is_tree, itertools.product(range(length + 1), repeat=length))]
        for _ in range(40):
            scores = random.integers(-5, 5, (length, length + 1))  # Many are tied.
            heads = best_tree(scores)
            assert is_tree(heads)
            assert scores[range(length), heads].sum() == scores[range(length), trees].sum(1).max()


def test_the_parser_learns_a_small_treebank(tmp_path, monkeypatch, capsys):
    words = [("The", "DET", 2, "det"), ("cat", "NOUN", 3, "nsubj"), ("sat", "VERB", 0, "root")]
    lines = [
        f"{at}\t{form}\t_\t{tag}\t_\t_\t{head}\t{label}\t_\t_\n"
        for at, (form, tag, head, label) in enumerate(words, start=1)
    ]
    path = tmp_path / "treebank.conllu"
    path.write_text(("".join(lines) + "\n1\tGo\t_\tVERB\t_\t_\t0\troot\t_\t_\n\n") * 4)
    run("biaffine_parser.py", path, path, "--epochs", 20, monkeypatch=monkeypatch)
    assert "epoch 20: UAS 100.0, LAS 100.0" in capsys.readouterr().out
    path.write_text(lines[0])
    with pytest.raises(SystemExit, match="line 1: expected a head, got '2'"):
        run("biaffine_parser.py", path, path, monkeypatch=monkeypatch)


def test_the_force_field_learns_forces(monkeypatch, capsys):
    run("forces.py", "--steps", 60, monkeypatch=monkeypatch)
    error, guessing = map(float, re.findall(r"\d+\.\d+", capsys.readouterr().out))
    assert error < 0.6 * guessing


@pytest.fixture
def rdkit():
    pytest.importorskip("rdkit", reason="needs RDKit")


def test_molecules_of_any_size_batch(rdkit):
    example = load("molecules.py")
    smiles = ["C", "[Na+].[Cl-]", "c1ccccc1O", *("C" * n + "=O" for n in range(1, 30))]
    molecules = [example["as_molecule"](each, 0.0) for each in smiles]
    model = example["Network"](features=molecules[0].atoms.shape[1])
    with plait.Graph() as graph:
        assert np.isfinite(plait.add_n([model.loss(each) for each in molecules]).item())
    assert graph.stats().kernel_calls < 60


def test_a_bad_molecule_names_its_line(rdkit, tmp_path, monkeypatch):
    path = tmp_path / "molecules.csv"
    path.write_text("SMILES,y\r\nCC,1\r\nC(,2\r\n", encoding="utf-8-sig")
    with pytest.raises(SystemExit, match="line 3: expected SMILES"):
        run("molecules.py", path, "--column", "y", monkeypatch=monkeypatch)


def test_the_network_learns_solubility(rdkit, monkeypatch, capsys):
    path = public_data("esol/delaney-processed.csv")
    run("molecules.py", path, "--epochs", 8, monkeypatch=monkeypatch)
    error, guessing = map(float, re.findall(r"\d+\.\d+", capsys.readouterr().out))
    assert error < 0.6 * guessing

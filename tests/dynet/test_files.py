import sys
from pathlib import Path

import dynet_programs as programs
import numpy as np
import pytest
from dynet_oracle import assert_same
from typer.testing import CliRunner

import plait
import plait.dynet as dy
from plait.cli._app import app

DATA = Path(__file__).parent.parent / "data"


def test_files_go_both_ways(oracle, tmp_path):
    ours, theirs = tmp_path / "ours", tmp_path / "theirs"
    ours.mkdir()
    theirs.mkdir()
    programs.write_files(dy, ours)
    oracle.run(programs.write_files, theirs)
    for name in ("whole", "keyed", "objects.data"):
        assert (ours / name).read_bytes() == (theirs / name).read_bytes()
    wanted = oracle.run(programs.read_files, theirs)
    assert_same(programs.read_files(dy, theirs), wanted, 0)
    assert_same(oracle.run(programs.read_files, ours), wanted, 0)


def test_stored_files_that_dynet_wrote_load(pc):
    weight, table, builder = dy.load(DATA / "dynet-1", pc)
    assert weight.as_array().tolist() == [[0, 1, 2], [3, 4, 5]]
    assert table[1].value() == [0, 1]
    assert builder.spec == (1, 1, 1)


@pytest.fixture
def saved(pc, tmp_path):
    pc.parameters_from_numpy([[1.5, -2.0], [3e-20, 4e20]], "two words")
    pc.lookup_parameters_from_numpy([[5.0, 6.0], [7.0, 8.25]])
    pc.save(tmp_path / "model")
    return tmp_path / "model"


@pytest.mark.parametrize(
    "change",
    [
        lambda text: text.replace(b"\n", b"\r\n"),
        lambda text: text.replace(b" \n", b"\n"),
        lambda text: text.replace(b"\n#", b"\n\n#") + b"\n",
        lambda text: text.replace(b"%20", b" "),
        lambda text: text.replace(b"+1.50000000e+00", b"1.5"),
        lambda text: b"\xef\xbb\xbf" + text.rstrip(),
    ],
)
def test_a_file_as_editors_save_it_loads(pc, saved, change):
    wanted = programs.weights(pc)
    saved.write_bytes(change(saved.read_bytes()))
    for member in programs.members(pc):
        member.zero()
    pc.populate(saved)
    assert_same(programs.weights(pc), wanted, 0)
    assert pc.load_param(saved, "/two words").as_array()[0, 0] == 1.5


def test_a_file_cut_anywhere_is_refused_and_changes_nothing(pc, saved):
    whole = saved.read_bytes().rstrip()
    pc.parameters_list()[0].zero()
    for length in range(len(whole)):
        saved.write_bytes(whole[:length])
        with pytest.raises(RuntimeError, match="expected"):
            pc.populate(saved)
    assert not pc.parameters_list()[0].as_array().any()


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        (b"#Parameter# /p {99999,99999} 5 ZERO_GRAD\n1 2 \n", "promises"),
        (b"#Parameter# /p {2} 33 ZERO_GRAD\n1.5 2.", "cut off"),
        (b"#Parameter# /p {2} 7 ZERO_GRAD\n1 2 3 \n", "2 numbers for /p, got 3"),
        (b"#Parameter# /p {2} 7 ZERO_GRAD\n1,5 2 \n", "2 numbers"),
        (b"#Parameter# /p {1} 2 ZERO_GRAD\n \n", "1 numbers for /p, got 0"),
        (b"#Parameter# /p {1} 17 ZERO_GRAD\n,1.00000000e+00 \n", "1 numbers"),
        (b"#Parameter# /p {0,4000000000,4000000000} 1 ZERO_GRAD\n\n", "fits in memory"),
        (b"22 serialization::archive 12 1 0\n", "DyNet 1"),
        (b"\x16\0\0\0\0\0\0\0serialization::archive\x0c\0", "DyNet 1"),
        (b"\x00\xff" * 9, "a header"),
    ],
)
def test_a_damaged_file_is_explained(pc, tmp_path, text, complaint):
    (tmp_path / "model").write_bytes(text)
    with pytest.raises(RuntimeError, match=complaint):
        pc.load_param(tmp_path / "model", "/p")


def test_a_header_without_a_fifth_field_has_a_gradient(pc, tmp_path):
    (tmp_path / "model").write_text("#Parameter# /p {2} 10\n1 2 \n3 4 \n")
    p = pc.load_param(tmp_path / "model", "/p")
    assert (p.value(), p.grad_as_array().tolist()) == ([1, 2], [3, 4])


@pytest.mark.parametrize(
    "special", [[0, -0.0, 1.001953125, *10.0 ** np.arange(-45, 39)], [np.nan, np.inf, -np.inf]]
)
def test_every_float_round_trips(pc, tmp_path, special):
    values = np.random.default_rng(0).integers(2**32, size=20000, dtype=np.uint32).view(np.float32)
    values = np.concatenate([np.float32(special), values[np.isfinite(values)]])
    pc.parameters_from_numpy(values).save(tmp_path / "model", "/p")
    np.testing.assert_array_equal(pc.load_param(tmp_path / "model", "/p").as_array(), values)
    line = (tmp_path / "model").read_text().splitlines()[1]
    assert line.split() == [f"{value:+.8e}" for value in values.tolist()]


def test_an_unwritable_path_raises(pc, tmp_path):
    with pytest.raises(FileNotFoundError):
        pc.save(tmp_path / "no folder" / "model")


def test_layer_norms_and_clashing_names_are_saved(tmp_path):
    x, other = programs.Inputs(dy), dy.ParameterCollection()
    objects = [x.pc.add_parameters(1), dy.LSTMBuilder(1, 2, 3, x.pc, True)]
    x.randomise()
    dy.save(tmp_path / "model", [*objects, other.add_parameters(1, 7)])
    p, builder, q = dy.load(tmp_path / "model", dy.ParameterCollection())
    assert (p.value(), q.value()) == (objects[0].value(), 7)
    first, second = (b.initial_state().add_input(dy.ones(2)) for b in (builder, objects[1]))
    assert first.output().value() == second.output().value()


class Layer:
    made = 0

    def __init__(self, size, model):
        Layer.made += 1
        self.spec, self.model = size, model.add_subcollection("layer")
        self.weight = self.model.add_parameters(size)

    @staticmethod
    def from_spec(spec, model):
        return Layer(spec, model)

    def param_collection(self):
        return self.model


def test_a_users_class_is_rebuilt(pc, tmp_path):
    layer = Layer(3, pc)
    dy.save(tmp_path / "model", [layer])
    (loaded,) = dy.load_generator(tmp_path / "model", dy.ParameterCollection())
    assert loaded.weight.value() == layer.weight.value()


@pytest.mark.parametrize(
    "meta",
    [
        "cos\nmkdir\n(V{marker}\ntR.",
        "cthis\ns\n.",
        "cpathlib\nPath\n.",
        "c{module}\nLayer\n(I1\nNtR.",
        "(I1\nNi{module}\nLayer\n.",
        "c{module}\nLayer\n(N(Vmade\nI-1\ndtb.",
        "(I1\nI2\nt.",
        "(VParameters\n",
    ],
)
def test_a_meta_file_can_call_and_import_nothing(pc, tmp_path, meta):
    marker, made = tmp_path / "marker", Layer.made
    (tmp_path / "model.meta").write_text(meta.format(marker=marker, module=Layer.__module__))
    with pytest.raises(RuntimeError, match=r"\[load\] expected"):
        dy.load(tmp_path / "model", pc)
    assert (marker.exists(), "this" in sys.modules, Layer.made) == (False, False, made)


def test_dynets_own_spelling_of_nan_and_infinity_loads(pc, tmp_path):
    (tmp_path / "model").write_text(
        "#Parameter# /_0 {3} 98 FULL_GRAD\n+inf -inf +nan \n-nan -nan -nan \n"
    )
    weight = pc.add_parameters(3)
    with pytest.warns(UserWarning, match="gradient of /_0"):
        pc.populate(tmp_path / "model")
    np.testing.assert_array_equal(weight.as_array(), [np.inf, -np.inf, np.nan])
    assert not weight.grad_as_array().any()


def convert(*arguments):
    return CliRunner().invoke(app, ["convert", *map(str, arguments)])


@pytest.mark.parametrize("name", ["whole", "keyed"])
def test_conversion_there_and_back_loses_nothing(tmp_path, name):
    programs.write_files(dy, tmp_path)
    assert convert(tmp_path / name, tmp_path / "model.safetensors").exit_code == 0
    assert convert(tmp_path / "model.safetensors", tmp_path / "back").exit_code == 0
    assert (tmp_path / "back").read_bytes() == (tmp_path / name).read_bytes()


def test_a_stored_conversion_still_converts(tmp_path):
    assert convert(DATA / "dynet-1.safetensors", tmp_path / "back").exit_code == 0
    assert (tmp_path / "back").read_bytes() == (DATA / "dynet-1.data").read_bytes()


def test_a_plait_model_converts(pc, tmp_path):
    embedding = plait.nn.Embedding(4, 2)
    plait.save(embedding, tmp_path / "model.safetensors")
    convert(tmp_path / "model.safetensors", tmp_path / "text", "--table", "weight")
    table = pc.load_lookup_param(tmp_path / "text", "/weight")
    np.testing.assert_array_equal(table.as_array(), embedding.weight.numpy())


def test_conversion_explains_bad_input(tmp_path):
    (tmp_path / "text").write_text("hello\n")
    result = convert(tmp_path / "text", tmp_path / "model.safetensors")
    assert (result.exit_code, "line 1" in result.output) == (1, True)
    assert convert(tmp_path / "text", tmp_path / "other").exit_code == 2
    assert [path.name for path in tmp_path.iterdir()] == ["text"]

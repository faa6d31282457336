"""Programs and files from each release keep working. record.py makes a release's folder."""

import functools
import json
import operator
import pickle
import pkgutil
import runpy
from pathlib import Path

import pytest
from test_docs import run_program

HERE = Path(__file__).parent
RECORD = runpy.run_path(str(HERE / "record.py"))
RELEASES = sorted(path.parent for path in HERE.glob("*/surface.json"))
each_release = pytest.mark.parametrize("release", RELEASES, ids=operator.attrgetter("name"))


def read_json(path):
    return json.loads(path.read_text(encoding="utf-8"))


def short_name(value):
    return value.relative_to(HERE).as_posix() if isinstance(value, Path) else None


# The defaults that have changed on purpose. The changelog gives each one's upgrade step.
CHANGED_DEFAULTS = {
    "plait.Graph": "train",
    "plait.distribute": "via",
    "plait.cluster.distribute": "via",
}
# The upgrade steps for the programs that have been broken on purpose, as the changelog gives them.
UPGRADES = {"memory_page.py": ("Graph(pool=pool", ", passes=False")}


def accepts_old_calls(old, new):
    if old is None or new is None:
        return True
    order, new_order = old.get("order", []), new.get("order", [])
    if order and all(name.startswith("_") for name in order):
        return True  # Only plait itself makes such objects.
    return (
        new_order[: len(order)] == order
        and {*old.get("keywords", [])} <= {*new_order, *new.get("keywords", [])}
        and {*new.get("required", [])} <= {*old.get("required", [])}
        and old.get("defaults", {}).items() <= new.get("defaults", {}).items()
    )


@pytest.mark.parametrize(
    ("new", "accepted"),
    [
        (lambda a, b=1, extra=0, *, c=2: None, True),
        (lambda a, b=1, c=2: None, True),
        (lambda a, extra=0, b=1, *, c=2: None, False),
        (lambda a, b=5, *, c=2: None, False),
        (lambda a, b=1, *, renamed=2: None, False),
        (lambda a, b=1, *, c=2, extra: None, False),
    ],
)
def test_the_check_of_arguments(new, accepted):
    arguments = RECORD["arguments"]
    assert accepts_old_calls(arguments(lambda a, b=1, *, c=2: None), arguments(new)) == accepted


@each_release
def test_names_arguments_and_flags_remain(release):
    then, now = read_json(release / "surface.json"), RECORD["surface"]()
    assert [path for path in then if path not in now] == []
    changelog = (HERE.parents[1] / "CHANGELOG.md").read_text(encoding="utf-8")
    for path, argument in CHANGED_DEFAULTS.items():
        assert f"`{path}`" in changelog and f"`{argument}=" in changelog
        then[path]["defaults"].pop(argument)
    assert [path for path in then if not accepts_old_calls(then[path], now[path])] == []


@each_release
def test_pickled_functions_and_classes_load(release):
    pickles = pickle.loads((release / "stored/names.pickle").read_bytes())
    assert pickles
    for path, data in pickles.items():
        assert pickle.loads(data) is pkgutil.resolve_name(path)


@functools.cache
def cases_of(release):
    return runpy.run_path(str(release / "stored.py"))["CASES"]


def flattened(value):
    is_list = isinstance(value, list | tuple)
    return [leaf for part in value for leaf in flattened(part)] if is_list else [value]


@pytest.mark.parametrize(
    ("release", "case"),
    [(release, case) for release in RELEASES for case in read_json(release / "expected.json")],
    ids=short_name,
)
def test_stored_data_gives_the_same_results(release, case):
    if "encoder" in case:
        pytest.importorskip("tokenizers")
    expected = flattened(read_json(release / "expected.json")[case])
    # Kernels differ in rounding between processors, and a few steps of training magnify that.
    assert flattened(cases_of(release)[case]()) == pytest.approx(expected, abs=2e-5)


@pytest.mark.parametrize("program", sorted(HERE.glob("*/manual/*.py")), ids=short_name)
def test_the_programs_of_the_manual_run(program, tmp_path):
    source = program.read_text(encoding="utf-8")
    if program.name in UPGRADES:
        place, added = UPGRADES[program.name]
        source = source.replace(place, place + added)
    run_program(source, program.name, tmp_path)

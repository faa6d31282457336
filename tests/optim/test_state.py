"""An optimizer's state goes back to the parameters that it came from, or is refused."""

import numpy as np
import pytest
from shared_folder import ROOT

import plait
from plait import nn, optim


class Heads(nn.Module):
    def __init__(self, tasks):
        self.heads = {task: plait.Parameter([0.0]) for task in tasks}


def step(optimizer, heads):
    """Adam moves both by the same amount, so only their states tell them apart."""
    optimizer.step(plait.Gradients({heads["pos"]: [64.0], heads["ner"]: [1.0]}))


def mean_of(optimizer, parameter):
    index = [p is parameter for p in optimizer.parameters].index(True)
    return optimizer.state_dict()[f"{index}.mean"].item()


@pytest.mark.parametrize("how", ["one file", "one file, unnamed", "two files", "state_dict"])
def test_the_state_follows_its_parameter_into_another_order(how, tmp_path):
    runs = []
    for tasks in [("pos", "ner"), ("ner", "pos")]:
        model = Heads(tasks)
        parameters = list(model.heads.values()) if "unnamed" in how else model.parameters()
        runs.append({"model": model, "optimizer": optim.Adam(parameters)})
    first, second = runs
    step(first["optimizer"], first["model"].heads)
    if how == "state_dict":
        second["optimizer"].load_state_dict(first["optimizer"].state_dict())
    for keys in {"state_dict": [], "two files": [["optimizer"], ["model"]]}.get(how, [first]):
        plait.save({key: first[key] for key in keys}, tmp_path / "file")
        plait.load({key: second[key] for key in keys}, tmp_path / "file")
    assert mean_of(second["optimizer"], second["model"].heads["pos"]) == pytest.approx(6.4)


def test_parameters_without_names_are_recognised_by_their_weights():
    a, b = plait.Parameter([1.0]), plait.Parameter([2.0])
    first, second = optim.Adam([a, b]), optim.Adam([b, a])
    step(first, {"pos": a, "ner": b})
    second.load_state_dict(first.state_dict())
    assert mean_of(second, a) == pytest.approx(6.4)


def test_the_state_of_other_parameters_is_refused(tmp_path):
    model = Heads(["pos", "ner"])
    plait.save({"model": model, "adam": optim.Adam([model.heads["pos"]])}, tmp_path / "file")
    with pytest.raises(ValueError, match=r"got that of model\.heads\.pos"):
        plait.load({"model": model, "adam": optim.Adam([model.heads["ner"]])}, tmp_path / "file")
    other = Heads(["a", "b"])
    other.heads["a"].assign([5])
    state = optim.Adam(model.parameters()).state_dict()
    with pytest.raises(ValueError, match=r"expected the state of heads\.a, got that of heads\.pos"):
        optim.Adam(other.parameters()).load_state_dict(state)


def test_the_state_of_another_rule_is_refused():
    weights = [plait.Parameter(1)]
    with pytest.raises(ValueError, match="expected the state of AdamW, got that of Adam"):
        optim.AdamW(weights).load_state_dict(optim.Adam(weights).state_dict())


@pytest.mark.parametrize("setting", [{"betas": (0.5, 0.6)}, {"weight_decay": 9}, {"clip": 0.01}])
def test_settings_that_were_not_given_are_restored(setting):
    def after_two_steps(settings, load=None):
        w = plait.Parameter(1)
        optimizer = optim.Adam([w], eps=1, **settings)
        if load is not None:
            optimizer.load_state_dict(optim.Adam([w], eps=1, **setting).state_dict(), **load)
        for gradient in (1, -3):
            optimizer.step(plait.Gradients({w: gradient}))
        return w.item()

    assert after_two_steps({}, load={}) == after_two_steps(setting) != after_two_steps({})
    assert after_two_steps({}, load={"strict": False}) == after_two_steps({})


def test_a_given_setting_is_replaced_only_by_one_that_training_changed():
    def made(clip=1, decay=0.1):
        return optim.SGD([{"params": plait.Parameter(1), "weight_decay": decay}], clip=clip)

    saved, resumed = made(), made()
    for other, complaint in (made(clip=2), "1.0 as clip"), (made(decay=0), "0.1 as a group's"):
        with pytest.raises(ValueError, match=f"{complaint}.*strict=False"):
            other.load_state_dict(saved.state_dict())
    saved.clip, saved.groups[0].weight_decay = 3, 0.3
    resumed.load_state_dict(saved.state_dict())
    assert (resumed.clip, resumed.groups[0].weight_decay) == (3, 0.3)


def test_adam_corrects_by_each_parameters_own_steps_even_after_a_load():
    early, late = plait.Parameter(0), plait.Parameter(0)
    first, second = (optim.Adam([early, late], lr=0.01) for _ in range(2))
    for _ in range(300):
        first.step(plait.Gradients({early: 1}))
    for optimizer in (first, second):
        optimizer.load_state_dict(first.state_dict())
        for _ in range(10):
            optimizer.step(plait.Gradients({early: 1, late: 1}))
    assert late.item() == pytest.approx(-0.2, rel=1e-4)


def format_2_run():
    model = nn.Module()
    model.embed, model.head = nn.Embedding(2, 3), nn.Linear(2, 3)
    model.again = model.embed
    groups = [{"params": model.head.bias, "lr": 0.25}, model.head.weight, model.embed.weight]
    return {"model": model, "optimizer": optim.Adam(groups, lr=0.5), "words": None}


def test_format_2_still_loads():
    """The file holds zeros after one step on gradients of 1, with the embedding frozen."""
    run = format_2_run()
    plait.load(run, ROOT / "tests/data/checkpoint-2.safetensors")
    model = run["model"]
    run["optimizer"].step(plait.Gradients({w: np.ones(w.shape) for w in model.parameters()}))
    values = [float(np.mean(parameter.numpy())) for parameter in model.parameters()]
    assert values == pytest.approx([0, -1, -0.5], abs=1e-5)
    assert run["words"] == {"née": 0, 1: ("a", None)}


def test_a_state_from_before_frozen_tables_were_parameters_still_loads():
    """Release 2c0cf9d wrote the file after one step."""
    model = nn.Module()
    model.e, model.l = nn.Embedding.from_vectors(np.ones((3, 3)), freeze=True), nn.Linear(3, 3)
    optimizer = optim.Adam(model.parameters())
    plait.load({"m": model, "o": optimizer}, ROOT / "tests/data/frozen-table-2.safetensors")
    assert np.array_equal(model.e.weight, np.eye(3)) and not model.e.weight.requires_grad
    optimizer.step(plait.Gradients({model.l.bias: np.zeros(3)}))
    assert optimizer.steps == 2 and model.l.bias.numpy().max() < -0.0015  # Momentum has moved it.

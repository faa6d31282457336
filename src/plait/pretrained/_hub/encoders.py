"""How each family of encoders names its settings and its weights."""

from pathlib import Path
from typing import Any, NamedTuple

from plait.pretrained._folder import read_json
from plait.pretrained._settings import ACTIVATIONS


class Family(NamedTuple):
    settings: dict[str, tuple[str, Any]]  # For each of ours: its key in config.json, and a default.
    layers: str  # What the names of its layers start with.
    parts: dict[str, str]  # Its name for each part of a TransformerEncoderLayer.


_BERT = Family(
    settings={
        "vocabulary": ("vocab_size", 30522),
        "width": ("hidden_size", 768),
        "layers": ("num_hidden_layers", 12),
        "heads": ("num_attention_heads", 12),
        "hidden": ("intermediate_size", 3072),
        "positions": ("max_position_embeddings", 512),
        "types": ("type_vocab_size", 2),
        "activation": ("hidden_act", "gelu"),
        "eps": ("layer_norm_eps", 1e-12),
        "dropout": ("hidden_dropout_prob", 0.1),
        "attention_dropout": ("attention_probs_dropout_prob", 0.1),
    },
    layers="encoder.layer",
    parts={
        "attention.query": "attention.self.query",
        "attention.key": "attention.self.key",
        "attention.value": "attention.self.value",
        "attention.output": "attention.output.dense",
        "attention_norm": "attention.output.LayerNorm",
        "expand": "intermediate.dense",
        "contract": "output.dense",
        "feedforward_norm": "output.LayerNorm",
    },
)
_ROBERTA = _BERT._replace(settings=_BERT.settings | {"padding_id": ("pad_token_id", 1)})
_DISTILBERT = Family(
    settings={
        "vocabulary": ("vocab_size", 30522),
        "width": ("dim", 768),
        "layers": ("n_layers", 6),
        "heads": ("n_heads", 12),
        "hidden": ("hidden_dim", 3072),
        "positions": ("max_position_embeddings", 512),
        "activation": ("activation", "gelu"),
        "dropout": ("dropout", 0.1),
        "attention_dropout": ("attention_dropout", 0.1),
    },
    layers="transformer.layer",
    parts={
        "attention.query": "attention.q_lin",
        "attention.key": "attention.k_lin",
        "attention.value": "attention.v_lin",
        "attention.output": "attention.out_lin",
        "attention_norm": "sa_layer_norm",
        "expand": "ffn.lin1",
        "contract": "ffn.lin2",
        "feedforward_norm": "output_layer_norm",
    },
)
_FAMILIES = {"bert": _BERT, "distilbert": _DISTILBERT, "roberta": _ROBERTA, "xlm-roberta": _ROBERTA}
_EMBEDDINGS = {
    "tokens": "embeddings.word_embeddings",
    "positions": "embeddings.position_embeddings",
    "types": "embeddings.token_type_embeddings",
    "norm": "embeddings.LayerNorm",
}
# Any other value of one of these makes another network than the family's usual one.
_USUAL = {
    "position_embedding_type": "absolute",
    "is_decoder": False,
    "add_cross_attention": False,
    "auto_map": None,  # The model brings code of its own.
    "quantization_config": None,
}


def read_config(folder: Path) -> tuple[Family, dict[str, Any]]:
    """The family, and those of the `Settings` that config.json gives."""
    path = folder / "config.json"
    if not path.is_file():
        raise FileNotFoundError(f"[pretrained] expected a config.json in {folder}")
    config = read_json(path)
    if (family := _FAMILIES.get(str(config.get("model_type")))) is None:
        raise ValueError(
            f"[pretrained] expected a model of type {', '.join(_FAMILIES)}, "
            f"got {config.get('model_type')!r} in {path}"
        )
    for key, usual in _USUAL.items():
        if (config.get(key) or usual) != usual:
            raise ValueError(
                f"[pretrained] expected a plain {config['model_type']} encoder, "
                f"got {key} = {config[key]!r} in {path}"
            )
    settings: dict[str, Any] = {"types": 0, "eps": 1e-12}
    for name, (key, default) in family.settings.items():
        settings[name] = value = config.get(key, default)
        if isinstance(default, str):
            wanted, fits = f"one of {', '.join(ACTIVATIONS)}", str(value) in ACTIVATIONS
        elif isinstance(default, int):
            wanted, fits = "a whole number", type(value) is int and value >= 0
        else:
            wanted, fits = "from 0 to 1", type(value) in (int, float) and 0 <= value <= 1
        if not fits:
            raise ValueError(f"[pretrained] expected {key} to be {wanted}, got {value!r} in {path}")
    # RoBERTa counts its positions from just after the id of its padding token.
    settings["first_position"] = settings.pop("padding_id", -1) + 1
    return family, settings


def stored_name(family: Family, name: str) -> str:
    """What the family calls one of an `Encoder`'s parameters."""
    part, _, kind = name.rpartition(".")
    if part in _EMBEDDINGS:
        return f"{_EMBEDDINGS[part]}.{kind}"
    _, number, part = part.split(".", 2)
    return f"{family.layers}.{number}.{family.parts[part]}.{kind}"

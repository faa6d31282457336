"""How each family of encoders names its settings, its weights and its heads."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from plait.pretrained._hub.folder import MOST_LAYERS, WIDEST_HEAD, Config
from plait.pretrained._hub.rotary import read_rotary
from plait.pretrained._hub.weights import Stored
from plait.pretrained._settings import ACTIVATIONS

# What the name of a model's class ends with, for each kind of head.
HEADS = {
    "text": "ForSequenceClassification",
    "tokens": "ForTokenClassification",
    "masked": "ForMaskedLM",
}


class Head(NamedTuple):
    """A family's names for the parts of a head. An empty one is a part that it lacks."""

    output: str = "classifier"
    dense: str = ""
    activation: str = ""  # After `dense`. By default it is that of the layers.
    norm: str = ""
    bias: str = ""  # That of a tied output, if it has a name of its own.
    dropout: tuple[str, float | None] = ("classifier_dropout", None)  # By default, the layers'.


class Family(NamedTuple):
    name: str  # What the names of its classes start with.
    prefix: str  # Of the encoder's weights, in a model with a head.
    # For each of our settings: its key in config.json, and the default. With a key of None, the
    # family always has that default.
    settings: dict[str, tuple[str | None, Any]]
    layers: str  # What the names of its layers start with.
    parts: dict[str, str]  # Its name for each of our layers.
    heads: dict[str, Head]


_EMBEDDINGS = {
    "tokens": "embeddings.word_embeddings",
    "positions": "embeddings.position_embeddings",
    "types": "embeddings.token_type_embeddings",
    "norm": "embeddings.LayerNorm",
}
_BERT = Family(
    name="Bert",
    prefix="bert",
    settings={
        "vocabulary": ("vocab_size", 30522),
        "width": ("hidden_size", 768),
        "layers": ("num_hidden_layers", 12),
        "heads": ("num_attention_heads", 12),
        "hidden": ("intermediate_size", 3072),
        "positions": ("max_position_embeddings", 512),
        "first_position": (None, 0),
        "types": ("type_vocab_size", 2),
        "activation": ("hidden_act", "gelu"),
        "eps": ("layer_norm_eps", 1e-12),
        "dropout": ("hidden_dropout_prob", 0.1),
        "attention_dropout": ("attention_probs_dropout_prob", 0.1),
    },
    layers="encoder.layer",
    parts=_EMBEDDINGS
    | {
        "attention.query": "attention.self.query",
        "attention.key": "attention.self.key",
        "attention.value": "attention.self.value",
        "attention.output": "attention.output.dense",
        "attention_norm": "attention.output.LayerNorm",
        "expand": "intermediate.dense",
        "contract": "output.dense",
        "feedforward_norm": "output.LayerNorm",
    },
    heads={
        "text": Head(dense="bert.pooler.dense", activation="tanh"),
        "tokens": Head(),
        "masked": Head(
            "cls.predictions.decoder",
            dense="cls.predictions.transform.dense",
            norm="cls.predictions.transform.LayerNorm",
            bias="cls.predictions.bias",
        ),
    },
)
_ROBERTA = _BERT._replace(
    name="Roberta",
    prefix="roberta",
    settings=_BERT.settings | {"vocabulary": ("vocab_size", 50265)},
    heads={
        "text": Head("classifier.out_proj", "classifier.dense", "tanh"),
        "tokens": Head(),
        "masked": Head(
            "lm_head.decoder", "lm_head.dense", "gelu", "lm_head.layer_norm", "lm_head.bias"
        ),
    },
)
_MPNET = _ROBERTA._replace(
    name="MPNet",
    prefix="mpnet",
    settings=_BERT.settings
    | {
        "vocabulary": ("vocab_size", 30527),
        "first_position": (None, 2),
        "types": (None, 0),
        "distance_buckets": ("relative_attention_num_buckets", 32),
    },
    parts=_BERT.parts
    | {
        f"attention.{name}": f"attention.attn.{name[0]}"
        for name in ("query", "key", "value", "output")
    }
    | {"attention_norm": "attention.LayerNorm", "distances": "encoder.relative_attention_bias"},
)
_DISTILBERT = Family(
    name="DistilBert",
    prefix="distilbert",
    settings={
        "vocabulary": ("vocab_size", 30522),
        "width": ("dim", 768),
        "layers": ("n_layers", 6),
        "heads": ("n_heads", 12),
        "hidden": ("hidden_dim", 3072),
        "positions": ("max_position_embeddings", 512),
        "first_position": (None, 0),
        "types": (None, 0),
        "activation": ("activation", "gelu"),
        "eps": (None, 1e-12),
        "dropout": ("dropout", 0.1),
        "attention_dropout": ("attention_dropout", 0.1),
    },
    layers="transformer.layer",
    parts=_EMBEDDINGS
    | {
        "attention.query": "attention.q_lin",
        "attention.key": "attention.k_lin",
        "attention.value": "attention.v_lin",
        "attention.output": "attention.out_lin",
        "attention_norm": "sa_layer_norm",
        "expand": "ffn.lin1",
        "contract": "ffn.lin2",
        "feedforward_norm": "output_layer_norm",
    },
    heads={
        "text": Head(
            dense="pre_classifier", activation="relu", dropout=("seq_classif_dropout", 0.2)
        ),
        "tokens": Head(),
        "masked": Head("vocab_projector", dense="vocab_transform", norm="vocab_layer_norm"),
    },
)
_MODERN_HEAD = Head(dense="head.dense", norm="head.norm", dropout=("classifier_dropout", 0.0))
_MODERNBERT = Family(
    name="ModernBert",
    prefix="model",
    settings=_BERT.settings
    | {
        "vocabulary": ("vocab_size", 50368),
        "layers": ("num_hidden_layers", 22),
        "hidden": ("intermediate_size", 1152),
        "positions": ("max_position_embeddings", 8192),
        "types": (None, 0),
        "activation": ("hidden_activation", "gelu"),
        "eps": ("norm_eps", 1e-5),
        "dropout": ("embedding_dropout", 0.0),
        "attention_dropout": ("attention_dropout", 0.0),
    },
    layers="layers",
    parts={
        "tokens": "embeddings.tok_embeddings",
        "norm": "embeddings.norm",
        "last_norm": "final_norm",
        "attention_norm": "attn_norm",
        "qkv": "attn.Wqkv",
        "output": "attn.Wo",
        "feedforward_norm": "mlp_norm",
        "expand": "mlp.Wi",
        "contract": "mlp.Wo",
    },
    heads={
        "text": _MODERN_HEAD,
        "tokens": _MODERN_HEAD,
        "masked": _MODERN_HEAD._replace(output="decoder"),
    },
)
FAMILIES = {
    "bert": _BERT,
    "distilbert": _DISTILBERT,
    "roberta": _ROBERTA,
    "xlm-roberta": _ROBERTA._replace(name="XLMRoberta", settings=_BERT.settings),
    "mpnet": _MPNET,
    "modernbert": _MODERNBERT,
}


def read_network(config: Config) -> dict[str, Any]:
    """Those of the `Settings` that config.json gives."""
    family = FAMILIES[config.text("model_type")]
    config.require_usual(
        {"position_embedding_type": "absolute", "is_decoder": False, "is_causal": False}
    )
    settings = config.table(family.settings, ACTIVATIONS)
    config.count(family.settings["layers"][0] or "", most=MOST_LAYERS)
    if settings["width"] % settings["heads"] or settings["width"] > WIDEST_HEAD * settings["heads"]:
        config.refuse(family.settings["heads"][0] or "", f"a divisor of {settings['width']}")
    if family.prefix == "roberta":  # It counts positions from just after its padding token's id.
        last = settings["positions"] - 4
        settings["first_position"] = config.count("pad_token_id", 1, 0, last) + 1
    if family is _MPNET:  # `transformers` uses 32 buckets, whatever the size of the table.
        config.count("relative_attention_num_buckets", least=32)
    if family is _MODERNBERT:
        settings["rotary"] = _rotary_layers(config, settings)
    return settings


def _rotary_layers(config: Config, settings: dict[str, Any]) -> dict[str, Any]:
    def rotation(kind: str, old_key: str, base: float) -> tuple[list[float], float]:
        rope = (
            config.section("rope_parameters").section(kind) | config.section("rope_scaling").values
        )
        base, width = (
            config.number(old_key, base, 1.001, 1e30),
            settings["width"] // settings["heads"],
        )
        return read_rotary(rope, width, settings["positions"], base)

    every = config.count("global_attn_every_n_layers", 3)
    slides = config.sliding_layers([number % every > 0 for number in range(settings["layers"])])
    window = config.count("local_attention", 128) // 2 + 1
    return {
        "windows": [window if it_slides else None for it_slides in slides],
        "whole": list(rotation("full_attention", "global_rope_theta", 160_000)),
        "windowed": list(rotation("sliding_attention", "local_rope_theta", 10_000)),
        "mlp_dropout": config.number("mlp_dropout", 0.0),
        **{key: config.flag(key) for key in ("attention_bias", "mlp_bias", "norm_bias")},
    }


def own_head(config: Config) -> str | None:
    """The kind of head that the checkpoint has."""
    names = [name.replace("PreTraining", "MaskedLM") for name in config.list("architectures", str)]
    return next((kind for kind, end in HEADS.items() for name in names if name.endswith(end)), None)


def read_labels(config: Config) -> list[str]:
    names = config.section("id2label")
    if not names.values:
        return [f"LABEL_{number}" for number in range(config.count("num_labels", 2, most=10**6))]
    if names.values.keys() != set(map(str, range(len(names.values)))):
        config.refuse("id2label", "a dict of labels by their numbers, from 0")
    return [str(names.values[str(number)]) for number in range(len(names.values))]


def read_head(config: Config, kind: str, labels: Sequence[str]) -> dict[str, Any]:
    """The fields of a `HeadSettings`."""
    family, network = FAMILIES[config.text("model_type")], read_network(config)
    head, is_masked = family.heads[kind], kind == "masked"
    key, rate = head.dropout
    settings = {
        "kind": kind,
        "labels": list(labels),
        "activation": head.dense and (head.activation or network["activation"]),
        "norm": bool(head.norm),
        "dropout": 0
        if is_masked
        else config.number(key, network["dropout"] if rate is None else rate),
        "tied": is_masked and config.flag("tie_word_embeddings", True),
    }
    if family is _MODERNBERT:
        settings |= {
            "activation": config.choice("classifier_activation", "gelu", ACTIVATIONS),
            "pooling": config.choice("classifier_pooling", "cls", ["cls", "mean"]),
            "dense_bias": config.flag("classifier_bias"),
            "bias": not is_masked or config.flag("decoder_bias", True),
        }
    return settings


def stored_as(kind: str, head_kind: str | None, name: str) -> Stored:
    """Where a checkpoint of the family has one of an `Encoder`'s parameters."""
    family, (*path, end) = FAMILIES[kind], name.split(".")
    prefix = f"{family.prefix}." if head_kind else ""
    match path:
        case ["layers", number, *part]:
            return Stored(
                [f"{prefix}{family.layers}.{number}.{family.parts['.'.join(part)]}.{end}"], True
            )
        case ["head", *part] if head_kind:
            head = family.heads[head_kind]
            layer = getattr(head, part[0]) if part else head.output
            return Stored([head.bias if head.bias and not part else f"{layer}.{end}"], True)
    return Stored([f"{prefix}{family.parts[path[0]]}.{end}"])

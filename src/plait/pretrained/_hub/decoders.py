"""How each family of decoders names its settings and its weights."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from plait.pretrained._hub.folder import MOST_LAYERS, WIDEST_HEAD, Config
from plait.pretrained._hub.rotary import read_rotary, rotary_section
from plait.pretrained._hub.weights import Stored
from plait.pretrained._settings import ACTIVATIONS


class Family(NamedTuple):
    # For each setting of the `Architecture`: its key in config.json, and the default. With a key
    # of None, the family always has that default.
    settings: dict[str, tuple[str | None, Any]]
    layers: str  # What the names of its layers start with.
    parts: dict[str, str]  # Its names for each of our layers. Several are joined into one.
    transposed: bool = True  # Whether a layer's matrices have their outputs first.


_GPT2 = Family(
    settings={
        "vocabulary": ("vocab_size", 50257),
        "context": ("n_positions", 1024),
        "width": ("n_embd", 768),
        "layers": ("n_layer", 12),
        "heads": ("n_head", 12),
        "hidden": ("n_inner", None),
        "eps": ("layer_norm_epsilon", 1e-5),
        "activation": ("activation_function", "gelu_new"),
        "tied": ("tie_word_embeddings", True),
        "norm": (None, "layer"),
        "gated": (None, False),
        **dict.fromkeys(["qkv_bias", "output_bias", "feedforward_bias"], (None, True)),
    },
    layers="transformer.h",
    parts={
        "tokens": "transformer.wte",
        "positions": "transformer.wpe",
        "norm": "transformer.ln_f",
        "attention_norm": "ln_1",
        "qkv": "attn.c_attn",
        "output": "attn.c_proj",
        "feedforward_norm": "ln_2",
        "expand": "mlp.c_fc",
        "contract": "mlp.c_proj",
    },
    transposed=False,
)
_LLAMA = Family(
    settings={
        "vocabulary": ("vocab_size", 32000),
        "context": ("max_position_embeddings", 2048),
        "width": ("hidden_size", 4096),
        "layers": ("num_hidden_layers", 32),
        "heads": ("num_attention_heads", 32),
        "key_heads": ("num_key_value_heads", None),
        "head_width": ("head_dim", None),
        "hidden": ("intermediate_size", 11008),
        "eps": ("rms_norm_eps", 1e-6),
        "activation": ("hidden_act", "silu"),
        "tied": ("tie_word_embeddings", False),
        "norm": (None, "rms"),
        "gated": (None, True),
        "qkv_bias": ("attention_bias", False),
        "output_bias": ("attention_bias", False),
        "feedforward_bias": ("mlp_bias", False),
    },
    layers="model.layers",
    parts={
        "tokens": "model.embed_tokens",
        "norm": "model.norm",
        "attention_norm": "input_layernorm",
        "qkv": "self_attn.q_proj self_attn.k_proj self_attn.v_proj",
        "query_norm": "self_attn.q_norm",
        "key_norm": "self_attn.k_norm",
        "output": "self_attn.o_proj",
        "feedforward_norm": "post_attention_layernorm",
        "gate": "mlp.gate_proj",
        "expand": "mlp.up_proj",
        "contract": "mlp.down_proj",
    },
)


def _like(family: Family, **settings: tuple[str | None, Any]) -> Family:
    return family._replace(settings=family.settings | settings)


_MISTRAL = _like(
    _LLAMA,
    context=("max_position_embeddings", 131072),
    key_heads=("num_key_value_heads", 8),
    hidden=("intermediate_size", 14336),
    **dict.fromkeys(["qkv_bias", "output_bias", "feedforward_bias"], (None, False)),
)
_QWEN2 = _like(
    _MISTRAL,
    vocabulary=("vocab_size", 151936),
    context=("max_position_embeddings", 32768),
    key_heads=("num_key_value_heads", 32),
    hidden=("intermediate_size", 22016),
    qkv_bias=(None, True),
)
_QWEN3 = _like(
    _QWEN2,
    head_width=("head_dim", 128),
    qkv_bias=("attention_bias", False),
    output_bias=("attention_bias", False),
    query_key_norm=(None, True),
)
FAMILIES = {"gpt2": _GPT2, "llama": _LLAMA, "mistral": _MISTRAL, "qwen2": _QWEN2, "qwen3": _QWEN3}
# GPT-2's files may use Llama's keys for these.
_GPT2_ALIASES = {
    "max_position_embeddings": "n_positions",
    "hidden_size": "n_embd",
    "num_hidden_layers": "n_layer",
    "num_attention_heads": "n_head",
}


def read_network(config: Config) -> dict[str, Any]:
    """The fields of an `Architecture`, with the activation's name in the place of the function."""
    kind = config.text("model_type")
    config.require_usual({"is_causal": True, "rope_interleaved": False})
    for name in config.list("architectures", str):
        if "For" in name and not name.endswith("ForCausalLM"):
            config.refuse("architectures", "a language model")
    if kind == "gpt2":
        config |= {key: config.values[k] for k, key in _GPT2_ALIASES.items() if k in config.values}
    form = config.table(FAMILIES[kind].settings, ACTIVATIONS)
    if config.values.get("num_key_value_heads", ...) is None or not form.get("key_heads"):
        form["key_heads"] = form["heads"]
    form["head_width"] = form.get("head_width") or form["width"] // form["heads"]
    form["hidden"] = form["hidden"] or 4 * form["width"]
    config.count(FAMILIES[kind].settings["layers"][0] or "", most=MOST_LAYERS)
    if not 0 < form["head_width"] <= WIDEST_HEAD or (
        kind == "gpt2" and form["width"] % form["heads"]
    ):
        raise ValueError(
            f"[pretrained] expected heads of a whole width up to {WIDEST_HEAD:,} in {config.path}"
        )
    if form["heads"] % form["key_heads"]:
        config.refuse("num_key_value_heads", f"a divisor of the {form['heads']} heads")
    if kind == "gpt2":
        return form | {"scales": _gpt2_scales(config, form)}
    rotary = read_rotary(rotary_section(config), form["head_width"], form["context"], 10_000)
    form["frequencies"], form["rotary_scale"] = rotary
    return form | {"windows": _windows(config, kind, form["layers"])}


def _gpt2_scales(config: Config, form: Mapping[str, Any]) -> list[float]:
    scale = form["head_width"] ** -0.5 if config.flag("scale_attn_weights", True) else 1.0
    by_layer = config.flag("scale_attn_by_inverse_layer_idx")
    return [scale / (number + 1 if by_layer else 1) for number in range(form["layers"])]


def _windows(config: Config, kind: str, layers: int) -> list[int | None]:
    if kind == "llama" or not (kind == "mistral" or config.flag("use_sliding_window")):
        return []
    window = config.count("sliding_window") if "sliding_window" in config.values else 4096
    first = 0 if kind == "mistral" else config.count("max_window_layers", 28, least=0)
    slides = config.sliding_layers([number >= first for number in range(layers)])
    return [window if it_slides else None for it_slides in slides]


def stored_as(kind: str, form: Mapping[str, Any], name: str) -> Stored:
    """Where a checkpoint of the family has one of a `Decoder`'s parameters."""
    family, (*path, part, end) = FAMILIES[kind], name.split(".")
    if part == "head":
        return Stored(["lm_head.weight"], transposed=True)
    if not path:
        return Stored([f"{family.parts[part]}.{end}"])
    names = [f"{family.layers}.{path[1]}.{one}.{end}" for one in family.parts[part].split()]
    heads = (form["heads"], form["key_heads"], form["key_heads"]) if names[1:] else ()
    return Stored(names, family.transposed, tuple(n * form["head_width"] for n in heads))

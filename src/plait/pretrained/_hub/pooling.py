"""Reads how a sentence-transformers folder turns states into one vector."""

from pathlib import Path
from typing import Any, NamedTuple

from plait.pretrained._folder import read_json
from plait.pretrained._settings import POOLINGS

# Older files have a flag for each kind of pooling. The results are joined in this order.
_FLAGS = {
    "cls_token": "cls",
    "max_tokens": "max",
    "mean_tokens": "mean",
    "mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "weightedmean_tokens": "weightedmean",
    "lasttoken": "lasttoken",
}
_DENSE_ACTIVATIONS = {"Identity": "", "Tanh": "tanh", "ReLU": "relu", "GELU": "gelu"}


class Pipeline(NamedTuple):
    transformer: Path  # The folder of the encoder itself.
    dense: list[Path]  # The folder of each dense layer.
    settings: dict[str, Any]  # Those of the `Settings` that are for `embed`.


class _Unsupported(Exception):
    """Only `embed` is refused for this. The encoder's states are still of use."""


def read_pipeline(root: Path) -> Pipeline:
    listing = root / "modules.json"
    try:
        modules = [(_last_name(m["type"]), root / m["path"]) for m in read_json(listing, list)]
    except (KeyError, TypeError):
        raise ValueError(f"[pretrained] expected a type and a path for each of {listing}") from None
    if not modules:
        return Pipeline(root, [], {})
    transformer = modules[0][1]
    try:
        settings = _input_settings(root, transformer)
        kinds = [kind for kind, _ in modules]
        if kinds[:2] != ["Transformer", "Pooling"]:
            raise _Unsupported(f"the modules {', '.join(kinds)}")
        settings["pooling"] = _pooling(modules[1][1], settings["prompt"])
        settings["steps"] = [_step(kind, folder) for kind, folder in modules[2:]]
    except _Unsupported as what:
        return Pipeline(transformer, [], {"unsupported": str(what)})
    return Pipeline(transformer, [path for kind, path in modules if kind == "Dense"], settings)


def _input_settings(root: Path, transformer: Path) -> dict[str, Any]:
    model = read_json(root / "config_sentence_transformers.json")
    inputs = read_json(transformer / "sentence_bert_config.json")
    tokenizer = read_json(transformer / "tokenizer_config.json")
    limit = inputs.get("max_seq_length") or tokenizer.get("model_max_length")
    if limit is not None and not (isinstance(limit, int | float) and limit > 2):
        raise ValueError(f"[pretrained] expected a limit of tokens, got {limit!r} in {transformer}")
    return {
        "embedding_tokens": limit and int(limit),
        "embedding_width": model.get("truncate_dim"),
        "lowercase": bool(inputs.get("do_lower_case")),
        "prompt": (model.get("prompts") or {}).get(model.get("default_prompt_name")) or "",
    }


def _pooling(folder: Path, prompt: str) -> list[str]:
    if not (config := read_json(folder / "config.json")):
        raise _Unsupported(f"a pooling that {folder / 'config.json'} should describe")
    flagged = [mode for flag, mode in _FLAGS.items() if config.get(f"pooling_mode_{flag}")]
    modes = config.get("pooling_mode") or flagged or "mean"
    modes = [str(mode) for mode in (modes if isinstance(modes, list) else [modes])]
    if not POOLINGS.keys() >= set(modes):
        raise _Unsupported(f"the pooling {', '.join(modes)}")
    if prompt and not config.get("include_prompt", True):
        raise _Unsupported("a pooling that leaves out the prompt")
    return modes


def _step(kind: str, folder: Path) -> list[Any]:
    config = read_json(folder / "config.json")
    if config.get("module_input_name", "sentence_embedding") != "sentence_embedding":
        raise _Unsupported(f"a {kind} module on each token")
    if kind == "Normalize":
        return ["normalize"]
    if kind != "Dense":
        raise _Unsupported(f"a {kind} module")
    activation = _last_name(config.get("activation_function", "Tanh"))
    if activation not in _DENSE_ACTIVATIONS or config.get("use_residual"):
        raise _Unsupported(f"a Dense module with {activation} or a residual")
    sizes = config.get("in_features"), config.get("out_features")
    return ["dense", *sizes, config.get("bias", True), _DENSE_ACTIVATIONS[activation]]


def _last_name(dotted: object) -> str:
    return str(dotted).rpartition(".")[2]

"""Reads how a sentence-transformers folder turns states into one vector."""

from pathlib import Path
from typing import Any, NamedTuple

from plait.pretrained._hub.folder import Config, is_inside, read_json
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
# The file for the encoder's inputs was once named after the family. The first that exists counts.
INPUT_FILES = [
    f"sentence_{family}_config.json"
    for family in ("bert", "roberta", "distilbert", "camembert", "albert", "xlm-roberta", "xlnet")
]
MODEL_FILE = "config_sentence_transformers.json"
_USUAL_INPUTS = {
    "transformer_task": "feature-extraction",
    "modality_config": {"text": {"method": "forward", "method_output_name": "last_hidden_state"}},
    "module_output_name": "token_embeddings",
    **dict.fromkeys(["query_length", "document_length", "query_expansion"]),
}
_USUAL_CALL = {"padding": (True, "longest"), "truncation": (True, "longest_first")}
# These say how PyTorch computes, and not what.
_HARMLESS = {"dtype", "torch_dtype", "attn_implementation", "trust_remote_code"}


class Pipeline(NamedTuple):
    root: Path
    modules: list[tuple[str, Path]]  # The kind and the folder of each.
    inputs: Config

    @property
    def transformer(self) -> Path:
        """The folder of the model itself."""
        return self.modules[0][1] if self.modules else self.root

    @property
    def dense(self) -> list[Path]:
        return [folder for kind, folder in self.modules if kind == "Dense"]

    def arguments(self, old_key: str, key: str) -> dict[str, Any]:
        """What sentence-transformers passes on to `transformers`."""
        return self.inputs.section(old_key if old_key in self.inputs.values else key).values


class _Unsupported(Exception):
    """Only `embed` is refused for this. The encoder's states are still of use."""


def read_pipeline(root: Path) -> Pipeline:
    listing, modules = root / "modules.json", []
    for entry in read_json(listing, list):
        if not (isinstance(entry, dict) and "type" in entry and is_inside(entry.get("path"))):
            raise ValueError(
                f"[pretrained] expected a type and a path within the folder for each of {listing}"
            )
        modules.append((_last_name(entry["type"]), root / entry["path"]))
    found = (Config(modules[0][1] / name) for name in INPUT_FILES if modules)
    inputs = next((config for config in found if config.values), Config(listing, {}))
    inputs.require_usual({"tokenizer_name_or_path": None})
    return Pipeline(root, modules, inputs)


def read_embedding(pipeline: Pipeline, config: Config, tokenizer: Config) -> dict[str, Any]:
    """Those of the `Settings` that are for `embed`."""
    model, kinds = Config(pipeline.root / MODEL_FILE), [kind for kind, _ in pipeline.modules]
    try:
        if not kinds:
            for name in config.list("architectures", str):
                if name.endswith(("Classification", "QuestionAnswering", "MultipleChoice")):
                    raise _Unsupported(f"the head of a {name}")
            return {"embedding_tokens": token_limit(tokenizer)}
        if (kind := model.text("model_type", "SentenceTransformer")) != "SentenceTransformer":
            raise _Unsupported(f"a {kind}")
        if kinds[:2] != ["Transformer", "Pooling"]:
            raise _Unsupported(f"the modules {', '.join(kinds)}")
        listed = model.section("prompts")
        prompts = {name: listed.text(name, "") for name in listed.values}
        return {
            "embedding_tokens": _embedding_tokens(pipeline, tokenizer),
            "embedding_width": model.count("truncate_dim"),
            "lowercase": pipeline.inputs.flag("do_lower_case"),
            "prompt": prompts.get(model.choice("default_prompt_name", None, prompts), ""),
            "prompts": prompts,
            **_pooling(Config(pipeline.modules[1][1] / "config.json")),
            "steps": [_step(kind, Config(at / "config.json")) for kind, at in pipeline.modules[2:]],
        }
    except _Unsupported as what:
        return {"unsupported": str(what)}


def token_limit(config: Config, key: str = "") -> int | None:
    """By default the tokenizer's. A huge number stands for no limit."""
    key = key or ("model_max_length" if "model_max_length" in config.values else "max_len")
    limit = config.number(key, 2**31, 3, float("inf"))
    return int(limit) if limit < 2**31 else None


def _embedding_tokens(pipeline: Pipeline, tokenizer: Config) -> int | None:
    inputs = pipeline.inputs
    for key, usual in _USUAL_INPUTS.items():
        if inputs.values.get(key) not in (None, usual):
            raise _Unsupported(f"{key} = {inputs.values[key]!r}")
    if others := pipeline.arguments("model_args", "model_kwargs").keys() - _HARMLESS:
        raise _Unsupported(f"the model_kwargs {', '.join(sorted(others))}")
    calls = inputs.section("processing_kwargs")
    call = calls.section("text") | calls.section("common").values
    for key, value in call.values.items():
        if key != "max_length" and value not in _USUAL_CALL.get(key, ()):
            raise _Unsupported(f"the processing_kwargs {key} = {value!r}")
    if "max_length" in call.values:
        return token_limit(call, "max_length")
    if "model_max_length" in pipeline.arguments("tokenizer_args", "processor_kwargs"):
        return token_limit(tokenizer)
    return token_limit(inputs, "max_seq_length") or token_limit(tokenizer)


def _pooling(config: Config) -> dict[str, Any]:
    if not config.values:
        raise _Unsupported(f"a pooling that {config.path} should describe")
    flagged = [mode for flag, mode in _FLAGS.items() if config.flag(f"pooling_mode_{flag}")]
    modes = config.list("pooling_mode", str) or flagged or ["mean"]
    if not POOLINGS.keys() >= set(modes):
        raise _Unsupported(f"the pooling {', '.join(modes)}")
    return {"pooling": modes, "pools_prompt": config.flag("include_prompt", True)}


def _step(kind: str, config: Config) -> list[Any]:
    for key in "module_input_name", "module_output_name":
        if (name := config.text(key, "sentence_embedding")) != "sentence_embedding":
            raise _Unsupported(f"a {kind} module whose {key} is {name}")
    if kind == "Normalize":
        return ["normalize"]
    if kind != "Dense":
        raise _Unsupported(f"a {kind} module")
    activation = _last_name(config.text("activation_function", "Tanh"))
    if activation not in _DENSE_ACTIVATIONS or config.flag("use_residual"):
        raise _Unsupported(f"a Dense module with {activation} or a residual")
    sizes = config.count("in_features", ...), config.count("out_features", ...)
    return ["dense", *sizes, config.flag("bias", True), _DENSE_ACTIVATIONS[activation]]


def _last_name(dotted: object) -> str:
    return str(dotted).rpartition(".")[2]

import json
import os
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, Literal

from plait._base import Array, describe
from plait.nn.internal import Unfilled
from plait.pretrained._decoder import Decoder
from plait.pretrained._encoder import Encoder
from plait.pretrained._filling import check_format
from plait.pretrained._hub import decoders, encoders
from plait.pretrained._hub.folder import (
    SETTINGS_FILES,
    TOKENIZER_EXTRAS,
    TOKENIZER_FILES,
    WEIGHT_FILES,
    Config,
    fetch,
    read_config,
    read_text,
)
from plait.pretrained._hub.generation import read_chat_templates, read_generation
from plait.pretrained._hub.pooling import (
    INPUT_FILES,
    MODEL_FILE,
    Pipeline,
    read_embedding,
    read_pipeline,
    token_limit,
)
from plait.pretrained._hub.tokenizers import TokenizerFiles, read_tokenizer
from plait.pretrained._hub.weights import Checkpoint, Stored, open_checkpoint
from plait.pretrained._settings import DecoderSettings, Settings


def load(
    name: str | os.PathLike[str],
    *,
    revision: str | None = None,
    weights: Literal["float32", "bfloat16", "int8", "int4"] = "float32",
    head: bool | Literal["text", "tokens", "masked"] = False,
    labels: Sequence[str] | None = None,
) -> Any:
    """Read a model, as an `Encoder` or a `Decoder`. No code that comes with it runs.

    The encoders are BERT, DistilBERT, RoBERTa, XLM-R, MPNet and ModernBERT. The decoders are GPT-2,
    Llama, Mistral, Qwen2 and Qwen3. Anything else raises `ValueError`, as does a setting that plait
    cannot follow, before the weights are downloaded.

    Args:
        name: A folder that `transformers` or `sentence-transformers` saved, or else the name of a
            model on Hugging Face's hub, which is downloaded into the hub's usual cache.
        revision: A branch, a tag or a commit on the hub.
        weights: The format of its matrices. In any but float32, they are frozen.
        head: `True` gives an encoder the checkpoint's own head. A name says which kind is wanted.
        labels: Gives an encoder a new head for these labels, to be trained. Unless `head` names a
            kind, it is for tokens if the checkpoint's is, and otherwise for a text or a pair.
    """
    check_format("pretrained", weights)
    # The small files come first, so that a model is refused before more is downloaded.
    pipeline = read_pipeline(fetch(name, revision, SETTINGS_FILES))
    config = read_config(
        pipeline.transformer,
        [*encoders.FAMILIES, *decoders.FAMILIES],
        pipeline.arguments("config_args", "config_kwargs"),
    )
    is_decoder = config.text("model_type") in decoders.FAMILIES
    if is_decoder and (labels is not None or not isinstance(head, bool)):
        raise ValueError("[pretrained] expected an encoder for head= or labels=, got a decoder")
    found: dict[str, Any]
    if is_decoder:
        found = {"network": decoders.read_network(config), "generation": read_generation(config)}
    else:
        found = {**encoders.read_network(config), "head": _chosen_head(config, head, labels)}

    # On the hub, a snapshot's folder is named after its commit. All files must be of that one.
    commit = None if pipeline.root == Path(name).expanduser() else pipeline.root.name
    fetch(name, commit, TOKENIZER_FILES)
    changes = pipeline.arguments("tokenizer_args", "processor_kwargs")
    tokenizer = read_tokenizer(pipeline.transformer, config, changes)
    found |= (_for_decoder if is_decoder else _for_encoder)(pipeline, config, tokenizer)
    found |= {"tokenizer": tokenizer.definition, "files": _small_files(pipeline, config, tokenizer)}

    fetch(name, commit, WEIGHT_FILES)
    with open_checkpoint(pipeline.transformer) as checkpoint:
        if is_decoder:
            return _decoder(DecoderSettings(**found), config, checkpoint, weights)
        return _encoder(
            Settings(**found), config, checkpoint, pipeline, weights, labels is not None
        )


def load_encoder(name: str) -> Encoder:
    """As `load`, but it refuses a decoder before downloading it."""
    read_config(read_pipeline(fetch(name, None, SETTINGS_FILES)).transformer, encoders.FAMILIES, {})
    encoder: Encoder = load(name)
    return encoder


def _chosen_head(config: Config, head: object, labels: object) -> dict[str, Any] | None:
    if not isinstance(head, bool) and head not in list(encoders.HEADS):
        raise ValueError(
            f'[pretrained] expected head=True, "text", "tokens" or "masked", got {head!r}'
        )
    own = encoders.own_head(config)
    if labels is not None:
        if head is True:
            raise ValueError(
                "[pretrained] expected head=True for the checkpoint's own head, or labels for a "
                "new one, got both"
            )
        if head == "masked":
            raise ValueError("[pretrained] expected no labels for a head for masked words")
        kind = head if isinstance(head, str) else "tokens" if own == "tokens" else "text"
        return encoders.read_head(config, kind, _checked_labels(labels))
    if not head:
        return None
    if own is None or head not in (True, own):
        wanted = " or ".join(encoders.HEADS.values()) if head is True else encoders.HEADS[str(head)]
        raise ValueError(
            f"[pretrained] expected a checkpoint with a head {wanted}, got architectures = "
            f"{config.values.get('architectures')} in {config.path}; labels=[...] makes a new head"
        )
    return encoders.read_head(config, own, [] if own == "masked" else encoders.read_labels(config))


def _checked_labels(labels: object) -> list[str]:
    if isinstance(labels, str | set | frozenset) or not isinstance(labels, Iterable):
        raise TypeError(f"[pretrained] expected a list of labels, got {describe(labels)}")
    names = list(labels)
    if not (names and all(isinstance(one, str) for one in names) and len(set(names)) == len(names)):
        raise ValueError(f"[pretrained] expected labels that are distinct strings, got {names}")
    return list(map(str, names))


def _for_decoder(pipeline: Pipeline, config: Config, tokenizer: TokenizerFiles) -> dict[str, Any]:
    templates = read_chat_templates(pipeline.transformer, tokenizer.options)
    return {"chat_templates": templates, "special_tokens": tokenizer.special}


def _for_encoder(pipeline: Pipeline, config: Config, tokenizer: TokenizerFiles) -> dict[str, Any]:
    options = tokenizer.options
    return read_embedding(pipeline, config, options) | {
        "truncation_tokens": token_limit(options),
        "truncation_side": options.choice("truncation_side", "right", ["left", "right"]),
        "pair_types": "token_type_ids" in options.list("model_input_names", str),
        "mask_token": tokenizer.special.get("mask_token", ""),
    }


def _small_files(pipeline: Pipeline, config: Config, tokenizer: TokenizerFiles) -> dict[str, str]:
    """All that `save` must write again, but for tokenizer.json."""
    folder, root = pipeline.transformer, pipeline.root
    paths = [root / "modules.json", root / MODEL_FILE, config.path]
    paths += [module / "config.json" for _, module in pipeline.modules]
    paths += [folder / name for name in ("generation_config.json", *INPUT_FILES)]
    paths += [path for name in TOKENIZER_EXTRAS for path in folder.glob(name)]
    files = {path: read_text(path) for path in paths if path.is_file()}
    options = Config(tokenizer.options.path)
    if (side := tokenizer.options.values["truncation_side"]) != "right":
        options |= {"truncation_side": side}  # It may have come from tokenizer.json.
    files[options.path] = json.dumps(options.values, indent=2)
    return {path.relative_to(root).as_posix(): text for path, text in files.items()}


def _decoder(
    settings: DecoderSettings, config: Config, checkpoint: Checkpoint, weights: str
) -> Decoder:
    def stored(name: str) -> Stored:
        return decoders.stored_as(config.text("model_type"), settings.network, name)

    def source(name: str, unfilled: Unfilled) -> Array:
        return checkpoint.read(stored(name), unfilled.shape)

    if settings.network["tied"]:
        tied = checkpoint.tie(stored("tokens.weight"), stored("head.weight"))
        settings = settings._replace(network={**settings.network, "tied": tied})
    return Decoder.__new__(Decoder)._build(settings, source, weights)


def _encoder(
    settings: Settings,
    config: Config,
    checkpoint: Checkpoint,
    pipeline: Pipeline,
    weights: str,
    has_new_head: bool,
) -> Encoder:
    head = settings.head or {}

    def stored(name: str) -> Stored:
        return encoders.stored_as(config.text("model_type"), head.get("kind"), name)

    def source(name: str, unfilled: Unfilled) -> Array:
        match name.split("."):
            case ["dense", number, end]:
                with open_checkpoint(pipeline.dense[int(number)]) as own:
                    return own.read(Stored([f"linear.{end}"], transposed=True), unfilled.shape)
            case ["head", part, *_] if has_new_head:
                # The layers before the last are kept, if the checkpoint has them.
                if part == "output" or stored(name).names[0] not in checkpoint:
                    return unfilled.initial_values()
        return checkpoint.read(stored(name), unfilled.shape)

    if head.get("kind") == "masked":  # Files may have its bias under either name.
        checkpoint.tie(stored("head.bias"), stored("head.output.bias"))
    if head.get("tied"):
        tied = checkpoint.tie(stored("tokens.weight"), stored("head.output.weight"))
        settings = settings._replace(head={**head, "tied": tied})
    return Encoder.__new__(Encoder)._build(settings, source, weights)

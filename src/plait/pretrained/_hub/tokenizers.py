"""Makes one tokenizer.json of all that a folder says about its tokenizer.

`transformers` takes only the vocabulary from tokenizer.json, if tokenizer_config.json or the family
names a class. The class and its options decide the rest, and other files add tokens.
"""

import json
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from plait.pretrained._hub.folder import Config, read_json, read_text

_Json = dict[str, Any]
_ROLES = ["bos", "eos", "unk", "sep", "pad", "cls", "mask"]
_FLAGS = ["single_word", "lstrip", "rstrip", "normalized", "special"]
_QWEN2_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*"
    r"|\s*[\r\n]+|\s+(?!\S)|\s+"
)


class TokenizerFiles(NamedTuple):
    definition: str  # The text of a tokenizer.json.
    special: dict[str, str]  # The spelling of each named token, such as bos_token.
    options: Config  # With `truncation_side`, and `model_input_names`.


def _word_pieces(file: _Json, options: Config) -> _Json:
    return {
        "normalizer": {
            "type": "BertNormalizer",
            "clean_text": True,
            "handle_chinese_chars": options.flag("tokenize_chinese_chars", True),
            "strip_accents": options.flag("strip_accents", None),
            "lowercase": options.flag("do_lower_case", True),
        },
        "pre_tokenizer": {"type": "BertPreTokenizer"},
        "decoder": {"type": "WordPiece", "prefix": "##", "cleanup": True},
        "model": {
            "unk_token": _token(options, "unk_token")["content"],
            "continuing_subword_prefix": "##",
            "max_input_chars_per_word": 100,
        },
    }


def _byte_pairs(file: _Json, options: Config) -> _Json:
    level = {"type": "ByteLevel", "trim_offsets": True, "use_regex": True}
    level["add_prefix_space"] = options.flag("add_prefix_space")
    return {"normalizer": None, "pre_tokenizer": level, "decoder": level, "model": {}}


def _qwen2(file: _Json, options: Config) -> _Json:
    parts = _byte_pairs(file, options)
    split = {"type": "Split", "pattern": {"Regex": _QWEN2_WORDS}, "behavior": "Isolated"}
    steps = [split | {"invert": False}, parts["pre_tokenizer"] | {"use_regex": False}]
    pre_tokenizer = {"type": "Sequence", "pretokenizers": steps}
    return parts | {"normalizer": {"type": "NFC"}, "pre_tokenizer": pre_tokenizer}


def _llama(file: _Json, options: Config) -> _Json:
    adds_space = options.flag("add_prefix_space", True)
    scheme = "never" if not adds_space else "always" if options.flag("legacy") else "first"
    decoders: list[_Json] = [{"type": "Replace", "pattern": {"String": "▁"}, "content": " "}]
    decoders += [{"type": "ByteFallback"}, {"type": "Fuse"}]
    decoders += [{"type": "Strip", "content": " ", "start": 1, "stop": 0}] * adds_space
    return {
        "normalizer": None,
        "pre_tokenizer": _metaspace(scheme, split=False),
        "decoder": {"type": "Sequence", "decoders": decoders},
        "model": {"fuse_unk": True, "byte_fallback": True},
    }


def _xlm_roberta(file: _Json, options: Config) -> _Json:
    spaces = _metaspace("always" if options.flag("add_prefix_space", True) else "never", True)
    normalizer = file.get("normalizer") or {"normalizers": []}
    steps = normalizer.get("normalizers", [normalizer])
    return {
        "normalizer": next((step for step in steps if step["type"] == "Precompiled"), None),
        "pre_tokenizer": {
            "type": "Sequence",
            "pretokenizers": [{"type": "WhitespaceSplit"}, spaces],
        },
        "decoder": spaces,
        "model": {"unk_id": 3},
    }


def _metaspace(scheme: str, split: bool) -> _Json:
    return {"type": "Metaspace", "replacement": "▁", "prepend_scheme": scheme, "split": split}


class _Class(NamedTuple):
    model: str
    parts: Callable[[_Json, Config], _Json]
    special: dict[str, str]  # The usual token of each role.
    # The special tokens around a pair of texts, A and B, if the class sets them.
    pair: str = ""


_BERT_ROLES = {role: f"[{role.upper()}]" for role in ("unk", "sep", "pad", "cls", "mask")}
_ROBERTA_ROLES = {"bos": "<s>", "eos": "</s>", "sep": "</s>", "cls": "<s>"}
_ROBERTA_ROLES |= {role: f"<{role}>" for role in ("unk", "pad", "mask")}
_END = "<|endoftext|>"
_CLASSES = {
    "Bert": _Class("WordPiece", _word_pieces, _BERT_ROLES, "cls A sep B sep"),
    "DistilBert": _Class("WordPiece", _word_pieces, _BERT_ROLES, "cls A sep B sep"),
    "MPNet": _Class(
        "WordPiece", _word_pieces, _ROBERTA_ROLES | {"unk": "[UNK]"}, "cls A sep sep B sep"
    ),
    "Roberta": _Class("BPE", _byte_pairs, _ROBERTA_ROLES, "cls A sep sep B sep"),
    "XLMRoberta": _Class("Unigram", _xlm_roberta, _ROBERTA_ROLES, "bos A eos eos B eos"),
    "GPT2": _Class("BPE", _byte_pairs, dict.fromkeys(["unk", "bos", "eos"], _END)),
    "Qwen2": _Class("BPE", _qwen2, dict.fromkeys(["unk", "eos", "pad"], _END)),
    "Llama": _Class("BPE", _llama, {"unk": "<unk>", "bos": "<s>", "eos": "</s>"}),
}
_AS_WRITTEN = ["PreTrained", "TokenizersBackend"]
_USUAL_CLASSES = {
    "bert": "Bert",
    "distilbert": "Bert",
    "mpnet": "MPNet",
    "roberta": "Roberta",
    "xlm-roberta": "XLMRoberta",
    "gpt2": "GPT2",
    "qwen3": "Qwen2",
}
# For these families, `transformers` does not believe the class that the folder names.
_FIXED_CLASSES = {"qwen2": "Qwen2", "mistral": "PreTrained", "modernbert": "PreTrained"}


def read_tokenizer(folder: Path, config: Config, changes: _Json) -> TokenizerFiles:
    """`changes` take the place of what tokenizer_config.json says."""
    options = Config(folder / "tokenizer_config.json")
    if "added_tokens_decoder" not in options.values:
        options |= read_json(folder / "special_tokens_map.json")
    options |= changes
    options.require_usual(
        {"auto_map": None, "split_special_tokens": False, "fix_mistral_regex": False}
    )
    try:
        return _assembled(folder, _class_name(config, options), options)
    except (KeyError, TypeError, AttributeError, IndexError) as error:
        raise ValueError(
            f"[pretrained] expected a valid tokenizer.json in {folder}, got one that fails with "
            f"{error!r}"
        ) from None


def _class_name(config: Config, options: Config) -> str:
    family = config.text("model_type")
    named = options.text("tokenizer_class") or config.text("tokenizer_class") or ""
    name = named.removesuffix("Fast").removesuffix("Tokenizer")
    name = _FIXED_CLASSES.get(family) or name or _USUAL_CLASSES.get(family, "PreTrained")
    if name not in _CLASSES and name not in _AS_WRITTEN:
        raise ValueError(
            f"[pretrained] got tokenizer_class = {named!r} in {options.path.parent}, which plait "
            'lacks; with "PreTrainedTokenizerFast" there, tokenizer.json is used as it is'
        )
    return name


def _assembled(folder: Path, name: str, options: Config) -> TokenizerFiles:
    kind = _CLASSES.get(name)
    file = _read_file(folder, kind)
    model = file["model"]
    is_byte_level = (file.get("decoder") or {}).get("type") == "ByteLevel"
    if kind and (_model_type(model) != kind.model or (name == "Llama" and is_byte_level)):
        kind = None  # The class does not fit the vocabulary.
    defaults: _Json = {
        f"{role}_token": token for role, token in (kind.special if kind else {}).items()
    }
    defaults["truncation_side"] = (file.get("truncation") or {}).get("direction", "right").lower()
    defaults["model_input_names"] = ["token_type_ids"] * (name == "Bert")
    options = Config(options.path, defaults | options.values)

    added = _added_tokens(folder, file, options, keeps_file=not kind)
    if kind:
        file |= kind.parts(file, options)
        file["model"] |= {key: model[key] for key in ("vocab", "merges") if key in model}
        file["model"]["type"] = kind.model
    vocabulary = model["vocab"]
    if not isinstance(vocabulary, dict):
        vocabulary = {piece: number for number, (piece, _) in enumerate(vocabulary)}
    if kind and kind.model == "WordPiece" and file["model"]["unk_token"] not in vocabulary:
        options.refuse("unk_token", "a piece of the vocabulary")
    ids = dict(vocabulary)
    file["added_tokens"] = [
        token | {"id": ids.setdefault(content, len(ids))} for content, token in added.items()
    ]
    special = {key: _token(options, key)["content"] for key in _named_tokens(options)}
    if kind and kind.pair:
        file["post_processor"] = _template(kind.pair, special, ids)
    definition = json.dumps(file | {"padding": None, "truncation": None}, ensure_ascii=False)
    return TokenizerFiles(definition, special, options)


def _read_file(folder: Path, kind: _Class | None) -> Any:
    if (folder / "tokenizer.json").is_file():
        return read_json(folder / "tokenizer.json")
    if not (kind and kind.model == "WordPiece" and (folder / "vocab.txt").is_file()):
        raise FileNotFoundError(
            f"[pretrained] expected a tokenizer.json in {folder}; "
            "in transformers, a tokenizer's save_pretrained writes one"
        )
    lines = read_text(folder / "vocab.txt").removesuffix("\n").split("\n")
    vocabulary = {line.rstrip(" \t"): number for number, line in enumerate(lines)}
    return {"version": "1.0", "model": {"type": "WordPiece", "vocab": vocabulary}}


def _model_type(model: _Json) -> str:
    """The oldest files do not say."""
    guess = "BPE" if "merges" in model else "Unigram" if "unk_id" in model else "WordPiece"
    return str(model.get("type", guess))


def _named_tokens(options: Config) -> list[str]:
    keys = dict.fromkeys([*(f"{role}_token" for role in _ROLES), *options.values])
    return [
        key
        for key in keys
        if key.endswith("_token") and not isinstance(options.values.get(key), bool | None)
    ]


def _token(options: Config, key: str, is_special: bool = True) -> _Json:
    """An entry of `added_tokens`, from a spelling or from a dict with flags."""
    given = options.values.get(key)
    token = Config(options.path, given if isinstance(given, dict) else {"content": given})
    if not isinstance(content := token.values.get("content"), str):
        options.refuse(key, "a token")
    is_special = is_special or token.flag("special")
    flags = {flag: token.flag(flag, flag == "normalized" and not is_special) for flag in _FLAGS}
    return {"content": content, **flags, "special": is_special}


def _special_tokens(options: Config) -> Iterator[_Json]:
    yield from (_token(options, key) for key in _named_tokens(options))
    key = "extra_special_tokens"
    key = key if options.values.get(key) else "additional_special_tokens"
    extra = options.get(key, [], "a list", lambda value: isinstance(value, list | dict))
    for token in extra.values() if isinstance(extra, dict) else extra:
        yield _token(options | {key: token}, key)


def _added_tokens(folder: Path, file: _Json, options: Config, keeps_file: bool) -> dict[str, _Json]:
    """By their spellings, in the order in which those that the vocabulary lacks get their ids."""
    special = list(_special_tokens(options))
    spellings = {token["content"] for token in special}
    in_file = {str(token["id"]): token for token in file.get("added_tokens") or []}
    if "added_tokens_decoder" in options.values:
        listed = options.section("added_tokens_decoder")
        listed = Config(listed.path, (in_file if keeps_file else {}) | listed.values)
    else:
        older = Config(folder / "added_tokens.json")
        entries = {
            str(older.count(content, ..., least=0)): {
                "content": content,
                "special": content in spellings,
            }
            for content in older.values
        }
        listed = Config(older.path, entries | in_file)
    if not all(key.isdecimal() for key in listed.values):
        options.refuse("added_tokens_decoder", "a dict of tokens by their ids")
    added: dict[str, _Json] = {}
    for token in [_token(listed, key, False) for key in sorted(listed.values, key=int)] + special:
        added.setdefault(token["content"], token)["special"] |= token["special"]
    return {content: token for content, token in added.items() if content}


def _template(pair: str, special: dict[str, str], ids: dict[str, int]) -> _Json:
    words, items, tokens = pair.split(), [], {}
    for at, word in enumerate(words):
        kind, name = (
            ("Sequence", word) if word in "AB" else ("SpecialToken", special[f"{word}_token"])
        )
        items.append({kind: {"id": name, "type_id": int(at >= words.index("B"))}})
        if kind == "SpecialToken":
            tokens[name] = {"id": name, "ids": [ids[name]], "tokens": [name]}
    return {
        "type": "TemplateProcessing",
        "single": items[:3],
        "pair": items,
        "special_tokens": tokens,
    }

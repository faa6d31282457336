"""What a folder says about generating text: the defaults, and the templates for chat."""

from pathlib import Path
from typing import Any

from plait.pretrained._hub.folder import Config, read_text

# Any other value of one of these asks for a way of decoding that `generate` does not have.
_USUAL = {
    **dict.fromkeys(["num_beams", "typical_p", "guidance_scale", "encoder_repetition_penalty"], 1),
    **dict.fromkeys(
        [
            *("bad_words_ids", "begin_suppress_tokens", "constraints", "dola_layers"),
            *("encoder_no_repeat_ngram_size", "epsilon_cutoff", "eta_cutoff"),
            *("exponential_decay_length_penalty", "force_words_ids", "forced_bos_token_id"),
            *("forced_eos_token_id", "min_length", "min_new_tokens", "no_repeat_ngram_size"),
            *("penalty_alpha", "sequence_bias", "suppress_tokens", "token_healing", "top_h"),
            "watermarking_config",
        ]
    ),
}


def read_generation(config: Config) -> dict[str, Any]:
    """The oldest folders have these settings in config.json."""
    path = config.path.with_name("generation_config.json")
    config = Config(path) if path.exists() else config
    config.require_usual(_USUAL, "remove it from a copy of the folder, and decode with `step`")
    samples = config.flag("do_sample")
    return {
        "samples": samples,
        "temperature": config.number("temperature", 1.0, 0, 1e30),
        "top_k": config.count("top_k", 50 if samples else 0, least=0),
        "top_p": config.number("top_p", 1.0),
        "min_p": config.number("min_p", 0.0),
        "repetition_penalty": config.number("repetition_penalty", 1.0, 1e-30, 1e30),
        "max_new_tokens": config.count("max_new_tokens"),
        "max_length": config.count("max_length"),
        "stop": config.list("stop_strings", str, []),
        "end_tokens": config.list("eos_token_id", int, []),
    }


def read_chat_templates(folder: Path, options: Config) -> dict[str, str]:
    """By name. Files take the place of what tokenizer_config.json has."""
    paths = {path.stem: path for path in folder.glob("additional_chat_templates/*.jinja")}
    if (folder / "chat_template.jinja").is_file():
        paths["default"] = folder / "chat_template.jinja"
    if paths:
        return {name: read_text(path) for name, path in paths.items()}
    if isinstance(template := options.values.get("chat_template"), str):
        return {"default": template}
    listed = (Config(options.path, entry) for entry in options.list("chat_template", dict))
    return {entry.text("name", ...): entry.text("template", ...) for entry in listed}

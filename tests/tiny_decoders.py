"""A small Llama with random weights, in a folder like those of Hugging Face's hub."""

import numpy as np
from tiny_encoders import write_json

from plait.io import write_arrays

# A byte-level vocabulary spells each byte with a printable character.
_PRINTABLE = [*range(33, 127), *range(161, 173), *range(174, 256)]
_OTHERS = [byte for byte in range(256) if byte not in _PRINTABLE]
BYTES = [chr(byte if byte in _PRINTABLE else 256 + _OTHERS.index(byte)) for byte in range(256)]
MERGES = [["Ġ", "t"], ["h", "e"], ["Ġt", "he"], ["a", "t"], ["Ġ", "Ġ"], ["a", "Ã"]]
SPECIAL = ["<|endoftext|>", "<|start|>", "<|end|>"]
PIECES = BYTES + ["".join(pair) for pair in MERGES] + SPECIAL
START, END = PIECES.index("<|start|>"), PIECES.index("<|end|>")
VOCABULARY, CONTEXT, WIDTH = len(PIECES) + 7, 192, 32  # The table is padded, as Qwen's is.
TEMPLATE = (
    "{% for message in messages %}<|start|>{{ message.role }}\n{{ message.content }}"
    "{{ eos_token }}\n{% endfor %}{% if add_generation_prompt %}<|start|>assistant\n{% endif %}"
)


def added_token(number, content, special=True, **flags):
    usual = dict.fromkeys(["single_word", "lstrip", "rstrip", "normalized"], False)
    return {"id": number, "content": content, "special": special} | usual | flags


def write_tokenizer(folder, **options):
    level = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True}
    vocabulary = {piece: number for number, piece in enumerate(PIECES) if piece not in SPECIAL}
    definition = {
        "version": "1.0",
        "added_tokens": [added_token(PIECES.index(piece), piece) for piece in SPECIAL],
        "pre_tokenizer": level,
        "decoder": level,
        "model": {"type": "BPE", "vocab": vocabulary, "merges": MERGES},
    }
    write_json(folder / "tokenizer.json", definition)
    usual = {"eos_token": "<|end|>", "chat_template": TEMPLATE}
    write_json(folder / "tokenizer_config.json", usual | options)


def write_llama(folder, **changes):
    """It needs no `transformers`. `changes` go into its config.json."""
    config = {
        "model_type": "llama",
        "vocab_size": VOCABULARY,
        "hidden_size": WIDTH,
        "intermediate_size": 64,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "max_position_embeddings": CONTEXT,
        "eos_token_id": END,
    }
    write_json(folder / "config.json", config | changes)
    write_tokenizer(folder)
    parts = {f"self_attn.{p}_proj": (WIDTH // 2 if p in "kv" else WIDTH, WIDTH) for p in "qkvo"}
    parts |= {f"mlp.{p}_proj": (64, WIDTH) for p in ("gate", "up")} | {"mlp.down_proj": (WIDTH, 64)}
    parts |= dict.fromkeys(["input_layernorm", "post_attention_layernorm"], (WIDTH,))
    shapes = {f"model.layers.{n}.{name}": shape for n in range(2) for name, shape in parts.items()}
    shapes |= dict.fromkeys(["model.embed_tokens", "lm_head"], (VOCABULARY, WIDTH))
    numbers = np.random.default_rng(0)
    arrays = {
        f"{name}.weight": numbers.normal("norm" in name, 0.2, shape).astype(np.float32)
        for name, shape in (shapes | {"model.norm": (WIDTH,)}).items()
    }
    write_arrays(folder / "model.safetensors", arrays)
    return folder

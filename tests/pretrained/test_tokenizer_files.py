"""A folder's tokenizer against what `transformers` makes of the same files."""

import json

import pytest
from tiny_decoders import BYTES, added_token, write_llama, write_tokenizer
from tiny_encoders import PIECES, write_bert, write_json

import plait

pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")

NEW = len(PIECES)
TEXTS = ["The Café  sat,\n at the 12 [E1]zebras Zebra<|end|> a☃t 中文 e\u0301 [MASK] <s>", " a", ""]


def agree(folder):
    """Also after the way back, which must not change what the folder means."""
    model = plait.pretrained.load(folder)
    plait.pretrained.save(model, folder / "saved")
    for place in folder, folder / "saved":
        theirs = transformers.AutoTokenizer.from_pretrained(place)
        assert list(map(model.tokenize, TEXTS)) == theirs(TEXTS)["input_ids"]
    return model, theirs


@pytest.mark.parametrize(
    "files",
    [
        {"added_tokens.json": {"zebra": NEW}},
        {
            "tokenizer_config.json": {
                "added_tokens_decoder": {NEW: {"content": "[E1]", "special": True}}
            }
        },
        {"tokenizer_config.json": {"do_lower_case": False, "strip_accents": True}},
        {"tokenizer_config.json": {"tokenize_chinese_chars": False, "sep_token": "."}},
        {"special_tokens_map.json": {"additional_special_tokens": ["[E1]", "Zebra"]}},
        {"tokenizer_config.json": {"tokenizer_class": "MPNetTokenizer"}},
    ],
)
def test_a_vocabulary_with_more_files(tmp_path, files):
    write_bert(tmp_path, positions=99)
    for name, content in files.items():
        write_json(tmp_path / name, content)
    agree(tmp_path)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"tokenizer_class": "GPT2TokenizerFast", "add_prefix_space": True},
        {"tokenizer_class": "Qwen2Tokenizer", "extra_special_tokens": {"entity_token": "[E1]"}},
        {"tokenizer_class": "RobertaTokenizer"},
        {"tokenizer_class": "LlamaTokenizer", "add_bos_token": True, "bos_token": "<|start|>"},
    ],
)
def test_the_classes_of_byte_pairs(tmp_path, options):
    write_tokenizer(write_llama(tmp_path), **options)
    lm, theirs = agree(tmp_path)
    messages = [{"role": "system", "content": " the 1 <"}, {"role": "user", "content": "é\n"}]
    expected = theirs.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
    assert lm.tokenize_chat(messages) == expected


@pytest.mark.parametrize("legacy", [False, True])
def test_sentence_pieces_keep_their_spaces(tmp_path, legacy):
    pieces = ["<unk>", "<s>", "</s>", *(f"<0x{n:02X}>" for n in range(len(BYTES))), "▁", "a", "▁a"]
    vocabulary = {piece: number for number, piece in enumerate(pieces)}
    own = transformers.LlamaTokenizer(vocabulary, [("▁", "a")], legacy=legacy, add_bos_token=True)
    own.chat_template = "{{ bos_token }}a{{ messages[0].content }}{{ eos_token }}a"
    own.save_pretrained(write_llama(tmp_path))
    lm, theirs = agree(tmp_path)
    messages = [{"role": "user", "content": " é a"}]
    assert lm.tokenize_chat(messages) == theirs.apply_chat_template(messages)["input_ids"]
    ids = lm.tokenize("é a</s> aéé a")
    assert list(lm.decode_stream(ids[4:], after=ids[:4]))[-4:] == [" a", "é", "é", " a"]
    assert next(lm.decode_stream(ids[4:], after=ids[:4])) == " a"


def test_the_config_decides_the_casing_and_the_file_the_side(tmp_path):
    definition = json.loads(
        plait.pretrained.load(write_bert(tmp_path, positions=99)).settings["tokenizer"]
    )
    left = {"direction": "Left", "max_length": 9, "strategy": "LongestFirst", "stride": 0}
    definition["added_tokens"].append(added_token(NEW, "[E1]"))
    write_json(tmp_path / "tokenizer.json", definition | {"truncation": left})
    write_json(tmp_path / "tokenizer_config.json", {"do_lower_case": False, "model_max_length": 6})
    encoder, theirs = agree(tmp_path)
    assert encoder.tokenize(TEXTS[0], truncate=True) == theirs(TEXTS[0], truncation=True).input_ids


@pytest.mark.parametrize("side", ["left", "right"])
def test_pairs_get_their_types_and_their_truncation(tmp_path, side):
    write_json(
        tmp_path / "tokenizer_config.json", {"model_max_length": 10, "truncation_side": side}
    )
    encoder, theirs = agree(write_bert(tmp_path, positions=99))
    texts = [" ".join("abcdefghi"[:length]) for length in range(1, 10)]
    for pair in [(first, second) for first in texts for second in texts]:
        expected = theirs(*pair, truncation=True)
        found = encoder.tokenize_pair(*pair, truncate=True)
        assert found == (expected["input_ids"], expected["token_type_ids"])


@pytest.mark.parametrize("has_bytes", [False, True])
def test_offsets(tmp_path, has_bytes):
    write_bert(tmp_path, positions=99)
    if has_bytes:
        write_tokenizer(tmp_path, tokenizer_class="RobertaTokenizer")
    encoder, theirs = agree(tmp_path)
    text = TEXTS[0].replace("\u0301", "")
    expected = theirs(text, return_offsets_mapping=True)["offset_mapping"]
    spans = [(text[start:end].strip(), end) for start, end in encoder.offsets(text)]
    assert spans == [(text[start:end].strip(), end) for start, end in expected]

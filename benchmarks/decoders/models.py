"""The models of the race, and their copies in each peer's format, which are made once."""

import contextlib
import ctypes
import json
import shutil
import tempfile
from pathlib import Path
from typing import NamedTuple

import numpy as np
from huggingface_hub import snapshot_download

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
# The shape of Llama 3.2 1B, with SmolLM2's vocabulary: 1.07 billion weights.
BILLION = {
    "hidden_size": 2048,
    "intermediate_size": 8192,
    "num_hidden_layers": 16,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "torch_dtype": "float16",
}


class Model(NamedTuple):
    name: str
    folder: Path
    cache: Path

    def read_json(self, file):
        return json.loads((self.folder / file).read_text(encoding="utf-8"))

    def converted(self, suffix, write):
        """The path of a copy, which `write(path)` makes if it is not in the cache."""
        path = self.cache / f"{self.name}-{suffix}"
        if not path.exists():
            self.cache.mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryDirectory(dir=self.cache) as scratch:
                write(draft := Path(scratch, path.name))
                draft.rename(path)
        return path


def find(name, cache):
    """`name` is "smollm2", "billion", or the folder of a Llama."""
    if name not in ("smollm2", "billion"):
        return Model(Path(name).name, Path(name), cache)
    files = ["config.json", "generation_config.json", "tokenizer*.json", "model.safetensors"]
    model = Model(name, Path(snapshot_download(SMOLLM2, allow_patterns=files)), cache)
    if name == "billion":
        return model._replace(folder=model.converted("random", lambda to: write_random(model, to)))
    return model


def write_random(small, folder):
    from safetensors.numpy import save_file

    shutil.copytree(small.folder, folder, ignore=shutil.ignore_patterns("*.safetensors"))
    config = small.read_json("config.json") | BILLION
    (folder / "config.json").write_text(json.dumps(config))
    width, hidden = config["hidden_size"], config["intermediate_size"]
    keys = width // config["num_attention_heads"] * config["num_key_value_heads"]
    parts = {f"self_attn.{p}_proj": (keys if p in "kv" else width, width) for p in "qkvo"}
    parts |= {"mlp.gate_proj": (hidden, width), "mlp.up_proj": (hidden, width)}
    parts |= {"mlp.down_proj": (width, hidden)}
    parts |= dict.fromkeys(["input_layernorm", "post_attention_layernorm"], (width,))
    shapes = {"embed_tokens": (config["vocab_size"], width), "norm": (width,)}
    for number in range(config["num_hidden_layers"]):
        shapes |= {f"layers.{number}.{part}": shape for part, shape in parts.items()}
    # Each matrix is another stretch of one draw, which is much quicker than a billion draws.
    rng = np.random.default_rng(0)
    drawn = (0.02 * rng.standard_normal(2**25, np.float32)).astype(np.float16)

    def weights(shape):
        if len(shape) == 1:
            return np.ones(shape, np.float16)
        return np.resize(np.roll(drawn, rng.integers(2**25)), shape).copy()

    arrays = {f"model.{name}.weight": weights(shape) for name, shape in shapes.items()}
    save_file(arrays, folder / "model.safetensors", {"format": "pt"})


def as_gguf(model, weights):
    import llama_cpp as llama

    def quantize(path):
        options = llama.llama_model_quantize_default_params()
        options.ftype, options.nthread = getattr(llama, f"LLAMA_FTYPE_MOSTLY_{weights}"), 1
        if llama.llama_model_quantize(
            bytes(as_gguf(model, "F32")), bytes(path), ctypes.byref(options)
        ):
            raise RuntimeError(f"llama.cpp could not make {path.name}")

    write = quantize if weights != "F32" else lambda path: write_gguf(model, path)
    return model.converted(f"{weights}.gguf", write)


def write_gguf(model, path):
    """In float32, with llama.cpp's names, and with each head's rotary pairs side by side."""
    import gguf
    from safetensors.torch import load_file

    config, tokenizer = model.read_json("config.json"), model.read_json("tokenizer.json")
    head = config["hidden_size"] // config["num_attention_heads"]
    vocabulary, merges = tokenizer["model"]["vocab"], tokenizer["model"]["merges"]
    special, kinds = {token["id"] for token in tokenizer["added_tokens"]}, gguf.TokenType
    with contextlib.closing(gguf.GGUFWriter(path, "llama", use_temp_file=True)) as out:
        out.add_block_count(config["num_hidden_layers"])
        out.add_context_length(config["max_position_embeddings"])
        out.add_embedding_length(config["hidden_size"])
        out.add_feed_forward_length(config["intermediate_size"])
        out.add_head_count(config["num_attention_heads"])
        out.add_head_count_kv(config["num_key_value_heads"])
        out.add_layer_norm_rms_eps(config["rms_norm_eps"])
        out.add_rope_freq_base(config["rope_theta"])
        out.add_rope_dimension_count(head)
        out.add_tokenizer_model("gpt2")
        out.add_tokenizer_pre("smollm")
        out.add_token_list(sorted(vocabulary, key=vocabulary.get))
        out.add_token_types(
            [kinds.CONTROL if n in special else kinds.NORMAL for n in range(len(vocabulary))]
        )
        out.add_token_merges([one if isinstance(one, str) else " ".join(one) for one in merges])
        out.add_bos_token_id(config["bos_token_id"])
        out.add_eos_token_id(config["eos_token_id"])
        out.add_add_bos_token(False)
        names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
        for name, tensor in load_file(model.folder / "model.safetensors").items():
            weight = tensor.float().numpy()
            if "q_proj" in name or "k_proj" in name:
                rows = np.arange(len(weight)).reshape(-1, 2, head // 2).transpose(0, 2, 1)
                weight = weight[rows.ravel()]
            out.add_tensor(names.get_name(name, try_suffixes=[".weight"]), weight)
        out.write_header_to_file()
        out.write_kv_data_to_file()
        out.write_tensors_to_file()


def as_openvino(model, weights):
    """int8 and int4 compress the weights, and the rest is at OpenVINO's defaults."""

    def export(path):
        from optimum.exporters.openvino import main_export

        task = "text-generation-with-past"
        main_export(str(model.folder), path, task=task, convert_tokenizer=True)

    def compress(path):
        import nncf
        import openvino

        whole, modes = as_openvino(model, "bfloat16"), nncf.CompressWeightsMode
        options = (
            {"mode": modes.INT4_ASYM, "group_size": 64}
            if weights == "int4"
            else {"mode": modes.INT8_ASYM}
        )
        small = nncf.compress_weights(
            openvino.Core().read_model(whole / "openvino_model.xml"), **options
        )
        shutil.copytree(whole, path, ignore=shutil.ignore_patterns("openvino_model.*"))
        openvino.save_model(small, path / "openvino_model.xml", compress_to_fp16=False)

    return model.converted(f"openvino-{weights}", export if weights == "bfloat16" else compress)


def as_ctranslate2(model):
    def convert(path):
        from ctranslate2.converters import TransformersConverter

        TransformersConverter(str(model.folder)).convert(str(path), quantization="float32")

    return model.converted("ctranslate2", convert)

"""Each engine behind one interface: `embed(texts, batch)` gives the mean state of each list of ids.

A peer gets its best case: texts sorted by length, in batches of at most `batch` tokens. plait gets
the texts as they come, `batch` at a time.
"""

import tempfile
from pathlib import Path

import numpy as np

INPUTS = "input_ids", "attention_mask", "token_type_ids"


def padded(texts):
    mask = np.arange(max(map(len, texts))) < np.array([[len(ids)] for ids in texts])
    ids = np.zeros(mask.shape, np.int64)
    ids[mask] = np.concatenate(texts)
    return dict(zip(INPUTS, (ids, 1 * mask, 0 * ids), strict=True))


class Peer:
    batches = 128, 256, 512

    def __init__(self, model, precision, cache, calibration):
        self.model, self.cache = model, cache / model.rpartition("/")[2]
        self.load(precision, calibration)

    def embed(self, texts, batch):
        order, means = sorted(range(len(texts)), key=lambda n: -len(texts[n])), {}
        while order:
            count = max(1, batch // len(texts[order[0]]))
            group, order = order[:count], order[count:]
            inputs = padded([texts[n] for n in group])
            mask = inputs["attention_mask"].astype(np.float32)
            sums = (mask[:, None] @ self.states(inputs))[:, 0]
            means.update(zip(group, sums / mask.sum(1, keepdims=True), strict=True))
        return np.stack([means[n] for n in range(len(texts))])

    def converted(self, name, write):
        """The path of a copy of the model, which `write(path)` makes the first time."""
        if not (folder := self.cache / name).exists():
            self.cache.mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryDirectory(dir=self.cache) as scratch:
                (draft := Path(scratch, name)).mkdir()
                write(draft / name)
                draft.rename(folder)
        return folder / name

    def as_onnx(self):
        def export(path):
            from optimum.exporters.onnx import main_export

            main_export(self.model, path.parent, "feature-extraction", library_name="transformers")

        return self.converted("model.onnx", export)


class OnnxRuntime(Peer):
    """int8 is dynamic, with a scale for each channel."""

    precisions = "float32", "int8"

    def load(self, precision, calibration):
        import onnxruntime
        from onnxruntime.quantization import quantize_dynamic

        path = self.as_onnx()
        if precision == "int8":
            path = self.converted(
                "int8.onnx", lambda to: quantize_dynamic(self.as_onnx(), to, per_channel=True)
            )
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = options.inter_op_num_threads = 1
        self.session = onnxruntime.InferenceSession(path, options)

    def states(self, inputs):
        return self.session.run(None, inputs)[0]


class OpenVino(Peer):
    """int8 is static, and calibrated on other texts. int8-bfloat16 runs the rest in bfloat16."""

    precisions = "float32", "bfloat16", "int8", "int8-bfloat16"

    def load(self, precision, calibration):
        import openvino

        def quantize(path):
            import nncf

            whole = core.read_model(self.as_onnx())
            data = nncf.Dataset([padded([ids]) for ids in calibration])
            small = nncf.quantize(whole, data, model_type=nncf.ModelType.TRANSFORMER)
            openvino.save_model(small, path, compress_to_fp16=False)

        core = openvino.Core()
        path = self.converted("int8.xml", quantize) if "int8" in precision else self.as_onnx()
        settings = {"INFERENCE_NUM_THREADS": 1, "NUM_STREAMS": 1, "ENABLE_CPU_PINNING": False}
        settings["INFERENCE_PRECISION_HINT"] = "bf16" if "bfloat16" in precision else "f32"
        self.request = core.compile_model(path, "CPU", settings).create_infer_request()

    def states(self, inputs):
        return self.request.infer(inputs, share_inputs=True, share_outputs=True)[0]


class CTranslate2(Peer):
    precisions = "float32", "int8"

    def load(self, precision, calibration):
        import ctranslate2

        converter = ctranslate2.converters.TransformersConverter(self.model)
        path = self.converted("ctranslate2", lambda to: converter.convert(str(to)))
        self.encoder = ctranslate2.Encoder(str(path), compute_type=precision, intra_threads=1)

    def states(self, inputs):
        rows = zip(inputs["input_ids"], inputs["attention_mask"], strict=True)
        texts = [ids[mask > 0].tolist() for ids, mask in rows]
        return np.array(self.encoder.forward_batch(texts).last_hidden_state)


class Plait:
    precisions, batches = ("float32", "bfloat16", "int8"), (16, 64)

    def __init__(self, model, precision, cache, calibration):
        import plait

        plait.set_num_threads(1)
        self.map, self.encoder = plait.map, plait.pretrained.load(model, weights=precision)

    def embed(self, texts, batch):
        return np.stack(self.map(lambda ids: self.encoder(ids).mean(0).numpy(), texts, batch=batch))


ENGINES = {
    "plait": Plait,
    "onnxruntime": OnnxRuntime,
    "openvino": OpenVino,
    "ctranslate2": CTranslate2,
}

"""Each engine, at its best, behind one interface.

`generate(prompts, count, tick)` decodes greedily, and calls `tick(stream, token)` for each new
token as it is chosen. `scores(ids)`, where there is one, gives a row for each token.
"""

import functools
import json
import logging

import numpy as np
from models import as_ctranslate2, as_gguf, as_openvino


class Plait:
    """The loop that a user would write, for one prompt."""

    formats = ("float32", "bfloat16", "int8", "int4")

    def __init__(self, model, weights, threads):
        import plait

        plait.set_num_threads(threads)
        self.plait, self.lm = plait, plait.pretrained.load(model.folder, weights=weights)

    def generate(self, prompts, count, tick):
        def one(stream):
            ids, cache = prompts[stream], None
            for _ in range(count):
                scores, cache = self.lm.step(ids, cache)
                ids = [scores.argmax().item()]
                tick(stream, ids[0])

        self.plait.map(one, range(len(prompts)))

    def scores(self, ids):
        with self.plait.Graph(grad=False):
            return self.lm(ids).numpy()


class Transformers:
    formats = ("float32", "bfloat16")

    def __init__(self, model, weights, threads):
        import torch
        from transformers import AutoModelForCausalLM

        torch.set_num_threads(threads)
        self.torch = torch
        self.lm = AutoModelForCausalLM.from_pretrained(model.folder, dtype=getattr(torch, weights))
        self.lm.generation_config.eos_token_id = None

    def generate(self, prompts, count, tick):
        def report(ids, scores, **_):
            for stream, token in enumerate(ids[:, -1].tolist()):
                tick(stream, token)
            return self.torch.zeros(len(ids), dtype=self.torch.bool)

        width = max(map(len, prompts))
        ids = self.torch.tensor([[-1] * (width - len(prompt)) + prompt for prompt in prompts])
        options = {"max_new_tokens": count, "stopping_criteria": [report]}
        with self.torch.inference_mode():
            self.lm.generate(ids.clamp(min=0), attention_mask=(ids >= 0).long(), **options)


class CTranslate2:
    """It reads only the shortest prompt's length in one pass, and the rest a token a step."""

    formats = ("float32", "int8")

    def __init__(self, model, weights, threads):
        import ctranslate2

        path = as_ctranslate2(model)
        self.lm = ctranslate2.Generator(str(path), compute_type=weights, intra_threads=threads)
        self.pieces = json.loads((path / "vocabulary.json").read_text(encoding="utf-8"))

    def generate(self, prompts, count, tick):
        self.lm.generate_batch(
            [[self.pieces[token] for token in prompt] for prompt in prompts],
            max_length=count,
            min_length=count,
            include_prompt_in_result=False,
            callback=lambda step: tick(step.batch_id, step.token_id),
        )


class LlamaCpp:
    """Its C interface, with all streams in one batch, as its own server has them."""

    formats = ("F32", "F16", "BF16", "Q8_0", "Q4_0")

    def __init__(self, model, weights, threads):
        import llama_cpp as llama

        llama.llama_backend_init()
        logging.getLogger("llama-cpp-python").setLevel(logging.ERROR)
        path, options = as_gguf(model, weights), llama.llama_model_default_params()
        self.llama, self.threads = llama, threads
        self.lm = llama.llama_model_load_from_file(bytes(path), options)
        self.vocabulary = llama.llama_vocab_n_tokens(llama.llama_model_get_vocab(self.lm))
        self.context_for = functools.cache(self.new_context)

    def new_context(self, streams, tokens):
        llama, options = self.llama, self.llama.llama_context_default_params()
        options.n_seq_max = streams
        options.n_ctx = options.n_batch = streams * tokens
        options.n_threads = options.n_threads_batch = self.threads
        options.flash_attn_type = llama.LLAMA_FLASH_ATTN_TYPE_ENABLED
        context = llama.llama_init_from_model(self.lm, options)
        return context, llama.llama_batch_init(streams * tokens, 0, 1)

    def start(self, streams, tokens):
        self.context, self.batch = self.context_for(streams, 256 * (1 + tokens // 256))
        self.llama.llama_memory_clear(self.llama.llama_get_memory(self.context), False)

    def decode(self, rows):
        """Each row has a stream, a position, a token, and whether its scores are wanted."""
        batch = self.batch
        for row, (stream, position, token, wanted) in enumerate(rows):
            batch.token[row], batch.pos[row], batch.logits[row] = token, position, wanted
            batch.n_seq_id[row], batch.seq_id[row][0] = 1, stream
        batch.n_tokens = len(rows)
        if self.llama.llama_decode(self.context, batch):
            raise RuntimeError("llama_decode failed")
        scores_of = functools.partial(self.llama.llama_get_logits_ith, self.context)
        wanted = [row for row, one in enumerate(rows) if one[-1]]
        return [np.ctypeslib.as_array(scores_of(row), [self.vocabulary]) for row in wanted]

    def generate(self, prompts, count, tick):
        self.start(len(prompts), max(map(len, prompts)) + count)
        rows = [
            (stream, position, token, position == len(prompt) - 1)
            for stream, prompt in enumerate(prompts)
            for position, token in enumerate(prompt)
        ]
        for step in range(count):
            all_scores, rows = self.decode(rows), []
            for stream, scores in enumerate(all_scores):
                tick(stream, token := int(scores.argmax()))
                rows.append((stream, len(prompts[stream]) + step, token, True))

    def scores(self, ids):
        self.start(1, len(ids))
        return np.stack(self.decode([(0, at, token, True) for at, token in enumerate(ids)]))


class OpenVino:
    """OpenVINO GenAI's continuous batching."""

    formats = ("bfloat16", "int8", "int4")

    def __init__(self, model, weights, threads):
        path = as_openvino(model, weights)
        import openvino
        import openvino_genai as genai

        scheduler = genai.SchedulerConfig()
        scheduler.cache_size, scheduler.max_num_batched_tokens = 1, 512
        scheduler.enable_prefix_caching = False
        settings = {"INFERENCE_NUM_THREADS": threads, "ENABLE_CPU_PINNING": False}
        self.pipeline = genai.ContinuousBatchingPipeline(path, scheduler, "CPU", settings)
        self.genai, self.tensor = genai, openvino.Tensor

    def generate(self, prompts, count, tick):
        config = self.genai.GenerationConfig(max_new_tokens=count, ignore_eos=True)
        handles = [
            self.pipeline.add_request(stream, self.tensor(np.array([prompt])), config)
            for stream, prompt in enumerate(prompts)
        ]
        while self.pipeline.has_non_finished_requests():
            self.pipeline.step()
            for stream, handle in enumerate(handles):
                while handle.can_read():
                    for output in handle.read().values():
                        for token in output.generated_ids:
                            tick(stream, token)


ENGINES = {
    "plait": Plait,
    "llama.cpp": LlamaCpp,
    "openvino": OpenVino,
    "ctranslate2": CTranslate2,
    "transformers": Transformers,
}

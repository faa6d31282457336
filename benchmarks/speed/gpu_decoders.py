"""Greedy decoding with random weights in the shape of SmolLM2-135M, on plait and on PyTorch."""

from typing import Any

import engines
import numpy as np

LAYERS, WIDTH, HEADS, KEY_HEADS, HEAD_WIDTH, HIDDEN, VOCABULARY = 30, 576, 9, 3, 64, 1536, 49152
PROMPT, NEW_TOKENS = 16, 16
FREQUENCIES = 1e5 ** (-np.arange(0, HEAD_WIDTH, 2) / HEAD_WIDTH)


def prompts() -> list[Any]:
    return np.random.default_rng(0).integers(VOCABULARY, size=(256, PROMPT)).tolist()


def on_plait(device: str) -> engines.Setup:
    import plait
    from plait.pretrained._decoder_network import Architecture, DecoderNetwork

    form = Architecture(
        vocabulary=VOCABULARY,
        context=PROMPT + NEW_TOKENS,
        width=WIDTH,
        layers=LAYERS,
        heads=HEADS,
        key_heads=KEY_HEADS,
        head_width=HEAD_WIDTH,
        hidden=HIDDEN,
        norm="rms",
        eps=1e-5,
        activation=plait.silu,
        gated=True,
        frequencies=tuple(FREQUENCIES),
        tied=True,
    )
    model = DecoderNetwork(form).to(device)

    def last_token(ids: list[int]) -> int:
        cache = None
        for _ in range(NEW_TOKENS):
            scores, cache = model.step(ids, cache)
            ids = [scores.argmax().item()]
        return ids[0]

    return prompts(), lambda batch: sum(plait.map(last_token, batch))


def on_torch(device: str) -> engines.Setup:
    import torch
    from torch.nn.functional import rms_norm, scaled_dot_product_attention, silu

    def matrix(rows: int, columns: int) -> torch.Tensor:
        return torch.randn(rows, columns, device=device) / rows**0.5

    columns = (HEADS + 2 * KEY_HEADS) * HEAD_WIDTH
    shapes = (WIDTH, columns), (WIDTH, WIDTH), (WIDTH, 2 * HIDDEN), (HIDDEN, WIDTH)
    layers = [[matrix(*shape) for shape in shapes] for _ in range(LAYERS)]
    table, gain = matrix(VOCABULARY, WIDTH), torch.ones(WIDTH, device=device)
    angles = torch.tensor(np.outer(range(PROMPT + NEW_TOKENS), FREQUENCIES)).float().to(device)

    def next_tokens(ids: torch.Tensor, start: int, caches: torch.Tensor) -> torch.Tensor:
        x, end = table[ids], start + ids.shape[1]
        cosines, sines = angles[start:end].cos(), angles[start:end].sin()
        for (qkv, output, expand, contract), (keys, values) in zip(layers, caches, strict=True):
            rows = (rms_norm(x, [WIDTH], gain) @ qkv).unflatten(2, (-1, HEAD_WIDTH)).transpose(1, 2)
            a, b = rows[:, :-KEY_HEADS].chunk(2, -1)
            turned = torch.cat([a * cosines - b * sines, b * cosines + a * sines], -1)
            keys[:, :, start:end], values[:, :, start:end] = turned[:, HEADS:], rows[:, -KEY_HEADS:]
            seen = turned[:, :HEADS], keys[:, :, :end], values[:, :, :end]
            mixed = scaled_dot_product_attention(*seen, is_causal=start == 0, enable_gqa=True)
            x = x + mixed.transpose(1, 2).flatten(2) @ output
            gate, hidden = (rms_norm(x, [WIDTH], gain) @ expand).chunk(2, -1)
            x = x + (silu(gate) * hidden) @ contract
        return (rms_norm(x[:, -1:], [WIDTH], gain) @ table.T).argmax(-1)

    @torch.inference_mode()
    def step(batch: list[Any]) -> float:
        shape = LAYERS, 2, len(batch), KEY_HEADS, PROMPT + NEW_TOKENS, HEAD_WIDTH
        ids, caches = torch.tensor(batch, device=device), torch.empty(shape, device=device)
        start = 0
        for _ in range(NEW_TOKENS):
            ids, start = next_tokens(ids, start, caches), start + ids.shape[1]
        return ids.sum().item()

    return prompts(), step

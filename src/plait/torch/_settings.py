"""The weights of two layers can fit, although the layers compute different things."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from plait import nn
from plait.engine import tensor

_SAME_NAMES = (
    "Bilinear Conv1d Conv2d Embedding GRU GRUCell LSTM LSTMCell LayerNorm Linear MaxPool2d RMSNorm"
)
# The class of PyTorch's that each layer stands for.
_COUNTERPARTS = {getattr(nn, name): name for name in _SAME_NAMES.split()} | {
    nn.MultiHeadAttention: "MultiheadAttention",
    nn.TransformerEncoderLayer: "TransformerEncoderLayer",
}


def compare_settings(path: str, layer: nn.Module, twin: Any) -> None:
    """Raise unless `layer` computes what PyTorch's `twin` does, given its weights."""
    wanted = next((name for kind, name in _COUNTERPARTS.items() if isinstance(layer, kind)), None)
    if wanted is None:
        return
    theirs = [base.__name__ for base in type(twin).__mro__ if base.__module__.startswith("torch.")]
    if wanted not in theirs:
        raise ValueError(
            f"[load_state] expected PyTorch's {wanted} for {path}, got {type(twin).__name__}; if "
            "it computes the same from the same weights, give its state_dict() as the source"
        )
    for setting, own, other in _settings(layer, twin):
        if own != other:
            raise ValueError(
                f"[load_state] expected {path} to have {setting}={other!r}, as PyTorch's does, "
                f"got {own!r}"
            )


def _settings(layer: nn.Module, twin: Any) -> Iterator[tuple[str, object, object]]:
    """Each setting's name, its value in plait's layer, and that in PyTorch's."""
    if isinstance(layer, nn.LayerNorm):
        yield "eps", layer.eps, twin.eps
    elif isinstance(layer, nn.RMSNorm):
        yield "eps", layer.eps, float(np.finfo(np.float32).eps) if twin.eps is None else twin.eps
    elif isinstance(layer, nn.Embedding):
        yield "max_norm", None, twin.max_norm
    elif isinstance(layer, nn.MultiHeadAttention):
        yield "heads", layer._heads, twin.num_heads
        yield "add_zero_attn", False, twin.add_zero_attn
        yield "add_bias_kv", False, twin.bias_k is not None
    elif isinstance(layer, nn.Conv1d | nn.Conv2d):
        yield "stride", np.ravel(layer._stride).tolist(), list(twin.stride)
        yield "dilation", np.ravel(layer._dilation).tolist(), list(twin.dilation)
        yield "padding_mode", "zeros", twin.padding_mode
        yield "padding", _padding(_own_margins(layer)), _padding(_their_margins(twin))
    elif isinstance(layer, nn.MaxPool2d):
        yield "window", layer._window, _pair(twin.kernel_size)
        yield "stride", layer._stride, _pair(twin.stride)
        yield "padding", [0, 0], _pair(twin.padding)
        yield "dilation", [1, 1], _pair(twin.dilation)
        yield "ceil_mode", False, twin.ceil_mode
    elif isinstance(layer, nn.TransformerEncoderLayer):
        yield from _settings(layer.attention, twin.self_attn)
        yield from _settings(layer.attention_norm, twin.norm1)
        yield from _settings(layer.feedforward_norm, twin.norm2)
        yield "norm_first", layer.norm_first, twin.norm_first
        if not _same_function(layer.activation, twin.activation, twin.linear1.weight):
            yield "activation", layer.activation, twin.activation


def _own_margins(layer: nn.Conv1d | nn.Conv2d) -> list[tuple[int, int]]:
    return [(layer._before, layer._after)] if isinstance(layer, nn.Conv1d) else layer._margins


def _their_margins(twin: Any) -> list[tuple[int, int]]:
    if not isinstance(twin.padding, str):
        return [(zeros, zeros) for zeros in twin.padding]
    axes = zip(twin.kernel_size, twin.dilation, strict=True)
    reaches = [(length - 1) * gap if twin.padding == "same" else 0 for length, gap in axes]
    return [(reach // 2, reach - reach // 2) for reach in reaches]


def _padding(margins: list[tuple[int, int]]) -> object:
    """As a user would give it, where that can be done."""
    axes = tuple(before if before == after else (before, after) for before, after in margins)
    return axes[0] if len(set(axes)) == 1 else axes


def _pair(given: Any) -> list[int]:
    return list(np.broadcast_to(given, 2).tolist())


def _same_function(ours: Any, theirs: Any, weight: Any) -> bool:
    """By their values, since names do not tell exact GELU from its approximation, for instance."""
    if list(getattr(theirs, "parameters", list)()):
        return True  # What it computes depends on weights that have not been loaded yet.
    points = np.linspace(-8, 8, 32 * len(weight)).reshape(32, -1)
    wanted = theirs(weight.detach().float().new_tensor(points)).cpu().numpy()
    return np.allclose(ours(tensor(points)).numpy(), wanted, rtol=0, atol=2e-5)
